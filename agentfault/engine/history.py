"""The simulated cache: under which faults each position of a conversation was computed.

An agent keeps the longest token prefix that it shares with its previous request, as real hardware would. The
engine's own caches never decide a result: a position that has left them is computed again as it was at first.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from agentfault.engine.requests import Past, Request, Stretch, Strike
from agentfault.faults.base import Fault, at_site
from agentfault.records import common_length


@dataclass(frozen=True)
class Timeline:
    """How each position of a prompt and its reply is computed. The first `kept` are in the simulated cache."""

    stretches: tuple[Stretch, ...] = (Stretch(0),)
    kept: int = 0

    @cached_property
    def faults(self) -> tuple[Fault, ...]:
        each = (fault for part in self.stretches for fault in (*part.weights, *(hit.fault for hit in part.strikes)))
        return tuple(dict.fromkeys(each))

    @property
    def onset(self) -> int:
        """The first position that a fault touches, or 0 without any."""
        return next((part.start for part in self.stretches if part.weights or part.strikes), 0)

    def at(self, position: int) -> Stretch:
        return next(part for part in reversed(self.stretches) if part.start <= position)

    def room(self, position: int, most: int) -> int:
        """How many positions from this one, up to `most`, are in its stretch."""
        return min([most, *(part.start - position for part in self.stretches if part.start > position)])

    def marks(self, tokens: Sequence[int]) -> list[Hashable]:
        """The tokens, each with the stretch that starts at it. Prefixes with the same marks have the same numbers."""
        marks: list[Hashable] = list(tokens)
        for part in self.stretches:
            if part.start < len(marks):
                marks[part.start] = marks[part.start], part
        return marks


def timeline_of(request: Request) -> Timeline:
    """Token n of the reply is computed at position `last + n`. The rest of the prompt is read with token 0."""
    past, turn, watch, last = request.past, request.turn, request.watch, len(request.prompt) - 1
    kept = 0 if watch.afresh else min(common_length(past.tokens, request.prompt), last)
    weights = at_site(request.faults, "weight")
    # A flipped entry that is kept stays flipped, even if the position at which it was hit is not.
    lost = (strike for part in past.stretches if part.start >= kept for strike in part.strikes)
    strikes = {kept: [strike for strike in lost if strike.position < kept]}
    for fault in at_site(request.faults, "activation", "cache"):
        if fault.turn == turn and (position := fault.entry(last + fault.token)) is not None:
            strikes.setdefault(last + fault.token, []).append(Strike(fault, position))
    moments = (moment for fault in weights for moment in (fault.start, fault.stop) if moment)
    stretches = [part for part in past.stretches if part.start < kept]
    for start in sorted({*strikes, *(last + token for at, token in moments if at == turn and token)}):
        moment = max((turn, max(start - last, 0)), past.moment)  # A repeated turn does not take time back.
        active = tuple(fault for fault in weights if fault.active(*moment))
        if not stretches or strikes.get(start) or (active, watch.clip) != (stretches[-1].weights, stretches[-1].clip):
            clip_first = None if start else watch.clip_first
            stretches.append(Stretch(start, active, tuple(strikes.get(start, ())), watch.clip, clip_first))
    return Timeline(tuple(stretches), kept)


class SimulatedCache:
    """The cache of each agent of one run, and the transient faults that have struck."""

    def __init__(self) -> None:
        self.pasts: dict[str, Past] = {}
        self._struck: set[Fault] = set()

    def prepare(self, agent: str, request: Request) -> Request:
        """`request` with that agent's past, and with the faults that can still reach it."""
        faults = tuple(fault for fault in request.faults if fault not in self._struck)
        return replace(request, faults=faults, past=self.pasts.get(agent, Past()))

    def note(self, agent: str, request: Request, reply: Sequence[int]) -> list[Fault]:
        """Take in the reply to a prepared request, and return those of its faults whose moment came."""
        timeline, tokens = timeline_of(request), (*request.prompt, *reply[:-1])
        stretches = tuple(part for part in timeline.stretches if part.start < len(tokens))
        self.pasts[agent] = Past(tokens, stretches, max((request.turn, len(reply) - 1), request.past.moment))
        met = set(Timeline(stretches[stretches.index(timeline.at(timeline.kept)) :]).faults)
        came = [fault for fault in request.faults if fault in met]
        self._struck.update(at_site(came, "activation", "cache"))
        return came
