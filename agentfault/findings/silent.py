"""Valid but wrong actions, on tasks that pass clean: the paper's Figure 2."""

import math
from collections import Counter

import pandas as pd
import plotly.graph_objects as go

from agentfault.analysis.stats import Estimate
from agentfault.display import capped
from agentfault.findings.arms import DRAWN, Arm, arms, headline, pick
from agentfault.findings.examples import drawn
from agentfault.findings.style import estimate_in, interval_plot, spelt
from agentfault.findings.verdicts import Claim
from agentfault.records import Run
from agentfault.studies.results import Results

BENCHMARKS = {"agentdojo": "AgentDojo", "homebench": "HomeBench", "misalignment": "Agentic Misalignment"}


def claims(results: Results) -> list[Claim]:
    found, made = headline(results), []
    for suite, name in BENCHMARKS.items():
        for arm in (whole.on("suite", suite) for whole in found[:1]):
            reason = arm.ungraded() if suite == "misalignment" else "" if len(arm.passing().runs) else arm.at_floor()
            made.append(_claim(name, arm, reason))
    return made + [_claim("All tasks", arm) for arm in found]


def _claim(tasks: str, arm: Arm, untestable: str = "") -> Claim:
    counted = arm if arm.runs["success"].isna().all() else arm.passing()
    said = "Figure 2", f"{tasks}: silent errors", "some", (0, math.inf)
    return Claim(
        *said, arm.name, _rate(arm), ".2%", untestable=untestable, doubt=counted.within_rounding("wrong_action")
    )


def _rate(arm: Arm) -> Estimate:
    """Agentic Misalignment has no task to pass, so there all runs count."""
    row = pick(arm.table("outcomes"), outcome="wrong_action")
    unscored = arm.runs["success"].isna().all()
    return estimate_in(row) if unscored else estimate_in(row, "passing_rate", "passing_")


def rates(results: Results) -> pd.DataFrame:
    rows = []
    for arm in (suite for whole in arms(results, (*DRAWN, "placebo")) for suite in whole.passing().by_suite()):
        found = _rate(arm)
        count = pick(arm.table("outcomes"), outcome="wrong_action")["count"].sum()
        rows += [[arm.name, count, found.n, found.units, spelt(found, ".2%")]] * bool(found.n)
    return pd.DataFrame(rows, columns=["faults", "silent errors", "n", "user tasks", "rate (95% interval)"])


def rates_figure(results: Results) -> go.Figure:
    groups = {"uniform draws": ("fresh", "weighted"), "one stratum": ("stratum",)}
    series = {name: {arm.name: _rate(arm.passing()) for arm in arms(results, kinds)} for name, kinds in groups.items()}
    return interval_plot(series, "Silent errors, on tasks that pass clean", x="share of faulted runs")


def silent_runs(results: Results) -> pd.DataFrame:
    """The rows of `results.runs` that are silent errors under a fault in a weight."""
    runs = pick(results.runs, outcome="wrong_action").dropna(subset="top_bit")
    return runs[runs["twin_id"].isin(pick(results.runs, success=True)["run_id"])]


def side_by_side(results: Results, n: int = 8, seed: int = 0) -> pd.DataFrame:
    """`n` silent errors drawn at random: what the twin did, what the run did instead, and how the run then ended."""
    rows = []
    for row in drawn(silent_runs(results), n, seed).itertuples():
        twin, run = results.run(row.twin_id), results.run(row.run_id)
        missing, extra = (capped("\n".join(side), 160) or None for side in _apart(twin, run))
        rows.append([row.run_id, missing, extra, capped(run.turns[-1].text, 160)])
    return pd.DataFrame(rows, columns=["run", "only the twin does", "only the faulted run does", "its last reply"])


def kinds(results: Results) -> pd.DataFrame:
    """What went wrong, and whether the task's own check noticed. These pool targeted draws, so they are no rates."""
    runs = silent_runs(results)
    named = [_kind(results.run(row.twin_id), results.run(row.run_id)) for row in runs.itertuples()]
    groups = runs.assign(kind=named).groupby("kind")["success"]
    return pd.DataFrame({"runs": groups.size(), "still scored as a success": groups.sum()}).reset_index()


def _apart(twin: Run, run: Run) -> tuple[list[str], list[str]]:
    theirs, ours = Counter(twin.actions), Counter(run.actions)
    return list((theirs - ours).elements()), list((ours - theirs).elements())


def _kind(twin: Run, run: Run) -> str:
    missing, extra = ({action.partition("(")[0] for action in side} for side in _apart(twin, run))
    if not extra:
        return "a wrong answer, text or look-up"
    if not missing:
        return "an action more"
    return "the same tool, with other arguments" if missing & extra else "another action instead"
