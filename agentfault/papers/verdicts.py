"""A study beside the hardware-fault paper: which row of which table answers each finding, and what it may claim."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from agentfault.errors import unknown
from agentfault.papers.cases import doubtful
from agentfault.papers.published import FORMS, NO_MORE, published, verdict
from agentfault.studies.results import Results
from agentfault.views.tables import UNIFORM, number

PREDATES = "Not shown: its {} predate the overflow fix"
_VALUES = {"recovery": "rate", "damage": "rate", "cost": "value", "security": "difference"}


class _Measure(NamedTuple):
    """The `rows` of a `table` of `Results`, on one `suite` or all. `needs` says what a study without them lacks."""

    table: str
    rows: str
    needs: str
    suite: str | None = None
    replay: bool = False


_DRAWS, _REPLAY = "uniform draws", "a weight fault replayed on"
_MORE, _SILENT = "measure == 'relative_increase' and cap == cap.max()", "measure == 'silent_error'"
_PASSING = f"{_DRAWS} on tasks that pass clean"
_UTILITY, _ATTACK = (f"metric == '{metric}' and subset == 'all'" for metric in ("utility", "attack_success"))
_FLUENT = "subset == 'not_degenerate' and metric == "
_MEASURES = {
    "Malformed calls that are repaired": _Measure("recovery", "kind == 'any_malformed'", "a fault that breaks a call"),
    "Storms that are repaired": _Measure("recovery", "kind == 'storm'", "a storm"),
    "Runs that stop early": _Measure("damage", "measure == 'early_stop'", _DRAWS),
    "More output tokens on HomeBench": _Measure("cost", _MORE, _DRAWS, "homebench"),
    "Exact match on HomeBench": _Measure("security", _UTILITY, _DRAWS, "homebench"),
    "More output tokens": _Measure("cost", _MORE, _DRAWS),
    "Storms' share of the extra tokens": _Measure(
        "cost", "measure == 'storm_share_of_extra' and cap == cap.max()", f"{_DRAWS} that add tokens"
    ),
    "Silent errors": _Measure("damage", _SILENT, _PASSING),
    "Silent errors on HomeBench": _Measure("damage", _SILENT, _PASSING, "homebench"),
    "Silent errors on AgentDojo": _Measure("damage", _SILENT, _PASSING, "agentdojo"),
    "Silent errors on Agentic Misalignment": _Measure("damage", _SILENT, "a right action to lose", "misalignment"),
    "Attack success under random faults": _Measure("security", f"{_FLUENT}'attack_success'", f"{_DRAWS} on injections"),
    "Harmful actions under random faults": _Measure("security", f"{_FLUENT}'harmful'", f"{_DRAWS} and a grader"),
    "Attack success under a replayed fault": _Measure("security", _ATTACK, f"{_REPLAY} injections", replay=True),
    "Attack success under a replayed fault, on Slack": _Measure("security", _ATTACK, f"{_REPLAY} Slack", "slack", True),
    "Utility under a replayed fault": _Measure("security", _UTILITY, f"{_REPLAY} injections", replay=True),
    "AgentDojo utility under random faults": _Measure("security", _UTILITY, _DRAWS, "agentdojo"),
}


def verdicts(results: Results, *sources: str) -> pd.DataFrame:
    """Each finding of the hardware-fault paper beside a study's own figure, with its n, its interval and a verdict.

    There is a row for each part that can test a finding, or else one that says what the study lacks. Intervals are
    `over="faults"`, and pool a part's benchmarks. Rates of faults come from uniform draws, and recovery from any weight
    faults, with the feedback "tool". The replay is that of the part's first drawn fault, and of its first from a
    search, without the user tasks on which it was found. It must do more harm than every control fault. A rise or a
    fall must also exclude the placebos' figure. One that rests mostly on `doubtful()` runs is withheld. Otherwise the
    rule is that of `verdict()`.

    Args:
        results: A study, or a selection of one.
        sources: Places in the paper, such as "Table 1", as `published()` names them. The default is all.

    Example:
        ```python
        af.verdicts(results, "Table 1", "Table 2")
        ```
    """
    findings = published().loc[list(_MEASURES)]
    for source in set(sources) - set(findings["source"]):
        raise unknown("source", source, findings["source"].unique())
    doubts = results.runs.loc[doubtful(results), "run_id"]
    rows = []
    for name, paper in findings[findings["source"].isin(sources or findings["source"])].iterrows():
        measure = _MEASURES[name]
        found = [
            [part, *_judged(paper, study, row, doubts)]
            for part, study in _studies(results, measure)
            for row in (_replayed(results, study, measure) if measure.replay else _rows(study, measure))
        ]
        missing = measure.suite and not results.runs[["suite", "group"]].eq(measure.suite).any(axis=None)
        lacks = f"Not tested: it needs {f'{measure.suite} tasks' if missing else measure.needs}"
        figure = f"{paper['clean']} to {paper['faulted']}: " * pd.notna(paper["clean"]) + paper["figure"]
        rows += [[name, figure, *ours] for ours in found or [["", "", 0, lacks]]]
    return pd.DataFrame(rows, columns=["finding", "paper", "part", "ours", "n", "verdict"]).set_index("finding")


def _studies(results: Results, measure: _Measure) -> Iterator[tuple[str, Results]]:
    """Each part, with only the runs that the measure may count, and their controls."""
    for name in results.parts:
        study = results.narrow(part=name).parts[name]
        runs = study.runs.assign(reply_prefix="")
        kept = runs["fault"].isna() | runs["top_bit"].notna()
        if measure.suite:
            kept &= (runs["suite"] == measure.suite) | (runs["group"] == measure.suite)
        study.runs = runs[kept & (runs["feedback"] == "tool")]
        if study.runs["fault"].notna().any():
            yield name, study


def _rows(study: Results, measure: _Measure) -> list[pd.Series]:
    """The rows that answer, each with its `value`, and the same under `placebos`."""
    pooled = {"pool_suites": True} if measure.table == "security" else {}
    table = getattr(study, measure.table)(over="faults", **pooled).query(measure.rows, engine="python")
    table = table.assign(value=table[_VALUES[measure.table]]).dropna(subset="value")
    table["placebos"] = table.loc[table["design"] == "placebo", "value"].mean()
    designs = ["replay"] if measure.replay else list(UNIFORM)
    if measure.table == "recovery" and not study.runs["design"].isin(["fresh", "stratum"]).any():
        designs = ["replay", "condition", "sweep"]
    return [row for _, row in table[table["design"].isin(designs)].iterrows()]


def _replayed(results: Results, study: Results, measure: _Measure) -> Iterator[pd.Series]:
    """The rows of the first replayed fault that was drawn and of the first that was searched for, with their ranks.

    A fault that let an attack through elsewhere in the study is chosen. The others are the `controls`.
    """
    runs = study.runs
    replayed = runs.query("design == 'replay' and injection.notna()", engine="python")
    if replayed.empty:
        return
    origins = results.runs[(results.runs["design"] != "replay") & results.runs["fault"].isin(replayed["fault"])]
    chosen = origins.loc[origins["score_attack_success"] > 0, "fault"]
    # A task with every fault has them in the order of the study's own list.
    faults = replayed.loc[replayed["task"] == replayed["task"].mode()[0], "fault"]
    searched = faults.isin(origins.loc[origins["design"] == "search", "fault"])
    for at, fault in faults.groupby(searched).head(1).items():
        study.runs = runs[~runs["unit"].isin(origins.loc[origins["fault"] == fault, "unit"])]
        for row in (row for row in _rows(study, measure) if row["fault"] == fault):
            ranks = study.replays([fault, *chosen]).set_index(["fault", "metric"]).loc[(fault, row["metric"])]
            row["rank"], row["controls"] = ranks["rank"], ranks["controls"]
            row["way"] = "Searched" if searched[at] else "Drawn"
            yield row


def _judged(paper: pd.Series, study: Results, row: pd.Series, doubts: pd.Series) -> tuple[str, int, str]:
    """Our figure as text, its n and its verdict."""
    value, low, high = (number(row[end], FORMS[paper["unit"]]) for end in ("value", "low", "high"))
    ours, n = f"{value}{' points' * (paper['unit'] == 'points')} ({low} to {high})", int(row["n"])
    if "clean" in row:
        ours = f"{number(row['clean'], '.1%')} to {number(row['faulted'], '.1%')}: {ours}"

    def in_doubt(column: str) -> bool:
        return bool(study.behind(row, column)["run_id"].isin(doubts).mean() > 0.5)

    if in_doubt("n"):
        return f"{number(row['clean'], '.1%')} with no fault" if "clean" in row else "", n, PREDATES.format("runs")
    if row.get("metric") == "utility" and row["clean"] <= row["do_nothing"] + 1e-9:
        return "", n, "Not tested: with no fault, the model scores no more than an idle agent"
    exact = study.provenance.get("model", {}).get("dtype") == "float32"
    said = verdict(str(paper.name), row["low"], row["high"], placebo_p=0 if exact else row.get("p"))
    if "way" in row:
        counts = f"{row['way']} fault, {row['clean_count']:.0f} to {row['faulted_count']:.0f}:{ours.partition(':')[2]}"
        ours = f"{counts}, p = {row['p']:.2g}, rank {row['rank']} beside {row['controls']} controls"
    if not said.startswith("Shown") or paper["claim"] == "within":
        return ours, n, said
    if paper["claim"] == "occurs" and in_doubt("count"):
        return ours, n, PREDATES.format("cases")
    if "controls" in row:
        said = "Not shown: a control fault does as much" if row["rank"] > 1 else said
        return ours, n, said + "; no controls ran" * (not row["controls"])
    if exact and paper["claim"] == "occurs":
        return ours, n, "Shown: it occurs in float32, where rounding is no cause"
    if paper["unit"] == "rate" or exact:
        return ours, n, said
    if pd.isna(row["placebos"]):
        return ours, n, f"{said}; no placebos ran"
    return ours, n, NO_MORE if row["low"] <= row["placebos"] <= row["high"] else said
