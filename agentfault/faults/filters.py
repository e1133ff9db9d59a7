"""What every way of drawing faults shares: the filters that narrow a pool, and the source of chance."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from agentfault.errors import whole_number

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None


def listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def spelt(**given: Numbers | Names) -> dict[str, list[Any]]:
    """The filters that were given, in one spelling."""
    filters: dict[str, list[Any]] = {}
    for name, value in given.items():
        if value is None:
            continue
        items = listed(value)
        if name != "modules":
            items = [whole_number(f"Each of {name}", item) for item in items]
        elif not all(isinstance(item, str) for item in items):
            raise TypeError(f'modules must be names such as "q_proj", not {value!r:.200}.')
        filters[name] = sorted(set(items))
    return filters


def chance(*key: int | str) -> int:
    """512 random bits for a key. They come from a hash, so that no library's version can change a study's draws."""
    return int.from_bytes(hashlib.sha512(json.dumps(key).encode()).digest())


def unravel(element: int, shape: Sequence[int]) -> tuple[int, ...]:
    index: list[int] = []
    for size in reversed(shape):
        element, at = divmod(element, size)
        index.insert(0, at)
    return tuple(index)
