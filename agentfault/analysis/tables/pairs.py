"""Which runs a table may put together, with what weights, and beside which twins."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from agentfault.analysis.stats import Estimate, Floats, Sample
from agentfault.analysis.tables.reach import Choice, reached
from agentfault.errors import unknown

By = str | Sequence[str] | None
Row = dict[str, Any]
Mask = NDArray[np.bool_]

DESIGNS = ("clean", "fresh", "weighted", "stratum", "replay", "sweep", "condition", "placebo", "guarded")
"""The designs of stored runs, and "weighted": all strata together, weighted back to the uniform rate."""

_SITE = ("layer", "module", "bits", "top_bit")


class Study:
    """The rows of a study's runs, and its `provenance`, which has each stratum's filters and share of uniform draws.

    `choices` narrowed the rows, and `weighted` names runs whose task had drawn from every stratum before that.
    `if_fired` names those that count only if a fault fired.
    """

    def __init__(
        self,
        runs: pd.DataFrame,
        provenance: Mapping[str, Any],
        choices: Sequence[Choice],
        weighted: Collection[str],
        if_fired: Collection[str],
    ) -> None:
        self.runs, self._choices = runs.reset_index(drop=True), choices
        self._strata, self._n_bits = provenance.get("strata", {}), provenance.get("settings", {}).get("n_bits", 2)
        self._weighted, self._if_fired = (self.runs["run_id"].isin(ids).to_numpy() for ids in (weighted, if_fired))
        self.units = self.runs.groupby(["suite", "unit"]).ngroup().to_numpy()
        self.tasks = pd.factorize(self.runs["task"])[0]
        self.faults = pd.factorize(self.runs["fault"])[0]
        self.twins = pd.Index(self.runs["run_id"]).get_indexer(self.runs["twin_id"].fillna(self.runs["run_id"]))
        if np.any(self.twins < 0):
            raise ValueError("A faulted run's twin is missing from `runs`. Keep the clean rows when you filter it.")
        self._numbers: dict[str, Floats] = {}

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
        choices = [*self._choices, *((column, [value]) for column, value in group.items() if column in _SITE)]
        needed = {group["stratum"]} if "stratum" in group else reached(self._strata, self._n_bits, choices)
        return pairs if needed <= set(self.runs["stratum"].iloc[pairs.rows]) else pairs.where(pairs.rows[:0])

    def table(
        self,
        rows_of: Callable[["Pairs"], Iterable[Row]],
        columns: Sequence[str],
        by: By,
        *,
        clean: bool = False,
        apart: Sequence[str] = (),
    ) -> pd.DataFrame:
        """The rows of each design, split by `by`. `apart` may ask to keep each "suite" or replayed "fault" apart."""
        asked = self._checked(by, columns)
        labels = {
            "stratum": self.runs["stratum"].notna().any(),
            "condition": self.runs["condition"].notna().any(),
            "reply_prefix": (self.runs["reply_prefix"] != "").any(),
            "feedback": self.runs["feedback"].nunique() > 1,
            "suite": "suite" in apart,
            "fault": "fault" in apart and self.having("design", "replay").any(),
        }
        keys = list(dict.fromkeys(["design", *(label for label, needed in labels.items() if needed), *asked]))
        idle = self._if_fired & (self.numbers("fired") == 0)
        found = []
        present = set(self.runs["design"].unique()) | ({"weighted"} if labels["stratum"] else set())
        for name in (name for name in (DESIGNS if clean else DESIGNS[1:]) if name in present):
            pooled = {"design"} | ({"stratum", "fault"} - {{"replay": "fault"}.get(name, name)} - set(asked))
            for key, pairs in self.design(name).split([key for key in keys if key not in pooled]):
                if name == "weighted" and not len(self._if_whole(pairs, key)):
                    continue
                fired = pairs.where(~idle[pairs.rows])
                rows = list(rows_of(fired)) or ([] if len(fired) else [{"n": 0, "units": 0}])
                found += [{"design": name} | key | row | {"not_fired": len(pairs) - len(fired)} for row in rows]
        frame = pd.DataFrame(found, columns=[*keys, *columns, *(["not_fired"] if self._if_fired.any() else [])])
        return frame.astype({key: "Int64" for key in keys if self.runs[key].dtype == "Int64"})

    def _checked(self, by: By, taken: Sequence[str]) -> list[str]:
        names: list[Any] = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"by takes the name of a column of `runs`, or a list of them, not {name!r:.200}.")
            if name not in self.runs:
                raise unknown("column", name, list(self.runs))
            if name in taken:
                raise ValueError(f"This table has its own column {name!r}, so it cannot be split by it.")
        return names


@dataclass(frozen=True)
class Pairs:
    """Runs that one estimate may pool, by their places in the study. A clean run is its own twin here."""

    study: Study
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
        return Sample(self.study.units[self.rows], self.study.faults[self.rows], self.weights)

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


def stack(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The same table of several parts as one. A part may lack columns that another has."""
    columns = ["part"]
    for table in tables.values():
        for before, column in pairwise(["part", *table]):
            if column not in columns:
                columns.insert(columns.index(before) + 1, column)
    filled = [table.assign(part=part) for part, table in tables.items() if len(table)]
    stacked = pd.concat(filled, ignore_index=True).reindex(columns=columns) if filled else pd.DataFrame(columns=columns)
    return stacked.fillna({"reply_prefix": "", "not_fired": 0}).astype(
        {"not_fired": int} if "not_fired" in columns else {}
    )


def interval(estimate: Estimate, name: str, prefix: str = "") -> Row:
    """An estimate as the columns `name`, and "low" and "high" after `prefix`."""
    return {name: estimate.value, f"{prefix}low": estimate.low, f"{prefix}high": estimate.high}
