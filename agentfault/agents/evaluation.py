"""Many episodes as one Inspect eval."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import copy, deepcopy
from tempfile import TemporaryDirectory

from inspect_ai import Epochs, SampleSource, Task, eval_async, task_with
from inspect_ai.log import EvalSample
from inspect_ai.model import GenerateConfig
from inspect_ai.model import Model as InspectModel
from inspect_ai.solver import Generate, Solver, TaskState, solver

from agentfault.agents.episode import Episode
from agentfault.agents.eval_thread import contained
from agentfault.agents.provider import Provider
from agentfault.agents.tool_calls import layered_tools
from agentfault.tasks.base import Case, Suite

OnScored = Callable[[Episode, EvalSample], None]


def runs_alone(case: Case) -> bool:
    """Whether a case's suite needs an eval to itself: a waiting sample would hold a sandbox, a clock or a place."""
    task = case.suite.task
    return any((case.sample.sandbox, task.sandbox, task.time_limit, task.working_limit, task.max_samples))


async def evaluate(
    episodes: Sequence[Episode], on_scored: OnScored, *, concurrency: int = 1, log_dir: str | None = None
) -> None:
    """Run episodes of one model and one grader, in order and `concurrency` at a time.

    Each suite is one Inspect task. Where there are several, all their samples are opened at once and wait to be
    admitted, so that the engine's batch stays full from one suite to the next.
    """
    suites: dict[Suite, list[Episode]] = {}
    for episode in episodes:
        suites.setdefault(episode.case.suite, []).append(episode)
    shared = len(suites) > 1
    waiting = deque(episodes)

    def admit(count: int) -> None:
        for _ in range(min(count, len(waiting))):
            waiting.popleft().admitted.set()

    def scored(episode: Episode, sample: EvalSample) -> None:
        if episode.agent.failure:
            raise episode.agent.failure
        on_scored(episode, sample)
        episode.scored.set()
        episode.forget()
        admit(1)

    admit(concurrency if shared else len(episodes))
    first = episodes[0]
    grader = first.agent.settings.grader
    folder = nullcontext(log_dir) if log_dir else TemporaryDirectory(prefix="agentfault-")
    with contained(logging=log_dir is not None), layered_tools(), folder as logs:
        model = InspectModel(Provider(first.agent.backend), GenerateConfig())
        await eval_async(
            [_task(suite, its_own, model, scored) for suite, its_own in suites.items()],
            model=model,
            model_roles=None if grader is None else {"grader": grader},
            metadata={"faults": [repr(fault) for fault in first.agent.faults]} if len(episodes) == 1 else None,
            max_tasks=len(suites),
            max_samples=len(episodes) if shared else min(concurrency, first.case.suite.task.max_samples or concurrency),
            max_connections=concurrency,
            epochs=Epochs(1, []),
            fail_on_error=True,
            continue_on_fail=False,
            score_on_error=False,
            debug_errors=True,
            log_dir=logs,
            log_samples=log_dir is not None,
            log_format="eval" if log_dir else "json",
            log_realtime=False,
            ctl_server=False,
        )


def _task(suite: Suite, episodes: list[Episode], model: InspectModel, on_scored: OnScored) -> Task:
    """A copy of the suite's task, with one sample an episode."""
    by_id = {f"{episode.case.name} #{number}": episode for number, episode in enumerate(episodes, 1)}
    samples = [deepcopy(episode.case.sample).model_copy(update={"id": id}) for id, episode in by_id.items()]
    ids: dict[str, str] = {}

    # Inspect needs a new id for each run of a sample, but the task's own code must see the sample's.
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        id = ids[state.uuid] = str(state.sample_id)
        own_id = by_id[id].case.sample.id
        state._sample_id = 1 if own_id is None else own_id
        return await by_id[id].solve(state, generate)

    async def cleanup(state: TaskState) -> None:
        try:
            if suite.task.cleanup:
                await suite.task.cleanup(state)
        finally:
            state._sample_id = ids.pop(state.uuid, state.sample_id)

    async def complete(sample: EvalSample) -> None:
        if sample.error is None:
            on_scored(by_id[str(sample.id)], sample)

    source = SampleSource.from_samples(samples, sample_complete=complete)
    return task_with(
        copy(suite.task),
        dataset=source,
        setup=None,
        solver=agentfault_run(solve),
        cleanup=cleanup,
        model=model,
        early_stopping=None,
    )


@solver
def agentfault_run(solve: Solver) -> Solver:
    """Names our step in a log."""
    return solve
