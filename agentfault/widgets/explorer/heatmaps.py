"""Recorded heatmaps on disk. Those of one weight and one turn are alike, so they share a file."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from agentfault.analysis.tracing import Trace, pictured_turn
from agentfault.faults.base import at_site
from agentfault.studies.jsonl import dumps, loads
from agentfault.widgets.explorer.pictures import Picture

STEPS = 4
"""Steps to a doubling. A distance is then kept to within 9%, which is finer than the colours."""

_FAR = 8000
"""No number has this many steps. It stands for infinity, its negative for zero, and the next for NaN."""


def heatmap_path(folder: Path, found: Trace) -> Path:
    """Named by all but the bits that a heatmap depends on, so that none is shown beside another run than its own."""
    (fault,), turn = at_site(found.faulty.faults, "weight"), found.clean.turns[pictured_turn(found)]
    key = [fault.parameter, list(fault.index), turn.prompt_hash, list(turn.token_ids), found.clean.numerics]
    return folder / "heatmaps" / f"{hashlib.sha256(dumps(key).encode()).hexdigest()[:12]}.npz"


def write_heatmaps(path: Path, pictures: Sequence[Picture]) -> None:
    """Each is stored as its difference from the one before, so neighbouring bits should follow each other."""
    with np.errstate(divide="ignore"):
        logs = np.round(STEPS * np.log2([picture.distances for picture in pictures]))
    steps = np.nan_to_num(logs, neginf=-_FAR, posinf=_FAR, nan=_FAR + 1).astype(np.int16)
    text = {"tokens": list(pictures[0].tokens), "faults": [repr(picture.faults) for picture in pictures]}
    draft = path.with_name(f"draft-{path.name}")
    changes = np.diff(steps, axis=0, prepend=np.int16(0))
    np.savez_compressed(draft, changes=changes, text=np.frombuffer(dumps(text).encode(), np.uint8))
    draft.replace(path)


def read_heatmap(folder: Path, found: Trace) -> Picture | None:
    path, name = heatmap_path(folder, found), repr(found.faulty.faults)
    if not path.is_file():
        return None
    with np.load(path, allow_pickle=False) as arrays:
        changes, text = arrays["changes"], loads(arrays["text"].tobytes())
    if name not in text["faults"]:
        return None
    steps = changes[: text["faults"].index(name) + 1].sum(axis=0)
    with np.errstate(over="ignore"):
        distances = np.where(steps > _FAR, np.nan, np.exp2(steps / STEPS))
    return Picture.of(found, distances, tuple(text["tokens"]))
