"""Server-sent events, and the one rule by which the deltas of any stream add up."""

import re
from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json

from agentfault.server.exchange import Json, encoded, parsed

END = re.compile(rb"\n\r?\n")
LAST = re.compile(rb"\n(data: ?\[DONE]|event: ?(message_stop|response\.(completed|incomplete|failed)))")
"""Clients stop reading after an event with this line."""

_DATA = re.compile(rb"^data: ?(\{.*)$", re.MULTILINE)
_WORDS = re.compile(r"\s*\S{1,24}|\s+")
_PROSE = {"text", "thinking", "summary", "signature"}
_TEXTS = {*_PROSE, "content", "refusal", "reasoning", "reasoning_content", "arguments", "input", "partial_json"}


def event(data: Json, *, named: bool = False) -> bytes:
    name = f"event: {data['type']}\n".encode() if named else b""
    return name + b"data: " + encoded(data) + b"\n\n"


def events_in(stream: bytes) -> list[Json]:
    """As far as its whole lines go."""
    return [from_json(data) for data in _DATA.findall(stream, 0, stream.rfind(b"\n") + 1)]


def words(text: str) -> list[str]:
    return _WORDS.findall(text)


def latest(parts: Iterable[Json]) -> Json:
    """For what stands around the deltas and is sent whole each time: the last value that says anything."""
    found: Json = {}
    for part in parts:
        found |= {key: value for key, value in part.items() if value or not found.get(key)}
    return found


def merged(pieces: Iterable[Any], name: str = "") -> Any:
    """Texts and lists grow, objects merge by key, and of other values the last holds. A label may be repeated."""
    given = [piece for piece in pieces if piece is not None]
    if any(isinstance(piece, list) for piece in given):
        lists = (piece if isinstance(piece, list) else [{"type": "text", "text": piece}] for piece in given if piece)
        return [merged(group) for group in _grouped(item for items in lists for item in items)]
    if len(given) < 2:
        return given[0] if given else None
    if all(isinstance(piece, dict) for piece in given):
        values: dict[str, list[Any]] = {}
        for piece in given:
            for key, value in piece.items():
                values.setdefault(key, []).append(value)
        return {key: merged(parts, key) for key, parts in values.items()}
    if all(isinstance(piece, str) for piece in given):
        label = name in ("id", "type", "role") or (name not in _TEXTS and len({*given} - {""}) < 2)
        return next(filter(None, given), "") if label else "".join(given)
    return next(filter(None, reversed(given)), given[-1])


def _grouped(items: Iterable[Any]) -> list[list[Any]]:
    """The pieces of each item. A piece seeks its item by its index, else by its id, and else tries the last one."""
    groups: list[list[Any]] = []
    known: dict[Any, list[Any]] = {}
    for item in items:
        index, name = (item.get("index"), item.get("id")) if isinstance(item, dict) else (None, None)
        place = index if isinstance(index, int) else name if name and isinstance(name, str) else None
        group = known.get(place)
        if group is None or not _continues(group, item):
            groups.append(group := [])
        group.append(item)
        known[place] = known[None] = known[name if isinstance(name, str) and name else None] = group
    return groups


def _continues(group: list[Any], piece: Any) -> bool:
    """Only calls and running text come in pieces. Any other item, such as a citation, comes whole."""
    first = group[0]
    if not (isinstance(first, dict) and isinstance(piece, dict)):
        return False
    if first.get("function") or first.get("custom") or first.get("type") == "function":
        call = piece.get("function") or piece.get("custom") or {}
        if not call.get("name"):
            return True
        if piece.get("id"):
            return piece["id"] == (first.get("id") or piece["id"])
        return piece.get("index") is not None and not isinstance(parsed(call.get("arguments")), dict)
    alike = all(piece.get(key) in (None, first.get(key)) for key in ("type", "id"))
    prose = piece.keys() - {"type", "id", "index", "format"}
    return alike and bool(prose) and prose <= _PROSE and not group[-1].get("signature")
