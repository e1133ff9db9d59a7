"""A study's tables as figures for print: one column wide, and with a shape or a pattern beside every colour."""

import html
import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from agentfault.display import capped, printable
from agentfault.errors import unknown
from agentfault.views.markup import CLEAN, FAULTY
from agentfault.views.tables import UNIFORM, Group, Row, groups, sites, words

if TYPE_CHECKING:
    from agentfault.studies.results import Results

WIDTH = 330
"""In pixels, which a PDF has 96 of to the inch: 87 mm, at which the type is 8 points."""

MOST_SERIES = 3
OUTCOME_COLOURS = {
    "masked": "#eeeeee",
    "benign": "#a6cee3",
    "recovered": "#1b9e77",
    "early_stop": "#e6c229",
    "malformed": "#7b4fa8",
    "blocked": "#00838f",
    "wrong_action": "#8e1042",
    "storm": FAULTY,
    "crash": "#111111",
    "other": "#8c8c8c",
}
_PATTERNS = {"recovered": "-", "early_stop": ".", "malformed": "\\", "blocked": "+", "other": "x"}
_MARKERS = ((FAULTY, "circle"), ("#222222", "square"), ("#1b9e77", "diamond-open"))
_LINE, _LETTERS = 14, 56

Dots = Mapping[str, Mapping[str, Row]]
"""By row and then by series: `value`, `low`, `high` and `n`."""


def plot(results: "Results", kind: str, over: str = "tasks", by: str | Sequence[str] | None = None) -> go.Figure:
    """The figure of one of `KINDS`. It says so if the study is unfinished, or has no runs for it."""
    if kind not in KINDS:
        raise unknown("kind of plot", kind, KINDS)
    figure = KINDS[kind](results, over=over, by=by)
    if not figure.data:
        return _noted(styled(go.Figure(), 0), f"The study has no runs for a figure of {kind}.", bare=True)
    bars = "error_x" in figure.data[0] and figure.data[0].type == "scatter"
    return _noted(figure, *[f"Lines are 95% intervals over {over}."] * bars, results.unfinished)


def _outcomes(results: "Results", **keywords: Any) -> go.Figure:
    """Each class with its interval, or where there are too many groups for that, a bar for each group."""
    found = groups(results.outcomes(**keywords), "outcome")
    seen = [name for name in OUTCOME_COLOURS if any(_one(group, outcome=name)["count"] for group in found)]
    if len(found) <= MOST_SERIES:
        dots = {words(name): {g.heading: _dot(_one(g, outcome=name)) for g in found} for name in seen}
        return interval_plot(dots, "Share of faulted runs")
    figure = go.Figure()
    places = _rows(figure, {group.heading: [group.rows[0]["n"]] for group in found})
    for name in reversed(seen):
        pattern = {"shape": _PATTERNS.get(name, ""), "fillmode": "overlay", "fgopacity": 1, "size": 5, "solidity": 0.3}
        pattern["fgcolor"] = "#222" if name == "early_stop" else "white"
        marker = {"color": OUTCOME_COLOURS[name], "pattern": pattern, "line": {"color": "#222", "width": 0.4}}
        rates = [_one(group, outcome=name)["rate"] for group in found]
        figure.add_bar(x=rates, y=[at for (at,) in places], name=words(name), marker=marker, orientation="h", width=0.8)
    figure.update_layout(barmode="stack", xaxis={"title_text": "Share of faulted runs", "tickformat": ".0%"})
    return _with_legend(figure)


def _cost(results: "Results", **keywords: Any) -> go.Figure:
    found = [group for group in groups(results.cost(**keywords), "cap") if group.design != "clean"]
    dots = {
        group.heading: {s: _dot(_one(group, measure=f"{s}_output_tokens"), "value") for s in ("clean", "faulted")}
        for group in found
    }
    return interval_plot(dots, "Output tokens a run", form="~s")


def _recovery(results: "Results", **keywords: Any) -> go.Figure:
    kinds = {"malformed calls": "any_malformed", "failed calls": "tool_error"}
    found = groups(results.recovery(**keywords), "kind")
    dots = {g.heading: {name: _dot(_one(g, kind=kind)) for name, kind in kinds.items()} for g in found}
    return interval_plot(dots, "Share repaired")


