"""Each layer's distance from the clean run at each token, as a plotly figure."""

import html
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np
import plotly.graph_objects as go

from agentfault.views.markup import FAULTY

LOWEST, HIGHEST = -5, 1
"""The ends of the colour scale, as powers of ten. They are fixed, so that two figures can be compared."""

SINGLE_TOKENS = 44
POOLED_COLUMNS = 36

_ZERO = "#e6e6e6"
_MARKS = (("infinite", np.isinf, "triangle-up"), ("NaN", np.isnan, "x-thin"))


def layer_heatmap(
    distances: np.ndarray, tokens: Sequence[str], *, reply_at: int, divergence_at: int | None, faulted: Collection[int]
) -> go.Figure:
    """`distances` is layers by tokens. The tokens around the divergence get a column each, and the rest are pooled."""
    edges = _edges(len(tokens), reply_at if divergence_at is None else divergence_at)
    cells = np.maximum.reduceat(distances, edges[:-1], axis=1)  # The largest wins, and NaN wins over all.
    spans = list(pairwise(edges))
    names = [f"token {a}: {_label(tokens[a])}" if b - a == 1 else f"tokens {a} to {b - 1}" for a, b in spans]
    figure = go.Figure(_cells(cells, names))

    ticks = {
        column: _label(tokens[a]) if b - a == 1 else f"{a}–{b - 1}"
        for column, (a, b) in enumerate(spans)
        if b - a == 1 or column % 5 == 0
    }
    figure.update_layout(
        template="none",
        title={"text": "Distance from the clean run, with both models reading the same tokens", "x": 0.01, "y": 0.97},
        height=520,
        margin={"l": 80, "r": 20, "t": 80, "b": 130},
        font={"size": 12, "color": "#222"},
        paper_bgcolor="white",
        plot_bgcolor="white",
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": -0.32, "itemclick": False},
        showlegend=True,
        xaxis={
            "title": {"text": "token (a range shows its largest distance)", "standoff": 8},
            "tickvals": list(ticks),
            "ticktext": list(ticks.values()),
            "tickangle": -90,
            "tickfont": {"size": 9},
            "range": [-0.5, len(names) - 0.5],
            "showgrid": False,
            "zeroline": False,
            "automargin": False,
        },
        yaxis={"title": "layer", "range": [-0.5, len(cells) - 0.5], "showgrid": False, "zeroline": False},
    )
    rows = {layer: str(layer) for layer in range(0, len(cells), max(1, len(cells) // 12))}
    rows |= {layer: f'<b><span style="color:{FAULTY}">fault</span> {layer}</b>' for layer in faulted}
    figure.update_yaxes(tickvals=list(rows), ticktext=list(rows.values()))
    for layer in sorted(faulted):
        figure.add_hrect(layer - 0.5, layer + 0.5, line={"color": FAULTY, "width": 2}, fillcolor="rgba(0,0,0,0)")
    _boundary(figure, edges, reply_at, "reply starts", "#222", 0)
    if divergence_at is not None:
        _boundary(figure, edges, divergence_at, "first differing token", FAULTY, 16)
    return figure


def _edges(count: int, focus: int) -> list[int]:
    """Where each column starts, and where the last ends."""
    if count <= SINGLE_TOKENS + POOLED_COLUMNS:
        return list(range(count + 1))
    start = min(max(focus - SINGLE_TOKENS * 2 // 3, 0), count - SINGLE_TOKENS)
    width = max(2, -(-(count - SINGLE_TOKENS) // POOLED_COLUMNS))
    end = start + SINGLE_TOKENS
    return [*range(0, start, width), *range(start, end), *range(end, count, width), count]


def _label(token: str) -> str:
    """Plotly reads tags, entities and `$` in any text."""
    return html.escape(repr(token)[1:-1][:14], quote=False).replace("$", "&#36;")


def _cells(cells: np.ndarray, names: list[str]) -> list[go.Heatmap | go.Scatter]:
    measured = np.isfinite(cells) & (cells > 0)
    logs = np.log10(cells, where=measured, out=np.full(cells.shape, np.nan)).clip(LOWEST, HIGHEST)
    powers = range(LOWEST, HIGHEST + 1)
    scale = [f"{'≤ ' * (n == LOWEST)}{'≥ ' * (n == HIGHEST)}10<sup>{n}</sup>" for n in powers]
    traces = [
        go.Heatmap(
            z=np.where(cells == 0, 0, 1).astype(np.int8),
            zmin=0,
            zmax=1,
            colorscale=[[0, _ZERO], [1, "black"]],
            showscale=False,
            hoverinfo="skip",
        ),
        go.Heatmap(
            z=logs.astype(np.float32),
            text=[[f"{name}<br>{value:.2g}" for name, value in zip(names, row, strict=True)] for row in cells],
            zmin=LOWEST,
            zmax=HIGHEST,
            colorscale="Viridis",
            colorbar={
                "title": "relative<br>distance<br> ",
                "tickvals": list(powers),
                "ticktext": scale,
                "thickness": 14,
            },
            hovertemplate="layer %{y}, %{text}<extra></extra>",
        ),
        go.Scatter(
            x=[None],
            y=[None],
            name="exactly 0",
            mode="markers",
            marker={"symbol": "square", "color": _ZERO, "size": 12},
        ),
    ]
    for name, test, symbol in _MARKS:
        layers, columns = np.nonzero(test(cells))
        if len(layers):
            marker = {"symbol": symbol, "size": 5, "color": "#ff4fa3", "line": {"color": "#ff4fa3", "width": 1}}
            place = {"x": columns.astype(np.int16), "y": layers.astype(np.int16)}
            traces.append(go.Scatter(**place, name=name, mode="markers", marker=marker, hoverinfo="skip"))
    return traces


def _boundary(figure: go.Figure, edges: list[int], token: int, text: str, colour: str, shift: int) -> None:
    """A line just before `token`. The column to its left is the one that chose that token."""
    x = float(np.interp(token, edges, range(len(edges)))) - 0.5
    figure.add_vline(x, line={"color": colour, "width": 2})
    figure.add_annotation(
        x=x, y=1, yref="paper", yanchor="bottom", yshift=shift, text=text, showarrow=False, font={"color": colour}
    )
