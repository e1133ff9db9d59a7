"""Doing a study's runs on one model, in the order that suits the engine's cache."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from agentfault.agents.hosted_model import HostedModel
from agentfault.agents.jobs import CHUNK, Job, run_jobs
from agentfault.campaigns.plan import Draw
from agentfault.engine.model import Model
from agentfault.records import Run, common_length
from agentfault.settings import Settings
from agentfault.tasks.base import Case

MAX_GROUP_RUNS = CHUNK // 4
"""A group takes no more tasks once it has this many runs. A wave is one eval of a few groups, so memory stays flat."""

CACHE_FILL = 0.7
"""How much of the engine's clean cache one group of tasks may take. The rest is for the start of the next group."""

_FIRST_GUESS_TOKENS = 1_800


@dataclass(frozen=True)
class Work:
    """A task's clean twin, and then these runs. `offset` adds to the run seed, and `reply_prefix` is the task's."""

    task: str
    draws: tuple[Draw, ...]
    reply_prefix: str | None = None
    offset: int = 0


@dataclass(frozen=True)
class Finished:
    """`draw` is None if `run` is the twin itself."""

    draw: Draw | None
    run: Run
    twin: Run
    offset: int


def run_locally(
    model: Model | HostedModel,
    cases: Mapping[str, Case],
    settings: Settings,
    work: Iterable[Work],
    keep: Callable[[Finished], None],
) -> None:
    """Run `work` group by group: the twins of as many tasks as the engine's cache holds, and then their other runs.

    A twin is run even if it is stored, since the engine's shortcuts start from a clean run that it has just seen.
    Groups follow one another within a wave, so that a long storm shares its passes with later runs. A wave ends with
    twins, whose lengths size later groups of their kind. The batch drains only there: at a new kind of task, and about
    every `CHUNK` runs.
    """
    waiting = iter(work)
    ready: list[tuple[Work, Run]] = []
    measured: dict[tuple[str, str], float] = {}
    capacity = sys.maxsize if isinstance(model, HostedModel) else max(1, model.engine.setup.runner.clean_capacity)

    def kind(item: Work) -> tuple[str, str]:
        return cases[item.task].info.suite, cases[item.task].info.group

    while True:
        groups, runs = [], sum(len(item.draws) for item, _ in ready)
        while group := _take(waiting, lambda item: measured.get(kind(item), _FIRST_GUESS_TOKENS) / capacity):
            groups.append(group)
            runs += sum(1 + len(item.draws) for item in group)
            if runs >= CHUNK or any(kind(item) not in measured for item in group):
                break
        else:
            groups.append([])
        if not runs:
            return
        ready = _Wave(cases, settings, keep).run(model, ready, groups)
        for seen in {kind(item) for item, _ in ready}:
            twins = [twin for item, twin in ready if kind(item) == seen]
            texts = ((*turn.prompt_ids, *turn.token_ids) for twin in twins for turn in twin.turns)
            measured[seen] = distinct_tokens(texts) / len(twins)


def distinct_tokens(texts: Iterable[tuple[int, ...]]) -> int:
    """How many tokens the cache holds for these texts, since it keeps a common prefix once."""
    return sum(len(text) - common_length(before, text) for before, text in pairwise([(), *sorted(texts)]))


def _take(waiting: Iterable[Work], share: Callable[[Work], float]) -> list[Work]:
    """Tasks until another like the last would not fit. `share` is how much of the clean cache one takes."""
    group, runs, filled = [], 0, 0.0
    for item in waiting:
        group.append(item)
        runs, filled = runs + 1 + len(item.draws), filled + share(item)
        if filled + share(item) > CACHE_FILL or runs >= MAX_GROUP_RUNS:
            break
    return group


class _Wave:
    """The runs that share one eval."""

    def __init__(self, cases: Mapping[str, Case], settings: Settings, keep: Callable[[Finished], None]) -> None:
        self._cases, self._settings, self._keep = cases, settings, keep
        self._twins: dict[Job, Run] = {}
        self._draws: dict[Job, Draw] = {}

    def run(
        self, model: Model | HostedModel, ready: list[tuple[Work, Run]], groups: list[list[Work]]
    ) -> list[tuple[Work, Run]]:
        """The draws of `ready` and of all groups but the last, whose twins are returned."""
        pairs = [(item, self._twin_job(item)) for item, _ in ready]
        self._twins = {job: twin for (_, job), (_, twin) in zip(pairs, ready, strict=True)}
        jobs: list[Job] = []
        for group in groups:
            jobs += self._draw_jobs(pairs)
            pairs = [(item, self._twin_job(item)) for item in group]
            jobs += [job for _, job in pairs]
        run_jobs(model, jobs, self._finished)
        return [(item, self._twins[job]) for item, job in pairs]

    def _twin_job(self, item: Work) -> Job:
        prefix = self._settings.reply_prefix if item.reply_prefix is None else item.reply_prefix
        seed = self._settings.run_seed + item.offset
        return Job(self._cases[item.task], (), replace(self._settings, reply_prefix=prefix, run_seed=seed, guards=()))

    def _draw_jobs(self, pairs: list[tuple[Work, Job]]) -> Iterator[Job]:
        # The tasks of one replayed fault share a prefix, so they go together.
        draws = ((draw, twin) for item, twin in pairs for draw in item.draws)
        for draw, twin in sorted(draws, key=lambda pair: pair[0].number if pair[0].design == "replay" else math.inf):
            job = Job(twin.case, draw.faults, replace(twin.settings, guards=self._settings.guards), twin)
            self._draws[job] = draw
            yield job

    def _finished(self, job: Job, run: Run) -> None:
        twin = self._twins[job.after] if job.after else self._twins.setdefault(job, run)
        self._keep(Finished(self._draws.get(job), run, twin, job.settings.run_seed - self._settings.run_seed))
