"""Keeps keys, and whatever else the user names, out of the record."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from agentfault.server.exchange import Incoming

Redact = str | re.Pattern[str]

MARK = "[redacted]"

SHORT = 8
"""A shorter key, such as "none", is likely a word too. It is looked for only in error replies."""

OPAQUE = 20
"""A part of a URL that is this long may be a key, whatever its name."""

_SECRET_NAME = re.compile(r"auth|key|token|secret|passw|cookie|credential|sig|^code$", re.IGNORECASE)
_SECRET_FIELD = re.compile(r"(x-)?(authorization|api[-_]?key|access[-_]?token|client[-_]?secret)", re.IGNORECASE)
# Each starts with a literal, which makes it quick to look for.
_KEY_SHAPES = (
    re.compile(r"sk-(?<!\wsk-)[\w*-]{16,}"),
    re.compile(r"Bearer [\w.~+/=*-]{16,}"),
    re.compile(r"[?&](?i:(?:api[-_]?)?key|(?:access[-_])?token|sig)=[^\s&\"'\\]+"),
)


@dataclass(frozen=True)
class Redactor:
    """Replaces `keys`, the user's `texts` and `patterns`, and anything in the shape of a key."""

    keys: frozenset[str] = frozenset()
    texts: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()

    @classmethod
    def of(cls, redact: Redact | Iterable[Redact], upstream: str = "") -> Self:
        listed = list(redact) if isinstance(redact, Iterable) and not isinstance(redact, str) else [redact]
        texts, patterns = set(), []
        for item in listed:
            if isinstance(item, re.Pattern) and isinstance(item.pattern, str) and not item.search(""):
                patterns.append(item)
            elif isinstance(item, str) and item:
                texts.add(item)
            else:
                raise TypeError("redact takes texts and patterns from re.compile(), none of which may match nothing.")
        return cls(frozenset(_url_keys(upstream.strip())), frozenset(texts), tuple(patterns))

    def knowing(self, request: Incoming) -> Self:
        """With the keys that a request carries in its headers and its query."""
        found = list(_query_keys(request.query))
        for name, value in request.headers:
            if _SECRET_NAME.search(name):
                found += [value, value.rpartition(" ")[2]]
                found += [pair.partition("=")[2] for pair in value.split(";")] if name == "cookie" else []
        return replace(self, keys=self.keys.union(found))

    def clean(self, value: Any, *, error: bool = False) -> Any:
        """A copy of JSON data without the secrets."""
        secrets = self.texts | {key for key in self.keys if len(key) >= SHORT}
        spellings = {spelt for text in secrets for spelt in (text, quote(text, safe=""), json.dumps(text)[1:-1])}
        longest_first = sorted(spellings, key=len, reverse=True)
        short = [re.compile(rf"(?<!\w){re.escape(key)}(?!\w)") for key in self.keys if error and 0 < len(key) < SHORT]
        patterns = (*_KEY_SHAPES, *self.patterns, *short)

        def text(item: str) -> str:
            for secret in longest_first:
                item = item.replace(secret, MARK)
            for pattern in patterns:
                item = pattern.sub(MARK, item)
            return item

        return _cleaned(value, lru_cache(text))  # Names and roles repeat.


def _cleaned(item: Any, text: Callable[[str], str], name: str = "") -> Any:
    if isinstance(item, str):
        return MARK if _SECRET_FIELD.fullmatch(name) else text(item)
    if isinstance(item, dict):
        return {text(key): _cleaned(inner, text, key) for key, inner in item.items()}
    return [_cleaned(inner, text) for inner in item] if isinstance(item, list) else item


def _url_keys(url: str) -> Iterator[str]:
    parts = urlsplit(url)
    if parts.username or parts.password:
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        yield from (user, password, base64.b64encode(f"{user}:{password}".encode()).decode())
    yield from (segment for segment in parts.path.split("/") if len(segment) >= OPAQUE)
    yield from _query_keys(parts.query)


def _query_keys(query: str) -> Iterator[str]:
    for name, value in parse_qsl(query):
        if _SECRET_NAME.search(name) or len(value) >= OPAQUE:
            yield from (value, value.replace(" ", "+"))
