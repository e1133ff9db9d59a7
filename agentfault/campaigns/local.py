"""Doing a study's runs on one model, in the order that suits the engine's cache."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from agentfault.agents.runner import CHUNK, Job, run_jobs
from agentfault.agents.settings import Settings
from agentfault.campaigns.plan import Draw
from agentfault.engine.cache import common_length
from agentfault.engine.model import Model
from agentfault.records import Run
from agentfault.tasks.base import Case

MAX_WAVE_RUNS = CHUNK // 2
"""A group of tasks is closed once it has this many runs, so a wave fits into one eval and memory stays flat."""

CACHE_FILL = 0.7
"""How much of the engine's clean cache one group of tasks may take. The rest is for the start of the next group."""

_FIRST_GUESS_TOKENS = 1_800


@dataclass(frozen=True)
class Work:
    """A task's clean twin, and then these runs."""

    task: str
    draws: tuple[Draw, ...]


@dataclass(frozen=True)
class Finished:
    """`draw` is None if `run` is the twin itself."""

    draw: Draw | None
    run: Run
    twin: Run


def run_locally(
    model: Model, cases: Mapping[str, Case], settings: Settings, work: Iterable[Work], keep: Callable[[Finished], None]
) -> None:
    """Run `work` in waves: the faulted runs of one group of tasks, and behind them the twins of the next group.

    A twin is run even if it is stored, since the engine's shortcuts start from a clean run that it has just seen.
    """
    waiting = iter(work)
    ready: list[tuple[Work, Run]] = []
    tokens = _FIRST_GUESS_TOKENS
    while True:
        group = _take(waiting, max(1, int(CACHE_FILL * model.engine.setup.runner.clean_capacity / tokens)))
        if not group and not any(item.draws for item, _ in ready):
            return
        ready = _wave(model, cases, settings, ready, group, keep)
        if ready:
            tokens = max(1, _distinct_tokens([twin for _, twin in ready]) // len(ready))


def _distinct_tokens(runs: list[Run]) -> int:
    """How many tokens the cache holds for these runs, which keeps a common prefix once."""
    texts = sorted((*turn.prompt_ids, *turn.token_ids) for run in runs for turn in run.turns)
    return sum(len(text) - common_length(before, text) for before, text in pairwise([(), *texts]))


def _take(waiting: Iterable[Work], tasks: int) -> list[Work]:
    group, runs = [], 0
    for item in waiting:
        group.append(item)
        runs += 1 + len(item.draws)
        if len(group) >= tasks or runs >= MAX_WAVE_RUNS:
            break
    return group


def _wave(
    model: Model,
    cases: Mapping[str, Case],
    settings: Settings,
    ready: list[tuple[Work, Run]],
    group: list[Work],
    keep: Callable[[Finished], None],
) -> list[tuple[Work, Run]]:
    def order(pair: tuple[Draw, Run]) -> tuple[int, int]:
        # The tasks of one replayed fault share a prefix, so they go together. Other seeds would evict the twins.
        draw = pair[0]
        return (0, draw.number) if draw.design == "replay" else (1 + (draw.design == "clean"), 0)

    jobs: list[Job] = []
    roles: dict[int, tuple[Draw, Run] | int] = {}
    for draw, twin in sorted(((draw, twin) for item, twin in ready for draw in item.draws), key=order):
        own = settings if draw.faults else replace(settings, run_seed=settings.run_seed + draw.number)
        jobs.append(Job(cases[twin.task], draw.faults, own))
        roles[id(jobs[-1])] = draw, twin
    for place, item in enumerate(group):
        jobs.append(Job(cases[item.task], (), settings))
        roles[id(jobs[-1])] = place

    twins: dict[int, Run] = {}

    def on_run(job: Job, run: Run) -> None:
        role = roles[id(job)]
        if isinstance(role, int):
            twins[role] = run
            keep(Finished(None, run, run))
        else:
            keep(Finished(role[0], run, role[1]))

    run_jobs(model, jobs, on_run)
    return [(item, twins[place]) for place, item in enumerate(group)]
