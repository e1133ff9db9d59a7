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

from agentfault.campaigns.encoding import Decoded, Record
from agentfault.campaigns.jsonl import loads
from agentfault.records import Run

FORMAT = 2
HEADER = "study.json"
DESIGNS = ("clean", "fresh", "stratum", "replay", "sweep", "placebo", "guarded", "condition")


@dataclass(frozen=True)
class Entry:
    """A stored run and its place in the study.

    `weight` is proportional to the inverse of the draw's chance: 1 for a fresh fault, and on average 1 over a task's
    draws from strata that cover the pool. It is NaN where the draw says nothing of the uniform rate.
    """

    run_id: str
    twin_id: str | None
    design: str
    stratum: str | None
    weight: float
    run: Run
    condition: str | None = None


@dataclass(frozen=True)
class Stored:
    """`entries` are sorted by task, design and draw, whatever the order in which they finished."""

    header: dict[str, Any]
    entries: list[Entry]


def read_store(folder: str | PathLike[str]) -> Stored:
    """Every finished run in `folder`. It takes no lock and writes nothing, so a campaign may be running."""
    folder = Path(folder).expanduser()
    read_header(folder)
    twins: dict[str, Decoded] = {}
    found: dict[str, tuple[tuple[Any, ...], Run]] = {}
    for place, record in read_records(folder):
        with intact(place):
            run_id, twin_id, design = record["run_id"], record["twin_id"], record["design"]
            decoded = Decoded(record, twins[twin_id] if twin_id else None)
            if twin_id is None:
                twins[run_id] = decoded
            order = (record["task"], DESIGNS.index(design), record["stratum"] or "", record["draw"], run_id, twin_id)
            found.setdefault(run_id, (order, decoded.run))

    # Read again: a running campaign may have added a stratum, which it declares before its first run.
    header = read_header(folder)
    draws = Counter((task, stratum) for (task, at, stratum, *_), _ in found.values() if DESIGNS[at] == "stratum")
    totals = Counter(task for task, _ in draws.elements())
    entries = []
    for (task, index, name, _, run_id, twin_id), run in sorted(found.values(), key=lambda item: item[0][:5]):
        design = DESIGNS[index]
        weight = 1.0 if design == "fresh" else math.nan
        stratum, condition = (None, name) if design == "condition" else (name or None, None)
        if stratum:
            with intact(str(folder / HEADER)):
                weight = header["strata"][stratum]["share"] * totals[task] / draws[task, stratum]
        entries.append(Entry(run_id, twin_id, design, stratum, weight, run, condition))
    return Stored(header, entries)


def read_header(folder: Path) -> dict[str, Any]:
    path = folder / HEADER
    if not path.is_file():
        inside = sorted(str(header.parent) for header in folder.glob(f"*/{HEADER}"))
        hint = f"Did you mean {inside[0]!r}?" if inside else "Name the folder that was a campaign's `out`."
        raise ValueError(f"{str(folder)!r} holds no study: it has no {HEADER}. {hint}")
    with intact(str(path)):
        header = json.loads(path.read_bytes())
        newer = header["format"] > FORMAT
    if newer:
        raise ValueError(
            f"The study in {str(folder)!r} has format {header['format']}, and this version of agentfault reads formats "
            f"up to {FORMAT}. Upgrade agentfault-lab."
        )
    return header


def run_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("runs-[0-9][0-9][0-9][0-9].jsonl"))


def read_records(folder: Path) -> Iterator[tuple[str, Record]]:
    """Each record, with its file and line. A last line without a line end is a write that has not finished."""
    for path in run_files(folder):
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):
                    break
                if line.strip():
                    place = f"{path}, line {number},"
                    with intact(place):
                        record = loads(line)
                    yield place, record


@contextmanager
def intact(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, StopIteration, RecursionError, zlib.error) as error:
        raise ValueError(
            f"{place} is damaged, or refers to something that is missing ({error!r:.200}). Restore it from a copy."
        ) from None
