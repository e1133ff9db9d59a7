"""A study's tables and figures as files, in which text stays text."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from agentfault.display import printable
from agentfault.views.tables import latex, sites

if TYPE_CHECKING:
    from agentfault.studies.results import Results

DIGITS = 4
"""Significant digits in a table beside a figure. Processors differ in the last of a float's sixteen."""

# Some spreadsheets split cells at a semicolon instead of a comma, and so also start a new row at a line end.
_FORMULA = re.compile(r"(^|[;\t\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table`, with an apostrophe before any text that a spreadsheet would run as a formula."""
    safe = table.copy()
    for column in table.select_dtypes(exclude=["number", "bool"]):
        safe[column] = table[column].astype(object).map(_text)
    safe.rename(columns=_text).to_csv(path, index=False, encoding="utf-8")


def _text(cell: object) -> object:
    return _FORMULA.sub(r"\1'", printable(cell)) if isinstance(cell, str) else cell


def write_tables(results: "Results", folder: Path, over: str) -> int:
    """Each table as CSV, with all its columns, and as LaTeX. Returns how many there are."""
    names = ("outcomes", "damage", "recovery", "cost", "security", "scores")
    tables = {name: getattr(results, name)(over=over) for name in names} | {"sites": sites(results, over=over)}
    note = f"Brackets hold 95% intervals over {over}. {results.unfinished}"
    for name, table in tables.items():
        (folder / f"{name}.tex").write_text(latex(name, table, note), encoding="utf-8")
        rounded = {column: table[column].map(_rounded) for column in table.select_dtypes("floating")}
        write_csv(table.assign(**rounded), folder / f"{name}.csv")
    return len(tables)


def _rounded(value: float) -> float:
    return value if pd.isna(value) or value.is_integer() else float(f"{round(value, 12):.{DIGITS}g}")


def write_figures(results: "Results", folder: Path, over: str) -> int:
    """Each figure as PDF and as PNG, by Kaleido. Returns how many there are."""
    from agentfault.views.plots import KINDS

    try:
        import kaleido
        from kaleido.errors import ChromeNotFoundError
    except ImportError:
        raise ValueError("Pictures need Kaleido: run `pip install kaleido`. The tables were written.") from None
    figures = {kind: results.plot(kind, over=over) for kind in KINDS}
    jobs = [
        {"fig": figure, "path": folder / f"{kind}.{form}", "opts": {"format": form, "scale": scale}}
        for kind, figure in figures.items()
        for form, scale in (("png", 3), ("pdf", 1))
    ]
    try:
        kaleido.write_fig_from_object_sync(jobs, kopts={"mathjax": False}, cancel_on_error=True)
    except ChromeNotFoundError:
        raise ValueError(
            "Pictures need Chrome or Chromium: run `plotly_get_chrome`. The tables were written."
        ) from None
    return len(figures)
