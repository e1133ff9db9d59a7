"""Runs jobs from any thread, many of them as one Inspect eval."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, groupby, islice
from tempfile import TemporaryDirectory
from threading import Event
from typing import TYPE_CHECKING, Any

from inspect_ai import Epochs, SampleSource, Task, eval_async, task_with
from inspect_ai.log import EvalSample
from inspect_ai.model import GenerateConfig
from inspect_ai.model import Model as InspectModel
from inspect_ai.solver import Generate, Solver, TaskState, solver

from agentfault.agents import eval_thread
from agentfault.agents.agent import Agent
from agentfault.agents.episode import Episode
from agentfault.agents.hosted_model import HostedModel
from agentfault.agents.local_model import Backend, OnTokens
from agentfault.agents.provider import CONCURRENCY, Provider, use_tool
from agentfault.errors import whole_number
from agentfault.faults.base import Fault, refuse_hardware
from agentfault.faults.resolving import resolve
from agentfault.faults.showing import describe
from agentfault.inspect_adapter import around_tools, contained, set_sample_id
from agentfault.records import Run
from agentfault.settings import Settings, hosted_name
from agentfault.tasks.base import Case, Suite

if TYPE_CHECKING:
    from agentfault.engine.model import Model

CHUNK = 1024
"""The most jobs in one eval. Inspect's memory grows until an eval ends, and the engine's batch drains when it does."""

OnScored = Callable[[Episode, EvalSample], None]

_start_order = count()


@dataclass(frozen=True, eq=False)
class Job:
    """One run to make: `case` under exactly `faults`, whatever is injected. It waits for the earlier job `after`."""

    case: Case
    faults: tuple[Fault, ...]
    settings: Settings
    after: "Job | None" = None


def run_jobs(
    model: "Model | HostedModel",
    jobs: Iterable[Job],
    on_run: Callable[[Job, Run], None],
    *,
    concurrency: int = CONCURRENCY,
    log_dir: str | None = None,
    on_tokens: OnTokens | None = None,
    stop: Event | None = None,
) -> None:
    """Start `jobs` in order, `concurrency` at a time, and call `on_run` as each one finishes.

    `on_tokens` is told the turn and the new tokens as they are written. Both are called in this thread.
    An exception in either, an interrupt, or an error in any run cancels the rest and is raised. Setting `stop` cancels
    them from another thread.
    """
    concurrency = whole_number("concurrency", concurrency, 1)
    numerics = model.numerics()
    backend, module = backend_of(model), model.module

    def run_chunk(chunk: list[Job]) -> None:
        faults = [resolve(module, job.faults) if module else refuse_hardware(model.name, job.faults) for job in chunk]
        for guards in {id(job.settings.guards): job.settings.guards for job in chunk if job.settings.guards}.values():
            guards.check(module)
        if not isinstance(model, HostedModel):
            model.engine.check(chain.from_iterable(faults))
        changes = [describe(module, resolved) if module else () for resolved in faults]

        async def work(post: eval_thread.Post) -> None:
            tell = on_tokens and (lambda turn, tokens: post(partial(on_tokens, turn, tokens)))
            places = {}
            episodes: dict[Job | None, Episode] = {}
            for place, job in enumerate(chunk):
                agent = Agent(backend, job.case.name, job.settings, faults[place], next(_start_order), tell)
                episodes[job] = Episode(job.case, agent, episodes.get(job.after))
                places[episodes[job]] = place

            def on_scored(episode: Episode, sample: EvalSample) -> None:
                place = places[episode]
                post(partial(on_run, chunk[place], episode.record(sample, dict(numerics), changes[place])))

            together = 1 if chunk[0].settings.timed else concurrency
            await evaluate(list(places), on_scored, concurrency=together, log_dir=log_dir)

        eval_thread.run(work, stop)

    for chunk in _chunks(jobs):
        run_chunk(chunk)


def agent_model(model: Any) -> "Model | HostedModel":
    """What `run_agent` and `run_campaign` take: a model from `load_model`, or an Inspect model or its name."""
    if hosted_name(model) is not None:
        return HostedModel(model)
    from agentfault.engine.model import Model

    if not isinstance(model, Model | HostedModel):
        raise TypeError(
            f"model must come from load_model(), or be an Inspect model or its name, not a {type(model).__name__}."
        )
    return model


def backend_of(model: "Model | HostedModel") -> Backend | HostedModel:
    if isinstance(model, HostedModel):
        return model
    return Backend(model.name, model.chat, model.engine.submit, model.module)


def _chunks(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    """Consecutive jobs that can share an eval."""

    def kind(job: Job) -> object:
        # A sample's clock would run while it waits for its twin.
        return job.settings.grader, _runs_alone(job.case) and (job.case.suite, job.after is None)

    for _, alike in groupby(jobs, kind):
        while chunk := list(islice(alike, CHUNK)):
            yield chunk


def _runs_alone(case: Case) -> bool:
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
    with contained(logging=log_dir is not None), around_tools(use_tool), folder as logs:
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
        set_sample_id(state, 1 if own_id is None else own_id)
        return await by_id[id].solve(state, generate)

    async def cleanup(state: TaskState) -> None:
        try:
            if suite.task.cleanup:
                await suite.task.cleanup(state)
        finally:
            set_sample_id(state, ids.pop(state.uuid, state.sample_id))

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
