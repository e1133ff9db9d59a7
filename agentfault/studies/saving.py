"""Writing to a study's folder."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import ValidationError

from agentfault.records import Run
from agentfault.studies.coverage import as_stored
from agentfault.studies.encoding import encode, typed
from agentfault.studies.jsonl import dumps, loads
from agentfault.studies.shards import WHOLE, Shard
from agentfault.studies.store import (
    FORMAT,
    HEADER,
    Entry,
    cause,
    file_name,
    last_number,
    read_files,
    read_header,
    read_store,
    run_files,
)

MAX_FILE_BYTES = 4_000_000


class StoreWriter:
    """Holds a folder's lock, inside a `with` block. Each run that it is given is on disk when `add` returns.

    `header` is the stored one, which is empty in a new folder. Each `shard` has a lock and files of its own, and they
    take turns at the header.
    """

    def __init__(self, folder: Path, shard: Shard = WHOLE) -> None:
        self.folder, self._shard = folder, shard
        self.header: dict[str, Any] = {}
        self._lock, self._turn = FileLock(folder / f".lock{shard.tag}", timeout=0), FileLock(folder / ".header-lock")
        self._number, self._writing = 1, False

    def __enter__(self) -> Self:
        with ExitStack() as failure:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                with self._turn:
                    failure.enter_context(self._lock)
                    if any(self._shard == WHOLE or not name.endswith(f"of{self._shard.of}") for name in self.others()):
                        raise Timeout(self._lock.lock_file)
            except Timeout:
                raise ValueError(
                    f"Another campaign is writing to {str(self.folder)!r}. Wait for it to end, or choose another `out`."
                    + " Shards that run at once need different numbers, out of the same total." * (self._shard != WHOLE)
                ) from None
            except OSError as error:
                why = "A file has that name" if isinstance(error, FileExistsError) else error.strerror
                raise type(error)(f"Cannot write to the folder {self.folder.absolute()}: {why}.") from None
            with self.turn():
                self._number = last_number(self.folder, self._shard.tag) or 1
            failure.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        try:
            with suppress(OSError), self.turn():  # On a full disk the file stays open, as after a kill.
                self._close()
                self._count_lines()
        finally:
            self._lock.release()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """A block in which `header` is the one on disk, and no other shard changes it."""
        with self._turn:
            if run_files(self.folder) or (self.folder / HEADER).exists():
                self.header = read_header(self.folder)
            yield

    def others(self) -> Iterator[str]:
        """The locks of the other writers that are at work. Ask in one's turn."""
        for path in sorted(path for path in self.folder.glob(".lock*") if path.name != f".lock{self._shard.tag}"):
            try:
                with FileLock(path, timeout=0):
                    pass
            except Timeout:
                yield path.name

    def declare(self, header: dict[str, Any]) -> None:
        """Replace the header, all at once. The record of the files is the writer's own."""
        with self.turn():
            self._write_header(header | {"files": self.header.get("files", {}), "lines": self.header.get("lines", 0)})

    def _count_lines(self) -> None:
        """So that a file which is later cut at the end of a line does not pass as whole."""
        if self.header.get("format") == FORMAT:
            whole = (line for path in run_files(self.folder) for line in path.read_bytes().split(b"\n")[:-1])
            lines = sum(bool(line.strip()) for line in whole)
            self._write_header(self.header | {"lines": max(lines, self.header.get("lines", 0))})

    def _write_header(self, header: dict[str, Any]) -> None:
        header = {"format": FORMAT} | header | {"format": FORMAT}
        if header != self.header:
            _replace(self.folder / HEADER, json.dumps(header, indent=2).encode())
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
        line = dumps(place | counts | encode(run, clean)).encode()
        try:
            typed(loads(line))
        except ValidationError as error:
            raise ValueError(
                f"{run_id!r} is not stored, since the study would no longer open: {cause(error)}."
            ) from None
        if not self._writing:
            self._open()
        if (size := self._path.stat().st_size) > 0 and size + len(line) >= MAX_FILE_BYTES:
            self._close()
            self._number += 1
            self._open()
        _append(self._path, line)

    def discard(self, run_ids: Collection[str]) -> None:
        """Delete these runs. After each step the study opens, and knows what it lacks."""
        stored = read_store(self.folder)
        for entry in stored.entries:
            check_twin_stays(entry, run_ids)
        self._write_header(self.header | {"plan": as_stored(stored.plans), "lines": 0})
        for gone in ({e.run_id for e in stored.entries if e.twin_id and e.run_id in run_ids}, run_ids):
            for path, lines in read_files(self.folder):
                kept = [line for line in lines if not line.strip() or loads(line)["run_id"] not in gone]
                if kept != lines:
                    _replace(path, b"\n".join(kept))

    @property
    def _path(self) -> Path:
        return self.folder / file_name(self._number, self._shard.tag)

    def _open(self) -> None:
        self._path.touch()
        self._mark("open")
        self._writing = True

    def _close(self) -> None:
        self._writing = False
        state = self.header.get("files", {}).get(self._path.name)
        if self.header.get("format") == FORMAT and state != "closed" and self._path.exists():
            self._mark("closed")

    def _mark(self, state: str) -> None:
        """Note the state of the current file, which first loses any write that did not finish."""
        os.truncate(self._path, size := self._path.read_bytes().rfind(b"\n") + 1)
        state = state if size else "open"
        with self.turn():
            self._write_header(self.header | {"files": self.header["files"] | {self._path.name: state}})


def check_twin_stays(entry: Entry, discarded: Collection[str]) -> None:
    if entry.twin_id in discarded and entry.run_id not in discarded:
        raise ValueError(
            f"{entry.twin_id!r} is the twin of {entry.run_id!r}, which cannot be read without it. Keep the twin, or "
            "discard all of its runs too."
        )


def _replace(path: Path, lines: bytes) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    _append(draft, lines)
    draft.replace(path)


def _append(path: Path, line: bytes) -> None:
    """Add a whole line durably, or leave the file as it was."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(line + b"\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        with suppress(OSError):
            os.truncate(path, size)
        raise OSError(
            error.errno,
            f"Cannot write {path.absolute()}: {error.strerror}. The runs so far are kept, and the same call goes on "
            "from there.",
        ) from None
