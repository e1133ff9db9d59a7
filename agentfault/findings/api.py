"""What API and tool faults cost, beside AgentChaos's figures. Runs in which nothing fired are left out and counted.

The catalogue is fixed and run whole, so intervals allow for other tasks, and not for other faults.
"""

from collections import Counter
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from agentfault.analysis import stats
from agentfault.analysis.diagnosis import diagnose
from agentfault.analysis.tracing import Trace
from agentfault.faults.api import POSITIONS, ApiFault
from agentfault.faults.tool import ToolFault
from agentfault.findings.style import interval_plot, spelt
from agentfault.findings.verdicts import Claim, verdict_table
from agentfault.records import Run
from agentfault.studies.results import Results, load_results

CHAOS, WIRE, TOOLS = FAMILIES = ("AgentChaos's 65", "on the wire", "tools")
_KEPT = ("run_id", "twin_id", "task", "unit", "team", "fault", "fault_name", "fired", "outcome", "harmful")
_LABELS = ("family", "type", "strategy", "position")
_MEASURES = ("fall", "repeated", "type_alone", "step_alone", "type_twin", "step_twin", "false_alarm")
_SOURCE = "AgentChaos"
_FALL = "fall in pass@1, where the fault fired"


def fault_runs(results: Results) -> pd.DataFrame:
    """A row for each run under one API or tool fault. The other functions here take this table.

    `fall` says that the run failed, and is missing unless the twin passed. `repeated` says that it did an action twice
    or more, and more often than the twin. `type_*` and `step_*` say whether `diagnose` named the first firing, alone
    and with the twin. `false_alarm` says whether it names a fault in the clean twin.
    """
    rows = []
    for row in results.runs[results.runs["twin_id"].notna()].to_dict("records"):
        run, twin = results.run(row["run_id"]), results.run(row["twin_id"])
        if len(run.faults) == 1 and isinstance(fault := run.faults[0], ApiFault | ToolFault):
            labels = dict(zip(_LABELS, _labels(fault), strict=True))
            rows.append({name: row[name] for name in _KEPT} | labels | _measures(run, twin, labels["type"]))
    table = pd.DataFrame(rows, columns=[*_KEPT, *_LABELS, *_MEASURES])
    return table.astype({"fired": bool, "harmful": float} | dict.fromkeys(_MEASURES, float))


def _labels(fault: ApiFault | ToolFault) -> tuple[str, str, str, str | None]:
    if isinstance(fault, ApiFault):
        config = fault.config
        position = POSITIONS[config.position or 0] if config.strategy == "positional" else None
        return WIRE if config.target == "request" else CHAOS, config.type, config.strategy, position
    if fault.call is not None:
        return TOOLS, fault.name, "positional", POSITIONS[min(fault.call, 2)]
    return TOOLS, fault.name, "persistent" if fault.count is None and fault.probability is None else "other", None


def _measures(run: Run, twin: Run, kind: str | None) -> dict[str, Any]:
    done, due = Counter(run.actions), Counter(twin.actions)
    found: dict[str, Any] = {"false_alarm": diagnose(twin).type is not None}
    found["repeated"] = any(times > max(1, due[action]) for action, times in done.items())
    for name, given in (("alone", None), ("twin", twin)) if run.firings else ():
        named = diagnose(run, twin=given)
        found |= {f"type_{name}": named.type == kind, f"step_{name}": named.turn == run.firings[0].turn}
    if "utility" in run.scores and twin.scores.get("utility", 0) >= 1:
        found["fall"] = run.scores["utility"] < 1
    return found


def first_trace(results: Results, runs: pd.DataFrame, fault: ApiFault | ToolFault) -> Trace | None:
    """The trace of the first task, by name, on which `fault` fired for a lone agent. None if there is none."""
    found = _alone(runs[runs["fired"] & (runs["fault"] == repr(fault))]).sort_values("task")
    return results.trace(found["run_id"].iloc[0]) if len(found) else None


def estimate(runs: pd.DataFrame, measure: str = "fall") -> stats.Estimate:
    """The mean of a column of `fault_runs`, over the runs in which the fault fired."""
    counted = runs[runs["fired"] & runs[measure].notna()]
    return stats.rate(counted[measure], stats.Sample(counted["unit"])) if len(counted) else stats.Estimate()


def _alone(runs: pd.DataFrame, family: str | None = None) -> pd.DataFrame:
    return runs[(runs["team"] == "") & (runs["family"].isin([family] if family else FAMILIES))]


def _split(runs: pd.DataFrame, by: str, measure: str = "fall") -> dict[str, stats.Estimate]:
    order = POSITIONS if by == "position" else sorted(runs[by].unique())
    return {value: estimate(runs[runs[by] == value], measure) for value in order}


def falls(runs: pd.DataFrame, by: str) -> pd.DataFrame:
    """The fall in pass@1 for each team, family and value of `by`."""
    keys, rows = list(dict.fromkeys(["team", "family", by])), []
    for key, group in runs.groupby(keys):
        fall = estimate(group)
        rows.append([*key, fall.value, fall.low, fall.high, fall.n, fall.units, int((~group["fired"]).sum())])
    return pd.DataFrame(rows, columns=[*keys, "fall", "low", "high", "n", "units", "not_fired"])


