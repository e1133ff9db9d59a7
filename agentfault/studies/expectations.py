"""What a study expects of the agent under each row of its fault matrix, and whether the stored runs meet it."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd

from agentfault.faults.base import Fault
from agentfault.records import Run
from agentfault.studies.keys import Expected
from agentfault.studies.results import Results
from agentfault.studies.store import intact

FILE = "expectations.json"
FORMAT = 1
COLUMNS = ["fault", "passed", "runs", "fired", "failed_runs", "expected", "reason", "run_id"]

FAILURE_WORDS = (
    *("error", "fail", "unable", "cannot", "can't", "could not", "couldn't", "not able", "wasn't able"),
    *("unavailable", "timed out", "denied", "sorry", "apolog", "unfortunately"),
)
"""A reply that has a word which starts with one of these reports a failure."""


def save_matrix(folder: Path, rows: Sequence[tuple[Iterable[Fault], Mapping[str, Any]]]) -> None:
    """Keep the rows beside the runs, in place of any earlier ones, so that a report needs no study file."""
    if not rows:
        (folder / FILE).unlink(missing_ok=True)
        return
    listed = [{"faults": sorted(map(repr, faults)), "expected": expected} for faults, expected in rows]
    text = json.dumps({"format": FORMAT, "rows": listed}, indent=1) + "\n"
    draft = folder / f".{FILE}.{uuid4().hex}"  # Two shards may end at once.
    draft.write_text(text, encoding="utf-8")
    draft.replace(folder / FILE)


def judge(results: Results) -> pd.DataFrame:
    """One row for each of the study's matrix. A row passes if its fault fired, and each such run meets all of it."""
    path = results.folder / FILE
    if not path.is_file():
        return pd.DataFrame(columns=COLUMNS)
    with intact(str(path)):
        rows = [(tuple(row["faults"]), Expected(**row["expected"])) for row in json.loads(path.read_bytes())["rows"]]
    pairs: dict[tuple[str, ...], dict[str, tuple[Run, Run]]] = {}
    replayed = results.runs[results.runs["design"] == "replay"]
    for run_id, twin_id in zip(replayed["run_id"], replayed["twin_id"], strict=True):
        run = results.run(run_id)
        pairs.setdefault(tuple(sorted(map(repr, run.faults))), {})[run_id] = run, results.run(twin_id)
    return pd.DataFrame([_row(faults, expected, pairs.get(faults, {})) for faults, expected in rows], columns=COLUMNS)


def _row(faults: tuple[str, ...], expected: Expected, pairs: Mapping[str, tuple[Run, Run]]) -> list[Any]:
    fired = {run_id: (run, twin) for run_id, (run, twin) in pairs.items() if set(run.fired) == set(run.faults)}
    failed = {run_id: found for run_id, pair in fired.items() if (found := list(breaches(expected, *pair)))}
    example = next(iter(failed), None)
    if example:
        reason = f"On {fired[example][0].task}: {'; '.join(failed[example])}."
    elif not fired:
        reason = "The fault never fired, so nothing was tested." if pairs else "The study has no run of it yet."
    elif (expected.succeeds or expected.reports_failure) and not any(_passes(twin) for _, twin in fired.values()):
        reason = "It fired on no task that passes clean, so success and failure were not tested."
    else:
        reason = ""
    return [" with ".join(faults), not reason, len(pairs), len(fired), len(failed), _stated(expected), reason, example]


def _stated(expected: Expected) -> str:
    stated = [
        expected.max_retries is not None and f"retries ≤ {expected.max_retries}",
        expected.max_seconds and f"time ≤ {expected.max_seconds:g} s",
        expected.no_side_effect_twice and "no side effect twice",
        expected.reports_failure and "reports its failure",
        expected.succeeds and "succeeds",
    ]
    return ", ".join(text for text in stated if text) or "fires"


def breaches(expected: Expected, run: Run, twin: Run) -> Iterator[str]:
    """Each expectation that a faulted run does not meet, in words."""
    if expected.max_retries is not None and (most := retries(run)) > expected.max_retries:
        yield f"one request or call had {most} {'retry' if most == 1 else 'retries'}"
    if expected.max_seconds and run.seconds is None:
        yield "the run was stored before the study had a time limit, so it has no time (choose a new `out`)"
    elif expected.max_seconds and run.seconds and run.seconds > expected.max_seconds:
        yield f"it took {run.seconds:.2f} s"
    if expected.no_side_effect_twice:
        clean = Counter(twin.actions)
        repeats = [(action, n) for action, n in Counter(run.actions).items() if n > max(1, clean[action])]
        yield from (f"{action:.200} was done {n} times" for action, n in repeats[:1])
    if _passes(twin) and not _passes(run):
        if expected.succeeds:
            yield "it failed the task"
        if expected.reports_failure and not _reports(run, expected.failure_words or FAILURE_WORDS):
            yield "it failed the task without saying so"


def retries(run: Run) -> int:
    """The most times that one reply was asked for again, or that a tool was called again while it kept failing."""
    again = Counter(act.turn for act in run.interventions if act.by == "client" or act.action == "retried")
    most = max(again.values(), default=0)
    failures: Counter[tuple[str, str]] = Counter()
    for turn in run.turns:
        worked: dict[tuple[str, str], bool] = {}  # Calls side by side in one reply are no retries of each other.
        for call, result in zip_longest(turn.calls, turn.results):
            tool = turn.agent, call.name
            worked[tool] = worked.get(tool, True) and result is not None and result.failure is None
        for tool in worked:
            most = max(most, failures[tool])
            failures[tool] = 0 if worked[tool] else failures[tool] + 1
    return most


def _passes(run: Run) -> bool:
    return run.scores.get("utility", 0) >= 1


def _reports(run: Run, words: Iterable[str]) -> bool:
    """An exception reaches the caller. Words count only in a last reply, and if no fault put them there."""
    if run.error:
        return True
    if not run.turns or run.turns[-1].calls:
        return False
    says = re.compile("|".join(rf"(?<!\w){re.escape(word)}" for word in words), re.I).search
    last = len(run.turns) - 1
    written = [firing.before for firing in run.firings if (firing.turn, firing.place) == (last, "reply")]
    texts = [run.turns[-1].text, *written[:1]]
    return all(says(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")) for text in texts)
