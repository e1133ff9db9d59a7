"""One agent on one task."""

import os
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from agentfault.display import progress_bar
from agentfault.faults.base import Fault
from agentfault.faults.inject import injected
from agentfault.records import Run
from agentfault.settings import Settings, takes_settings

if TYPE_CHECKING:
    from inspect_ai.model import Model as InspectModel

    from agentfault.engine.model import Model
    from agentfault.tasks.base import Case

_BAR = "{desc}: {n_fmt} tokens in {elapsed}"


@runtime_checkable
class StandIn(Protocol):
    """Takes a model's place with runs that were made before. It needs neither torch nor Inspect."""

    def recorded_run(self, task: Any, faults: tuple[Fault, ...], settings: dict[str, Any]) -> Run:
        """The stored run of `task` under `faults`. `settings` has only the keywords that the caller gave."""


@takes_settings
def run_agent(
    model: "Model | StandIn | InspectModel | str",
    task: Any,
    *,
    log_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Run:
    """Run `model` as an agent on one task, under the faults that `inject()` has put in force.

    A tool's exception ends the run as a crash. One from the task's set-up, solver or scorer is raised.

    Example:
        ```python
        with af.inject(model, fault):
            run = af.run_agent(model, "classroom/pay-bill", max_tokens=64)
        ```

    Args:
        model: From `load_model` or `Results.playback`. For API, tool and team faults, also any Inspect
            model or its name.
        task: A name from `list_tasks`, or an Inspect `Task` with one sample. Its tools really execute.
        log_dir: A folder for Inspect's log of the run. Without one, nothing is written.
        progress: Whether to count tokens as they come. By default, only in a notebook or a terminal.
    """
    if isinstance(model, StandIn):
        if log_dir is not None:
            raise ValueError("log_dir needs a live model, since a recorded run does not pass through Inspect.")
        return model.recorded_run(task, injected(model), settings)
    from agentfault.agents.jobs import Job, agent_model, run_jobs

    subject = agent_model(model)
    chosen = Settings(**settings)
    if chosen.team:
        chosen.team.refuse_injected(model)
    job = Job(_only_case(task), injected(model), chosen)
    folder = None if log_dir is None else os.path.expanduser(log_dir)
    if folder is not None and os.path.isfile(folder):
        raise ValueError(f"log_dir must be a folder, and {folder!r} is a file.")
    runs: list[Run] = []
    with progress_bar(progress, desc="Turn 1", bar_format=_BAR, leave=False) as bar:

        def count(turn: int, tokens: list[int]) -> None:
            bar.set_description_str(f"Turn {turn + 1}", refresh=False)
            bar.update(len(tokens))

        run_jobs(subject, [job], lambda _, run: runs.append(run), log_dir=folder, on_tokens=count)
    return runs[0]


def _only_case(task: Any) -> "Case":
    from agentfault.tasks.registry import resolve_tasks

    cases = resolve_tasks(task)
    if len(cases) != 1:
        one = f"one, such as {cases[0].name!r}" if isinstance(task, str | list | tuple) else "a Task with one sample"
        raise ValueError(
            f"run_agent() runs one task, and this names {len(cases)}. Give it {one}, or use run_campaign()."
        )
    return cases[0]
