"""Reading a study's folder: `study.json`, and one line of `runs-NNNN.jsonl` for each finished run."""

import json
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from agentfault.records import Run
from agentfault.studies.coverage import Plans, after_a_gap, as_stored, joined, place_of, replanned
from agentfault.studies.encoding import Decoded, Record, typed
from agentfault.studies.jsonl import loads
from agentfault.studies.schema import DESIGNS, STUDY

FORMAT = 3
HEADER = "study.json"
BOOKKEEPING = ("plan", "tasks", "files", "lines")
"""The keys of the header that say what the folder should hold, and not what was studied."""


@dataclass(frozen=True)
class Entry:
    """A stored run and its place in the study.

    `weight` is proportional to the inverse of the draw's chance: 1 for a fresh fault, and on average 1 over a task's
    draws from strata that cover the pool. It is NaN where the draw says nothing of the uniform rate. A run is not
    `in_rates` if it follows a missing one, lies past the plan, was searched for, or is a further twin of its task.
    """

    run_id: str
    twin_id: str | None
    design: str
    stratum: str | None
    weight: float
    run: Run
    condition: str | None = None
    in_rates: bool = True


@dataclass(frozen=True)
class Stored:
    """`entries` are sorted by task, design and draw, whatever the order in which they finished.

    `unfinished` says how many of the runs in `plans` there are, unless all are. `prefix` was put before each run id.
    """

    folder: Path
    header: dict[str, Any]
    entries: list[Entry]
    plans: Plans
    unfinished: str
    prefix: str = ""


def read_store(folder: str | PathLike[str]) -> Stored:
    """Every finished run in `folder`. It takes no lock and writes nothing, so a campaign may be running."""
    folder = Path(folder).expanduser()
    twins: dict[str, Decoded] = {}
    found: dict[str, tuple[Record, Run]] = {}
    written, read = read_header(folder).get("lines", 0), list(read_lines(folder))
    for place, line in sorted(read, key=lambda item: item[1]["twin_id"] is not None):
        with intact(place):
            decoded = Decoded(line, twins[line["twin_id"]] if line["twin_id"] else None)
        if line["twin_id"] is None:
            twins.setdefault(line["run_id"], decoded)
        found.setdefault(line["run_id"], (line, decoded.run))

    # Read last: a running campaign declares a stratum, or a larger plan, before the first run of it.
    header = read_header(folder)
    lines = sorted(
        (line for line, _ in found.values()),
        key=lambda line: (
            line["task"],
            DESIGNS.index(line["design"]),
            line["stratum"] or "",
            line["draw"],
            line["run_id"],
        ),
    )
    places = [place_of(line["run_id"], line["task"], line["design"], line["draw"]) for line in lines]
    plans = joined(header.get("plan", ()), filter(None, places))
    present = {(task, series, n) for task, series, n in filter(None, places) if n < plans[task][series]}
    passed = after_a_gap(plans, present) | (set(filter(None, places)) - present)
    for line, at in zip(lines, places, strict=True):
        line["in_rates"] = line["design"] != "search" and at not in passed
        if at:
            passed.add(at)

    draws = Counter(
        (line["task"], line["stratum"]) for line in lines if line["design"] == "stratum" and line["in_rates"]
    )
    totals = Counter(task for task, _ in draws.elements())
    entries = []
    for line in lines:
        run_id, task, design, in_rates = line["run_id"], line["task"], line["design"], line["in_rates"]
        weight = 1.0 if design == "fresh" and in_rates else math.nan
        stratum, condition = (line["stratum"], None) if design == "stratum" else (None, line["stratum"])
        if stratum:
            with intact(str(folder / HEADER)):
                share = header["strata"][stratum]["share"]
            weight = share * totals[task] / draws[task, stratum] if in_rates else math.nan
        entries.append(Entry(run_id, line["twin_id"], design, stratum, weight, found[run_id][1], condition, in_rates))

    planned = sum(n for lengths in plans.values() for n in lengths.values())
    if "plan" not in header and planned == len(present):
        planned += any(path.read_bytes().rpartition(b"\n")[2] for path in run_files(folder)[-1:])
    of = f"{planned:,}" if "plan" in header else f"at least {planned:,}"
    unfinished = f"Unfinished: {len(present):,} of {of} runs" if len(present) < planned else ""
    if not unfinished and len(read) < written:
        unfinished = f"Unfinished: its files have lost {written - len(read):,} of {written:,} runs"
    return Stored(folder, header, entries, plans, unfinished)


