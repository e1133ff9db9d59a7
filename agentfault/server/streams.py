"""A chat completion as server-sent events, and back."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json

from agentfault.server.exchange import Json, encoded

DONE = b"data: [DONE]\n\n"

_WORDS = re.compile(r"\s*\S{1,24}|\s+")
_DATA = re.compile(rb"^data: ?(\{.*)$", re.MULTILINE)


def event(data: Json) -> bytes:
    return b"data: " + encoded(data) + b"\n\n"


def chunk(head: Json, delta: Json, index: int = 0, finish_reason: str | None = None) -> bytes:
    """`head` has what all chunks of a reply share, such as its id."""
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    return event(head | {"object": "chat.completion.chunk", "choices": [choice]})


def events(completion: Json) -> Iterator[bytes]:
    """The chunks of a completion, about a word each, without `DONE`."""
    head = {key: value for key, value in completion.items() if key not in ("choices", "usage", "error")}
    for index, choice in enumerate(completion["choices"]):
        for delta in _deltas(choice["message"]):
            yield chunk(head, delta, index)
        if choice.get("finish_reason"):
            yield chunk(head, {}, index, choice["finish_reason"])
    if completion.get("usage"):
        yield event(head | {"object": "chat.completion.chunk", "choices": [], "usage": completion["usage"]})
    if completion.get("error"):
        yield event({"error": completion["error"]})


def _deltas(message: Json) -> Iterator[Json]:
    content = message.get("content")
    opening = {key: value for key, value in message.items() if key != "tool_calls"}
    yield opening | {"content": ""} if isinstance(content, str) else opening
    yield from ({"content": word} for word in _WORDS.findall(content if isinstance(content, str) else ""))
    for index, call in enumerate(message.get("tool_calls") or ()):
        yield {"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]}
        for word in _WORDS.findall(call["function"].get("arguments", "")):
            yield {"tool_calls": [{"index": index, "function": {"arguments": word}}]}


def assemble(stream: bytes) -> Json | None:
    """The completion that a stream spells, as far as its whole events go. None if it has another shape."""
    try:
        chunks = [from_json(data) for data in _DATA.findall(stream, 0, stream.rfind(b"\n") + 1)]
        head = {key: value for part in chunks for key, value in part.items() if value}
        choices = _by_index(choice for part in chunks for choice in part.get("choices") or ())
        return head | {"object": "chat.completion", "choices": [_choice(*item) for item in enumerate(choices)]}
    except (ValueError, TypeError, AttributeError):
        return None


def _choice(index: int, parts: list[Json]) -> Json:
    deltas = [part.get("delta") or {} for part in parts]
    message = {"content": None} | _joined(deltas) | {"role": "assistant"}
    message.pop("tool_calls", None)
    if calls := _by_index(call for delta in deltas for call in delta.get("tool_calls") or ()):
        message["tool_calls"] = [_call(pieces) for pieces in calls]
    reasons = [part["finish_reason"] for part in parts if part.get("finish_reason")]
    return {"index": index, "message": message, "finish_reason": reasons[-1] if reasons else None}


def _call(pieces: list[Json]) -> Json:
    head = {key: value for piece in pieces for key, value in piece.items() if value and key != "index"}
    return head | {"function": _joined(piece.get("function") or {} for piece in pieces)}


def _by_index(parts: Iterable[Json]) -> list[list[Json]]:
    groups: dict[int, list[Json]] = {}
    for part in parts:
        groups.setdefault(part.get("index", 0), []).append(part)
    return [groups[index] for index in sorted(groups)]


def _joined(deltas: Iterable[Json]) -> Json:
    """Texts add up. Of any other value the last one holds."""
    values: dict[str, list[Any]] = {}
    for delta in deltas:
        for key, value in delta.items():
            if value is not None:
                values.setdefault(key, []).append(value)
    return {key: "".join(parts) if isinstance(parts[0], str) else parts[-1] for key, parts in values.items()}
