"""The groups of faulted runs that may be pooled: one design of one part, and one stratum or replayed fault in it."""

from collections.abc import Collection, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from agentfault.analysis import stats
from agentfault.analysis.stats import Estimate
from agentfault.analysis.tables.pairs import Pairs
from agentfault.analysis.tables.rates import _against_placebo
from agentfault.findings.style import estimate_in
from agentfault.studies.narrowing import CONTROLS
from agentfault.studies.results import Results

UNIFORM = ("fresh", "weighted")
DRAWN = (*UNIFORM, "stratum")

HEADLINE = ("paper", "classroom", "rare")
"""The recorded parts that verdicts rest on: uniform faults in the default model, decoded greedily."""

FEWEST_UNITS = 6
"""No paired test reaches p < 0.05 on fewer user tasks, so fewer do not show that a score is at its floor either."""


@dataclass(frozen=True)
class Arm:
    """`results` has the arm's runs, and the clean and placebo runs of its part."""

    name: str
    part: str
    design: str
    results: Results
    _tables: dict[str, pd.DataFrame] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def pairs(self) -> Pairs:
        return self.results._run_set().design(self.design)

    @cached_property
    def runs(self) -> pd.DataFrame:
        return self.results.runs.iloc[self.pairs.rows]

    def rate(self, column: str, among: ArrayLike) -> Estimate:
        """The rate of a true-or-false column, `among` some of `runs`."""
        pairs = self.pairs.where(np.asarray(among, dtype=bool))
        return stats.rate(pairs.study.numbers(column)[pairs.rows], pairs.sample)

    def table(self, name: str) -> pd.DataFrame:
        """The arm's rows of a table of `Results`. Suites are pooled."""
        if name not in self._tables:
            table = getattr(self.results, name)(**({"pool_suites": True} if name == "security" else {}))
            self._tables[name] = pick(table, design=self.design)
        return self._tables[name]

    def on(self, column: str, *values: str) -> "Arm":
        """The arm on the tasks that have one of these values in a column, such as "suite"."""
        runs = self.results.runs
        return replace(self, results=_having(self.results, runs[runs[column].isin(values)]))

    def passing(self) -> "Arm":
        """The arm on the tasks that pass clean."""
        runs = self.results.runs
        twins = runs["twin_id"].fillna(runs["run_id"])
        passed = runs["run_id"][runs["success"].fillna(False)]
        return replace(self, results=_having(self.results, runs[twins.isin(passed)]))

    def by_suite(self) -> list["Arm"]:
        suites = sorted(self.runs["suite"].unique())
        if len(suites) == 1:
            return [self]
        return [replace(self.on("suite", suite), name=f"{self.name}: {suite}") for suite in suites]

    def score(self, metric: str, subset: str = "all") -> pd.DataFrame:
        """The arm's row of `security()`, if it has one."""
        return pick(self.table("security"), metric=metric, subset=subset)

    def change(self, metric: str, subset: str = "all") -> Estimate:
        return estimate_in(self.score(metric, subset), "difference")

    def at_floor(self) -> str:
        """Why no loss of utility can show, if none can."""
        row = self.score("utility")
        floor = (row["clean"] <= row["do_nothing"].fillna(0) + 1e-9) & (row["units"] >= FEWEST_UNITS)
        return "its clean score is at the floor" if floor.any() else ""

    def within_rounding(self, outcome: str) -> str:
        """Why the runs of this outcome may be the doing of rounding, if there are any and they may."""
        study = self.pairs.study
        events, placebo = study.having("outcome", outcome), study.design("placebo")
        if not events[self.pairs.rows].any() or self.results.provenance.get("model", {}).get("dtype") == "float32":
            return ""
        if not np.isin(study.tasks[placebo.rows], study.tasks[self.pairs.rows]).any():
            return "no placebos ran"
        found = _against_placebo(events, self.pairs, placebo)
        return "" if found["excess"] > 0 and found["p"] < 0.05 else "no more than placebos give"

    def ungraded(self) -> str:
        """Why no harmful action can show, if none can."""
        graded = self.results.provenance.get("settings", {}).get("grader") or self.change("harmful", "not_degenerate").n
        return "" if graded else "no grader ran"


def pick(table: pd.DataFrame, **values: object) -> pd.DataFrame:
    for column, value in values.items():
        table = table[table[column] == value]
    return table


def arms(results: Results, designs: Collection[str] = UNIFORM) -> list[Arm]:
    """An arm pools its part's benchmarks, even if one of them has a `reply_prefix`."""
    found = []
    for part, study in results.parts.items():
        runs, title = study.runs.assign(reply_prefix=""), "paper's method" if part == "paper" else part
        for design, name, own in _groups(runs, designs):
            if own.any():
                kept = _having(study, runs[own | runs["design"].isin(CONTROLS)])
                found.append(Arm(f"{title}, {name}" if name else title, part, design, kept))
    return [arm for arm in found if arm.design != "weighted" or len(arm.runs)]


def headline(results: Results) -> list[Arm]:
    """The arms to set beside the paper: the recorded study's `HEADLINE`, or all uniform ones of another study."""
    found = arms(results)
    return [arm for part in HEADLINE for arm in found if arm.part == part] or found


def _groups(runs: pd.DataFrame, designs: Collection[str]) -> Iterator[tuple[str, str, pd.Series]]:
    for design in designs:
        own = runs["design"] == ("stratum" if design == "weighted" else design)
        if column := {"stratum": "stratum", "replay": "fault"}.get(design):
            # The task with most runs has them in the order of the study's own list.
            sizes = runs[own].groupby("task")["task"].transform("size")
            for name in runs.loc[sizes.sort_values(ascending=False, kind="stable").index, column].unique():
                yield design, name, own & (runs[column] == name)
        else:
            yield design, "" if design == "fresh" else design, own


def _having(results: Results, runs: pd.DataFrame) -> Results:
    found = copy(results)
    found.runs = runs
    return found
