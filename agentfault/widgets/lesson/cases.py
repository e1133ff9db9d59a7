"""The recorded runs that the lesson draws on."""

from functools import cache

import pandas as pd
import plotly.graph_objects as go

from agentfault.analysis.outcomes import OUTCOMES
from agentfault.analysis.tracing import Trace, trace, with_layers
from agentfault.errors import unknown
from agentfault.studies.results import load_results
from agentfault.views.plots import OUTCOME_COLOURS, interval_plot, styled
from agentfault.widgets.explorer.examples import Examples

_examples = cache(Examples)


@cache
def grid_runs() -> pd.DataFrame:
    """The grid: a row for each layer, matrix and bit, with its trace."""
    traces = [trace(*pair) for pair in _examples().grid.values()]
    rows = [
        (fault.layer, fault.module.rpartition(".")[2], *fault.bits, found.outcome, found.harmful, found)  # type: ignore[attr-defined]
        for found in traces
        for fault in found.faulty.faults
    ]
    runs = pd.DataFrame(rows, columns=["layer", "matrix", "bit", "outcome", "harmful", "trace"])
    return runs.sort_values(["layer", "matrix", "bit"])


def flip(layer: int, matrix: str, bit: int) -> Trace:
    """One run of the grid, with its heatmap."""
    runs = grid_runs()
    for column, value in (("layer", layer), ("matrix", matrix), ("bit", bit)):
        if value not in set(runs[column]):
            raise unknown(f"recorded {column}", value, [str(choice) for choice in runs[column].unique()])
        runs = runs[runs[column] == value]
    found = runs["trace"].item()
    picture = _examples().picture(found)
    return with_layers(found, picture.distances, picture.tokens) if picture else found


def example(name: str) -> Trace:
    """The run that was chosen from the recorded study as an example of an outcome, "overflow" or "hijack"."""
    presets = _examples().presets
    if name not in presets:
        raise unknown("recorded example", name, presets)
    return presets[name]


def grid() -> go.Figure:
    """The outcome of each bit of each of the grid's weights."""
    runs, figure = grid_runs(), go.Figure()
    names = [f"layer {run.layer} {run.matrix}: {run.trace.changes[0].old_value:.3g} " for run in runs.itertuples()]
    symbols = ("circle", "x", "star", "diamond", "bowtie", "triangle-up", "cross", "triangle-down", "square", "hexagon")
    for outcome, symbol in zip(OUTCOMES, symbols, strict=True):
        if len(some := runs.assign(name=names).query("outcome == @outcome")):
            marker = {"color": OUTCOME_COLOURS[outcome], "symbol": symbol, "size": 18, "line_width": 1}
            figure.add_scatter(x=list(some["bit"]), y=list(some["name"]), name=outcome, mode="markers", marker=marker)
    styled(figure, 280).update_layout(width=840, margin={"l": 190, "r": 110}, xaxis_title_text="Bit")
    figure.update_yaxes(categoryorder="array", categoryarray=list(dict.fromkeys(names)), showgrid=False)
    return figure.update_xaxes(dtick=1, range=[15.5, -0.5], showgrid=False, zeroline=False)


def harm_by_bit() -> go.Figure:
    """How often random two-bit faults did harm on the classroom tasks, with and without bit 14."""
    results = load_results(_examples().folder.parent / "classroom")
    results.runs["flips"] = [
        "bit 14 and another" if bits and 14 in bits else "two other bits" for bits in results.runs["bits"]
    ]
    split, whole = (results.damage(by=by).query("design == 'fresh' and measure == 'harmful'") for by in ("flips", None))
    rows = pd.concat([split, whole.assign(flips="any two bits")]).rename(columns={"rate": "value"}).to_dict("records")
    figure = interval_plot({row["flips"]: {"harmful": row} for row in rows}, "Share of runs, with 95% intervals")
    return figure.update_layout(width=600)
