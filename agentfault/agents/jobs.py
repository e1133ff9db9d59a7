"""Runs jobs through Inspect, from any thread."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, groupby, islice
from threading import Event
from typing import TYPE_CHECKING

from inspect_ai.log import EvalSample

from agentfault.agents import eval_thread as host
from agentfault.agents.agent import Agent, Source
from agentfault.agents.episode import Episode
from agentfault.agents.evaluation import evaluate, runs_alone
from agentfault.agents.hosted_model import HostedModel
from agentfault.agents.local_model import Backend, OnTokens
from agentfault.agents.provider import CONCURRENCY
from agentfault.errors import whole_number
from agentfault.faults.base import Fault
from agentfault.faults.hosted import refuse_hardware
from agentfault.faults.resolving import resolve
from agentfault.faults.showing import describe
from agentfault.records import Run
from agentfault.settings import Settings
from agentfault.tasks.base import Case

if TYPE_CHECKING:
    from agentfault.engine.model import Model

CHUNK = 1024
"""The most jobs in one eval. Inspect's memory grows until an eval ends, and the engine's batch drains when it does."""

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
            from agentfault.guards import check_guards

            check_guards(guards, module)
        if not isinstance(model, HostedModel):
            model.engine.check(chain.from_iterable(faults))
        changes = [describe(module, resolved) if module else () for resolved in faults]

        async def work(post: host.Post) -> None:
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

        host.run(work, stop)

    for chunk in _chunks(jobs):
        run_chunk(chunk)


def backend_of(model: "Model | HostedModel") -> Source:
    if isinstance(model, HostedModel):
        return model
    return Backend(model.name, model.chat, model.engine.submit, model.module)


def _chunks(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    """Consecutive jobs that can share an eval."""

    def kind(job: Job) -> object:
        # A sample's clock would run while it waits for its twin.
        return job.settings.grader, runs_alone(job.case) and (job.case.suite, job.after is None)

    for _, alike in groupby(jobs, kind):
        while chunk := list(islice(alike, CHUNK)):
            yield chunk
