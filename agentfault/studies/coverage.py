"""Which of a study's planned runs are there, and which of those a rate may use.

A plan gives each task the length of each series of runs. A series is named by the middle of its run ids, such as
"fresh", "stratum:top" or "replay:3fa2…".
"""

from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

Plans = dict[str, dict[str, int]]
Place = tuple[str, str, int]
"""A task, a series, and the run's number in it."""


def place_of(run_id: str, task: str, design: str, draw: int) -> Place | None:
    """None for a run that no plan foresees."""
    series = run_id.removeprefix(f"{task}:")
    if series == run_id or design == "search":
        return None
    if design in ("replay", "guarded"):
        return task, series, 0
    return task, "clean" if design == "clean" else series.removesuffix(f":{draw}"), draw


def joined(planned: Iterable[Mapping[str, Any]], places: Iterable[Place] = ()) -> Plans:
    """All that any of these stored plans asks for, and enough to hold the runs of series that none of them names."""
    plans: Plans = {}
    asked = [(task, series, n) for plan in planned for task in plan["tasks"] for series, n in plan["runs"].items()]
    named = {(task, series) for task, series, _ in asked}
    others = [(task, series, number + 1) for task, series, number in places if (task, series) not in named]
    for task, series, n in (*asked, *others):
        lengths = plans.setdefault(task, {})
        lengths[series] = max(n, lengths.get(series, 0))
    return plans


def replanned(asked: Mapping[str, Any], old: Plans, places: set[Place]) -> Plans:
    """The plan after a call. A series that the call would leave unfinished is cut to the length that it asks for.

    A call that asks for nothing new also gives up the other unfinished series of its tasks, and the tasks that have
    not begun. Its own order comes first, and so decides which runs follow a missing one.
    """
    plans, begun = joined([asked]), {task for task, _, _ in places}
    repeat = all(n <= old.get(task, {}).get(series, 0) for task in plans for series, n in plans[task].items())
    given_up = {*plans, *(old.keys() - begun)} if repeat else set()
    for task, lengths in old.items():
        for series, length in lengths.items():
            new = plans.setdefault(task, {})
            if all((task, series, number) in places for number in range(new.get(series, 0), length)):
                new[series] = max(length, new.get(series, 0))
            else:
                new.setdefault(series, 0 if task in given_up else length)
    return plans


def as_stored(plans: Plans) -> list[dict[str, Any]]:
    """Tasks with the same runs share an item."""
    alike: dict[tuple[tuple[str, int], ...], list[str]] = {}
    for task, lengths in plans.items():
        alike.setdefault(tuple(lengths.items()), []).append(task)
    return [{"tasks": tasks, "runs": dict(lengths)} for lengths, tasks in alike.items()]


def after_a_gap(plans: Plans, places: set[Place]) -> set[Place]:
    """The runs that follow a missing one of their task and design. They are there because they were quick.

    Replays go in the order of the plan, and so do the cells of a sweep, all first draws before any second.
    """
    order: dict[tuple[str, str], tuple[tuple[str, str], int]] = {}
    gaps: dict[tuple[str, str], tuple[int, int]] = {}
    for task, lengths in plans.items():
        for rank, (series, length) in enumerate(lengths.items()):
            design = series.partition(":")[0]
            pooled = task, design if design in ("replay", "sweep") else series
            order[task, series] = pooled, rank
            if (gap := next(n for n in count() if (task, series, n) not in places)) < length:
                gaps[pooled] = min(gaps.get(pooled, (gap, rank)), (gap, rank))
    placed = ((place, *order[place[:2]]) for place in places)
    return {place for place, pooled, rank in placed if pooled in gaps and (place[2], rank) > gaps[pooled]}