def plan_with(folder: Path, asked: dict[str, Any]) -> list[dict[str, Any]]:
    """The header's `plan` once a call has asked for these `runs` of these `tasks`."""
    lines = (line for _, line in read_lines(folder)) if run_files(folder) else ()
    places = {at for line in lines if (at := place_of(line["run_id"], line["task"], line["design"], line["draw"]))}
    old = joined(read_header(folder).get("plan", ()), places) if places else {}
    return as_stored(replanned(asked, old, places))


def read_header(folder: Path) -> dict[str, Any]:
    """Formats 1 and 2 have no `files`. Their files are numbered from 1, and only the last was still open."""
    path, whole = folder / HEADER, str(folder.absolute())
    if not folder.is_dir():
        what = "is a file" if folder.exists() else "does not exist"
        raise ValueError(f"{whole!r} {what}. Name the folder that was a campaign's `out`.")
    if not path.is_file():
        inside = sorted(str(header.parent) for header in folder.glob(f"*/{HEADER}"))
        hint = f"Did you mean {inside[0]!r}?" if inside else "Name the folder that was a campaign's `out`."
        raise ValueError(f"{whole!r} holds no study: it has no {HEADER}. {hint}")
    with intact(str(path)):
        header = json.loads(path.read_bytes())
        newer = header["format"] > FORMAT
    if newer:
        raise ValueError(
            f"The study in {whole!r} has format {header['format']}, and this version of agentfault reads formats "
            f"up to {FORMAT}. Upgrade agentfault-lab."
        )
    with intact(str(path)):
        STUDY.validate_python(header, strict=True)
    last = last_number(folder)
    return header | {"files": header.get("files", {file_name(n): "closed" for n in range(1, last)})}


def file_name(number: int, tag: str = "") -> str:
    return f"runs{tag}-{number:04}.jsonl"


def last_number(folder: Path, tag: str = "") -> int:
    return max((int(path.stem[-4:]) for path in folder.glob(f"runs{tag}-{'[0-9]' * 4}.jsonl")), default=0)


def run_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("runs*-[0-9][0-9][0-9][0-9].jsonl"))


def read_lines(folder: Path) -> Iterator[tuple[str, Record]]:
    """Each line, checked by type, with its file and number."""
    for path, lines in read_files(folder):
        for number, text in enumerate(lines, 1):
            if text.strip():
                place = f"{path}, line {number},"
                with intact(place):
                    line = typed(loads(text))
                yield place, line


def read_files(folder: Path) -> Iterator[tuple[Path, list[bytes]]]:
    """The whole lines of each file. An open file may end in a write that has not finished."""
    files, paths = read_header(folder)["files"], run_files(folder)
    for name in sorted(files.keys() - {path.name for path in paths}):
        raise ValueError(
            f"{(folder / name).absolute()} is missing, so this study is not whole. Restore it from a copy."
        )
    for path in paths:
        data = path.read_bytes()
        if not data.endswith(b"\n") and files.get(path.name) == "closed":
            reopened = read_header(folder)["files"].get(path.name) != "closed" or path.read_bytes() != data
            if not reopened:
                raise ValueError(
                    f"{path.absolute()} ends in mid-line, so this study is not whole. Restore it from a copy, or "
                    "delete the broken line and run the campaign again."
                )
        yield path, data.split(b"\n")[:-1]


@contextmanager
def intact(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, ArithmeticError, StopIteration, RecursionError, zlib.error) as error:
        raise ValueError(
            f"{place} is damaged, or refers to something that is missing ({cause(error)}). Restore it from a copy."
        ) from None


def cause(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return f"{error!r:.200}"
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc'])):.100} is {first['input']!r:.100}: {first['msg']}"