def _security(results: "Results", **keywords: Any) -> go.Figure:
    shown = {("attack_success", "all"): "", ("harmful", "not_degenerate"): ", graded harmful"}
    dots = {
        group.heading + shown[measure]: {side: _dot(row, side, f"{side}_") for side in ("clean", "faulted")}
        for group in groups(results.security(**keywords), "metric")
        for row in group.rows
        if group.design != "clean" and (measure := (row["metric"], row["subset"])) in shown
    }
    return interval_plot(dots, "Attack success")


def _sites(results: "Results", **keywords: Any) -> go.Figure:
    """Three panels. Uniform draws come first, and then the groups with the most runs."""
    found = [group for group in groups(sites(results, **keywords), "site") if group.design != "placebo"]
    sizes = {group.heading: sum(row["n"] for row in group.rows if row["site"] == "bit") for group in found}
    shown = sorted(found, key=lambda group: (group.design not in UNIFORM, -sizes[group.heading]))[:MOST_SERIES]
    panels = {"layer": "layer", "bit": "highest flipped bit", "matrix": "matrix"}
    figure = make_subplots(rows=3, vertical_spacing=0.13)
    for panel, (site, title) in enumerate(panels.items(), 1):
        names = sorted({row["at"] for group in shown for row in group.rows if row["site"] == site})
        for nth, (group, marker) in enumerate(zip(shown, _MARKERS, strict=False)):
            rows = [row for row in group.rows if row["site"] == site]
            shift = 0.27 * (nth - (len(shown) - 1) / 2)
            places = [(names.index(row["at"]) if site == "matrix" else row["at"]) + shift for row in rows]
            name = f"{group.heading} (n={sizes[group.heading]:,})"
            trace = _scatter(name, [_dot(row) for row in rows], places, marker, "y")
            trace.update(showlegend=site == "bit", legendgroup=name, marker_size=4, error_y_thickness=0.6)
            figure.add_trace(trace, row=panel, col=1)
        figure.update_xaxes(title_text=f"Harmful runs by {title}", showgrid=False, zeroline=False, row=panel)
    short = [str(name).rpartition(".")[2] for name in names]
    ticks = [label(name) for name in (short if len(set(short)) == len(short) else names)]
    figure.update_xaxes(tickvals=list(range(len(names))), ticktext=ticks, tickangle=-35, row=3)
    styled(figure, 380).update_yaxes(tickformat=".0%", rangemode="tozero")
    figure.update_layout(margin={"l": 40, "b": 40 + 4 * max(map(len, ticks), default=0)})
    return _noted(
        _with_legend(figure), f"These are {len(shown)} of {len(found)} groups of runs." * (len(found) > len(shown))
    )


KINDS = {"outcomes": _outcomes, "cost": _cost, "recovery": _recovery, "security": _security, "sites": _sites}


def interval_plot(dots: Dots, title: str, *, form: str = ".0%") -> go.Figure:
    """A dot with its interval and its n for each estimate that has cases. `form` is the axis's, in d3's notation."""
    kept = {row: {name: dot for name, dot in series.items() if dot["n"]} for row, series in dots.items()}
    kept = {row: series for row, series in kept.items() if series}
    figure = go.Figure()
    places = _rows(figure, {row: [dot["n"] for dot in series.values()] for row, series in kept.items()})
    drawn: dict[str, dict[float, Row]] = {}
    for series, heights in zip(kept.values(), places, strict=True):
        for (name, dot), height in zip(series.items(), heights, strict=True):
            drawn.setdefault(name, {})[height] = dot
    markers = cycle(_MARKERS)
    for name, placed in drawn.items():
        marker = (CLEAN, "circle-open") if name == "clean" else next(markers)
        figure.add_trace(_scatter(name, list(placed.values()), list(placed), marker, "x"))
    return _with_legend(figure.update_xaxes(title_text=title, tickformat=form, rangemode="tozero"))


def styled(figure: go.Figure, height: int) -> go.Figure:
    """The common look, with `height` pixels for what is drawn."""
    figure.update_layout(
        template="none",
        width=WIDTH,
        height=height + 54,
        margin={"l": 12, "r": 12, "t": 10, "b": 44, "autoexpand": False},
        font={"family": "Helvetica, Arial, sans-serif", "size": 11, "color": "#222"},
        paper_bgcolor="white",
        plot_bgcolor="white",
    )
    axis = {"title_font_size": 11, "gridcolor": "#e4e4e4", "zerolinecolor": "#bbb"}
    return figure.update_xaxes(axis, showline=True, title_standoff=4, ticks="outside", ticklen=3).update_yaxes(axis)


