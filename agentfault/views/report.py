"""A study's tables as one HTML page, without scripts and without anything to fetch."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from agentfault.views.markup import CLEAN, FAULTY, printable

MAX_ROWS = 120
"""The most rows of one design that the page shows of a table. The CSV files have all."""

Row = dict[str, Any]


def report_html(title: str, provenance: Mapping[str, Any], tables: Mapping[str, pd.DataFrame]) -> str:
    environment = Environment(
        loader=PackageLoader("agentfault.views", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["shown"] = _shown
    environment.tests["known"] = pd.notna
    runs = tables["runs"]
    page = environment.get_template("report.html").render(
        title=title,
        provenance=list(_flat(provenance)),
        blocks={name: list(_blocks(table)) for name, table in tables.items() if name != "runs"},
        designs=runs["design"].value_counts().to_dict(),
        tasks=runs["task"].nunique(),
        units=len(runs[["suite", "unit"]].drop_duplicates()),
        prefixes=sorted(set(runs["reply_prefix"]) - {""}),
        colours={"clean": CLEAN, "faulty": FAULTY},
        max_rows=MAX_ROWS,
    )
    return printable(page)


def _blocks(table: pd.DataFrame) -> Iterator[tuple[str, str, list[Row]]]:
    """A table's rows for each design and stratum."""
    blocks: dict[tuple[str, str], list[Row]] = {}
    for row in table.to_dict("records"):
        stratum = row["stratum"] if pd.notna(row.get("stratum")) else ""
        blocks.setdefault((row["design"], stratum), []).append(row)
    return ((*key, rows) for key, rows in blocks.items())


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flat(item, f"{name} / {key}" if name else key)
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        yield from _flat(dict(enumerate(value, 1)), name)
    else:
        yield name, value


def _shown(value: Any, form: str) -> str:
    """A number in a format such as ".1%". Only 0 is shown as 0, and nothing as a dash."""
    if pd.isna(value):
        return "–"
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    text = format(value, form)
    if value and not text.strip("+-0.%"):
        text = f"{value * 100:.1g}%" if form.endswith("%") else f"{value:.1g}"
    return text.replace("-", "−") if value else text.lstrip("+-")
