"""The record of a server's calls: the latest in memory, and all of them in a file if one is named."""

import json
import logging
import threading
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from agentfault.records import Firing
from agentfault.server.exchange import Ending, Json

FORMAT = 2
KEPT_CALLS = 10_000
KEPT_BYTES = 64 * 2**20


@dataclass(frozen=True)
class ServedCall:
    """One request, and what the client got. `firings` has each fault that altered it, with before and after.

    `request` and `response` are JSON data or text, and None where no body was kept. A streamed reply is kept as the
    body that it spells. `status` is None if none was sent. `usage` has the tokens that the source reported, also for
    a reply that a fault then cut.
    """

    number: int
    trace_id: str
    conversation: str | None
    agent: str
    method: str
    path: str
    status: int | None
    ending: Ending
    seconds: float
    firings: tuple[Firing, ...]
    headers: dict[str, str] = field(repr=False)
    request: Any = field(repr=False)
    response: Any = field(repr=False)
    usage: Json | None = field(default=None, repr=False)


_CALL = TypeAdapter(ServedCall)


class Journal:
    """Safe to read from any thread. A call is in the file by the time that it is in memory, unless writing fails."""

    def __init__(self, path: Path | None) -> None:
        self._file = _File(path) if path else None
        self._kept: deque[tuple[ServedCall, int]] = deque()
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, call: ServedCall) -> None:
        line = json.dumps({"format": FORMAT, **vars(call)}, default=vars).encode() + b"\n"
        if self._file:
            self._file.write(line)
        with self._lock:
            self._kept.append((call, len(line)))
            self._bytes += len(line)
            while len(self._kept) > 1 and (self._bytes > KEPT_BYTES or len(self._kept) > KEPT_CALLS):
                self._bytes -= self._kept.popleft()[1]

    def calls(self) -> list[ServedCall]:
        with self._lock:
            return sorted((call for call, _ in self._kept), key=lambda call: call.number)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()


class _File:
    """For its owner alone. It starts with a space, which JSON allows, so that a second server finds it taken."""

    def __init__(self, path: Path) -> None:
        taken = ValueError(
            f"{str(path)!r} exists already, or another server is recording to it. Give the record a new name."
        )
        if path.exists() and (not path.is_file() or path.stat().st_size):
            raise taken
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        path.chmod(0o600)
        self._path, self._file = path, path.open("ab", buffering=0)
        self._lost, self._cause = 0, ""
        self._file.write(b" ")
        self._size = self._file.tell()
        if self._size > 1:
            self._file.close()
            raise taken

    def write(self, line: bytes) -> None:
        """All of it or nothing."""
        try:
            done = 0
            while done < len(line):
                done += self._file.write(line[done:])
            self._size += done
        except OSError as error:
            self._lost, self._cause = self._lost + 1, error.strerror or repr(error)
            logging.getLogger(__name__).error("A call could not be written to %s: %s.", self._path, self._cause)
            with suppress(OSError):
                self._file.truncate(self._size)

    def close(self) -> None:
        with self._file:
            if self._size == 1:
                self._file.truncate(0)
        if self._lost:
            warnings.warn(f"{self._path} lacks {self._lost:,} of the calls: {self._cause}.", stacklevel=4)


def read_record(path: Path) -> Iterator[ServedCall]:
    """A last line that is cut off, as by a kill, is passed over."""
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                stored = json.loads(line)
                call = _CALL.validate_python(stored) if stored["format"] <= FORMAT else None
            except (ValueError, TypeError, KeyError, RecursionError):
                if number > 1 and not line.endswith(b"\n"):
                    return
                raise ValueError(f"{path}, line {number}, is not a call as a server records it.") from None
            if call is None:
                raise ValueError(
                    f"{path} has format {stored['format']}, and this version of agentfault reads formats up to "
                    f"{FORMAT}. Upgrade agentfault-lab."
                )
            yield call
