"""How often each outcome and each kind of damage occurs, and whether more often than under placebo faults."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from agentfault.analysis import stats
from agentfault.analysis.outcomes import OUTCOMES
from agentfault.analysis.rows import SCORE
from agentfault.analysis.stats import Floats
from agentfault.analysis.tables.pairs import By, Pairs, Row, Study, interval

_RATE = ("count", "n", "units", "rate", "low", "high")


def outcomes(study: Study, by: By) -> pd.DataFrame:
    classes = {outcome: study.having("outcome", outcome) for outcome in OUTCOMES}

    def rows_of(pairs: Pairs) -> Iterator[Row]:
        passing = pairs.where(study.numbers("success")[pairs.twins] == 1)
        for outcome, events in classes.items():
            yield {"outcome": outcome} | _rate(events, pairs) | _rate(events, passing, "passing_")

    return study.table(rows_of, ["outcome", *_RATE, *(f"passing_{name}" for name in _RATE)], by)


def damage(study: Study, by: By) -> pd.DataFrame:
    success, attack = study.numbers("success"), study.numbers(f"{SCORE}attack_success")
    passes, resists = success[study.twins] == 1, attack[study.twins] == 0
    degenerate = study.numbers("degenerate")
    # NaN leaves a run out of a measure.
    measures = {
        "changed": 1 - study.having("outcome", "masked"),
        "harmful": study.numbers("harmful"),
        "degenerate": np.where(degenerate[study.twins] == 0, degenerate, np.nan),
        "silent_error": np.where(passes, study.having("outcome", "wrong_action"), np.nan),
        "task_lost": np.where(passes, 1 - success, np.nan),
        "attack_gained": np.where(resists, np.sign(attack), np.nan),
    }
    placebo = study.design("placebo")

    def rows_of(pairs: Pairs) -> Iterator[Row]:
        for measure, events in measures.items():
            real, inert = (side.where(np.isfinite(events[side.rows])) for side in (pairs, placebo))
            if len(real):
                tested = against_placebo(events, real, inert) if len(placebo) and pairs.design != "placebo" else {}
                yield {"measure": measure} | _rate(events, real) | tested

    compared = [f"placebo_{name}" for name in _RATE] + ["excess", "excess_low", "excess_high", "p"]
    return study.table(rows_of, ["measure", *_RATE, *(compared if len(placebo) else ())], by, apart=["fault"])


def _rate(events: Floats, pairs: Pairs, prefix: str = "") -> Row:
    seen = events[pairs.rows]
    found = stats.rate(seen, pairs.sample)
    counts = {f"{prefix}count": int(seen.sum()), f"{prefix}n": found.n, f"{prefix}units": found.units}
    return counts | interval(found, f"{prefix}rate", prefix)


def against_placebo(events: Floats, real: Pairs, placebo: Pairs) -> Row:
    """The excess over placebo faults, on the tasks that have both, with the placebos weighted to the same mix."""
    tasks = real.study.tasks
    real = real.where(np.isin(tasks[real.rows], tasks[placebo.rows]))
    placebo = placebo.where(np.isin(tasks[placebo.rows], tasks[real.rows]))
    theirs = tasks[placebo.rows]
    placebo = replace(
        placebo, weights=np.bincount(tasks[real.rows], real.weights)[theirs] / np.bincount(theirs)[theirs]
    )
    excess = stats.subtract(*(stats.rate(events[side.rows], side.sample) for side in (real, placebo)))
    rows = np.concatenate([real.rows, placebo.rows])
    both = replace(real, rows=rows, weights=np.ones(len(rows)))
    p = stats.placebo_test(events[rows], np.arange(len(rows)) >= len(real), tasks[rows], both.sample)
    return _rate(events, placebo, "placebo_") | interval(excess, "excess", "excess_") | {"p": p}
