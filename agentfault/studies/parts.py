"""Folders that hold several studies, and the recorded ones that come with agentfault."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from agentfault.errors import unknown
from agentfault.studies.store import HEADER, Stored, read_store

_PACKAGE = Path(__file__).resolve().parent.parent


def recorded_folder(group: str | None = None) -> Path:
    """`data/`, or the folder `group` in it. A wheel has it inside the package, and a checkout beside it."""
    data = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"
    if group is None:
        return data
    groups = sorted(folder.name for folder in data.iterdir() if folder.is_dir())
    if group not in groups:
        raise unknown("recorded group", group, groups)
    return data / group


def studies_in(folder: Path) -> list[Path]:
    """The folder, unless it is no study itself and has some directly inside it."""
    inside = [] if (folder / HEADER).is_file() else sorted(header.parent for header in folder.glob(f"*/{HEADER}"))
    return inside or [folder]


def read_parts(folders: Sequence[Path]) -> dict[str, Stored]:
    """Each study under its folder's name, after those of the folders above if need be. That starts its run ids too."""
    if not folders or len({folder.resolve() for folder in folders}) < len(folders):
        raise ValueError(f"Name at least one study, and each only once, not {list(map(str, folders))!r:.300}.")
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]
    tails = (["-".join(path[1:][-depth:]) for path in paths] for depth in range(1, max(map(len, paths))))
    names = next((names for names in tails if len(set(names)) == len(paths)), [str(n) for n in range(len(paths))])
    parts = {}
    for name, stored in zip(names, map(read_store, folders), strict=True):
        entries = [
            replace(entry, run_id=f"{name}:{entry.run_id}", twin_id=entry.twin_id and f"{name}:{entry.twin_id}")
            for entry in stored.entries
        ]
        parts[name] = replace(stored, entries=entries, prefix=f"{name}:")
    return parts
