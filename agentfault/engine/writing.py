"""A reply in progress."""

from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
from torch import Tensor

from agentfault.engine.requests import Reply, Request
from agentfault.engine.sampling import choose, likeliest
from agentfault.records import StopReason


class Writing:
    """The tokens of a request so far. `computed` of them have been through the model."""

    def __init__(self, request: Request, context: int, ends: Callable[[list[int]], bool]) -> None:
        self.request = request
        self.future: Future[Reply] = Future()
        self.tokens = list(request.prompt)
        self.written: list[int] = []
        self.computed = 0
        self.limit = min(request.max_tokens, context - len(request.prompt))
        self.stop_reason: StopReason | None = None
        self._ends = ends
        self._top: list[tuple[tuple[int, float], ...]] = []
        self._nonfinite_at: int | None = None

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
            if self._nonfinite_at is None and not np.isfinite(row.numpy()).all():
                self._nonfinite_at = len(self.written)
            token = choose(row, self.request, len(self.written))
            self._top.append(likeliest(row))
            self.tokens.append(token)
            self.written.append(token)
            if self._ends(self.written):
                self.stop_reason = "stop"
            elif len(self.written) == self.limit:
                self.stop_reason = "max_tokens" if self.limit == self.request.max_tokens else "context"
            if self.stop_reason or token != drafted:
                break
        self.computed = len(self.tokens) - 1
        return self.written[before:]

    def reply(self) -> Reply:
        assert self.stop_reason
        return Reply(tuple(self.written), self.stop_reason, self._nonfinite_at, tuple(self._top))
