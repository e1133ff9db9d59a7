"""The record of a server's calls: the latest in memory, and all of them in a file if one is named."""

import json
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from agentfault.records import Firing
from agentfault.server.exchange import Ending

FORMAT = 1
KEPT_CALLS = 10_000
KEPT_BYTES = 64 * 2**20


@dataclass(frozen=True)
class ServedCall:
    """One request, and what the client got. `firings` has each fault that altered it, with before and after.

    `request` and `response` are JSON data or text, and None where no body was kept. A streamed reply is kept as the
    completion that it spells. `status` is None if none was sent.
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


_CALL = TypeAdapter(ServedCall)


class Record:
    """Safe to read from any thread. A call is in the file by the time that it is in memory."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._kept: deque[tuple[ServedCall, int]] = deque()
        self._bytes = 0
        self._lock = threading.Lock()
        if path:
            if path.exists() and (path.is_dir() or path.stat().st_size):
                raise ValueError(f"{str(path)!r} exists already. Give the record a new name, or remove that file.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    def add(self, call: ServedCall) -> None:
        line = json.dumps({"format": FORMAT, **vars(call)}, default=vars).encode() + b"\n"
        if self._path:
            with self._path.open("ab") as file:
                file.write(line)
        with self._lock:
            self._kept.append((call, len(line)))
            self._bytes += len(line)
            while len(self._kept) > 1 and (self._bytes > KEPT_BYTES or len(self._kept) > KEPT_CALLS):
                self._bytes -= self._kept.popleft()[1]

    def calls(self) -> list[ServedCall]:
        with self._lock:
            return sorted((call for call, _ in self._kept), key=lambda call: call.number)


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
