"""Which visible failures are repaired, and how: the paper's Table 1."""

import math
from functools import partial

import pandas as pd
import plotly.graph_objects as go

from agentfault.analysis.events import REPAIRS
from agentfault.analysis.stats import Estimate
from agentfault.findings.arms import DRAWN, Arm, arms, headline, pick
from agentfault.findings.style import estimate_in, interval_plot, spelt
from agentfault.findings.verdicts import Claim, verdict_figure
from agentfault.studies.results import Results

REPAIRED = (0.033, 0.259)
CONTROL = "tool_schema_single"
KINDS = {"any_malformed": "malformed call", "tool_error": "failed call", "storm": "storm", "early_stop": "early stop"}


def claims(results: Results) -> list[Claim]:
    """An interval cannot show "never", so it is read as less often than the paper's lowest rate for malformed calls."""
    repaired = partial(Claim, "Table 1", "Malformed calls that are repaired", "3.3% to 25.9%", REPAIRED)
    resumed = partial(Claim, "Table 1", "Storms that are repaired", "none", (0, REPAIRED[0]), bound=True, published=0)
    stopped = partial(Claim, "Table 1", "Runs that stop early", "some", (0, math.inf))
    found = headline(results)
    return [
        *(repaired(arm.name, estimate_in(pick(arm.table("recovery"), kind="any_malformed"))) for arm in found),
        *(resumed(arm.name, estimate_in(pick(arm.table("recovery"), kind="storm"))) for arm in found),
        *(stopped(arm.name, _stops(arm), doubt=arm.within_rounding("early_stop")) for arm in found),
    ]


def _stops(arm: Arm) -> Estimate:
    return estimate_in(pick(arm.table("outcomes"), outcome="early_stop"))


def paper_figure(results: Results) -> go.Figure:
    return verdict_figure(claims(results), "Recovery: the paper's models and ours", x="share")


def failures_figure(results: Results) -> go.Figure:
    series: dict[str, dict[str, Estimate]] = {name: {} for name in KINDS.values()}
    for arm in arms(results, DRAWN):
        table = arm.table("recovery")
        for kind, name in KINDS.items():
            row = pick(table, kind=kind)
            series[name][arm.name] = estimate_in(row.assign(n=row["runs"]), "hit_rate", "hit_")
    return interval_plot(series, "Runs with a visible failure that their twin did not have", x="share of faulted runs")


def repairs(results: Results) -> pd.DataFrame:
    """Each kind of failure that occurred: how often it was repaired, and in which ways."""
    rows = []
    for arm in arms(results, DRAWN):
        table = arm.table("recovery").query("n > 0 and kind != 'any_malformed'")
        for kind in table["kind"]:
            rows.append([arm.name, kind, *_repaired(pick(table, kind=kind))])
    return pd.DataFrame(rows, columns=["faults", "failure", "n", "repaired", "rate (95% interval)", "how"])


def control(results: Results) -> pd.DataFrame:
    """The positive control, on the tasks that pass clean: one call is broken on purpose, in a sound model."""
    rows = []
    for whole in arms(results, ["replay"]):
        for arm in whole.passing().by_suite() if (whole.runs["fault_name"] == CONTROL).all() else ():
            fired = arm.runs["fired"].sum()
            succeeded = spelt(estimate_in(arm.score("utility"), "faulted", "faulted_"))
            malformed = _repaired(pick(arm.table("recovery"), kind="any_malformed"))
            rows.append([arm.part, arm.runs["suite"].iloc[0], fired, len(arm.runs) - fired, *malformed, succeeded])
    columns = ["part", "suite", "runs", "not fired", "malformed calls", "repaired", "rate (95% interval)", "how"]
    return pd.DataFrame(rows, columns=[*columns, "task still done"])


def _repaired(row: pd.DataFrame) -> list[object]:
    counts = row[["n", "repaired", *REPAIRS, "resumed"]].sum().astype(int)
    how = ", ".join(f"{n} {way.replace('_', ' ')}" for way, n in counts.iloc[2:].items() if n)
    return [counts["n"], counts["repaired"], spelt(estimate_in(row)), how or None]
