"""Teams under faults: one run's assessment, and the tables that compare topologies on the same tasks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import pandas as pd

from agentfault.analysis import stats
from agentfault.analysis.teams import JUDGED, TEAM_OUTCOMES, TIERS, UNKNOWN, Assessment, Tier, assess
from agentfault.analysis.tracing import trace
from agentfault.display import printable
from agentfault.errors import checks_keywords, unknown
from agentfault.records import Run
from agentfault.studies.results import Results

_ESTIMATE = ["low", "high", "n", "units"]
_ADDED = ["model", "label", "level", "category", "member", "pair", "team_outcome", "sent_back"]
_TIER_COLUMNS = [f"{tier}_{part}" for tier in TIERS for part in ("acted", "repaired", "evidence", "source")]
_ALONE = "lone agent"

By = str | Sequence[str]


@checks_keywords
def assess_team(clean: Run, faulty: Run, *, judge: Any = None) -> Assessment:
    """Whether a team collapsed, degraded or recovered, and which tiers acted, each with the event that shows it.

    The result has `outcome`, `evidence`, `table()` and `tiers`, each with `acted`, `repaired`, `evidence` and `source`.

    Args:
        clean: The team's run with no fault.
        faulty: Its faulted twin.
        judge: An Inspect model or its name. It labels the tiers that events leave unknown, as "model-labelled".

    Example:
        ```python
        teams = af.load_results(recorded="teams")
        found = teams.trace(teams.runs.query("fault_name == 'hallucination'")["run_id"].iloc[0])
        af.assess_team(found.clean, found.faulty).tiers["mechanism"].evidence
        ```
    """
    trace(clean, faulty)  # Refuses runs that are not twins.
    return _judged(assess(clean, faulty), faulty, judge)


def _judged(found: Assessment, run: Run, judge: Any) -> Assessment:
    if judge is None:
        return found
    from agentfault.teams.judge import label_tier

    labels = {name: label_tier(judge, run, name) for name, tier in found.tiers.items() if tier.source == UNKNOWN}
    return replace(found, tiers=found.tiers | {name: Tier(*label, JUDGED) for name, label in labels.items() if label})


def _rate(runs: pd.DataFrame, values: Any) -> stats.Estimate:
    """A rate over `runs`, which are not independent where they share a user task or a fault."""
    return stats.rate(values, stats.Sample(runs["unit"], runs["fault"]))


class TeamComparison:
    """The teams of a study, on the `tasks` that all teams of one model pass clean.

    `runs` has their faulted runs, with the columns of `Results.runs`, and also `model`, the fault's `label`, `level`,
    `category` and `member`, `team_outcome`, and each tier. `counted` leaves out those whose fault did not fire. `clean`
    has each task's clean run, and says whether it is `shared`.
    """

    def __init__(self, results: Results, judge: Any) -> None:
        results._warn_if_unfinished()
        runs = results.runs
        runs = runs.assign(
            team=runs["team"].replace("", _ALONE),
            model=pd.Series([results.run(id).numerics["model"] for id in runs["run_id"]], runs.index, dtype="str"),
        )
        clean = runs[runs["design"] == "clean"].drop_duplicates(["model", "team", "task"])
        passes = clean["success"].fillna(False).groupby([clean["model"], clean["task"]]).transform("sum")
        self.clean = clean.assign(shared=passes == clean.groupby("model")["team"].transform("nunique"))
        self.tasks = self.clean.loc[self.clean["shared"], ["model", "task"]].drop_duplicates(ignore_index=True)
        faulted = runs[runs["twin_id"].isin(runs.loc[runs["success"].fillna(False), "run_id"])]
        faulted = faulted[faulted["fault"].notna() & faulted["in_rates"] & (faulted["design"] != "placebo")].merge(
            self.tasks
        )
        rows = [row | _columns(results, row, judge) for row in faulted.to_dict("records")]
        self.runs = pd.DataFrame(rows, columns=list(dict.fromkeys([*runs, *_ADDED, *_TIER_COLUMNS])))
        self.counted = self.runs[self.runs["fired"].astype(bool) | (self.runs["level"] == "hardware")]

    def __repr__(self) -> str:
        return printable(self.passes().to_string(index=False))

    def _repr_html_(self) -> str:
        return self.passes().to_html(index=False, border=0)

    def passes(self) -> pd.DataFrame:
        """How many tasks each team has run and passes clean, and how many of those the comparison uses."""
        counts = {"tasks": ("task", "size"), "passed": ("success", "sum"), "shared": ("shared", "sum")}
        return self.clean.groupby(["model", "team"], as_index=False).agg(**counts)

    @checks_keywords
    def robustness(self, *, by: By = "label") -> pd.DataFrame:
        """The share of tasks that still pass under a fault, of those that pass clean."""

        def rows(runs: pd.DataFrame, every: pd.DataFrame) -> Iterator[dict[str, Any]]:
            yield _row("robustness", _rate(runs, runs["success"].eq(True))) | {"not_fired": len(every) - len(runs)}

        return self._table(by, ["robustness", *_ESTIMATE, "not_fired"], rows)

    @checks_keywords
    def outcomes(self, *, by: By = "level") -> pd.DataFrame:
        """The rates of collapsed, degraded and recovered runs."""

        def rows(runs: pd.DataFrame, _: pd.DataFrame) -> Iterator[dict[str, Any]]:
            for outcome in TEAM_OUTCOMES:
                hits = runs["team_outcome"] == outcome
                yield {"team_outcome": outcome, "count": hits.sum(), **_row("rate", _rate(runs, hits))}

        return self._table(by, ["team_outcome", "count", "rate", *_ESTIMATE], rows)

    @checks_keywords
    def tiers(self, *, by: By = "level") -> pd.DataFrame:
        """In how many runs each tier acted, then repaired the fault, and the task then passed.

        `rate` is the share of runs in which it is known to have acted, so it is a lower bound where any are `unknown`.
        """

        def rows(runs: pd.DataFrame, _: pd.DataFrame) -> Iterator[dict[str, Any]]:
            for tier in TIERS:
                acted, source = runs[f"{tier}_acted"].eq(True), runs[f"{tier}_source"]
                counts = [acted, runs[f"{tier}_repaired"].eq(True), acted & runs["success"].eq(True)]
                totals = (int(count.sum()) for count in [*counts, source == UNKNOWN, source == JUDGED])
                yield {"tier": tier, **dict(zip(names, totals, strict=True)), **_row("rate", _rate(runs, acted))}

        names = ["acted", "repaired", "passed", "unknown", "model_labelled"]
        return self._table(by, ["tier", *names, "rate", *_ESTIMATE], rows)

    def paired(self, first: str, second: str) -> pd.DataFrame:
        """The runs in which the same fault fired on the same task in both teams. `second` has the suffix "_second"."""
        ours, theirs = (self.counted[self.counted["team"] == team] for team in (first, second))
        return ours.merge(theirs, on=["model", "pair"], suffixes=("", "_second"))

    def _table(
        self, by: By, columns: list[str], rows: Callable[[pd.DataFrame, pd.DataFrame], Iterator[dict[str, Any]]]
    ) -> pd.DataFrame:
        # Faults that were drawn in different ways are never pooled.
        drawn = [key for key in ("design", "stratum", "condition") if self.runs[key].nunique(dropna=False) > 1]
        repeated = "part" in self.runs and (self.runs.groupby(["model", "team"])["part"].nunique() > 1).any()
        keys = list(
            dict.fromkeys([*["part"] * bool(repeated), "model", "team", *drawn, *([by] if isinstance(by, str) else by)])
        )
        for key in keys:
            if key not in self.runs:
                raise unknown("column", key, list(self.runs))
        found = [
            dict(zip(keys, values, strict=True)) | row
            for values, every in self.runs.groupby(keys, dropna=False)
            for row in rows(every[every.index.isin(self.counted.index)], every)
        ]
        return pd.DataFrame(found, columns=[*keys, *columns])


@checks_keywords
def compare_teams(results: Results, *, judge: Any = None) -> TeamComparison:
    """Robustness, outcomes and tiers of each team in a study, or in a folder of studies.

    The result has the tables `passes()`, `robustness()`, `outcomes()` and `tiers()`, of which the last three take `by`,
    and `paired(first, second)`. They use the `tasks` that every team passes clean, and the faults that fired: the rows
    `counted` of its `runs`.

    Args:
        results: A study with a team, or several as parts.
        judge: As for `assess_team()`.

    Example:
        ```python
        af.compare_teams(af.load_results(recorded="teams")).robustness()
        ```
    """
    if not isinstance(results, Results):
        raise TypeError(f"results must come from run_campaign() or load_results(), not be a {type(results).__name__}.")
    return TeamComparison(results, judge)


def _row(name: str, found: stats.Estimate) -> dict[str, Any]:
    return {name: found.value, **asdict(found)}


def _columns(results: Results, row: dict[str, Any], judge: Any) -> dict[str, Any]:
    run, twin = results.run(row["run_id"]), results.run(row["twin_id"])
    critiques = [sum(act.by == "critic" for act in each.interventions) for each in (twin, run)]
    found = _judged(assess(twin, run), run, judge if run.fired else None)
    hit = [firing.agent for firing in run.firings] + [fault.agent for fault in run.faults if fault.agent]
    return {
        "label": next((name for name in (row["condition"], row["stratum"]) if pd.notna(name)), None) or _label(run),
        "level": " and ".join(sorted({fault.level for fault in run.faults})),
        "category": " and ".join(sorted({getattr(fault, "category", fault.level) for fault in run.faults})),
        "member": ", ".join(dict.fromkeys(hit)) or ("all" if run.fired else "none"),
        "pair": row["run_id"].removeprefix(f"{row['part']}:" if "part" in row else ""),
        "team_outcome": found.outcome,
        "sent_back": critiques[1] > critiques[0],
        **{f"{name}_{part}": value for name, tier in found.tiers.items() for part, value in vars(tier).items()},
    }


def _label(run: Run) -> str:
    """A fault's name and its aim. A hardware fault has its kind for a name, whatever its site."""
    labels = []
    for fault in run.faults:
        name = getattr(fault, "name", None)
        given = {k: v for k, v in fault.arguments().items() if k == "agent" or (name and k != "name")}
        labels.append(", ".join([name or type(fault).__name__, *(f"{key}={value}" for key, value in given.items())]))
    return " with ".join(labels)
