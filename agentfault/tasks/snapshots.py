"""Any Python state as JSON data that is the same in every process, and the differences between two such snapshots."""

import json
import math
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Set, ValuesView
from difflib import SequenceMatcher
from enum import Enum
from itertools import zip_longest
from typing import Any

from inspect_ai.model import ModelOutput
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from agentfault.records import Effect

_ABSENT = object()
_ID = re.compile(r"[0-9A-Za-z]{22}")


def plain(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """A copy of `value` made of dicts, lists, text and finite numbers. Objects give their attributes."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # NaN would differ from itself.
    if value is None or isinstance(value, str | int | float):
        return value
    if id(value) in parents:
        return "<cycle>"
    parents = (*parents, id(value))
    if isinstance(value, Mapping):
        return {str(plain(key, parents)): plain(item, parents) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted((plain(item, parents) for item in value), key=repr)
    if isinstance(value, list | tuple | deque | range | ValuesView):
        return [plain(item, parents) for item in value]
    if isinstance(value, ModelOutput):  # Without the time that it took.
        return plain([choice.message for choice in value.choices], parents)
    if isinstance(value, BaseModel):
        return plain(dict(value), parents)
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    for export in ("to_dict", "tolist"):  # pandas and numpy
        if hasattr(value, export):
            return plain(getattr(value, export)(), parents)
    if isinstance(value, Iterator) and not hasattr(value, "__dict__"):  # To read it would use it up, or never end.
        return f"<{type(value).__name__}>"
    if hasattr(value, "__dict__"):
        return plain(vars(value), parents)
    if hasattr(value, "__dataclass_fields__"):
        return plain({name: getattr(value, name) for name in value.__dataclass_fields__}, parents)
    # Dates, decimals, paths and the like become text. What is left has slots, or nothing to show.
    return to_jsonable_python(value, bytes_mode="hex", fallback=lambda other: _slots(other, parents))


def without_chat(data: Any, conversation: Collection[str | None] = ()) -> Any:
    """Plain `data` without the random ids of Inspect's chat messages, and without those messages whose ids are in
    `conversation`: a trace compares them as replies, where another wording is no harm."""

    def is_message(item: Any) -> bool:
        return (
            isinstance(item, dict) and {"role", "content"} <= item.keys() and bool(_ID.fullmatch(str(item.get("id"))))
        )

    def kept(item: Any) -> bool:
        return not (is_message(item) and item["id"] in conversation)

    if isinstance(data, list):
        return [without_chat(item, conversation) for item in data if kept(item)]
    if is_message(data):
        calls = [[call.get("function"), call.get("arguments")] for call in data.get("tool_calls") or ()]
        return {"role": data["role"], "content": data["content"]} | ({"calls": calls} if calls else {})
    if isinstance(data, dict):
        return {key: without_chat(item, conversation) for key, item in data.items() if kept(item)}
    return data


def _slots(value: Any, parents: tuple[int, ...]) -> Any:
    names = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
    if not names:
        return f"<{type(value).__name__}>"
    return plain({name: getattr(value, name, None) for name in names}, parents)


def diff(before: Any, after: Any, path: str = "") -> Iterator[Effect]:
    """The differences between two snapshots of JSON data, at paths such as `inbox.Alice[2].body`.

    Lists are aligned, so removing one item is one effect. An index is the item's in `after`, or if removed in `before`.
    """
    if _spelling(before) == _spelling(after):
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from _changed(before.get(key, _ABSENT), after.get(key, _ABSENT), _inside(path, str(key)))
    elif isinstance(before, list) and isinstance(after, list):
        matcher = SequenceMatcher(None, list(map(_spelling, before)), list(map(_spelling, after)), autojunk=False)
        for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
            for old, new in zip_longest(range(old_start, old_end), range(new_start, new_end)):
                yield from _changed(_item(before, old), _item(after, new), f"{path}[{old if new is None else new}]")
    else:
        yield Effect(path or "state", before, after)


def _changed(before: Any, after: Any, path: str) -> Iterator[Effect]:
    if before is _ABSENT or after is _ABSENT:
        yield Effect(path, None if before is _ABSENT else before, None if after is _ABSENT else after)
    else:
        yield from diff(before, after, path)


def _spelling(value: Any) -> str:
    """Unlike ==, this takes NaN for itself, and tells True from 1."""
    return json.dumps(value, sort_keys=True)


def _item(items: list[Any], index: int | None) -> Any:
    return _ABSENT if index is None else items[index]


def _inside(path: str, key: str) -> str:
    if not key.isidentifier():
        return f"{path}[{key!r}]"
    return f"{path}.{key}" if path else key
