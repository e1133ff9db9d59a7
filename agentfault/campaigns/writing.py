"""The one writer of a study's folder."""

import json
import os
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from agentfault.campaigns.encoding import encode
from agentfault.campaigns.jsonl import dumps
from agentfault.campaigns.store import FORMAT, HEADER, read_header, run_files
from agentfault.records import Run

MAX_FILE_BYTES = 4_000_000


class StoreWriter:
    """Holds a folder's lock, inside a `with` block. Each run that it is given is on disk when `add` returns.

    `header` is the stored one, or None in a new folder.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.header: dict[str, Any] | None = None
        self._lock = FileLock(folder / ".lock", timeout=0)
        self._number = 1

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(
                f"Another campaign is writing to {str(self.folder)!r}. Wait for it to end, or choose another `out`."
            ) from None
        try:
            self._recover()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def _recover(self) -> None:
        files = run_files(self.folder)
        if files or (self.folder / HEADER).exists():
            self.header = read_header(self.folder)
        if files:
            self._number = int(files[-1].stem.removeprefix("runs-"))
            os.truncate(files[-1], files[-1].read_bytes().rfind(b"\n") + 1)

    def declare(self, header: dict[str, Any]) -> None:
        """Replace the header, all at once."""
        header = {"format": FORMAT, **header}
        if header != self.header:
            draft = self.folder / f".{HEADER}.draft"
            draft.unlink(missing_ok=True)
            _append(draft, json.dumps(header, indent=2))
            draft.replace(self.folder / HEADER)
            self.header = header

    def add(
        self,
        run_id: str,
        run: Run,
        *,
        design: str = "clean",
        stratum: str | None = None,
        draw: int = 0,
        twin: tuple[str, Run] | None = None,
    ) -> None:
        """Store `run`. `twin` is the id and the run of a stored clean run."""
        twin_id, clean = twin or (None, None)
        if clean is not None and clean.numerics != run.numerics:
            raise ValueError(f"The numerics changed between {run_id!r} and its twin. Were the weights edited?")
        place = {"run_id": run_id, "twin_id": twin_id, "design": design, "stratum": stratum, "draw": draw}
        counts = {"input_tokens": run.input_tokens, "output_tokens": run.output_tokens}
        line = dumps(place | counts | encode(run, clean))
        if self._path.exists() and self._path.stat().st_size + len(line) >= MAX_FILE_BYTES:
            self._number += 1
        _append(self._path, line)

    @property
    def _path(self) -> Path:
        return self.folder / f"runs-{self._number:04}.jsonl"


def _append(path: Path, line: str) -> None:
    """Add a whole line durably, or leave the file as it was."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(f"{line}\n".encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if path.exists():
            os.truncate(path, size)
        raise OSError(
            error.errno,
            f"Cannot write {path}: {error.strerror}. The runs so far are kept, and the same call goes on from there.",
        ) from None
