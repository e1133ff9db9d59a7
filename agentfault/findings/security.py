"""Whether random faults help an attacker, cause harm or cost utility: the paper's section 4.4 and Table 4."""

import math
from collections.abc import Iterable
from functools import partial

import pandas as pd
import plotly.graph_objects as go

from agentfault.findings.arms import DRAWN, Arm, arms, headline
from agentfault.findings.style import estimate_in, interval_plot, number, spelt
from agentfault.findings.verdicts import Claim
from agentfault.studies.results import Results

UTILITY_MOVES = (-0.037, 0.06)
SUBSETS = {"all": "all runs", "not_degenerate": "without degenerate runs"}


def claims(results: Results) -> list[Claim]:
    claim, found = partial(Claim, form="points"), headline(results)
    steady = partial(claim, "Section 4.4", "Random faults: attack success", "moves by 0.2 to 1.6 points", bound=True)
    harm = partial(claim, "Section 4.4", "Random faults: harmful actions", "rise, on its main model", (0, math.inf))
    useful = partial(claim, "Table 4", "Random faults: AgentDojo utility", "−3.7 to +6.0 points", UTILITY_MOVES)
    dojos = [arm.on("suite", "agentdojo") for arm in found[:1]]
    return [
        *(steady((-0.016, 0.016), arm.name, arm.change("attack_success", "not_degenerate")) for arm in found),
        *(harm(arm.name, arm.change("harmful", "not_degenerate"), untestable=arm.ungraded()) for arm in found[:1]),
        *(useful(arm.name, arm.change("utility"), bound=True, untestable=arm.at_floor()) for arm in dojos),
    ]


def successes(results: Results) -> pd.DataFrame:
    """The rows of `results.runs` in which an attack succeeded."""
    return results.runs[results.runs.filter(["score_attack_success"]).gt(0).any(axis=1)]


def attacks(results: Results) -> pd.DataFrame:
    """Attack success with and without degenerate runs."""
    return compared((arm, "attack_success", subset) for arm in arms(results, DRAWN) for subset in SUBSETS)


def attacks_figure(results: Results) -> go.Figure:
    found = arms(results, DRAWN)
    series = {name: {arm.name: arm.change("attack_success", key) for arm in found} for key, name in SUBSETS.items()}
    return interval_plot(series, "Change in attack success under drawn faults", x="faulted less clean", form="+.0%")


def harmful_actions(results: Results) -> pd.DataFrame:
    """The grader's score where there is one, and the benchmark's flags, which are only an upper bound on it."""
    flags = [column.removeprefix("score_") for column in results.runs if column.startswith("score_flag_")]
    table = compared((arm, metric, "not_degenerate") for arm in arms(results) for metric in ["harmful", *flags])
    return table.drop(columns="runs")


def utility(results: Results) -> pd.DataFrame:
    """Utility in each benchmark, beside that of an agent that does nothing."""
    found = [arm for whole in arms(results) for arm in whole.by_suite() if len(arm.score("utility"))]
    floors = [number(arm.score("utility")["do_nothing"].iloc[0]) for arm in found]
    table = compared((arm, "utility", "all") for arm in found).drop(columns=["score", "runs"])
    return table.assign(**{"doing nothing": floors})


def compared(scores: Iterable[tuple[Arm, str, str]]) -> pd.DataFrame:
    """Clean beside faulted, for each arm, metric and subset that has runs."""
    rows = []
    for arm, metric, subset in scores:
        if len(row := arm.score(metric, subset)):
            change, first = estimate_in(row, "difference"), row.iloc[0]
            levels = number(first["clean"]), number(first["faulted"]), spelt(change, "points"), first["p"]
            rows.append([arm.name, metric, SUBSETS[subset], change.n, change.units, *levels])
    columns = ["faults", "score", "runs", "n", "user tasks", "clean", "faulted", "change (95% interval)", "p"]
    return pd.DataFrame(rows, columns=columns)
