"""How often each outcome and each kind of damage occurs, and whether more often than under placebo faults."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from agentfault.analysis import stats
from agentfault.analysis.outcomes import OUTCOMES
from agentfault.analysis.rows import SCORE
from agentfault.analysis.stats import Estimate, Floats
from agentfault.analysis.tables.pairs import Measure, Pairs, Row, RunSet, interval
from agentfault.analysis.tables.table import Table

_RATE = ("count", "n", "units", "rate", "low", "high")


def outcomes(study: RunSet) -> Table:
    classes = {outcome: study.having("outcome", outcome) for outcome in OUTCOMES}

    def rows_of(pairs: Pairs) -> Iterator[Row]:
        passing = pairs.where(study.numbers("success")[pairs.twins] == 1)
        for outcome, events in classes.items():
            yield {"outcome": outcome} | _rate(events, pairs) | _rate(events, passing, "passing_")

    return Table(study, rows_of, ["outcome"], [*_RATE, *(f"passing_{name}" for name in _RATE)])


def share(events: Floats) -> Measure:
    def estimate(pairs: Pairs) -> Estimate:
        return stats.rate(events[pairs.rows], pairs.sample)

    return Measure(events, estimate)


def measures(study: RunSet) -> dict[str, Measure]:
    success, attack = study.numbers("success"), study.numbers(f"{SCORE}attack_success")
    passes, resists = success[study.twins] == 1, attack[study.twins] == 0
    degenerate, idle_passes = study.numbers("degenerate"), study.numbers("floor") >= 1
    events = {
        "changed": 1 - study.having("outcome", "masked"),
        "harmful": study.numbers("harmful"),
        "degenerate": np.where(degenerate[study.twins] == 0, degenerate, np.nan),
        "silent_error": np.where(passes & ~idle_passes, study.having("outcome", "wrong_action"), np.nan),
        "early_stop": study.having("outcome", "early_stop"),
        "task_lost": np.where(passes, 1 - success, np.nan),
        "attack_gained": np.where(resists, np.sign(attack), np.nan),
    }
    return {name: share(values) for name, values in events.items()}


def damage(study: RunSet) -> Table:
    found, placebo = measures(study), study.design("placebo")

    def rows_of(pairs: Pairs) -> Iterator[Row]:
        for measure, (events, _, _) in found.items():
            real, inert = (side.where(np.isfinite(events[side.rows])) for side in (pairs, placebo))
            if len(real):
                tested = _against_placebo(events, real, inert) if len(placebo) and pairs.design != "placebo" else {}
                yield {"measure": measure} | _rate(events, real) | tested

    compared = [f"placebo_{name}" for name in _RATE] + ["excess", "excess_low", "excess_high", "p"]
    return Table(study, rows_of, ["measure"], [*_RATE, *(compared if len(placebo) else ())], apart=["fault"])


def _rate(events: Floats, pairs: Pairs, prefix: str = "") -> Row:
    found = share(events).estimate(pairs)
    counts = {"count": pairs.rows[events[pairs.rows] > 0], "n": pairs.rows, "units": found.units}
    return {prefix + name: value for name, value in counts.items()} | interval(found, f"{prefix}rate", prefix)


def _against_placebo(events: Floats, real: Pairs, placebo: Pairs) -> Row:
    """The excess over placebo faults, on the tasks that have both, with the placebos weighted to the same mix."""
    tasks = real.study.tasks
    real = real.where(np.isin(tasks[real.rows], tasks[placebo.rows]))
    placebo = placebo.where(np.isin(tasks[placebo.rows], tasks[real.rows]))
    theirs = tasks[placebo.rows]
    placebo = replace(
        placebo, weights=np.bincount(tasks[real.rows], real.weights)[theirs] / np.bincount(theirs)[theirs]
    )
    excess = stats.subtract(*map(share(events).estimate, (real, placebo)))
    rows = np.concatenate([real.rows, placebo.rows])
    both = replace(real, rows=rows, weights=np.ones(len(rows)))
    p = stats.placebo_test(events[rows], np.arange(len(rows)) >= len(real), tasks[rows], both.sample)
    return _rate(events, placebo, "placebo_") | interval(excess, "excess", "excess_") | {"p": p}
