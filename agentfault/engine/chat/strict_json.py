"""JSON with one meaning, which every tool, template and log can hold."""

import json
import math
from typing import Any

MAX_DEPTH = 32


def loads(text: str) -> Any:
    """The value that `text` spells. Raises a ValueError worded for the model that wrote it."""
    try:
        value = json.loads(
            text, object_pairs_hook=_unique, parse_constant=_finite, parse_float=_finite, parse_int=_integer
        )
    except json.JSONDecodeError as error:
        raise ValueError(f"the JSON is invalid ({error.msg.removesuffix(' at')} at character {error.pos})") from None
    except RecursionError:
        raise ValueError(f"the JSON is nested more than {MAX_DEPTH} deep") from None
    check(value)
    return value


def check(value: Any, depth: int = 0) -> None:
    """Refuse a value that is nested too deeply, or that UTF-8 cannot encode."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError("a string holds half of a surrogate pair") from None
    elif isinstance(value, list | dict):
        if depth == MAX_DEPTH:
            raise ValueError(f"the JSON is nested more than {MAX_DEPTH} deep")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check(item, depth + 1)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r:.40} appears twice")
        values[key] = value
    return values


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number


def _integer(text: str) -> int:
    _finite(text)
    return int(text)