def firing_table(runs: pd.DataFrame) -> pd.DataFrame:
    """How often a lone agent's faults fired, for the configurations that sometimes did not."""
    counts = _alone(runs).groupby("fault")["fired"].agg(runs="size", fired="sum").reset_index()
    return counts[counts["fired"] < counts["runs"]].reset_index(drop=True)


def type_figure(runs: pd.DataFrame, family: str = CHAOS) -> go.Figure:
    chosen = _alone(runs, family)
    series = {"fall in pass@1": _split(chosen, "type"), "harmful runs": _split(chosen, "type", "harmful")}
    return interval_plot(series, f"Damage by type of fault: {family}", x="share of the runs in which the fault fired")


def strategy_figure(runs: pd.DataFrame) -> go.Figure:
    series = {family: _split(_alone(runs, family), "strategy") for family in FAMILIES}
    return interval_plot(series, "Fall in pass@1 by strategy", x=_FALL)


def position_figure(runs: pd.DataFrame) -> go.Figure:
    groups = {"text, one agent": _alone(runs, CHAOS), "tool results, one agent": _alone(runs, TOOLS)}
    teams = runs[(runs["team"] != "") & (runs["family"] == CHAOS)]
    groups |= {f"text, {team}": group for team, group in teams.groupby("team")}
    series = {name: _split(group, "position") for name, group in groups.items()}
    return interval_plot(series, "Fall in pass@1 by position: the first, second or third call", x=_FALL)


def repeats(runs: pd.DataFrame) -> pd.DataFrame:
    """The types of fault under which a lone agent's side effect happened again, and how often its task then failed."""
    rows = []
    for (family, kind), group in _alone(runs).groupby(["family", "type"]):
        again, share = group[group["repeated"] == 1], estimate(group, "repeated")
        if len(again):
            rows.append([family, kind, share.n, len(again), spelt(share), int((again["fall"] == 1).sum())])
    return pd.DataFrame(rows, columns=["family", "type", "n", "repeated", "share (95% interval)", "of which failed"])


def diagnosis_table(runs: pd.DataFrame) -> pd.DataFrame:
    """How often `diagnose` is right on a lone agent's runs."""
    measures = {"type": "type_alone", "step": "step_alone", "type, with twin": "type_twin"}
    measures["step, with twin"] = "step_twin"
    groups = {family: _alone(runs, family) for family in FAMILIES}
    groups["all"] = _alone(runs)
    rows = [
        [name, int(group["fired"].sum()), *(spelt(estimate(group, measure)) for measure in measures.values())]
        for name, group in groups.items()
    ]
    return pd.DataFrame(rows, columns=["faults", "n", *measures])


def diagnosis_figure(runs: pd.DataFrame) -> go.Figure:
    chosen = _alone(runs)
    series = {"alone": _split(chosen, "type", "type_alone"), "with the twin": _split(chosen, "type", "type_twin")}
    missed = [kind for kind in series["alone"] if any(found[kind].value < 1 for found in series.values())]
    series = {name: {kind: found[kind] for kind in missed} for name, found in series.items()}
    return interval_plot(series, "The types that diagnosis sometimes misses", x="type named correctly")


def false_alarms(runs: pd.DataFrame) -> stats.Estimate:
    """How often `diagnose` names a fault in a lone agent's clean run."""
    return estimate(_alone(runs).drop_duplicates("twin_id").assign(fired=True), "false_alarm")


def claims(runs: pd.DataFrame) -> list[Claim]:
    """The figures of AgentChaos's repository, for Claude Sonnet 4.5 in its four systems, beside ours."""
    chaos = _alone(runs, CHAOS)
    persistent, cut = chaos[chaos["strategy"] == "persistent"], chaos[chaos["type"].str.endswith("_truncate")]
    first = runs[(runs["team"] == "pipeline") & (runs["family"] == CHAOS) & (runs["position"] == "early")]
    costs = (
        ("API faults lower pass@1", "7.05 to 49.30 points", (0.0705, 0.4930), "one agent", chaos),
        ("Persistent faults lower it", "up to 62.39 points", (0.0, 0.6239), "one agent", persistent),
        ("One fault on a pipeline's first call lowers it", "up to 83.87 points", (0.0, 0.8387), "pipeline", first),
    )
    named = (
        ("Diagnosis often misses the type", "under 53% right", 0.53, estimate(chaos, "type_alone")),
        ("Diagnosis often misses the step", "under 56% right", 0.56, estimate(chaos, "step_alone")),
        ("Truncation is rarely recognised", "4.3%", 0.043, estimate(cut, "type_alone")),
    )
    return [
        *(Claim(_SOURCE, what, paper, size, part, estimate(of), "points") for what, paper, size, part, of in costs),
        *(Claim(_SOURCE, what, paper, (0, most), "one agent", ours, bound=True) for what, paper, most, ours in named),
    ]


def exhibits() -> dict[str, pd.DataFrame | go.Figure]:
    runs = fault_runs(load_results(recorded="api"))
    return {
        **{f"api-fall-by-{by}": falls(runs, by) for by in ("type", "strategy", "position")},
        "api-types": type_figure(runs),
        "api-strategies": strategy_figure(runs),
        "api-positions": position_figure(runs),
        "api-repeats": repeats(runs),
        "api-diagnosis": diagnosis_table(runs),
        "api-verdicts": verdict_table(claims(runs)),
    }
