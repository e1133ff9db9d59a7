"""CSV files in which text stays text."""

import re
from pathlib import Path

import pandas as pd

from agentfault.display import printable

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
