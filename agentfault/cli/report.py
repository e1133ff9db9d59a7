"""`agentfault report`: a study as one HTML page and CSV files."""

import argparse
from pathlib import Path

_SUMMARY = "write a study as one HTML page that works offline, and its tables as CSV files"
_ABOUT = (
    "Write a study as one HTML page that fetches nothing: its findings, every run beside its twin, with a filter by "
    "task, layer, matrix, bit and outcome, and its tables. Beside it go CSV files of the tables, in UTF-8, in which "
    "text that a spreadsheet would run as a formula gets an apostrophe. It replaces files of the same names."
)


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser("report", help=_SUMMARY, description=_ABOUT)
    parser.add_argument("folder", type=Path, help="the folder of a campaign, finished or not, or a folder of them")
    parser.add_argument(
        "--out", type=Path, help="a folder, or an .html file with the CSV files beside it (default: FOLDER/report)"
    )
    parser.set_defaults(func=report)


def report(args: argparse.Namespace) -> None:
    import pandas as pd

    from agentfault.display import printable
    from agentfault.studies.expectations import judge
    from agentfault.studies.results import load_results
    from agentfault.views.files import write_csv
    from agentfault.views.report import report_html

    results = load_results(args.folder)
    out = (args.out or results.folder / "report").expanduser()
    page = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    for folder in page.absolute().parents:
        if folder.is_file():
            raise ValueError(f"{folder} is a file. Give --out a folder, or a name that ends in .html.")
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.touch()
    except OSError as error:
        raise ValueError(f"Cannot write {page.absolute()}: {error.strerror}. Name another place with --out.") from None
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
    if judged := {name: matrix for name, part in results.parts.items() if len(matrix := judge(part))}:
        matrix = pd.concat(judged, names=["part", None])
        tables["expectations"] = matrix.reset_index("part", drop="part" not in results.runs)
    page.write_text(report_html(results, tables), encoding="utf-8")
    for name, table in tables.items():
        write_csv(table, page.with_name(f"{name}.csv"))
    print(printable(f"Wrote {page}, and {len(tables)} CSV files beside it."))
