"""`agentfault report`: a study as one HTML page and CSV files."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from agentfault.studies.results import Results


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "write a study's tables as one self-contained HTML page, and as CSV files"
    parser = subparsers.add_parser("report", help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.add_argument("folder", type=Path, help="the folder of a campaign, finished or not, or a folder of them")
    parser.add_argument(
        "--out", type=Path, help="a folder, or an .html file with the CSV files beside it (default: FOLDER/report)"
    )
    parser.set_defaults(func=report)


def report(args: argparse.Namespace) -> None:
    from agentfault.display import printable
    from agentfault.studies.results import load_results
    from agentfault.views.report import index_html

    results = load_results(args.folder)
    out = (args.out or results.folder / "report").expanduser()
    page = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    for folder in page.absolute().parents:
        if folder.is_file():
            raise ValueError(f"{folder} is a file. Give --out a folder, or a name that ends in .html.")
    if "part" not in results.runs:
        print(printable(f"Wrote {page}, and {len(_write(results, page))} CSV files beside it."))
        return
    parts = {name: _write(part, page.parent / name / "report.html") for name, part in results.parts.items()}
    page.write_text(index_html(results.folder.resolve().name, parts, results.unfinished), encoding="utf-8")
    print(printable(f"Wrote {page}, and beside it a folder for each of {len(parts)} parts."))


def _write(results: "Results", page: Path) -> "dict[str, pd.DataFrame]":
    """One study's page and CSV files. Returns their tables."""
    from agentfault.studies.expectations import judge
    from agentfault.views.report import report_html
    from agentfault.views.spreadsheet import write_csv

    tables = {
        "outcomes": results.outcomes(),
        "damage": results.damage(),
        "damage_by_bit": results.damage(by="top_bit"),
        "recovery": results.recovery(),
        "cost": results.cost(),
        "security": results.security(),
        "scores": results.scores(),
        "scores_by_group": results.scores(by="group"),
        "runs": results.runs,
    }
    if len(matrix := judge(results)):
        tables["expectations"] = matrix
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.touch()
    except OSError as error:
        raise ValueError(f"Cannot write {page.absolute()}: {error.strerror}. Name another place with --out.") from None
    page.write_text(
        report_html(results.folder.resolve().name, results.provenance, tables, results.unfinished), encoding="utf-8"
    )
    for name, table in tables.items():
        write_csv(table, page.with_name(f"{name}.csv"))
    return tables
