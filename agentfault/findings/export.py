"""Every figure and table of the recorded data, as files."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from agentfault import findings
from agentfault.display import printable
from agentfault.views.files import write_csv

DIGITS = 4
"""Significant digits in a written table. Processors differ in the last of a float's sixteen."""

_LATEX = str.maketrans(
    {"−": "$-$", "–": "--", "∞": r"$\infty$", "±": r"$\pm$", "×": r"$\times$", "<": "$<$", ">": "$>$"}
)


def exhibits() -> dict[str, pd.DataFrame | go.Figure]:
    """What each topic's `exhibits()` gives."""
    found: dict[str, pd.DataFrame | go.Figure] = {}
    for module in pkgutil.iter_modules(findings.__path__, f"{findings.__name__}."):
        made: dict[str, pd.DataFrame | go.Figure] = (
            getattr(import_module(module.name), "exhibits", dict)() if module.name != __name__ else {}
        )
        if twice := found.keys() & made.keys():
            raise ValueError(f"{module.name} names an exhibit {min(twice)!r}, as another topic does.")
        found |= made
    return found


def write_table(table: pd.DataFrame, stem: Path) -> None:
    """As CSV, and as a LaTeX tabular that needs the package booktabs."""
    table = table.reset_index(drop=not any(table.index.names))
    for column in table.select_dtypes("floating"):
        table[column] = table[column].map(lambda x: x if pd.isna(x) else float(f"{round(x, 12):.{DIGITS}g}"))
    write_csv(table, stem.with_name(f"{stem.name}.csv"))
    texts = table.astype(object).map(_one_line).rename(columns=_one_line)
    latex = texts.to_latex(index=False, escape=True).translate(_LATEX)
    # After a line break, LaTeX would read a leading [ or * as part of the break.
    stem.with_name(f"{stem.name}.tex").write_text(latex.replace("\n[", "\n{[}").replace("\n*", "\n{*}"), "utf-8")


def _one_line(cell: object) -> str:
    return (
        "–"
        if pd.isna(cell) is True
        else " ".join(printable(f"{cell:g}" if isinstance(cell, float) else str(cell)).split())
    )


def write_figures(figures: Mapping[str, go.Figure], folder: Path) -> None:
    """As PNG and PDF, by Kaleido."""
    try:
        import kaleido
        from kaleido.errors import ChromeNotFoundError
    except ImportError:
        raise ValueError("Pictures need Kaleido: run `pip install kaleido`. The tables were written.") from None
    jobs = [
        {"fig": figure, "path": folder / f"{name}.{form}", "opts": {"format": form, "width": 840, "scale": scale}}
        for name, figure in figures.items()
        for form, scale in (("png", 2), ("pdf", 1))
    ]
    try:
        kaleido.write_fig_from_object_sync(jobs, kopts={"mathjax": False}, cancel_on_error=True)
    except ChromeNotFoundError:
        raise ValueError(
            "Pictures need Chrome or Chromium: run `plotly_get_chrome`. The tables were written."
        ) from None
