"""Decides which API faults fire on each request and reply. It does no waiting and no I/O."""

from collections.abc import Iterable
from dataclasses import dataclass
from random import Random
from typing import Any

from agentfault.faults.api import ApiFault, Config
from agentfault.faults.api_effects import EFFECTS, ApiReply

WIRE_ERRORS = {
    "http_429": "HTTP 429: too many requests",
    "http_500": "HTTP 500: internal server error",
    "http_503": "HTTP 503: service unavailable",
    "http_timeout": "The request timed out",
    "http_reset": "The connection was reset",
    "http_cut_stream": "The connection closed before the reply was complete",
}


@dataclass(frozen=True)
class Alteration:
    """`fault` turned `before` into `after`, which is to be delivered `fault.config.delay` seconds late."""

    fault: ApiFault
    before: ApiReply
    after: ApiReply

    @property
    def delivered(self) -> str:
        """`after` for the record, with the delay."""
        delay = self.fault.config.delay
        return f"[{delay:g} s late] {self.after}" if delay else str(self.after)


@dataclass
class _Counter:
    fault: ApiFault
    config: Config
    fired: int = 0
    replies: int = 0
    first_reply: ApiReply | None = None

    @property
    def spent(self) -> bool:
        position = self.config.position
        return (self.fired if position is None else max(0, self.replies - position)) >= self.config.count

    def draw(self, key: tuple[Any, ...]) -> Random | None:
        """The randomness for its effect, if the fault is due here."""
        if self.spent or self.replies < (self.config.position or 0):
            return None
        random = self.fault.random(key)
        return random if random.random() < self.config.probability else None

    def alter(self, reply: ApiReply, key: tuple[Any, ...]) -> Alteration | None:
        config = self.config
        random = self.draw(key) if config.target in ("any", "calls" if reply.calls else "text") else None
        self.replies += 1
        self.first_reply = self.first_reply or reply
        if random is None:
            return None
        after = self.first_reply if config.type == "compound_stale_cache" else EFFECTS[config.type](reply, random)
        if after == reply and not (config.type == "compound_slow_response" and config.delay):
            return None
        self.fired += 1
        return Alteration(self.fault, reply, after)


class ApiInjector:
    """The counters of `faults` over one run or conversation. A fault that changes nothing keeps its count.

    A `key` names one request, in literals, and fixes the randomness there. A retry needs a key of its own.
    `agent` is who asks.
    """

    def __init__(self, faults: Iterable[ApiFault]) -> None:
        self._counters = [_Counter(fault, fault.config) for fault in faults]

    def request(self, key: tuple[Any, ...], agent: str | None = None) -> ApiFault | None:
        """The first fault on the wire that fails this request, if any does."""
        for counter in self._reaching(agent, wire=True):
            if counter.draw(key):
                counter.fired += 1
                return counter.fault
        return None

    def awaits_reply(self, agent: str | None = None) -> bool:
        """Whether `reply` must be shown the next reply. If not, that reply can pass unread."""
        return any(not counter.spent for counter in self._reaching(agent, wire=False))

    def reply(self, reply: ApiReply, key: tuple[Any, ...], agent: str | None = None) -> list[Alteration]:
        """The faults that fire on `reply`, each on what the one before it left. The last has what to deliver."""
        hits = []
        for counter in self._reaching(agent, wire=False):
            if hit := counter.alter(reply, key):
                hits.append(hit)
                reply = hit.after
        return hits

    def _reaching(self, agent: str | None, wire: bool) -> list[_Counter]:
        return [c for c in self._counters if c.fault.agent in (None, agent) and (c.config.target == "request") == wire]
