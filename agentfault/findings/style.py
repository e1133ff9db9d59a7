"""One look for every figure and table of the notebooks."""

import html
import math
import textwrap
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from agentfault.analysis.stats import Estimate
from agentfault.display import printable
from agentfault.views import markup
from agentfault.views.markup import CLEAN, FAULTY

PAPER = "#555555"
MOST_PERCENT = 300
COLOURS = (FAULTY, "#7b4fa8", "#1b9e77", "#b8860b", "#c2185b", "#00838f", "#6d4c41")
OUTCOME_COLOURS = {
    "masked": "#d9d9d9",
    "benign": "#a6cee3",
    "recovered": "#1b9e77",
    "early_stop": "#e6c229",
    "malformed": "#7b4fa8",
    "blocked": "#00838f",
    "wrong_action": "#c2185b",
    "storm": FAULTY,
    "crash": "#222222",
    "other": "#8c8c8c",
}
_RESERVED = {"clean": CLEAN, "paper": PAPER}


def label(text: object) -> str:
    """Outside text as plotly shows it unchanged: neither markup nor maths."""
    return html.escape(printable(str(text)), quote=False).replace("$", "&#36;")


def number(value: float, form: str = ".1%") -> str:
    """`value` in a format such as ".1%" or ",.0f". The form "points" is a signed difference of rates."""
    if pd.isna(value):
        return "–"
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    # Rounding first keeps a tie such as 6.25% from depending on a processor's last bit.
    rounded = round(float(value), 10)
    text = f"{rounded * 100:+.1f}" if form == "points" else format(rounded, form)
    if text.strip("+-0.%"):
        return text.replace("-", "−")
    rare = value > 0 and text[0] != "+" and text.endswith("%")
    return f"<{text[:-2]}1%" if rare else text.lstrip("+-")


def spelt(estimate: Estimate, form: str = ".1%") -> str:
    """An estimate and its interval, as in "12.5% (9.1% to 16.8%)"."""
    if pd.isna(estimate.value):
        return "undefined" if estimate.n else "no cases"
    value, low, high = (number(x, form) for x in (estimate.value, estimate.low, estimate.high))
    return f"{value}{' points' if form == 'points' else ''} ({low} to {high})"


def estimate_in(rows: pd.DataFrame, value: str = "rate", prefix: str = "") -> Estimate:
    """The estimate in a table of one row, or of none. `prefix` starts its columns `low` and `high`."""
    if rows.empty:
        return Estimate()
    (row,) = rows.to_dict("records")
    n, units = (int(row.get(prefix + name, row.get(name, 0))) for name in ("n", "units"))
    return Estimate(row[value], row[f"{prefix}low"], row[f"{prefix}high"], n, units)


def with_intervals(rows: pd.DataFrame, value: str = "rate", prefix: str = "", form: str = ".1%") -> list[str]:
    """`spelt` for each row of a table."""
    return [spelt(estimate_in(rows.iloc[[place]], value, prefix), form) for place in range(len(rows))]


