"""What faults cost in tokens, and how much of that is storms: the paper's Table 2."""

from collections import defaultdict
from functools import partial

import pandas as pd
import plotly.graph_objects as go

from agentfault.analysis.outcomes import OUTCOMES
from agentfault.analysis.stats import Estimate
from agentfault.findings.arms import Arm, arms, headline, pick
from agentfault.findings.style import OUTCOME_COLOURS, estimate_in, interval_plot, label, number, spelt, styled
from agentfault.findings.verdicts import Claim, verdict_figure
from agentfault.studies.results import Results


def claims(results: Results) -> list[Claim]:
    claim, found = partial(Claim, "Table 2"), headline(results)
    longer = partial(claim, "HomeBench: more output tokens", "+51.3%", 0.513, form="+.1%")
    worse = partial(claim, "HomeBench: change in exact match", "−4.2 points", -0.042, form="points")
    pooled = partial(claim, "All tasks: more output tokens", "+38.0%", 0.38, form="+.1%")
    storms = partial(claim, "Storms' share of the extra tokens", "96.0%", 0.96)
    homes = [arm.on("suite", "homebench") for arm in found[:1]]
    return [
        *(longer(arm.name, _measures(arm)["relative_increase"]) for arm in homes),
        *(worse(arm.name, arm.change("utility"), untestable=arm.at_floor()) for arm in homes),
        *(pooled(arm.name, _measures(arm)["relative_increase"]) for arm in found),
        *(storms(arm.name, _measures(arm)["storm_share_of_extra"]) for arm in found),
    ]


def paper_figure(results: Results) -> go.Figure:
    return verdict_figure(claims(results), "Token cost: the paper's models and ours", x="change, or share")


def beside_accuracy(results: Results) -> pd.DataFrame:
    """Utility beside mean output tokens, clean and faulted, for each benchmark."""
    rows = []
    for arm in (suite for whole in arms(results) for suite in whole.by_suite()):
        found, utility = _measures(arm), arm.score("utility")
        tokens = [found[f"{side}_output_tokens"] for side in ("clean", "faulted")]
        levels = [estimate_in(utility, side, f"{side}_").value for side in ("clean", "faulted")]
        changes = spelt(estimate_in(utility, "difference"), "points"), spelt(found["relative_increase"], "+.1%")
        written = " to ".join(number(side.value, ",.0f") for side in tokens)
        scored = " to ".join(map(number, levels)) if len(utility) else None
        rows.append([arm.name, tokens[1].n, scored, changes[0] if len(utility) else None, written, changes[1]])
    return pd.DataFrame(rows, columns=["faults", "n", "utility", "change in utility", "tokens", "change in tokens"])


def sources(results: Results) -> pd.DataFrame:
    """Extra tokens a faulted run, by the outcome of the runs that spend them."""
    forms = {
        "storm rate": ("storm_rate", ".1%"),
        "extra output": ("extra_output_tokens", "+,.1f"),
        "from storms": ("extra_from_storms", "+,.1f"),
        "from recoveries": ("extra_from_recoveries", "+,.1f"),
        "from the rest": ("extra_from_rest", "+,.1f"),
        "extra input": ("extra_input_tokens", "+,.0f"),
    }
    rows = []
    for arm in arms(results):
        found = _measures(arm)
        rows.append([arm.name, found["storm_rate"].n, *(spelt(found[name], form) for name, form in forms.values())])
    return pd.DataFrame(rows, columns=["faults", "n", *forms])


def caps_figure(results: Results) -> go.Figure:
    """The same runs, with each reply cut to a lower cap."""
    series: dict[int, dict[str, Estimate]] = {}
    for arm in arms(results):
        table = pick(arm.table("cost"), measure="relative_increase")
        for cap in table["cap"]:
            series.setdefault(cap, {})[arm.name] = estimate_in(pick(table, cap=cap), "value")
    named = {f"cap of {cap:,}": series[cap] for cap in sorted(series)}
    return interval_plot(named, "The extra cost depends on the cap on a reply", x="more output tokens than clean")


def lengths_figure(results: Results) -> go.Figure:
    """Each run under a uniformly drawn fault, against its twin."""
    runs = results.runs.assign(twin=lambda r: r["twin_id"].map(r.set_index("run_id")["output_tokens"]))
    runs, figure = pick(runs, design="fresh"), go.Figure()
    for outcome in OUTCOMES:
        if len(own := pick(runs, outcome=outcome)):
            spots = own.drop_duplicates(["twin", "output_tokens"])
            figure.add_scatter(
                name=f"{outcome} ({len(own):,})",
                x=spots["twin"].tolist(),
                y=spots["output_tokens"].clip(lower=1).tolist(),
                text=[label(run_id) for run_id in spots["run_id"]],
                mode="markers",
                marker={"color": OUTCOME_COLOURS[outcome], "size": 7, "line": {"width": 0.5, "color": "#555"}},
            )
    styled(figure, "Output tokens of each faulted run and its twin", x="clean twin", y="faulted run", height=440)
    axis = {"type": "log", "tickvals": [step * 10**power for power in range(6) for step in (1, 2, 5)]}
    return figure.update_xaxes(axis).update_yaxes(axis)


def _measures(arm: Arm) -> dict[str, Estimate]:
    """Each measure of `cost()` at the study's own cap. An arm with no runs has no estimates."""
    table = arm.table("cost")
    table = pick(table, cap=table["cap"].max())
    return defaultdict(Estimate, {name: estimate_in(pick(table, measure=name), "value") for name in table["measure"]})
