"""Copy figures/verdicts.csv into the README, between its two marks.

agentfault figures && python scripts/refresh_readme.py
"""

import csv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
START, END = "<!-- verdicts -->", "<!-- end of verdicts -->"
COLUMNS = ("finding", "paper", "part", "ours (95% interval)", "n", "verdict")


def refreshed(readme: str) -> str:
    with (ROOT / "figures" / "verdicts.csv").open(encoding="utf-8", newline="") as file:
        rows = [[row[column].removeprefix("'") for column in COLUMNS] for row in csv.DictReader(file)]
    lines = [[column.capitalize() for column in COLUMNS], ["---"] * len(COLUMNS)]
    for row, above in zip(rows, [[""], *rows], strict=False):
        lines.append(["", "", *row[2:]] if row[0] == above[0] else row)
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{readme[: readme.index(START)]}{START}\n{table}\n{readme[readme.index(END) :]}"


if __name__ == "__main__":
    path = ROOT / "README.md"
    path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
