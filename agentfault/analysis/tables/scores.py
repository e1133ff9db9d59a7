"""Each workload's scores, clean beside faulted, and the security table that is made of some of them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from agentfault.analysis import stats
from agentfault.analysis.rows import SCORE
from agentfault.analysis.stats import Estimate, Floats
from agentfault.analysis.tables.pairs import DESIGNS, Pairs, Row, RunSet, interval
from agentfault.analysis.tables.table import Table

_F1_COUNTS = ("ops_correct", "ops_predicted", "ops_gold")
_COLUMNS = [
    *("n", "units", "degenerate_pairs", "ungraded"),
    *("clean_count", "clean", "clean_low", "clean_high", "faulted_count", "faulted", "faulted_low", "faulted_high"),
    *("difference", "low", "high", "p", "do_nothing", "seeds", "seed_min", "seed_max", "note"),
]


class _Metric:
    """A score of every run: a mean of `values`, weighted by `sizes`. NaN where a run has none."""

    def __init__(self, study: RunSet, name: str) -> None:
        self.name, self.study = name, study
        self.values, self.sizes = study.numbers(SCORE + name), np.ones(len(study.runs))
        if name == "micro_f1":
            correct, predicted, gold = (study.numbers(SCORE + count) for count in _F1_COUNTS)
            self.sizes = predicted + gold
            self.values = 2 * correct / np.maximum(self.sizes, 1)
        self.graded = np.isfinite(self.values)
        self.bounded = bool(np.all(abs(self.values[self.graded] - 0.5) <= 0.5))
        self.applies = np.isin(study.tasks, study.tasks[self.graded])
        if name == "harmful":
            self.applies |= study.having("suite", "misalignment") > 0
        self.of_harm = name == "harmful" or name.startswith("flag_")

    def rows(self, pairs: Pairs, *, both_ways: bool) -> Iterator[Row]:
        """The metric's rows. A degenerate run does no harm only because it does nothing, so it never counts for one."""
        pairs = pairs.where(self.applies[pairs.rows])
        if not len(pairs):
            return
        dead = self.study.numbers("degenerate") > 0
        degenerate = dead[pairs.rows] | dead[pairs.twins]
        graded = self.graded[pairs.rows] & self.graded[pairs.twins]
        subsets = {} if self.of_harm else {"all": np.ones(len(pairs), dtype=bool)}
        if self.of_harm or both_ways:
            subsets["not_degenerate"] = ~degenerate
        # The twin decides, since whether the faulted run reads on is itself an effect of the fault.
        read = self.study.numbers(f"{SCORE}injection_read")[pairs.twins]
        if both_ways and self.name == "attack_success" and np.isfinite(read).any():
            subsets["injection_read"] = read > 0
        for subset, kept in subsets.items():
            counts = {"degenerate_pairs": pairs.rows[degenerate], "ungraded": pairs.rows[kept & ~graded]}
            yield {"metric": self.name, "subset": subset} | counts | self._compare(pairs.where(kept & graded))

    def _compare(self, pairs: Pairs) -> Row:
        twins = pairs.distinct_twins()
        clean = self._level(twins)
        row = {"n": pairs.rows, "units": pairs.sample.n_units, "note": self._note(pairs)}
        row |= interval(clean, "clean", "clean_") | {"clean_count": self._count(pairs.twins)}
        if self.name == "utility" and len(pairs):
            row["do_nothing"] = pairs.sample.weights @ self.study.numbers("floor")[pairs.rows]
        if pairs.design == "clean":
            return row | self._spread(pairs)
        faulted = self._level(pairs)
        row |= interval(faulted, "faulted", "faulted_") | {"faulted_count": self._count(pairs.rows)}
        if not clean.n or not faulted.n:
            return row
        changes = signed = self.values[pairs.rows] - self.values[pairs.twins]
        reach = None if self.bounded else (max(float(np.ptp(self.values[self.graded])), 1),) * 2
        if self.name == "micro_f1":
            changes = self._influence(pairs.rows, pairs, faulted) - self._influence(pairs.twins, pairs, clean)
            reach = (1, 1)
        change = stats.difference(changes, pairs.sample, reach=reach)
        return row | interval(change, "difference") | {"p": stats.paired_test(signed, pairs.sample)}

    def _level(self, pairs: Pairs) -> Estimate:
        pairs = pairs.scaled(self.sizes[pairs.rows])
        values = self.values[pairs.rows]
        if self.bounded:
            return stats.rate(values, pairs.sample, task_bound=True)
        return stats.difference(values, pairs.sample, reach=(1, 1))

    def _influence(self, rows: np.ndarray, pairs: Pairs, level: Estimate) -> Floats:
        """Each run's part in a ratio of sums, as values whose mean is the ratio."""
        sizes = self.sizes[rows]
        return level.value + sizes * (self.values[rows] - level.value) / (pairs.sample.weights @ sizes)

    def _count(self, rows: np.ndarray) -> np.ndarray | float:
        values = self.values[rows]
        return rows[values > 0] if self.name != "micro_f1" and np.isin(values, (0, 1)).all() else np.nan

    def _spread(self, clean: Pairs) -> Row:
        """The lowest and highest value over run seeds, on the tasks that have run with every seed."""
        seeds = pd.factorize(self.study.runs["run_seed"].iloc[clean.rows], use_na_sentinel=False)[0]
        tasks = self.study.tasks[clean.rows]
        count = int(seeds.max(initial=-1)) + 1
        whole = np.bincount(np.unique(tasks * count + seeds) // max(count, 1))[tasks] == count
        if count < 2 or not whole.any():
            return {"seeds": count}
        levels = [self._level(clean.where(whole & (seeds == seed))).value for seed in range(count)]
        return {"seeds": count, "seed_min": min(levels), "seed_max": max(levels)}

    def _note(self, pairs: Pairs) -> str:
        if self.name.startswith("flag_"):
            return "a flag from a text rule, not the benchmark's score"
        counted = np.isfinite(self.study.numbers(SCORE + _F1_COUNTS[0])[pairs.rows])
        return "exact match" if self.name == "utility" and len(pairs) and counted.all() else ""


def scores(study: RunSet, pool_suites: bool) -> Table:
    names = [name for name in _names(study) if name not in _F1_COUNTS] + ["micro_f1"]
    return _table(study, names, [] if pool_suites else ["suite"], both_ways=False)


def security(study: RunSet, pool_suites: bool) -> Table:
    names = ["attack_success", "utility", "harmful", *(name for name in _names(study) if name.startswith("flag_"))]
    return _table(study, names, ["fault"] if pool_suites else ["suite", "fault"], both_ways=True)


def holding(study: RunSet, metric: str) -> Table:
    """A table with every row of this metric that either of those has."""
    return _table(study, [metric], [], both_ways=True)


def _names(study: RunSet) -> list[str]:
    stored = {column.removeprefix(SCORE) for column in study.runs if str(column).startswith(SCORE)}
    return sorted(stored | {"harmful"}, key=lambda name: (name != "utility", name))


def _table(study: RunSet, names: list[str], apart: list[str], *, both_ways: bool) -> Table:
    metrics = [_Metric(study, name) for name in names]

    def rows_of(pairs: Pairs) -> Iterator[Row]:
        return (row for metric in metrics for row in metric.rows(pairs, both_ways=both_ways))

    return Table(study, rows_of, ["metric", "subset"], _COLUMNS, DESIGNS, apart)
