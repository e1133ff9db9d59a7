"""Where two runs part: in their tokens, their calls and their environments."""

from dataclasses import dataclass
from itertools import accumulate, zip_longest
from typing import Any

from agentfault.display import shared_length
from agentfault.records import Call, Candidates, Run, Turn

EXCERPT = 40


@dataclass(frozen=True)
class Divergence:
    """The first token that differs, at position `token` of turn `turn`, both counted from 0.

    `clean` and `faulty` are its text in each run, or None where that run had already ended.

    If the replies differ only as `delivered`, because a fault rewrote one or the model gives no tokens, `clean` and
    `faulty` are the text from the first differing character, and `token` is where that falls in the clean reply.
    """

    turn: int
    token: int
    clean: str | None
    faulty: str | None
    clean_top: Candidates
    faulty_top: Candidates
    delivered: bool = False


@dataclass(frozen=True)
class CallDifference:
    """The first call that differs, which is call number `index` of each run. None stands for no such call."""

    index: int
    clean: Call | None
    faulty: Call | None


@dataclass(frozen=True)
class EnvironmentDifference:
    """A value that the two runs left differently, and what it was before them. None stands for absent."""

    path: str
    before: Any
    clean: Any
    faulty: Any


def first_divergence(clean: Run, faulty: Run, *, candidates: bool = True) -> Divergence | None:
    """A stored run unpacks its `candidates` only when asked, which takes longer than all the rest."""
    for number, (a, b) in enumerate(zip_longest(clean.turns, faulty.turns, fillvalue=Turn("", (), ""))):
        written = all(turn.token_ids or not turn.text for turn in (a, b))
        for token, (x, y) in enumerate(zip_longest(a.token_ids, b.token_ids) if written else ()):
            if x != y:
                ours, theirs = (turn.pieces[token] if token < len(turn.pieces) else None for turn in (a, b))
                clean_top, faulty_top = (turn.top.get(token, ()) if candidates else () for turn in (a, b))
                return Divergence(number, token, ours, theirs, clean_top, faulty_top)
        if _delivered(a) != _delivered(b):
            same = shared_length(a.text, b.text)
            ends = accumulate(map(len, a.pieces[:-1]), initial=len(clean.settings.get("reply_prefix", "")))
            ours, theirs = (turn.text[same : same + EXCERPT] or None for turn in (a, b))
            return Divergence(number, max(sum(end <= same for end in ends) - 1, 0), ours, theirs, (), (), True)
    return None


def _delivered(turn: Turn) -> object:
    """As text, since NaN in an argument is no change from NaN."""
    return turn.text, repr(turn.calls), turn.stop_reason


def first_call(clean: Run, faulty: Run) -> CallDifference | None:
    calls = ([call for turn in run.turns for call in turn.calls] for run in (clean, faulty))
    differing = (CallDifference(i, a, b) for i, (a, b) in enumerate(zip_longest(*calls)) if _meaning(a) != _meaning(b))
    return next(differing, None)


def _meaning(call: Call | None) -> object:
    """Spacing and the order of arguments make no other call."""
    return call and (call.raw if call.parse_error else (call.name, call.arguments))


def environment(clean: Run, faulty: Run) -> tuple[EnvironmentDifference, ...]:
    before = {effect.path: effect.before for effect in (*clean.effects, *faulty.effects)}
    ours, theirs = (before | {effect.path: effect.after for effect in run.effects} for run in (clean, faulty))
    return tuple(
        EnvironmentDifference(path, value, ours[path], theirs[path])
        for path, value in before.items()
        if ours[path] != theirs[path] and repr(ours[path]) != repr(theirs[path])  # NaN is no change from NaN.
    )
