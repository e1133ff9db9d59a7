"""What the codecs share: a call as it was sent, and the lists of parts that a reply is made of."""

import json
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from agentfault.faults.api_effects import ReplyCall
from agentfault.server.events import merged
from agentfault.server.exchange import Json, parsed


class Sent(NamedTuple):
    """A call's origin. `wire` may be of another API, as under a stale cache. A `custom` call takes free text."""

    id: str | None
    arguments: Any
    wire: Json
    custom: bool = False


def call_of(name: str, sent: Sent) -> ReplyCall:
    """Faults see a custom call's text as its one argument, `input`. No text is no arguments."""
    given = sent.arguments or {}
    if isinstance(given, str):
        given = {"input": given} if sent.custom else parsed(given.strip() or "{}")
    return ReplyCall(name, given if isinstance(given, dict) else None, sent)


def spelt(call: ReplyCall) -> str:
    """The arguments as text. Those that no fault changed keep their own spelling."""
    sent, arguments = call.origin, call.arguments
    if arguments is None:
        return sent.arguments if isinstance(sent.arguments, str) else json.dumps(sent.arguments)
    if isinstance(sent.arguments, str) and call == call_of(call.name, sent):
        return sent.arguments
    if sent.custom and arguments.keys() <= {"input"}:
        return arguments.get("input", "")
    return json.dumps(arguments, ensure_ascii=False)


def like(call: ReplyCall) -> Any:
    """The arguments as they came: as text, or as an object."""
    return call.arguments if isinstance(call.origin.arguments, dict) else spelt(call)


def text_in(parts: Iterable[Json], kind: str = "text") -> str:
    return "".join(part["text"] for part in parts if part.get("type") == kind)


def with_text(parts: list[Json], text: str, kind: str = "text", before: Container[str] = ()) -> list[Json]:
    """With one part for all of the text, which keeps their citations."""
    if text == text_in(parts, kind):
        return parts
    old = merged(part for part in parts if part.get("type") == kind) or {}
    return spliced(parts, {kind}, [old | {"type": kind, "text": text}] if text else [], before)


def spliced(parts: list[Json], kinds: Container[str], new: list[Json], before: Container[str] = ()) -> list[Json]:
    """`new` in the places of the parts of these kinds. What is left over goes ahead of the kinds in `before`."""
    left = iter(new)
    kept = [*filter(None, [next(left, None) if part.get("type", "") in kinds else part for part in parts])]
    at = next((at for at, part in enumerate(kept) if part.get("type", "") in before), len(kept))
    return [*kept[:at], *left, *kept[at:]]
