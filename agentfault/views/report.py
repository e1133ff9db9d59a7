"""A study as one HTML page with nothing to fetch. Only its list of runs needs the page's one script."""

import base64
import hashlib
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from agentfault.analysis.outcomes import classify
from agentfault.display import capped, printable
from agentfault.records import Run
from agentfault.studies.results import UNFINISHED
from agentfault.views import tables as shown
from agentfault.views.happenings import happenings_text
from agentfault.views.markup import CLEAN, FAULTY, MOST_FOLDED
from agentfault.views.runs import summary
from agentfault.views.tables import UNIFORM, Row, groups
from agentfault.views.transcripts import WITHHELD, Line, ending_lines, opening_lines, turn_lines
from agentfault.views.weights import faults_text

if TYPE_CHECKING:
    from agentfault.studies.results import Results

MAX_ROWS = 300
"""The most rows that the page shows of a table. The CSV files have all."""

_FILTERS = {"part": "part", "design": "design", "task": "task", "layer": "layer", "matrix": "module", "bit": "bits"}


def report_html(results: "Results", tables: Mapping[str, pd.DataFrame]) -> str:
    runs, by_bit = results.runs, tables["damage_by_bit"]
    script = files("agentfault.views").joinpath("report.js").read_text(encoding="utf-8")
    environment = Environment(
        loader=PackageLoader("agentfault.views", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": shown.number, "estimate": shown.estimate, "words": shown.words}
    environment.tests["known"] = pd.notna
    page = environment.get_template("report.html").render(
        colours={"clean": CLEAN, "faulty": FAULTY},
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        title=results.folder.resolve().name,
        unfinished=results.unfinished and f"{results.unfinished}. {UNFINISHED}",
        runs=runs,
        units=len(runs[["suite", "unit"]].drop_duplicates()),
        not_fired=_not_fired(tables["outcomes"]),
        findings=_findings(tables),
        by_bit=[group for group in groups(by_bit, "top_bit") if group.design in (*UNIFORM, "sweep")],
        outcomes=groups(tables["outcomes"], "outcome"),
        cells=lambda name: list(shown.cells(name.partition("_")[0], tables[name])),
        prose=shown.PROSE,
        max_rows=MAX_ROWS,
        expectations=tables["expectations"].to_dict("records") if "expectations" in tables else [],
        replayed=list(_replayed(runs)),
        provenance=list(_flat(results.provenance)),
        data=_browsable(results),
    )
    return printable(page)


def _not_fired(outcomes: pd.DataFrame) -> int:
    """Each group counts once. Weighted rows repeat the runs of the strata."""
    counted = outcomes[(outcomes["design"] != "weighted") & (outcomes["outcome"].fillna("masked") == "masked")]
    return int(counted["not_fired"].sum()) if "not_fired" in counted else 0


def _findings(tables: Mapping[str, pd.DataFrame]) -> list[tuple[str, Row]]:
    """For each group of faulted runs, uniform draws first: the rows of its damage and cost, by measure."""
    costs = {heading: {row["measure"]: row for row in rows[::-1]} for heading, _, rows in groups(tables["cost"], "cap")}
    found = [group for group in groups(tables["damage"], "measure") if group.design != "placebo"]
    found.sort(key=lambda group: group.design not in UNIFORM)
    return [(heading, costs.get(heading, {}) | {row["measure"]: row for row in rows}) for heading, _, rows in found]


def _browsable(results: "Results") -> dict[str, Any]:
    """Every run, for report.js. Runs share most of their turns, so each block of lines is kept once, by number."""
    blocks: dict[tuple[tuple[str, str], ...], int] = {}

    def block(lines: list[Line]) -> int:
        whole = ((line.label, capped(getattr(line.text, "whole", line.text), MOST_FOLDED)) for line in lines)
        return blocks.setdefault(tuple((label, printable(text)) for label, text in whole), len(blocks))

    table = results.runs.astype(object).where(results.runs.notna(), None)
    filters = {name: column for name, column in _FILTERS.items() if column in table} | {"outcome": "outcome"}
    runs: dict[str, Run] = {run_id: results.run(run_id) for run_id in table["run_id"]}
    listed = []
    for row in table.to_dict("records"):
        run, twin = runs[row["run_id"]], runs.get(row["twin_id"])
        causes = [*faults_text(run.faults, run.changes), *happenings_text(run)]
        listed.append(
            {
                "id": row["run_id"],
                "twin": row["twin_id"],
                "cells": ["" if row[column] is None else printable(str(row[column])) for column in filters.values()],
                "harmful": bool(row["harmful"]),
                "evidence": printable(classify(twin, run).evidence) if twin else "",
                "cause": "\n".join(causes),
                "summary": printable(summary(run)),
                "opening": block([Line(WITHHELD)] if run.info.withheld else opening_lines(run)),
                "turns": [block(turn_lines(run, number)) for number in range(len(run.turns))],
                "ending": block(ending_lines(run)),
            }
        )
    return {"filters": list(filters), "runs": listed, "blocks": list(blocks)}


def _replayed(runs: pd.DataFrame) -> Iterator[Row]:
    """Counts for each replayed fault, over the runs in which it fired."""
    success, keys = runs.set_index("run_id")["success"], [key for key in ("part", "fault") if key in runs]
    for names, its_own in runs[(runs["design"] == "replay") & runs["in_rates"]].groupby(keys):
        fired = its_own[its_own["fired"]]
        yield {
            "fault": ": ".join(map(str, names)),
            "counts": [len(its_own), len(fired), success[fired["twin_id"]].sum(), fired["success"].sum()],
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