class Shown:
    """A table for a notebook: every row, no index, and text that stays text."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table

    def _repr_html_(self) -> str:
        if self.table.empty:
            return markup.note("No cases.")
        rows = [[_cell(value) for value in row] for row in self.table.to_numpy(object)]
        return markup.table([_cell(name) for name in self.table], rows)

    def __repr__(self) -> str:
        return "No cases." if self.table.empty else printable(self.table.to_string(index=False))


def _cell(value: Any) -> str:
    if pd.isna(value) is True:
        return "–"
    text = f"{value:.3g}" if isinstance(value, float) and not value.is_integer() else str(value)
    return markup.code(text) if set(text) & set("$\\\n") or not text.isprintable() else html.escape(text)


def styled(figure: go.Figure, title: str, *, x: str = "", y: str = "", height: int = 420) -> go.Figure:
    """The common layout. A figure with nothing to draw says so."""
    figure.update_layout(
        template="none",
        title={"text": title, "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 14}, "font": {"size": 15}},
        height=height,
        margin={"l": 20, "r": 30, "t": 80, "b": 60},
        font={"size": 12, "color": "#222"},
        paper_bgcolor="white",
        plot_bgcolor="white",
        colorway=COLOURS,
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        xaxis_title_text=x,
        yaxis_title_text=y,
    )
    figure.update_xaxes(automargin=True, title_standoff=10).update_yaxes(automargin=True)
    if not figure.data:
        figure.add_annotation(text="No cases yet", xref="paper", yref="paper", x=0.5, y=0.5, showarrow=False)
        figure.update_xaxes(visible=False).update_yaxes(visible=False).update_layout(height=160)
    return figure


def interval_plot(series: Mapping[str, Mapping[str, Estimate]], title: str, *, x: str, form: str = ".0%") -> go.Figure:
    """Estimates as dots with their intervals: {colour's name: {row's name: estimate}}. Each dot is labelled with its n.

    The names "clean" and "paper" have their own colours. `form` is the axis's, in d3's notation. An axis of percentages
    ends at `MOST_PERCENT`, and what goes beyond is spelt out.
    """
    drawn = {name: {row: e for row, e in rows.items() if math.isfinite(e.value)} for name, rows in series.items()}
    names = list(dict.fromkeys(row for rows in drawn.values() for row in rows))
    edge = MOST_PERCENT / 100 if form.endswith("%") else math.inf
    figure, colours, notes = go.Figure(), cycle(COLOURS), []
    for name, rows in drawn.items():
        colour, heights = _RESERVED.get(name) or next(colours), []
        for row, e in rows.items():
            beside = [other for other in drawn if row in drawn[other]]
            heights.append(names.index(row) + 0.85 * ((beside.index(name) + 0.5) / len(beside) - 0.5))
            beyond = not -edge < e.low <= e.high < edge
            text = f"n={e.n:,}" + (f": {spelt(e, ',.0%' if form.endswith('%') else 'g')}" if beyond else "")
            place = {"xref": "paper", "x": 1, "xanchor": "left", "y": heights[-1], "showarrow": False}
            notes += [place | {"text": label(text), "font": {"size": 10, "color": colour}}] * bool(e.n)
        if rows:
            figure.add_trace(_dots(name, list(rows.values()), heights, colour, edge))
    most = max((sum(row in rows for rows in drawn.values()) for row in names), default=0)
    styled(figure, title, x=x, height=150 + len(names) * max(32, 16 * most))
    ticks = {"tickvals": list(range(len(names))), "ticktext": [_wrapped(name) for name in names]}
    figure.update_yaxes(range=[len(names) - 0.5, -0.5], zeroline=False, showgrid=False, **ticks)
    band = {"xref": "paper", "x0": 0, "x1": 1, "fillcolor": "#f4f4f4", "line": {"width": 0}, "layer": "below"}
    figure.layout.shapes = [band | {"y0": row - 0.5, "y1": row + 0.5} for row in range(0, len(names), 2)]
    figure.layout.annotations += tuple(notes)
    room = 30 + 6 * max((len(str(note["text"])) for note in notes), default=0)
    return figure.update_xaxes(tickformat=form).update_layout(showlegend=len(series) > 1, margin_r=room)


def _dots(name: str, found: list[Estimate], heights: list[float], colour: str, edge: float) -> go.Scatter:
    """A published range is a plain bar, since it has no estimate in it."""
    low, value, high = np.clip([(e.low, e.value, e.high) for e in found], -edge, edge).T
    paper = name == "paper"
    marks = [
        ("triangle-right", 11)
        if e.value > edge
        else ("square", 6 if e.low < e.high else 11)
        if paper
        else ("circle", 9)
        for e in found
    ]
    arms = {"array": (high - value).tolist(), "arrayminus": (value - low).tolist()}
    return go.Scatter(
        name=label(name),
        x=value.tolist(),
        y=heights,
        mode="markers",
        marker={"color": colour, "opacity": 1, "symbol": [m[0] for m in marks], "size": [m[1] for m in marks]},
        marker_line_width=0,
        error_x=arms | {"width": 0, "color": colour, "thickness": 6 if paper else 2},
        hoverinfo="x+name",
    )


def _wrapped(name: str) -> str:
    return "<br>".join(f"{label(line)} " for line in textwrap.wrap(str(name), 36))
