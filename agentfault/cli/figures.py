"""`agentfault figures`: every figure and table of the recorded studies, as files."""

import argparse
from pathlib import Path


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "write the recorded studies' figures as PNG and PDF, and their tables as CSV and LaTeX"
    parser = subparsers.add_parser("figures", help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.add_argument("--out", type=Path, default=Path("figures"), help="the folder (default: figures)")
    parser.add_argument("--tables", action="store_true", help="only the tables, which need neither Kaleido nor Chrome")
    parser.set_defaults(func=figures)


def figures(args: argparse.Namespace) -> None:
    import pandas as pd

    from agentfault.display import printable
    from agentfault.findings.export import exhibits, write_figures, write_table

    out = args.out.expanduser()
    out.mkdir(parents=True, exist_ok=True)
    made = exhibits()
    tables = {name: table for name, table in made.items() if isinstance(table, pd.DataFrame)}
    pictures = {} if args.tables else {name: figure for name, figure in made.items() if name not in tables}
    for name, table in tables.items():
        write_table(table, out / name)
    if pictures:
        write_figures(pictures, out)
    print(printable(f"Wrote {len(tables)} tables and {len(pictures)} figures to {out}."))