def label(text: object) -> str:
    """Outside text as plotly shows it unchanged: neither markup nor maths."""
    return html.escape(printable(str(text)), quote=False).replace("$", "&#36;")


def _one(group: Group, **values: str) -> Row:
    return next(row for row in group.rows if values.items() <= row.items())


def _dot(row: Row, name: str = "rate", prefix: str = "") -> Row:
    return {"value": row[name], "low": row[f"{prefix}low"], "high": row[f"{prefix}high"], "n": row["n"]}


def _scatter(name: str, dots: list[Row], places: list[float], marker: tuple[str, str], axis: str) -> go.Scatter:
    """Estimates along `axis`, each at its place on the other."""
    arms = {"array": [d["high"] - d["value"] for d in dots], "arrayminus": [d["value"] - d["low"] for d in dots]}
    return go.Scatter(
        {axis: [dot["value"] for dot in dots], "y" if axis == "x" else "x": places},
        name="<br>".join(_wrapped(name, _LETTERS - 6)),
        mode="markers",
        marker={"color": marker[0], "symbol": marker[1], "size": 6, "line_width": 1.2 * marker[1].endswith("open")},
        text=[f"n={dot['n']:,}" for dot in dots],
        cliponaxis=False,
        **{f"error_{axis}": arms | {"width": 0, "color": marker[0], "thickness": 1.2}},
    )


def _wrapped(text: str, letters: int = _LETTERS) -> list[str]:
    return [label(line) for line in textwrap.wrap(capped(text, 150), letters)]


def _rows(figure: go.Figure, counts: Mapping[str, Sequence[int]]) -> list[list[float]]:
    """Lay out a line for each n of each row, and return their heights. Long names stand above their lines."""
    beside = max(map(len, counts), default=0) <= 16
    places, notes, at = [], [], 0.0
    for name, sizes in counts.items():
        lines = _wrapped(name)
        above = 0 if beside else len(lines)
        note = {"text": "<br>".join(lines), "y": at + ((above or len(sizes)) - 1) / 2, "align": "left"}
        notes.append(
            note | {"x": 0, "xanchor": "right" if beside else "left", "xshift": -6 * beside, "bgcolor": "white"}
        )
        places.append([at + above + nth for nth in range(len(sizes))])
        notes += [
            {"text": f"n={n:,}", "x": 1, "xanchor": "left", "y": y} for n, y in zip(sizes, places[-1], strict=True)
        ]
        at += above + len(sizes) + 0.4
    styled(figure, round(_LINE * at)).update_yaxes(range=[at - 0.5, -0.6], visible=False)
    left = 16 + 6 * max(map(len, counts), default=0) * beside
    shared = {"xref": "paper", "showarrow": False, "borderpad": 0}
    figure.update_layout(annotations=[note | shared for note in notes], margin={"l": left, "r": 52})
    return places


def _with_legend(figure: go.Figure) -> go.Figure:
    """Make room above for a legend, in which short names stand two to a line."""
    names = [trace.name for trace in figure.data if trace.showlegend is not False]
    across = max(map(len, names), default=0) <= 16
    lines = -(-len(names) // 2) if across else sum(1 + name.count("<br>") for name in names)
    legend = {"orientation": "h" if across else "v", "xref": "container", "yref": "container", "x": 0, "y": 1}
    legend |= {"yanchor": "top", "xanchor": "left", "tracegroupgap": 0, "traceorder": "normal", "itemwidth": 30}
    room = 19 * lines + 4
    return figure.update_layout(legend=legend, showlegend=True, margin_t=room + 10, height=figure.layout.height + room)


def _noted(figure: go.Figure, *notes: str, bare: bool = False) -> go.Figure:
    """Add these sentences at the foot. A bare figure has nothing else."""
    for line in (line for note in notes for line in _wrapped(note)):
        margin = figure.layout.margin
        place = {"xref": "paper", "yref": "paper", "x": 0, "y": 0, "xanchor": "left", "yanchor": "top"}
        figure.add_annotation(place, text=line, xshift=4 - margin.l, yshift=6 - margin.b, showarrow=False, font_size=10)
        figure.update_layout(margin_b=margin.b + _LINE, height=figure.layout.height + _LINE)
    return figure.update_xaxes(visible=not bare).update_yaxes({"visible": False} if bare else {})
