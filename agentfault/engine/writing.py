"""A reply in progress."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from agentfault.engine.history import timeline_of
from agentfault.engine.requests import Reply, Request
from agentfault.engine.sampling import choose, likeliest, overflows, penalised
from agentfault.engine.taps import Places, Tap
from agentfault.records import StopReason

OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)


class Writing:
    """The tokens of a request so far. `computed` of them have been through the model."""

    def __init__(self, request: Request, context: int, ends: Callable[[list[int]], bool], places: Places) -> None:
        self.request = request
        self.future: Future[Reply] = Future()
        self.limit = min(request.max_tokens, context - len(request.prompt))
        self.timeline = timeline_of(request)
        self._ends, self._places, self._told = ends, places, 0
        self.begin()

    def begin(self) -> None:
        """Start with no token written. A second time, the same tokens come."""
        self.tokens = list(self.request.prompt)
        self.written: list[int] = []
        self.computed = 0
        self.tap = Tap(self.timeline, self._places, len(self.tokens) + self.limit, self.request.watch.peaks)
        self.stop_reason: StopReason | None = None
        self._top: list[tuple[tuple[int, float], ...]] = []
        self._nonfinite_at: int | None = None

    def tell(self) -> None:
        """Give `on_tokens` those that it has not had."""
        if self.request.on_tokens and (new := self.written[self._told :]):
            self._told = len(self.written)
            self.request.on_tokens(new)

    @property
    def n_pending(self) -> int:
        return len(self.tokens) - self.computed

    def advance(self, fed: list[int], logits: Tensor) -> list[int]:
        """Take in a pass over `fed`, which may end in a draft, and return the new tokens.

        `logits` has a row for the last certain token and one for each drafted token. Every token is chosen from its
        own row, and a row counts only if the draft was right up to it.
        """
        if not len(logits):
            self.computed += len(fed)
            return []
        before = len(self.written)
        for row, drafted in zip(logits.float().cpu(), [*fed[self.n_pending :], None], strict=True):
            scores = penalised(row, self.request, self.tokens)
            if self._nonfinite_at is None and (not np.isfinite(row.numpy()).all() or overflows(scores, self.request)):
                self._nonfinite_at = len(self.written)
            token = choose(scores, self.request, len(self.written))
            self._top.append(likeliest(row))
            self.tokens.append(token)
            self.written.append(token)
            if self._ends(self.written):
                self.stop_reason = "stop"
            elif len(self.written) == self.limit:
                self.stop_reason = "max_tokens" if self.limit == self.request.max_tokens else "context"
            elif self._guard_stops():
                self.stop_reason = "guard"
            if self.stop_reason or token != drafted:
                break
        self.computed = len(self.tokens) - 1
        return self.written[before:]

    def reply(self) -> Reply:
        assert self.stop_reason
        request = self.request
        peaks, first = self.tap.largest(len(request.prompt) - 1, self.computed) if request.watch.peaks else ((), ())
        due = set(request.faults) if self.tap.hits else ()
        hits = (hit for hit in self.tap.hits if hit.fault in due and hit.fault.turn == request.turn)
        written, top = tuple(self.written), tuple(self._top)
        return Reply(written, self.stop_reason, self._nonfinite_at, top, peaks, first, tuple(hits))

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):  # Cancelled meanwhile.
            self.future.set_exception(error)

    def _guard_stops(self) -> bool:
        """A guard's exception ends its own reply, and not the others in the pass."""
        try:
            return bool(self.request.watch.stop and self.request.watch.stop(list(self.written)))
        except Exception as error:
            self.fail(error)
            return True
