"""`run_campaign`."""

from collections.abc import Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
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
    """Run each task clean and under many faults, and return every run of the study.

        results = run_campaign(model, "agentdojo/slack", faults=20, seed=0, out="runs/slack")
        results.outcomes()

    `faults` is a count of fresh faults a task, or a list that may hold faults to replay on each task, tuples of faults
    that act together, a count, and designs (`Stratum`, `Condition`, `sweep`, `placebo`). `seed` draws the faults, and
    each drawn one flips `n_bits` bits. `clean_runs` repeats the clean run over that many run seeds.

    With `out`, each run is on disk as it finishes, and the same call goes on where an interrupted one stopped. More
    faults or tasks extend the study. With the `address` of a running Ray cluster, its workers do the runs.
    With `guards`, twins run without them, and each task also runs guarded and clean.
    """
    subject = agent_model(model)
    if injected(model):
        raise ValueError(
            "run_campaign() cannot start inside inject(), since its clean runs would not be clean. "
            "Leave the block, and pass the faults as faults=[...]."
        )
    chosen = Settings(**settings)
    if chosen.team:
        chosen.team.refuse_injected(model)
    designs = Designs(faults)
    cases = resolve_tasks(tasks)
    plan = Plan(subject.module, cases, designs, chosen, seed=seed, n_bits=n_bits, clean_runs=clean_runs, model=model)
    with ExitStack() as stack:
        if address is not None:
            source = check_portable(subject.source, plan)
            stack.enter_context(connected(address))
        folder = Path(stack.enter_context(TemporaryDirectory()) if out is None else out).expanduser()
        with recording(folder, plan, show=progress, kept=out is not None) as recorder:
            if address is None:
                recorder.run_here(subject)
            else:
                recorder.check_model(subject.numerics())
                run_on_cluster(source, recorder)
        return load_results(folder)
