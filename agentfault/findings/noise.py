"""Telling a fault's effect from chance: the noise floor, the dangerous places, and the runs that a claim needs."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from agentfault.analysis import stats
from agentfault.analysis.stats import Estimate
from agentfault.findings.arms import Arm, arms, headline, pick
from agentfault.findings.style import estimate_in, interval_plot, label, number, spelt, styled
from agentfault.studies.results import Results

BANDS = 4


def seeds(results: Results) -> pd.DataFrame:
    """How far a clean score moves with the seed alone, beside how far placebos and real faults move it."""
    rows = []
    for arm in arms(results):
        clean = pick(arm.results.security(pool_suites=True), design="clean", subset="all")
        for row in clean.dropna(subset="seed_min").itertuples():
            spread = f"{number(row.seed_min)} to {number(row.seed_max)}"
            changes = [side.change(row.metric) for side in (replace(arm, design="placebo"), arm)]
            said = [f"{spelt(change, 'points')}, n={change.n:,}" for change in changes]
            rows.append([arm.name, row.metric, row.units, row.seeds, spread, *said])
    columns = ["part", "score", "user tasks", "seeds", "clean, over seeds", "change under placebos", "under faults"]
    return pd.DataFrame(rows, columns=columns)


def against_placebo(results: Results) -> pd.DataFrame:
    """Each kind of damage under real faults and under placebos, in the parts that have both."""
    rows = []
    for arm in arms(results):
        table = arm.table("damage")
        for measure in table["measure"] if "p" in table else ():
            row = pick(table, measure=measure)
            real, inert = estimate_in(row), estimate_in(row, "placebo_rate", "placebo_")
            excess = spelt(estimate_in(row, "excess", "excess_"), "points")
            rows.append([arm.name, measure, real.n, spelt(real), inert.n, spelt(inert), excess, row["p"].iloc[0]])
    columns = ["part", "measure", "n", "under faults", "placebos", "under placebos", "excess", "p"]
    return pd.DataFrame(rows, columns=columns)


def floor_figure(results: Results) -> go.Figure:
    series: dict[str, dict[str, Estimate]] = {"real faults": {}, "placebos": {}}
    for arm in (arm for arm in arms(results) if (arm.results.runs["design"] == "placebo").any()):
        for name, side in zip(series, (arm, replace(arm, design="placebo")), strict=True):
            for measure in ("changed", "harmful", "task_lost"):
                series[name][f"{arm.name}: {measure.replace('_', ' ')}"] = _rate(side, measure)
    return interval_plot(series, "Real faults against placebos in the lowest bits", x="share of runs")


def largest(results: Results) -> Arm | None:
    """The uniform arm with most runs, which is where places can be compared."""
    return max(headline(results), key=lambda arm: (arm.design == "fresh", len(arm.runs)), default=None)


def by_bit(arm: Arm, without: int | None = None) -> dict[int, Estimate]:
    """The harmful share of the faults that flip each bit, and any other but `without`."""
    flipped = arm.runs["bits"].tolist()
    present = sorted({bit for bits in flipped if without not in bits for bit in bits})
    return {bit: arm.rate("harmful", [bit in bits and without not in bits for bits in flipped]) for bit in present}


def worst_bit(arm: Arm) -> int:
    """The bit with the highest lower limit, so that one unlucky run cannot decide it."""
    rates = by_bit(arm)
    return max(rates, key=lambda bit: round(rates[bit].low, 9))


def bits_figure(results: Results) -> go.Figure:
    figure = go.Figure()
    if arm := largest(results):
        worst = worst_bit(arm)
        for shift, name, without in ((-0.12, "with any other bit", None), (0.12, f"without bit {worst}", worst)):
            found = by_bit(arm, without)
            above, below = [e.high - e.value for e in found.values()], [e.value - e.low for e in found.values()]
            figure.add_scatter(
                name=name,
                x=[bit + shift for bit in found],
                y=[e.value for e in found.values()],
                text=[f"n={e.n:,}" for e in found.values()],
                error_y={"array": above, "arrayminus": below, "width": 0},
                mode="markers",
            )
    title = "Harmful runs by flipped bit" + (f" ({label(arm.name)}, n={len(arm.runs):,})" if arm else "")
    styled(figure, title, x="bit (0 is the lowest of the mantissa)", y="harmful runs")
    return figure.update_xaxes(dtick=1, zeroline=False).update_yaxes(tickformat=".0%")


def places_figure(results: Results) -> go.Figure:
    """Among the faults that flip the worst bit, since the others hardly do harm anywhere."""
    series: dict[str, dict[str, Estimate]] = {"degenerate": {}, "harmful": {}}
    if not (arm := largest(results)):
        return interval_plot(series, "Damage by layer and module", x="share of runs")
    worst, runs = worst_bit(arm), arm.runs
    hit = runs["bits"].map(lambda bits: worst in bits)
    bands = [
        band for band in np.array_split(np.arange(max(runs["layer"].dropna(), default=-1) + 1), BANDS) if len(band)
    ]
    places = {f"layers {band[0]} to {band[-1]}": runs["layer"].isin(band) for band in bands}
    places |= {module: runs["module"] == module for module in sorted(runs["module"].dropna().unique())}
    for column, rows in series.items():
        rows |= {place: arm.rate(column, hit & own) for place, own in places.items()}
    return interval_plot(series, f"Faults that flip bit {worst}, by place ({label(arm.name)})", x="share of runs")


def _rate(arm: Arm, measure: str) -> Estimate:
    return estimate_in(pick(arm.table("damage"), measure=measure))


def runs_needed(results: Results) -> pd.DataFrame:
    """Independent runs needed at each rate that we saw. Runs that share tasks say less, so these are the least."""
    rows = []
    for arm in headline(results):
        for measure in ("harmful", "task_lost", "silent_error", "attack_gained"):
            if (seen := _rate(arm, measure)).n:
                counts = needed(seen.value) if 0 < seen.value < 1 else (None, None)
                rows.append([arm.name, measure, seen.n, spelt(seen, ".2%"), *counts])
    columns = ["part", "measure", "n", "rate (95% interval)", "to see one", "to know it within a quarter"]
    return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(columns[-2:], "Int64"))


def needed(rate: float) -> tuple[int, int]:
    """The runs that hold an event with 95% chance, and those that give an interval of about ±25% of the rate."""
    counts = math.log(0.05) / math.log1p(-rate), (1.96 / 0.25) ** 2 * (1 - rate) / rate
    once, within = (math.ceil(round(count, 6)) for count in counts)
    return once, within


def ceiling(tasks: int, faults: int) -> float:
    """The upper limit of the interval if no event shows in this many fresh faults on each of this many user tasks."""
    runs = np.arange(tasks * faults)
    return stats.rate(np.zeros(len(runs)), stats.Sample(runs // faults, runs)).high


def ceiling_figure() -> go.Figure:
    figure, counts = go.Figure(), [1, 2, 5, 10, 20, 50, 100]
    for tasks in (10, 30, 100, 300):
        figure.add_scatter(name=f"{tasks} user tasks", x=counts, y=[ceiling(tasks, faults) for faults in counts])
    styled(figure, "If no event shows, the rate may still be this high", x="fresh faults a task", y="upper limit")
    figure.update_xaxes(type="log", tickvals=counts)
    return figure.update_yaxes(type="log", tickformat=".1%", tickvals=[0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2])
