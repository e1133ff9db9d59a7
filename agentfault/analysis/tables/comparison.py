"""Two studies side by side, on the tasks that they share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from agentfault.analysis import stats
from agentfault.analysis.stats import Estimate, Floats
from agentfault.analysis.tables import cost, rates
from agentfault.analysis.tables.pairs import DESIGNS, By, Measure, Pairs, Row, RunSet, columns_in, interval

_COLUMNS = ("measure", "paired_by", "n", "units", "this", "other", "difference", "low", "high", "p")
_SHARES = ("storm_rate", "clean_at_cap")


def compare(this: RunSet, other: RunSet, by: By) -> pd.DataFrame:
    """Designs are matched by name, or taken as they are if each study has only one."""
    studies, asked = (this, other), columns_in(by)
    keys = list(dict.fromkeys(key for study in studies for key in study.keys(by, _COLUMNS)))
    # A setting that holds throughout each study may be the very thing that is compared.
    varied = {key for key in ("reply_prefix", "feedback") for study in studies if study.runs[key].nunique() > 1}
    keys = [key for key in keys if key in {*varied, *asked} or key not in ("reply_prefix", "feedback")]
    ours, theirs = (
        {repr(key): (key, pairs.fired()) for key, pairs in s.groups(keys, by, DESIGNS[1:])} for s in studies
    )
    matched = [(key, pairs, theirs[name][1]) for name, (key, pairs) in ours.items() if name in theirs]
    if not matched and len(ours) == len(theirs) == 1 and not asked:
        matched = [(key, pairs, second) for key, pairs in ours.values() for _, second in theirs.values()]
    damage = [rates.measures(study) for study in studies]
    first, second = (own | cost.measures(s, cost.own_cap(s)) for own, s in zip(damage, studies, strict=True))
    rows = [
        key | {"measure": name} | row
        for key, *sides in matched
        for name in first
        for row in _compared(sides, (first[name], second[name]), bounded=name in (*damage[0], *_SHARES))
    ]
    if not rows:
        has = (", ".join(sorted({key["design"] for key, _ in side.values()})) or "none" for side in (ours, theirs))
        raise ValueError(
            "These studies have no faulted runs of the same design on the same task, so nothing can be paired. "
            "The designs are {} in this one, and {} in the other.".format(*has)
        )
    return pd.DataFrame(rows, columns=[*keys, *_COLUMNS])


def _compared(sides: Sequence[Pairs], measures: Sequence[Measure], *, bounded: bool) -> Iterator[Row]:
    sides = [side.where(np.isfinite(m.values[side.rows])) for side, m in zip(sides, measures, strict=True)]
    sides = _shared(sides, ["task"])
    if not len(sides[0]):
        return
    # Selections of other sites overlap in some faults, which say nothing of how the selections differ.
    paired = _shared(sides, ["task", "fault"])
    by_fault = sides[0].study.choices == sides[1].study.choices and 2 * len(paired[0]) >= min(map(len, sides))
    cells = ["task", "fault"] if by_fault else ["task"]
    sides = _balanced(paired if by_fault else sides, cells, sizes=list(map(len, sides)))
    levels = [measure.estimate(side) for side, measure in zip(sides, measures, strict=True)]
    row = {"paired_by": " and ".join(cells), "this": levels[0].value, "other": levels[1].value}
    codes = _cells(sides, cells)
    weights = np.bincount(codes[0], sides[0].weights).astype(float)
    pairs = replace(sides[0].where(np.unique(codes[0], return_index=True)[1]), weights=weights)
    row |= {"n": len(pairs), "units": pairs.sample.n_units}
    if math.isnan(levels[0].value + levels[1].value):
        yield row
        return
    parts = map(_influence, sides, measures, levels)
    a, b = (np.bincount(c, s.weights * part) / weights for c, s, part in zip(codes, sides, parts, strict=True))
    sample = pairs.sample if by_fault else stats.Sample(pairs.sample.units, weights=weights)
    if not all(math.isfinite(level.high - level.low) for level in levels):
        found = Estimate(levels[0].value - levels[1].value, -math.inf, math.inf)
    elif by_fault:
        reach = None if bounded else (float(np.abs([a, b]).max()) or 1,) * 2
        found = stats.difference((a - b).clip(-1, 1) if bounded else a - b, sample, reach=reach)
    else:
        # Over tasks, what both studies owe to the same tasks cancels. It is less than their intervals allow for.
        together = sample.correlation(a, b) * math.sqrt(sample.variance(a) * sample.variance(b))
        together *= (2 * stats.Z) ** 2 / math.prod(level.high - level.low for level in levels)
        found = stats.subtract(*levels, correlation=np.clip(together, 0, 0.9) if pairs.study.over == "tasks" else 0)
    yield row | interval(found, "difference") | {"p": stats.paired_test(a - b, sample)}


def _cells(sides: Sequence[Pairs], columns: list[str]) -> list[np.ndarray]:
    """For each side's runs, numbers that are the same where they agree in these columns."""
    both = pd.concat([side.study.runs[columns].iloc[side.rows] for side in sides], ignore_index=True)
    return np.split(both.groupby(columns, dropna=False).ngroup().to_numpy(), [len(sides[0])])


def _shared(sides: Sequence[Pairs], columns: list[str]) -> list[Pairs]:
    ours, theirs = _cells(sides, columns)
    return [sides[0].where(np.isin(ours, theirs)), sides[1].where(np.isin(theirs, ours))]


def _balanced(sides: Sequence[Pairs], columns: list[str], sizes: list[int]) -> list[Pairs]:
    """Both sides with the same weight in each cell: that of the smaller study, which lost fewer runs to pairing."""
    codes = _cells(sides, columns)
    totals = [np.bincount(c, side.weights / side.weights.sum()) for c, side in zip(codes, sides, strict=True)]
    target = np.mean([total for total, size in zip(totals, sizes, strict=True) if size == min(sizes)], axis=0)
    scales = ((target / total)[c] for c, total in zip(codes, totals, strict=True))
    return [replace(s, weights=s.weights / s.weights.sum() * scale) for s, scale in zip(sides, scales, strict=True)]


def _influence(pairs: Pairs, measure: Measure, level: Estimate) -> Floats:
    """Each run's part in the measure, as values whose weighted mean it is, even if it is a ratio."""
    values = measure.values[pairs.rows]
    if measure.per is None:
        return values
    per = measure.per[pairs.rows]
    return level.value + (values - level.value * per) / (pairs.sample.weights @ per)
