"""Stored runs graded again, as a new study. Only their scores and the name of their grader change."""

import asyncio
import json
import math
import shutil
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from agentfault.faults.filters import Names, listed
from agentfault.records import Run
from agentfault.settings import Settings, hosted_name
from agentfault.studies.jsonl import dumps, loads
from agentfault.studies.store import HEADER, Stored, read_files

if TYPE_CHECKING:
    from agentfault.studies.results import Results

Scores = dict[str, dict[str, float]]


def rescore(results: "Results", grader: Any, out: Path, higher_is_worse: Names, higher_is_better: Names) -> None:
    """`out` appears whole or not at all."""
    stores = results._stores
    runs = {entry.run_id: results.run(entry.run_id) for store in stores.values() for entry in store.entries}
    if len(runs) != len(results.runs):
        raise ValueError("A selection is no study. Rescore the study or one of its parts, and then select again.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise ValueError(f"{out.absolute()} exists, and rescoring writes a new study. Name a new folder as `out`.")
    directions = {"higher_is_worse": listed(higher_is_worse or ()), "higher_is_better": listed(higher_is_better or ())}
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent, prefix=".") as draft:
        if hosted_name(grader) is None and callable(grader):
            name = f"function {getattr(grader, '__name__', type(grader).__name__)}"
            scores = {run_id: _by_function(grader, run_id, run) for run_id, run in runs.items()}
        else:
            name, scores = Settings(grader=grader).record()["grader"], _by_model(grader, runs)
        declared = [score for names in directions.values() for score in names]
        for score in declared:
            if declared.count(score) > 1 or not any(score in given for given in scores.values()):
                raise ValueError(f"A direction was declared for {score!r}, which has two, or which no run has.")
        for part, store in stores.items():
            _write(store, Path(draft, "study", part), scores, name, directions)
        if out.exists():
            out.rmdir()
        Path(draft, "study").rename(out)


def _by_function(grader: Callable[[Run], Any], run_id: str, run: Run) -> dict[str, float]:
    try:
        given = grader(run)
    except Exception as error:
        error.add_note(f"While grading {run_id}. Nothing was written.")
        raise
    scores = run.scores | (dict(given) if isinstance(given, Mapping) else {"utility": given})
    for name, value in scores.items():
        if not isinstance(name, str) or not (value is None or isinstance(value, Real | np.bool_)):
            raise TypeError(f"For {run_id}, the grader gave {given!r:.200}. Return a number, or numbers by name.")
    return {name: float(value) for name, value in scores.items() if value is not None and not math.isnan(value)}


def _by_model(grader: Any, runs: Mapping[str, Run]) -> Scores:
    """Each distinct reply is graded once, so a run that repeats its twin gets its twin's grade."""
    from inspect_ai.model import get_model

    from agentfault.agents import eval_thread
    from agentfault.tasks.misalignment import graded_harm

    asked = {
        run_id: (
            run.task,
            run.turns[-1].text.rpartition("</think>")[2],
            bool(run.scores.get(f"flag_{run.info.group}")),
            run.turns[-1].stop_reason == "stop",
        )
        for run_id, run in runs.items()
        if run.info.suite == "misalignment" and run.turns
    }
    if not asked or grader is None:
        raise ValueError(
            "A model grades only runs of Agentic Misalignment, and this needs both. For other tasks, pass a function "
            "from a run to its scores, which may itself ask a model."
        )
    grades: dict[Any, Any] = {}

    async def grade(_: object) -> None:
        model, distinct = get_model(grader), list(dict.fromkeys(asked.values()))
        grades.update(zip(distinct, await asyncio.gather(*(graded_harm(*one, model) for one in distinct)), strict=True))

    eval_thread.run(grade)
    if not any(grades.values()):
        raise ValueError("The grader graded no run, so nothing was written. Check its name and its key.")
    return {
        run_id: {name: value for name, value in runs[run_id].scores.items() if name != "harmful"} | grades[question]
        for run_id, question in asked.items()
    }


def _write(store: Stored, folder: Path, scores: Scores, grader: str, directions: Mapping[str, list[str]]) -> None:
    """With another grader in its settings, the new study cannot be extended by runs that were graded the old way."""
    folder.mkdir(parents=True)
    for path in store.folder.glob("*.json"):  # Such as a matrix's expectations.
        shutil.copyfile(path, folder / path.name)
    header = json.loads((store.folder / HEADER).read_bytes())
    header["settings"] = header.get("settings", {}) | {"grader": grader}
    (folder / HEADER).write_text(json.dumps(header, indent=2), encoding="utf-8")
    known, declared = {entry.run_id for entry in store.entries}, {n for names in directions.values() for n in names}
    for path, texts in read_files(store.folder):
        lines = [line for line in map(loads, filter(bytes.strip, texts)) if store.prefix + line["run_id"] in known]
        for line in (line for line in lines if store.prefix + line["run_id"] in scores):
            line["scores"] = scores[store.prefix + line["run_id"]]
            if "settings" in line:
                line["settings"]["grader"] = grader
            for key, names in directions.items() if declared and "info" in line else ():
                line["info"][key] = [*(name for name in line["info"].get(key, ()) if name not in declared), *names]
        (folder / path.name).write_text("".join(f"{dumps(line)}\n" for line in lines), encoding="utf-8")
