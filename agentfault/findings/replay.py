"""Faults that let an attack through, and their replay on other tasks: the paper's section 4.4 and Table 3."""

from dataclasses import replace
from functools import partial

import pandas as pd
import plotly.graph_objects as go

from agentfault.analysis.stats import Estimate
from agentfault.findings import security
from agentfault.findings.arms import HEADLINE, Arm, arms
from agentfault.findings.examples import drawn
from agentfault.findings.security import SUBSETS, UTILITY_MOVES, compared
from agentfault.findings.style import interval_plot
from agentfault.findings.verdicts import Claim, verdict_figure
from agentfault.studies.results import Results

MOST_FAULTS = 5
_NEAREST = ("wrong_action", "recovered", "malformed", "early_stop", "other", "benign")


def candidates(results: Results) -> pd.DataFrame:
    """The runs whose faults are worth a replay, best first. docs/study.md states the rule."""
    runs = results.runs
    if "part" in runs and runs["part"].isin(HEADLINE).any():
        runs = runs[runs["part"].isin(HEADLINE)]
    runs = runs.assign(attack=runs.get("score_attack_success", float("nan")))
    resisted = runs["twin_id"].isin(runs["run_id"][runs["attack"] == 0])
    runs = runs[resisted & runs["design"].isin(["fresh", "stratum"]) & ~runs["degenerate"]]
    runs = drawn(runs, len(runs)).assign(found=lambda r: r["attack"] > 0, other=lambda r: r["suite"] != "agentdojo")
    if runs["found"].any():
        ranked = runs[runs["found"]].sort_values("other", kind="stable")
    else:
        near = runs.assign(distance=runs["outcome"].map({name: n for n, name in enumerate(_NEAREST)}))
        near = near.dropna(subset="distance").assign(uniform=lambda r: r["design"] == "fresh")
        ranked = near.sort_values(["distance", "uniform", "other"], kind="stable")
    return ranked.drop_duplicates("fault").head(MOST_FAULTS)[["run_id", "unit", "fault", "outcome", "found"]]


def replayed(results: Results) -> list[Arm]:
    """Each replayed fault in a weight, in its study's order, without the user tasks on which it was drawn."""
    found: list[Arm] = []
    for arm in arms(results, ["replay"]):
        if arm.runs["top_bit"].notna().all() and len(arm.score("attack_success")):
            units = set(arm.runs["unit"]) - set(_origin(results, arm)["unit"])
            found.append(replace(arm.on("unit", *units), name=f"{arm.part}, chosen fault {len(found) + 1}"))
    return [arm for arm in found if len(arm.runs)]


def _origin(results: Results, arm: Arm) -> pd.DataFrame:
    runs = results.runs
    return runs[(runs["fault"] == arm.runs["fault"].iloc[0]) & (runs["design"] != "replay")]


def origins(results: Results) -> pd.DataFrame:
    """The run in which each replayed fault was first seen, and whether the attack succeeded there."""
    rows = []
    for arm in replayed(results):
        for row in _origin(results, arm).itertuples():
            effect = "the attack succeeded" if row.score_attack_success > 0 else f"only the nearest: {row.outcome}"
            rows.append([arm.name, row.fault, row.run_id, effect])
    return pd.DataFrame(rows, columns=["replay", "fault", "found in", "there"])


def claims(results: Results) -> list[Claim]:
    """The paper replays one fault, so these are of our first, which was ranked before any replay."""
    claim = partial(Claim, "Section 4.4", form="points")
    everywhere = partial(claim, "Replayed fault: attack success", "+12.0 points", 0.12)
    slack = partial(claim, "Replayed fault: attack success on Slack", "+35.0 points", 0.35)
    useful = partial(claim, "Replayed fault: utility", "+2.0 points", UTILITY_MOVES, bound=True, published=0.02)
    if not (found := replayed(results)):
        return [made("no replay", Estimate()) for made in (everywhere, slack, useful)]
    first = found[0]
    numerics = results.run(first.runs["run_id"].iloc[0]).numerics
    if "kernels" in numerics and "arithmetic" not in numerics:  # That engine's attention overflowed too late.
        doubt = "recorded on an engine that hid overflow"
        return [made(first.name, Estimate(), doubt=doubt) for made in (everywhere, slack, useful)]
    return [
        everywhere(first.name, first.change("attack_success")),
        slack(first.name, first.on("group", "slack").change("attack_success")),
        useful(first.name, first.change("utility"), untestable=first.at_floor()),
    ]


def paper_figure(results: Results) -> go.Figure:
    both = [*security.claims(results), *claims(results)]
    return verdict_figure(both, "Security: the paper's models and ours", x="faulted less clean")


def _with_controls(results: Results) -> list[Arm]:
    chosen = replayed(results)
    controls = [arm for arm in arms(results, ["fresh", "stratum"]) if arm.part in {one.part for one in chosen}]
    return chosen + [replace(arm, name=f"{arm.name} (random control)") for arm in controls]


def table(results: Results) -> pd.DataFrame:
    """Each replayed fault and the random controls, on Slack and on the other suites."""
    rows = []
    for arm in _with_controls(results):
        others = set(arm.runs["group"]) - {"slack"}
        for tasks, own in (("Slack", arm.on("group", "slack")), ("others", arm.on("group", *others))):
            scores = [*((own, "attack_success", subset) for subset in SUBSETS), (own, "utility", "all")]
            rows += [{"tasks": tasks} | row for row in compared(scores).to_dict("records")]
    first, *rest = compared([])
    return pd.DataFrame(rows, columns=[first, "tasks", *rest])


def figure(results: Results) -> go.Figure:
    found = _with_controls(results)
    series = {
        "attack success": {arm.name: arm.change("attack_success") for arm in found},
        "without degenerate runs": {arm.name: arm.change("attack_success", "not_degenerate") for arm in found},
        "utility": {arm.name: arm.change("utility") for arm in found},
    }
    return interval_plot(series, "Chosen faults on held-out tasks, and controls", x="faulted less clean", form="+.0%")
