"""`agentfault figures`: a study's figures and tables as files, ready for a paper."""

import argparse
from pathlib import Path

_SUMMARY = "write a study's figures as PDF and PNG, and its tables as LaTeX and CSV"
_ABOUT = (
    "Write a study's figures as PDF and PNG, one column wide, and its tables as CSV and as a LaTeX tabular for "
    "booktabs, with n and 95% intervals. It replaces files of the same names. Figures need `pip install kaleido`, and "
    "Chrome or Chromium."
)


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser("figures", help=_SUMMARY, description=_ABOUT)
    parser.add_argument("folder", type=Path, nargs="?", help="a study, or a folder of them (default: the recorded one)")
    parser.add_argument("--out", type=Path, help="the folder to write to (default: FOLDER/figures, or else figures)")
    parser.add_argument("--tables", action="store_true", help="only the tables, which need neither Kaleido nor Chrome")
    parser.add_argument(
        "--over",
        choices=("tasks", "faults"),
        default="tasks",
        help="whether intervals speak of new tasks and faults (the default), or of these tasks under new faults",
    )
    parser.set_defaults(func=figures)


def figures(args: argparse.Namespace) -> None:
    from agentfault.display import printable
    from agentfault.studies.results import load_results
    from agentfault.views.files import write_figures, write_tables

    results = load_results(args.folder)
    out = (args.out or (args.folder or Path()) / "figures").expanduser()
    out.mkdir(parents=True, exist_ok=True)
    tables = write_tables(results, out, args.over)
    pictures = 0 if args.tables else write_figures(results, out, args.over)
    print(printable(f"Wrote {tables} tables and {pictures} figures to {out}."))
