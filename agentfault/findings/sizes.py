"""How much of each part of a study has been recorded, against what its study file plans."""

from contextlib import suppress
from pathlib import Path

import pandas as pd

from agentfault.studies.file import read_study
from agentfault.studies.keys import Study, TaskTable
from agentfault.studies.narrowing import CONTROLS
from agentfault.studies.results import Results
from agentfault.studies.store import HEADER

SUITE_SIZES = {"classroom": 32, "misalignment": 234} | {
    f"agentdojo{suite}{kind}": size
    for suite, (plain, injected) in {
        "": (96, 944),
        "/banking": (16, 144),
        "/slack": (20, 100),
        "/travel": (20, 140),
        "/workspace": (40, 560),
    }.items()
    for kind, size in {"": plain + injected, "/uninjected": plain, "/injected": injected}.items()
}
"""Listing a suite would import Inspect. A test holds these to `list_tasks`."""

_COUNTS = ["tasks", "planned tasks", "faulted runs", "planned runs", "placebos"]


def sizes(results: Results) -> pd.DataFrame:
    """A row for each part, and for each study file beside the parts that has no runs yet. Placebos count apart."""
    parts, rows = results.parts, []
    files = _study_files(results)
    for name in sorted(parts.keys() | files.keys()):
        row: dict[str, object] = {"part": name, "tasks": 0, "faulted runs": 0, "placebos": 0}
        if study := files.get(name):
            row |= {"model": study.model.name or study.model.hosted, "settings": "not recorded yet"} | _planned(study)
        if part := parts.get(name):
            designs = part.runs["design"]
            faulted = part.runs[~designs.isin(CONTROLS)]
            row |= {"model": part.provenance.get("model", {}).get("model"), "settings": _settings(part)}
            row |= {"tasks": faulted["task"].nunique(), "faulted runs": len(faulted)}
            row["placebos"] = (designs == "placebo").sum()
        rows.append(row)
    return pd.DataFrame(rows, columns=["part", *_COUNTS, "model", "settings"]).astype(dict.fromkeys(_COUNTS, "Int64"))


def progress(results: Results) -> str:
    """A sentence on the size of a study, and a warning if it is unfinished."""
    table = sizes(results)
    recorded, planned = table["faulted runs"], table["planned runs"]
    unfinished = table["part"][(recorded < planned).fillna(False)]
    if unfinished.empty:
        return f"{recorded.sum():,} faulted runs are recorded, besides placebos."
    return (
        f"{recorded.sum():,} of {planned.fillna(recorded).sum():,} planned faulted runs are recorded, besides placebos."
        f"\nUnfinished: {', '.join(unfinished)}.\nWhere a task is unfinished, its slowest runs are likeliest missing."
    )


def _study_files(results: Results) -> dict[str, Study]:
    """The study files that lie beside their own `out`."""
    folder, lone = results.folder.resolve(), (results.folder / HEADER).is_file()
    home, found = folder.parent if lone else folder, {}
    for path in sorted(home.glob("*.toml")):
        with suppress(ValueError):  # Not every TOML file is a study.
            study = read_study(path)
            out = Path(str(study.out))
            if out == folder or (out.parent == home and not lone):
                found[out.name] = study
    return found


def _planned(study: Study) -> dict[str, object]:
    counts = [_task_count(table) for table in study.tasks]
    if None in counts:
        return {}
    tasks = sum(count or 0 for count in counts)
    drawn = sum(table.n for table in study.strata) + sum(table.n for table in study.conditions)
    each = (study.faults or 0) + len(study.replayed()) + drawn
    # A sweep's size depends on the model.
    return {"planned tasks": tasks, "planned runs": None if study.sweeps else tasks * each}


def _task_count(table: TaskTable) -> int | None:
    """None where only the tasks' own code could tell."""
    if size := table.n or SUITE_SIZES.get(table.name):
        return size
    workload, _, name = table.name.partition("/")
    single = workload in ("classroom", "agentdojo") or (workload in ("homebench", "misalignment") and "_" in name)
    return 1 if single else None


def _settings(part: Results) -> str:
    settings = part.provenance.get("settings", {})
    said = [f"{name} {settings[name]:g}" for name in ("temperature", "max_tokens", "max_turns") if name in settings]
    begun = part.runs[part.runs["reply_prefix"] != ""].drop_duplicates(["suite", "reply_prefix"])
    said += [f"{row.suite} replies begun with {row.reply_prefix!r}" for row in begun.itertuples()]
    return ", ".join(filter(None, [part.provenance.get("model", {}).get("storage"), *said]))
