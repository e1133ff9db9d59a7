"""Python values as strict JSON, exactly.

JSON has no NaN, tuples or keys other than text, and common readers stop at a lone surrogate or a huge integer. A
faulted model writes all of these, so each is stored as an object with one key that starts with "$".
"""

import base64
import json
import math
import re
import zlib
from collections.abc import Callable
from typing import Any

MAX_UNPACKED_BYTES = 256 * 2**20

_SURROGATE = re.compile("[\ud800-\udfff]")
_READERS: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$int": lambda digits: int(digits, 16),
    "$text": lambda digits: bytes.fromhex(digits).decode("utf-8", "surrogatepass"),
    "$tuple": tuple,
    "$dict": dict,
}


def _tagged(value: Any) -> Any:
    if isinstance(value, str):
        return {"$text": value.encode("utf-8", "surrogatepass").hex()} if _SURROGATE.search(value) else value
    if isinstance(value, int):
        return value if abs(value) < 2**63 else {"$int": hex(value)}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": str(value)}
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": [_tagged(item) for item in value]}
    if isinstance(value, dict):
        if all(isinstance(key, str) and key not in _READERS and not _SURROGATE.search(key) for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        return {"$dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    return value


def _untagged(value: dict[str, Any]) -> Any:
    key = next(iter(value), "")
    return _READERS[key](value[key]) if key in _READERS else value


def dumps(value: Any) -> str:
    """`value` as one line of ASCII."""
    return json.dumps(_tagged(value), separators=(",", ":"))


def loads(line: bytes) -> Any:
    return json.loads(line, object_hook=_untagged if b'"$' in line else None)


def pack(value: Any) -> str:
    """`value` as base64 of zlib of JSON, for long lists of numbers that nobody reads by eye."""
    return base64.b64encode(zlib.compress(dumps(value).encode(), 9)).decode()


def unpack(text: str) -> Any:
    return loads(zlib.decompressobj().decompress(base64.b64decode(text), MAX_UNPACKED_BYTES))
