"""`agentfault report`: a study as one HTML page and CSV files."""

import argparse
from pathlib import Path


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "write a study's tables as one self-contained HTML page, and as CSV files"
    parser = subparsers.add_parser("report", help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.add_argument("folder", type=Path, help="the folder of a campaign, finished or not")
    parser.add_argument(
        "--out", type=Path, help="a folder, or an .html file with the CSV files beside it (default: FOLDER/report)"
    )
    parser.set_defaults(func=report)


def report(args: argparse.Namespace) -> None:
    from agentfault.campaigns.results import load_results
    from agentfault.views.markup import printable
    from agentfault.views.report import report_html
    from agentfault.views.spreadsheet import write_csv

    results = load_results(args.folder)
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
    out = (args.out or results.folder / "report").expanduser()
    page = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(report_html(results.folder.resolve().name, results.provenance, tables), encoding="utf-8")
    for name, table in tables.items():
        write_csv(table, page.with_name(f"{name}.csv"))
    print(printable(f"Wrote {page}, and {len(tables)} CSV files beside it."))
