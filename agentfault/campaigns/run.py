"""`run_campaign`."""

from collections.abc import Sequence
from contextlib import nullcontext
from os import PathLike
from typing import Any

from inspect_ai.model import Model as InspectModel

from agentfault.agents.jobs import agent_model
from agentfault.campaigns.cluster import check_portable, connected, run_on_cluster
from agentfault.campaigns.plan import Choice, Designs, Plan
from agentfault.campaigns.progress import recording
from agentfault.engine.model import Model
from agentfault.faults.inject import injected
from agentfault.settings import Settings, takes_settings
from agentfault.studies.results import Results, load_results
from agentfault.tasks.registry import resolve_tasks


@takes_settings
def run_campaign(
    model: Model | InspectModel | str,
    tasks: Any,
    *,
    faults: Choice | Sequence[Choice] = 20,
    seed: int = 0,
    n_bits: int = 2,
    out: str | PathLike[str] | None = None,
    clean_runs: int = 1,
    address: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Results:
    """Run each task clean and under many faults, and return every run in the study's folder.

    It refuses to start inside `inject()`, and warns at the first clean run that reaches `max_tokens`.
    With `guards`, twins run without them, and each task gets one more run, `guarded`: guards and no fault.

    Args:
        model: As in `run_agent`. A hosted one takes only listed faults and a `Condition` with its own `draw`.
        tasks: A task, a suite's name, or a list of these.
        faults: One design or a flat list of several: a count of uniform draws a task (0 for clean runs alone), a
            fault to replay on each task, a tuple of faults that act together, a `Stratum`, a `Condition`, a `sweep`
            or a `placebo`. Faults must be of the built-in classes, so that the study opens without your code.
        seed: Draws the faults. Each depends only on it, the task's name, the design and the draw's number.
        n_bits: The bits that a uniform, stratum or placebo fault flips.
        out: The study's folder. Each run is on disk as it finishes, the same call goes on after an interruption, and
            more faults or tasks extend the study. Without one, the runs exist only in the result.
        clean_runs: Clean runs a task, with run seeds from `run_seed` upward. At a temperature above 0 a design's
            draws take those seeds in turn, each with the clean run of its seed as its twin.
        address: The host:port of a running Ray cluster, whose workers then do the runs.
        progress: Whether to show a bar with the time left.

    Example:
        ```python
        results = af.run_campaign(model, "classroom/pay-bill", faults=2, max_tokens=32, out="runs/bill")
        results.outcomes()
        ```
    """
    subject = agent_model(model)
    plan = planned(model, tasks, faults, settings, seed=seed, n_bits=n_bits, clean_runs=clean_runs)
    source = None if address is None else check_portable(subject.source, plan)
    with nullcontext() if address is None else connected(address), recording(out, plan, show=progress) as recorder:
        if source is None:
            recorder.run_here(subject)
        else:
            recorder.check_model(subject.numerics())
            run_on_cluster(source, recorder)
        return load_results(recorder.progress.folder)


def planned(model: Any, tasks: Any, faults: Choice | Sequence[Choice], settings: dict[str, Any], **counts: int) -> Plan:
    if injected(model):
        raise ValueError(
            "A campaign or a search cannot start inside inject(), since its clean runs would not be clean. "
            "Leave the block, and pass any faults to run_campaign() as faults=[...]."
        )
    chosen = Settings(**settings)
    if chosen.team:
        chosen.team.refuse_injected(model)
    designs = Designs(faults)
    return Plan(agent_model(model).module, resolve_tasks(tasks), designs, chosen, model=model, **counts)
