"""Which runs a table may put together, with what weights, and beside which twins."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from agentfault.analysis.rows import Facts
from agentfault.analysis.stats import Estimate, Floats, Sample
from agentfault.analysis.tables.reach import Choice, reached
from agentfault.errors import unknown

By = str | Sequence[str] | None
Row = dict[str, Any]
Mask = NDArray[np.bool_]

DESIGNS = ("clean", "fresh", "weighted", "stratum", "replay", "sweep", "condition", "placebo", "guarded")
"""The designs of stored runs, and "weighted": all strata together, weighted back to the uniform rate."""

OVER = ("tasks", "faults")
_SITE = ("layer", "module", "bits", "top_bit")


class RunSet:
    """The rows of a study's runs, their `facts`, and its `provenance`, which has each stratum's filters and share.

    `choices` narrowed the rows, and `weighted` names runs whose task had drawn from every stratum before that.
    `over` is what intervals speak of.
    """

    def __init__(
        self,
        runs: pd.DataFrame,
        facts: Mapping[str, Facts],
        provenance: Mapping[str, Any],
        choices: Sequence[Choice],
        weighted: Collection[str],
        over: str,
    ) -> None:
        if not isinstance(over, str) or over not in OVER:
            raise unknown("value of over", over, OVER)
        self.runs, self.choices, self.over = runs.reset_index(drop=True), choices, over
        self.facts = [facts[run_id] for run_id in self.runs["run_id"].tolist()]
        self._strata, self._n_bits = provenance.get("strata", {}), provenance.get("settings", {}).get("n_bits", 2)
        self._weighted = self.runs["run_id"].isin(weighted).to_numpy()
        self.if_fired = np.array([fact.if_fired for fact in self.facts], dtype=bool)
        self.units, self.tasks = self._codes("suite", "unit"), self._codes("task", "feedback")
        self.faults = pd.factorize(self.runs["fault"])[0]
        self.twins = pd.Index(self.runs["run_id"]).get_indexer(self.runs["twin_id"].fillna(self.runs["run_id"]))
        if np.any(self.twins < 0):
            raise ValueError("A faulted run's twin is missing from `runs`. Keep the clean rows when you filter it.")
        self._numbers: dict[str, Floats] = {}

    def _codes(self, *columns: str) -> NDArray[np.intp]:
        return self.runs.groupby(list(columns), dropna=False).ngroup().to_numpy()

    @cached_property
    def series(self) -> tuple[NDArray[np.intp], Floats]:
        """Each run's series of like draws on one task, and its length, which narrowing by site leaves unknown."""
        codes = self._codes("task", "feedback", "design", "stratum", "condition")
        whole = all(column == "suite" for column, _ in self.choices)
        return codes, np.where(whole, np.bincount(codes, self.numbers("in_rates"))[codes], np.inf)

    def numbers(self, column: str) -> Floats:
        """A column as floats, with NaN where a run has no value."""
        if column not in self._numbers:
            values = self.runs.get(column, pd.Series(np.nan, self.runs.index))
            self._numbers[column] = values.to_numpy(float, na_value=np.nan)
        return self._numbers[column]

    def having(self, column: str, value: str) -> Floats:
        """1 for the runs whose `column` holds `value`, and 0 for the others."""
        return (self.runs[column] == value).to_numpy(float, na_value=0)

    def design(self, name: str) -> "Pairs":
        if name == "weighted":
            return self._if_whole(self.weighted(), {})
        rows = np.flatnonzero(self.having("design", name) * self.numbers("in_rates"))
        return Pairs(self, name, rows, np.ones(len(rows)))

    def weighted(self) -> "Pairs":
        """A task speaks of the uniform rate only once it has drawn from strata that cover the whole pool."""
        rows = self.design("stratum").rows
        drawn = self.runs.iloc[rows]
        shares = drawn["stratum"].map({name: stratum["share"] for name, stratum in self._strata.items()})
        shares = shares.astype(float) * ~drawn.duplicated(["task", "stratum"])
        covered = np.isclose(shares.groupby(drawn["task"]).transform("sum"), 1, rtol=0, atol=1e-9)
        return Pairs(self, "weighted", rows, self.numbers("weight")[rows]).where(covered | self._weighted[rows])

    def _if_whole(self, pairs: "Pairs", group: Row) -> "Pairs":
        """The weighted pairs of one group of a table, or none if a stratum that has such faults is not among them."""
        choices = [*self.choices, *((column, [value]) for column, value in group.items() if column in _SITE)]
        needed = {group["stratum"]} if "stratum" in group else reached(self._strata, self._n_bits, choices)
        return pairs if needed <= set(self.runs["stratum"].iloc[pairs.rows]) else pairs.where(pairs.rows[:0])

    def keys(self, by: By, taken: Collection[str], apart: Collection[str] = ()) -> list[str]:
        """The columns that label rows: the design, what is never pooled, what is kept `apart`, and `by`."""
        labels = {
            "stratum": self.runs["stratum"].notna().any(),
            "condition": self.runs["condition"].notna().any(),
            "reply_prefix": (self.runs["reply_prefix"] != "").any(),
            "feedback": (self.runs["feedback"] != "tool").any(),
            "suite": "suite" in apart,
            "fault": "fault" in apart and self.having("design", "replay").any(),
        }
        for name in (asked := columns_in(by)):
            if not isinstance(name, str):
                raise TypeError(f"by takes the name of a column of `runs`, or a list of them, not {name!r:.200}.")
            if name not in self.runs:
                raise unknown("column", name, list(self.runs))
            if name in taken:
                raise ValueError(f"This table has its own column {name!r}, so it cannot be split by it.")
        return list(dict.fromkeys(["design", *(label for label, needed in labels.items() if needed), *asked]))

    def groups(self, keys: Sequence[str], by: By, designs: Iterable[str]) -> Iterator[tuple[Row, "Pairs"]]:
        """Each design's runs, split by `keys`. Only its own design is split by stratum or fault, unless `by` asks."""
        present = set(self.runs["design"].unique()) | ({"weighted"} if "stratum" in keys else set())
        for name in filter(present.__contains__, designs):
            pooled = {"design"} | ({"stratum", "fault"} - {{"replay": "fault"}.get(name, name), *columns_in(by)})
            for key, pairs in self.design(name).split([key for key in keys if key not in pooled]):
                if name != "weighted" or len(self._if_whole(pairs, key)):
                    yield {"design": name} | key, pairs


