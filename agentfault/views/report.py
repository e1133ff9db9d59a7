"""A study's tables as one HTML page, without scripts and without anything to fetch."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from agentfault.display import printable
from agentfault.views.markup import CLEAN, FAULTY, UNFINISHED

MAX_ROWS = 120
"""The most rows of one design that the page shows of a table. The CSV files have all."""

Row = dict[str, Any]


def report_html(title: str, provenance: Mapping[str, Any], tables: Mapping[str, pd.DataFrame], unfinished: str) -> str:
    runs, outcomes = tables["runs"], tables["outcomes"]
    groups = outcomes.drop_duplicates(
        [key for key in ("design", "stratum", "condition", "reply_prefix") if key in outcomes]
    )
    return _page(
        "report.html",
        title=title,
        unfinished=unfinished and f"{unfinished}. {UNFINISHED}",
        provenance=list(_flat(provenance)),
        blocks={name: list(_blocks(table)) for name, table in tables.items() if name not in ("runs", "expectations")},
        expectations=tables["expectations"].to_dict("records") if "expectations" in tables else [],
        replayed=list(_replayed(runs)),
        not_fired=groups["not_fired"].sum() if "not_fired" in groups else 0,
        designs=runs["design"].value_counts().to_dict(),
        tasks=runs["task"].nunique(),
        units=len(runs[["suite", "unit"]].drop_duplicates()),
        **{name: sorted(set(runs[name]) - {""}) for name in ("reply_prefix", "team", "guards")},
        max_rows=MAX_ROWS,
    )


def index_html(title: str, parts: Mapping[str, Mapping[str, pd.DataFrame]], unfinished: str) -> str:
    """Links to the report of each part, which lies in a folder of its name."""
    return _page("report_index.html", title=title, parts=parts, unfinished=unfinished)


def _page(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("agentfault.views", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["shown"] = _shown
    environment.tests["known"] = pd.notna
    return printable(environment.get_template(template).render(colours={"clean": CLEAN, "faulty": FAULTY}, **values))


def _blocks(table: pd.DataFrame) -> Iterator[tuple[str, str, list[Row]]]:
    """A table's rows for each design and its stratum or condition. A group in which nothing fired has none to show."""
    label = next(column for column in ("outcome", "measure", "kind", "metric") if column in table)
    blocks: dict[tuple[str, str], list[Row]] = {}
    for row in table.dropna(subset=label).to_dict("records"):
        name = next((row[key] for key in ("stratum", "condition") if pd.notna(row.get(key))), "")
        whole = {key: int(value) for key, value in row.items() if isinstance(value, float) and value.is_integer()}
        blocks.setdefault((row["design"], name), []).append(row | whole)
    return ((*key, rows) for key, rows in blocks.items())


def _replayed(runs: pd.DataFrame) -> Iterator[Row]:
    """Counts for each replayed fault, over the runs in which it fired."""
    success = runs.set_index("run_id")["success"]
    for fault, its_own in runs[(runs["design"] == "replay") & runs["in_rates"]].groupby("fault"):
        fired = its_own[its_own["fired"]]
        yield {
            "fault": fault,
            "runs": len(its_own),
            "fired": len(fired),
            "clean": success[fired["twin_id"]].sum(),
            "faulted": fired["success"].sum(),
            "outcomes": fired["outcome"].value_counts().to_dict(),
        }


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
