"""Each layer's distance from the clean run at each token, as a plotly figure or as SVG.

The colour scale is logarithmic and fixed. Exactly 0 is grey, and infinity and NaN are black, each with its own mark.
Lines stand before the reply and before the first differing token: the column to the left chose that token. Past 80
tokens, the 44 around the divergence keep a column each, and the rest are pooled into about 36 that show their largest.
"""

import html
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from agentfault.analysis.differences import Divergence
from agentfault.analysis.tracing import Trace, pictured_turn
from agentfault.faults.base import Fault
from agentfault.records import Run
from agentfault.views.markup import FAULTY

if TYPE_CHECKING:
    import plotly.graph_objects as go

LOWEST, HIGHEST = -5, 1
"""The ends of the colour scale, as powers of ten. They are fixed, so that two figures can be compared."""

_ZERO, _MARK = "#e6e6e6", "#ff4fa3"
_SIGNS = {"infinite": "▲", "NaN": "×"}
_MARKS = (("infinite", np.isinf, "triangle-up"), ("NaN", np.isnan, "x-thin"))


@dataclass(frozen=True, eq=False)
class Heatmap:
    """`distances` is layers by tokens. The tokens around the divergence get a column each, and the rest are pooled."""

    distances: np.ndarray
    tokens: Sequence[str]
    reply_at: int
    divergence_at: int | None
    faulted: Collection[int]

    def figure(self) -> "go.Figure":
        import plotly.graph_objects as go

        figure = go.Figure(self._spec(single=44, pooled=36, letters=14, rows=12), layout_template="none")
        figure.update_layout(
            title={
                "text": "Distance from the clean run, with both models reading the same tokens",
                "x": 0.01,
                "y": 0.97,
            },
            height=520,
            margin={"l": 80, "r": 20, "t": 80, "b": 130},
            font={"size": 12, "color": "#222"},
            paper_bgcolor="white",
            plot_bgcolor="white",
            legend={"x": 1, "xanchor": "right", "y": -0.32},
            xaxis={"title": {"text": "token (a range shows its largest distance)", "standoff": 8}, "tickfont_size": 9},
            yaxis_title="layer",
        )
        return figure.update_traces(colorbar_title="relative<br>distance<br> ", selector=1)

    def panel(self) -> dict[str, Any]:
        """A small figure as plain JSON data. The second trace's `meta` has each column's last token."""
        spec = self._spec(single=15, pooled=8, letters=8, rows=4)
        spec["layout"] |= {"margin": {"l": 58, "r": 0, "t": 17, "b": 60}, "font": {"size": 12}}
        spec["layout"]["legend"] |= {"x": 1, "y": -0.02, "yanchor": "top", "orientation": "v", "tracegroupgap": 0}
        for label, side in zip(spec["layout"]["annotations"], ("right", "left"), strict=False):
            label |= {"yshift": 0, "xanchor": side}
        spec["data"][1]["colorbar"] |= {"ypad": 0, "xpad": 4}
        for trace in spec["data"][:2]:
            trace["z"] = np.where(np.isnan(trace["z"]), np.array(None), trace["z"]).tolist()
        return spec

    def svg(self) -> str:
        """The figure as a picture that needs no script. Each cell has its value as a tooltip."""
        from plotly.colors import sample_colorscale

        spec = self._spec(single=44, pooled=36, letters=14, rows=12)
        (ground, cells, _, *marks), layout = spec["data"], spec["layout"]
        scale, (rows, columns) = sample_colorscale("Viridis", 61), cells["z"].shape
        wide, high = 800 / columns, 320 / rows
        parts = []

        def box(x: float, y: float, width: float, height: float, paint: str, tip: str = "") -> None:
            size = f'width="{width:.1f}" height="{height:.1f}"'
            parts.append(f'<rect x="{x:.1f}" y="{y:.1f}" {size} {paint}><title>{tip}</title></rect>')

        def text(x: float, y: float, words: str, anchor: str = "end", turn: int = 0, fill: str = "#222") -> None:
            place = f'transform="translate({x:.1f} {y:.1f}) rotate({turn})" text-anchor="{anchor}" fill="{fill}"'
            parts.append(f'<text {place} dy=".35em">{words}</text>')

        for (row, column), log in np.ndenumerate(cells["z"]):
            blank = "black" if ground["z"][row, column] else _ZERO
            fill = blank if np.isnan(log) else scale[round(60 * (log - LOWEST) / (HIGHEST - LOWEST))]
            tip = f"layer {row}, {cells['text'][row][column]}".replace("<br>", ": ")
            box(column * wide, (rows - 1 - row) * high, wide + 0.5, high + 0.5, f'fill="{fill}"', tip)
        for mark in marks:
            for column, row in zip(mark["x"], mark["y"], strict=True):
                text((column + 0.5) * wide, (rows - 0.5 - row) * high, _SIGNS[mark["name"]], "middle", fill=_MARK)
        for column, tick in zip(layout["xaxis"]["tickvals"], layout["xaxis"]["ticktext"], strict=True):
            text((column + 0.5) * wide, 326, tick, turn=-90)
        for row in layout["yaxis"]["tickvals"]:
            text(-6, (rows - 0.5 - row) * high, f"{'fault in ' * (row in self.faulted)}layer {row}")
        for row in self.faulted:
            box(0, (rows - 1 - row) * high, 800, high, f'fill="none" stroke="{FAULTY}" stroke-width="2"')
        for line in layout["annotations"]:
            box((line["x"] + 0.5) * wide - 1, 0, 2, 320, f'fill="{FAULTY if line["yshift"] else "#888"}"')
            text((line["x"] + 0.5) * wide, -9 - line["yshift"], line["text"], "middle")
        legend = [(f"1e{power}", scale[10 * (power - LOWEST)]) for power in range(HIGHEST, LOWEST - 1, -1)]
        legend += [("0", _ZERO), *((f"{_SIGNS[mark['name']]} {mark['name']}", "black") for mark in marks)]
        for nth, (name, fill) in enumerate(legend):
            box(816, 22 * nth, 16, 20, f'fill="{fill}"')
            text(838, 22 * nth + 10, name, "start")
        frame = 'viewBox="-100 -36 1000 450" font-size="10" style="background:white" role="img"'
        return f'<svg {frame} aria-label="Distance from the clean run, by layer and token">{"".join(parts)}</svg>'

    def _spec(self, *, single: int, pooled: int, letters: int, rows: int) -> dict[str, Any]:
        focus = self.reply_at if self.divergence_at is None else self.divergence_at
        edges, tokens = _edges(len(self.tokens), focus, single, pooled), self.tokens
        cells = np.maximum.reduceat(self.distances, edges[:-1], axis=1)  # The largest wins, and NaN wins over all.
        spans = list(pairwise(edges))
        names = [f"token {a}: {_label(tokens[a], 14)}" if b - a == 1 else f"tokens {a} to {b - 1}" for a, b in spans]
        ticks = {
            column: _label(tokens[a], letters) if b - a == 1 else f"{a}–{b - 1}"
            for column, (a, b) in enumerate(spans)
            if b - a == 1 or column % 5 == 0
        }
        step = max(1, len(cells) // rows)
        layers = {n: str(n) for n in range(0, len(cells), step) if all(abs(n - at) >= step / 2 for at in self.faulted)}
        layers |= {layer: f'<b><span style="color:{FAULTY}">fault</span> {layer}</b>' for layer in self.faulted}
        outline = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "line": {"color": FAULTY, "width": 2}}
        shapes = [outline | {"y0": layer - 0.5, "y1": layer + 0.5} for layer in sorted(self.faulted)]
        labels = []
        for token, text, colour, shift in (
            (self.reply_at, "reply starts", "#888", 0),
            (self.divergence_at, "first differing token", FAULTY, 15),
        ):
            if token is not None:  # A line just before the token. The column to its left is the one that chose it.
                x = float(np.interp(token, edges, range(len(edges)))) - 0.5
                line = {"color": colour, "width": 2}
                shapes.append({"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line})
                label = {"x": x, "y": 1, "yref": "paper", "yanchor": "bottom", "yshift": shift, "showarrow": False}
                labels.append(label | {"text": text} | ({"font": {"color": colour}} if shift else {}))
        layout = {
            "legend": {"orientation": "h", "itemclick": False},
            "showlegend": True,
            "xaxis": _axis(ticks, len(spans)) | {"tickangle": -90, "automargin": False},
            "yaxis": _axis(layers, len(cells)),
            "shapes": shapes,
            "annotations": labels,
        }
        return {"data": _cells(cells, names, [b - 1 for _, b in spans]), "layout": layout}


def _edges(count: int, focus: int, single: int, pooled: int) -> list[int]:
    """Where each column starts, and where the last ends."""
    if count <= single + pooled:
        return list(range(count + 1))
    start = min(max(focus - single * 2 // 3, 0), count - single)
    width = max(2, -(-(count - single) // pooled))
    end = start + single
    return [*range(0, start, width), *range(start, end), *range(end, count, width), count]


def _axis(ticks: dict[int, str], count: int) -> dict[str, Any]:
    labels = {"tickvals": list(ticks), "ticktext": list(ticks.values())}
    return labels | {"range": [-0.5, count - 0.5], "showgrid": False, "zeroline": False}


def _label(token: str, letters: int) -> str:
    """Plotly reads tags, entities and `$` in any text."""
    return html.escape(repr(token)[1:-1][:letters], quote=False).replace("$", "&#36;")


def _cells(cells: np.ndarray, names: list[str], last_tokens: list[int]) -> list[dict[str, Any]]:
    measured = np.isfinite(cells) & (cells > 0)
    logs = np.log10(cells, where=measured, out=np.full(cells.shape, np.nan)).clip(LOWEST, HIGHEST)
    powers = range(LOWEST, HIGHEST + 1)
    scale = [f"{'≤ ' * (n == LOWEST)}{'≥ ' * (n == HIGHEST)}10<sup>{n}</sup>" for n in powers]
    traces: list[dict[str, Any]] = [
        {
            "type": "heatmap",
            "z": np.where(cells == 0, 0, 1).astype(np.int8),
            "zmin": 0,
            "zmax": 1,
            "colorscale": [[0, _ZERO], [1, "black"]],
            "showscale": False,
            "hoverinfo": "skip",
        },
        {
            "type": "heatmap",
            "z": logs.astype(np.float32),
            "text": [[f"{name}<br>{value:.2g}" for name, value in zip(names, row, strict=True)] for row in cells],
            "meta": last_tokens,
            "zmin": LOWEST,
            "zmax": HIGHEST,
            "colorscale": "Viridis",
            "colorbar": {"tickvals": list(powers), "ticktext": scale, "thickness": 14},
            "hovertemplate": "layer %{y}, %{text}<extra></extra>",
        },
    ]
    points = {"type": "scatter", "mode": "markers", "hoverinfo": "skip"}
    zero = {"symbol": "square", "color": _ZERO, "size": 12}
    traces.append(points | {"x": [None], "y": [None], "name": "exactly 0", "marker": zero})
    for name, test, symbol in _MARKS:
        layers, columns = np.nonzero(test(cells))
        if len(layers):
            marker = {"symbol": symbol, "size": 5, "color": _MARK, "line": {"color": _MARK, "width": 1}}
            traces.append(points | {"x": columns.tolist(), "y": layers.tolist(), "name": name, "marker": marker})
    return traces


def heatmap(
    clean: Run,
    number: int,
    faults: Sequence[Fault],
    split: Divergence | None,
    distances: np.ndarray,
    tokens: Sequence[str],
) -> Heatmap:
    """The picture of what `measure` gives for turn `number`."""
    reply_at = len(tokens) - len(clean.turns[number].token_ids)
    divergence_at = reply_at + split.token if split and split.turn == number else None
    faulted = {at for fault in faults if (at := getattr(fault, "layer", None)) is not None}
    return Heatmap(distances, tokens, reply_at, divergence_at, faulted)


def trace_heatmap(found: Trace) -> Heatmap:
    if found.layers is None:
        raise ValueError("This trace has no layer distances. Make it with trace(clean, faulty, model=model).")
    faults, split = found.faulty.faults, found.first_divergence
    return heatmap(found.clean, pictured_turn(found), faults, split, found.layers.to_numpy(), found.tokens)
