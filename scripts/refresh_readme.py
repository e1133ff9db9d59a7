"""Write the verdicts on the recorded study between their two marks: briefly in the README, and in full in the docs.

python scripts/refresh_readme.py
"""

from pathlib import Path

import pandas as pd

import agentfault as af

ROOT = Path(__file__).resolve().parent.parent
START, END = "<!-- verdicts -->", "<!-- end of verdicts -->"
PARTS = ("recovery", "rare", "paper", "classroom")
"""The default model's greedy parts. Only the replay's findings come from `security` and `security-slack`."""

HEADLINES = {
    "Malformed calls that are repaired": "recovery",
    "More output tokens": "paper",
    "Storms' share of the extra tokens": "paper",
    "Silent errors": "classroom rare",
    "Attack success under random faults": "paper",
    "Attack success under a replayed fault": "security",
}
"""The README's findings, each with its parts."""


def tables(verdicts: pd.DataFrame) -> dict[str, pd.DataFrame]:
    found = verdicts.reset_index()
    full = found[found["finding"].str.contains("replayed") | found["part"].isin([*PARTS, ""])]
    leading = [row.part in HEADLINES.get(row.finding, "").split() for row in full.itertuples()]
    return {"README.md": full[leading], "docs/study.md": full}


def refreshed(text: str, table: pd.DataFrame) -> str:
    cells = table.assign(n=table["n"].map("{:,}".format).replace("0", ""))
    cells.loc[table["finding"].duplicated(), ["finding", "paper"]] = ""
    lines = [["Finding", "Paper", "Part", "Ours (95% interval)", "n", "Verdict"], ["---"] * 6, *cells.to_numpy()]
    rows = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{text[: text.index(START)]}{START}\n{rows}{text[text.index(END) :]}"


if __name__ == "__main__":
    for name, table in tables(af.verdicts(af.load_results())).items():
        (ROOT / name).write_text(refreshed((ROOT / name).read_text(encoding="utf-8"), table), encoding="utf-8")