def columns_in(by: By) -> list[Any]:
    return [] if by is None else list(by) if isinstance(by, list | tuple) else [by]


@dataclass(frozen=True)
class Pairs:
    """Runs that one estimate may pool, by their places in the study. A clean run is its own twin here."""

    study: RunSet
    design: str
    rows: NDArray[np.intp]
    weights: Floats

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def twins(self) -> NDArray[np.intp]:
        return self.study.twins[self.rows]

    @cached_property
    def sample(self) -> Sample:
        study, rows = self.study, self.rows
        strata = (study.series[0][rows], study.series[1][rows]) if study.over == "faults" else None
        return Sample(study.units[rows], study.faults[rows], self.weights, strata)

    def fired(self) -> "Pairs":
        """Without the runs whose faults count only if they fire, and did not."""
        return self.where(~self.study.if_fired[self.rows] | (self.study.numbers("fired")[self.rows] > 0))

    def where(self, kept: Mask | NDArray[np.intp]) -> "Pairs":
        return replace(self, rows=self.rows[kept], weights=self.weights[kept])

    def scaled(self, sizes: Floats) -> "Pairs":
        """The pairs whose size is above 0, each weighted by it too: the sample of a ratio's denominator."""
        return replace(self, weights=self.weights * sizes).where(sizes > 0)

    def distinct_twins(self) -> "Pairs":
        """Each twin once, with the weight of all its pairs, so that a repeated twin is not taken for more evidence."""
        rows, which = np.unique(self.twins, return_inverse=True)
        return Pairs(self.study, "clean", rows, np.bincount(which, self.weights).astype(float))

    def split(self, columns: list[str]) -> Iterator[tuple[Row, "Pairs"]]:
        if not len(self):
            return
        keys = self.study.runs[columns].iloc[self.rows]
        codes = np.zeros(len(self), dtype=int)
        for column in columns:
            levels = pd.factorize(keys[column], sort=True)[0] % (len(self) + 1)  # Missing values go last.
            codes = np.unique(codes * (len(self) + 1) + levels, return_inverse=True)[1]
        values, order = keys.to_numpy(object), np.argsort(codes, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
            yield dict(zip(columns, values[places[0]], strict=True)), self.where(places)


class Measure(NamedTuple):
    """The mean of each run's `values`, or its ratio to the mean of `per`. NaN leaves a run out."""

    values: Floats
    estimate: Callable[[Pairs], Estimate]
    per: Floats | None = None


def interval(estimate: Estimate, name: str, prefix: str = "") -> Row:
    """An estimate as the columns `name`, and "low" and "high" after `prefix`."""
    return {name: estimate.value, f"{prefix}low": estimate.low, f"{prefix}high": estimate.high}
