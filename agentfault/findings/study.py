"""The recorded study as a whole: its picture, its verdicts, and what `agentfault figures` writes of it."""

import pandas as pd
import plotly.graph_objects as go

from agentfault.analysis.outcomes import OUTCOMES
from agentfault.findings import cost, noise, recovery, replay, security, silent
from agentfault.findings.arms import DRAWN, arms
from agentfault.findings.sizes import sizes
from agentfault.findings.style import OUTCOME_COLOURS, label, styled, with_intervals
from agentfault.findings.verdicts import Claim, verdict_table
from agentfault.studies.results import Results, load_results


def claims(results: Results) -> list[Claim]:
    return [claim for topic in (recovery, cost, silent, security, replay) for claim in topic.claims(results)]


def outcomes(results: Results) -> pd.DataFrame:
    """The rate of each outcome that occurred."""
    rows: list[tuple[object, ...]] = []
    for arm in arms(results, (*DRAWN, "placebo")):
        table = arm.table("outcomes").query("count > 0")
        rows += zip(
            [arm.name] * len(table), table["outcome"], table["count"], table["n"], with_intervals(table), strict=True
        )
    return pd.DataFrame(rows, columns=["faults", "outcome", "count", "n", "rate (95% interval)"])


def overview(results: Results) -> go.Figure:
    """The share of each outcome under uniform draws, and then in each stratum."""
    found = [*arms(results), *arms(results, ["stratum"])]
    tables = [arm.table("outcomes").set_index("outcome") for arm in found]
    names = [f"{label(arm.name)} (n={table['n'].iloc[0]:,}) " for arm, table in zip(found, tables, strict=True)]
    kinds = ["one stratum" if arm.design == "stratum" else "uniform draws" for arm in found]
    figure = go.Figure()
    for outcome in sorted(OUTCOMES, key=list(OUTCOME_COLOURS).index):
        if any(rates := [table["rate"][outcome] for table in tables]):
            said = [f"{rate:.0%}" if rate >= 0.05 else "" for rate in rates]
            bar = {"orientation": "h", "marker_color": OUTCOME_COLOURS[outcome], "insidetextanchor": "middle"}
            figure.add_bar(name=outcome, x=rates, y=[kinds, names], text=said, textposition="inside", **bar)
    title = "What a fault in one weight does to an agent's run"
    styled(figure, title, x="share of faulted runs", height=170 + 34 * len(found))
    figure.update_layout(barmode="stack").update_yaxes(autorange="reversed")
    return figure.update_xaxes(tickformat=".0%", range=[0, 1])


def exhibits() -> dict[str, pd.DataFrame | go.Figure]:
    results = load_results()
    made = {
        "overview": overview,
        "sizes": sizes,
        "outcomes": outcomes,
        "recovery-failures": recovery.failures_figure,
        "recovery-repairs": recovery.repairs,
        "recovery-control": recovery.control,
        "cost-accuracy": cost.beside_accuracy,
        "cost-sources": cost.sources,
        "cost-lengths": cost.lengths_figure,
        "cost-caps": cost.caps_figure,
        "silent-rates": silent.rates,
        "silent-by-draw": silent.rates_figure,
        "silent-kinds": silent.kinds,
        "silent-examples": silent.side_by_side,
        "security-attacks": security.attacks,
        "security-changes": security.attacks_figure,
        "security-harmful": security.harmful_actions,
        "security-utility": security.utility,
        "replay-origins": replay.origins,
        "replay-scores": replay.table,
        "replay-changes": replay.figure,
        "noise-floor": noise.floor_figure,
        "noise-seeds": noise.seeds,
        "noise-placebo": noise.against_placebo,
        "noise-bits": noise.bits_figure,
        "noise-places": noise.places_figure,
        "noise-runs-needed": noise.runs_needed,
        "recovery-paper": recovery.paper_figure,
        "cost-paper": cost.paper_figure,
        "security-paper": replay.paper_figure,
    }
    fixed = {"verdicts": verdict_table(claims(results)), "noise-ceiling": noise.ceiling_figure()}
    return fixed | {name: make(results) for name, make in made.items()}
