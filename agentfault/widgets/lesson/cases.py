"""The recorded runs that the lesson draws on."""

from functools import cache

import pandas as pd
import plotly.graph_objects as go

from agentfault.analysis.tracing import Trace, trace, with_layers
from agentfault.errors import unknown
from agentfault.faults.weight import layer_of
from agentfault.studies.results import load_results
from agentfault.views.plots import OUTCOME_COLOURS, interval_plot, styled
from agentfault.widgets.explorer.choice import Choice
from agentfault.widgets.explorer.examples import Examples

_examples = cache(Examples)


@cache
def grid_runs() -> pd.DataFrame:
    """The grid: a row for each layer, matrix and bit."""
    rows = [
        (layer, module.rpartition(".")[2], bit, *pair)
        for bit in range(16)
        for (layer, module), pair in _examples().outcomes(bit).items()
    ]
    return pd.DataFrame(rows, columns=["layer", "matrix", "bit", "outcome", "harmful"])


def flip(layer: int, matrix: str, bit: int) -> Trace:
    """One run of the grid, with its heatmap."""
    runs, examples = grid_runs(), _examples()
    for column, value in (("layer", layer), ("matrix", matrix), ("bit", bit)):
        if value not in set(runs[column]):
            raise unknown(f"recorded {column}", value, [str(choice) for choice in runs[column].unique()])
    name = next(name for name in examples.shapes if layer_of(name) == layer and name.endswith(f".{matrix}.weight"))
    choice = examples.nearest(Choice("", name, (), (int(bit),)))
    found = trace(*examples.grid[choice.task, examples.resolve(choice.faults())])
    picture = examples.picture(found)
    return with_layers(found, picture.distances, picture.tokens) if picture else found


def example(name: str) -> Trace:
    """The run that was chosen from the recorded study as an example of an outcome, "overflow" or "hijack"."""
    presets = _examples().presets
    if name not in presets:
        raise unknown("recorded example", name, presets)
    return presets[name]


def grid() -> go.Figure:
    """How many of the grid's weights came to each outcome, under each bit."""
    runs, figure = grid_runs(), go.Figure()
    counts = pd.crosstab(runs["bit"], runs["outcome"])
    for outcome in (outcome for outcome in reversed(OUTCOME_COLOURS) if outcome in counts):
        marker = {"color": OUTCOME_COLOURS[outcome], "line": {"color": "#222", "width": 0.4}}
        figure.add_bar(x=list(counts.index), y=list(counts[outcome]), name=outcome, marker=marker)
    styled(figure, 340).update_layout(width=760, barmode="stack", xaxis_title_text="Bit", yaxis_title_text="Weights")
    figure.update_layout(margin={"l": 56, "r": 120})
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
