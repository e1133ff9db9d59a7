"""What a run changed in its environment, path by path."""

import json
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

from agentfault.records import Effect

_ABSENT = object()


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
