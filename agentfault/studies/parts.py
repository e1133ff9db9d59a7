"""Folders that hold several studies, and the recorded ones that come with agentfault."""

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


def read_parts(folder: Path) -> dict[str, Stored]:
    """The studies directly inside `folder`, by name. Each run id starts with that name, so no two are the same."""
    parts = {}
    for name in sorted(header.parent.name for header in folder.glob(f"*/{HEADER}")):
        stored = read_store(folder / name)
        entries = [
            replace(entry, run_id=f"{name}:{entry.run_id}", twin_id=entry.twin_id and f"{name}:{entry.twin_id}")
            for entry in stored.entries
        ]
        parts[name] = replace(stored, entries=entries, prefix=f"{name}:")
    return parts
