"""Keeps keys, and whatever else the user names, out of the record."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from agentfault.server.exchange import Headers

Redact = str | re.Pattern[str]

MARK = "[redacted]"

SHORT = 8
OPAQUE = 20
"""A part of a URL that is this long may be a key, whatever its name."""

MOST_SOUGHT = 64
"""So many of a body's keys are sought everywhere. Others go only where they look like keys, so time stays linear."""

_SECRET_NAME = re.compile(r"auth|key|token|secret|passw|cookie|credential|sig|^code$", re.IGNORECASE)
_SECRET_FIELD = re.compile(
    r"(?!.*(page|next|cache|idempotency)).*(key(.?id)?|token|secret|passw(or)?d|auth(orization)?|cookie|credential"
    r"|connection.?string|\bsig)s?",
    re.IGNORECASE,
)
_SURE_FIELD = re.compile(r"api.?key|secret|access.?token|authorization", re.IGNORECASE)
_CONVERSATION = ("messages", "input")
# Each starts with a literal, which makes it quick to look for.
_KEY_SHAPES = (re.compile(r"(sk-(?<!\wsk-)[\w*-]{16,})"), re.compile(r"Bearer ([\w.~+/=*-]{16,})"))
_ASSIGNED = re.compile(r"""[:=] ?\\?["']?([\w.~+/%-]{8,}=*)""")
_NAME_BEFORE = re.compile(r"""["'\\ ]*([\w-]*)""")


@dataclass(frozen=True)
class Redactor:
    """Replaces `keys`, the user's `texts` and `patterns`, and anything in the shape of a key.

    `carried` has the keys of one request, by the marks that stand for them in its reply. So a replay can put them back.
    """

    keys: frozenset[str] = frozenset()
    texts: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()
    carried: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, redact: Redact | Iterable[Redact], keys: Iterable[str]) -> Self:
        listed = list(redact) if isinstance(redact, Iterable) and not isinstance(redact, str) else [redact]
        texts, patterns = set(), []
        for item in listed:
            if isinstance(item, re.Pattern) and isinstance(item.pattern, str) and not item.search(""):
                patterns.append(item)
            elif isinstance(item, str) and item:
                texts.add(item)
            else:
                raise TypeError("redact takes texts and patterns from re.compile(), none of which may match nothing.")
        return cls(frozenset(keys), frozenset(texts), tuple(patterns))

    def knowing(self, body: Any, headers: Headers | tuple[()] = (), query: str = "") -> Self:
        """With the keys that a request carries."""
        found = {"query": list(_query_keys(query)), "body": _first(_keys_in(body, request=True))}
        for name, value in headers:
            if _SECRET_NAME.search(name):
                crumbs = [pair.partition("=")[2] for pair in value.split(";")] if name == "cookie" else []
                found.setdefault(name, []).extend([value.rpartition(" ")[2], value, *crumbs])
        marks = {f"[redacted {place} {at}]": key for place, keys in found.items() for at, key in enumerate(keys, 1)}
        return replace(self, keys=self.keys.union(marks.values()), carried=marks)

    def request(self, value: Any) -> Any:
        """A copy of a request's JSON data without the secrets."""
        return _mapped(value, self._cleaner(self.keys, {}, words=False), settings=True)

    def reply(self, value: Any, *, error: bool = False) -> Any:
        """The same for a reply. A key that is a word, such as "none", is looked for only in an `error`."""
        marks = {key: mark for mark, key in self.carried.items()}
        return _mapped(value, self._cleaner(self.keys.union(_first(_keys_in(value))), marks, words=error))

    def restored(self, value: Any) -> Any:
        """A recorded reply, with the keys of this request in it."""
        marks = re.compile(r"\[redacted [^]\[]+]")
        return _mapped(value, lambda text: marks.sub(lambda mark: self.carried.get(mark[0], mark[0]), text))

    def _cleaner(self, keys: frozenset[str], marks: Mapping[str, str], words: bool) -> Callable[[str], str]:
        secrets = self.texts | {key for key in keys if not _is_word(key)}
        spellings = {spelt for text in secrets for spelt in (text, quote(text, safe=""), json.dumps(text)[1:-1])}
        known = {text: re.escape(text) for text in spellings}
        known |= {key: rf"(?<!\w){re.escape(key)}(?!\w)" for key in keys - secrets if words and key}
        # One pass, so that no key is sought in another's mark.
        sought = re.compile("|".join(known[text] for text in sorted(known, key=len, reverse=True)) or "(?!)")

        @lru_cache  # Names and roles repeat.
        def clean(text: str) -> str:
            text = sought.sub(lambda found: marks.get(found[0], MARK), text) if known else text
            for key in _KEY_SHAPES:
                text = key.sub(lambda found: found[0].replace(found[1], MARK), text)
            text = _ASSIGNED.sub(lambda found: found[0].replace(found[1], MARK) if _named(found) else found[0], text)
            for pattern in self.patterns:
                text = pattern.sub(MARK, text)
            return text

        return clean


def _is_word(key: str) -> bool:
    """A placeholder such as "anything", which a conversation may hold for its own reasons."""
    return len(key) < SHORT or (len(key) < 15 and key.isalpha() and (key.islower() or key.isupper() or key.istitle()))


def _is_key(name: str, value: str) -> bool:
    """In a conversation a name is not enough: `key=price` and `api_key=os.environ` hold none."""
    long = len(value) >= (SHORT if _SURE_FIELD.search(name) else 16) and " " not in value
    return long and _is_secret_field(name) and bool(re.search(r"\d|[A-Za-z]{24}", value))


@lru_cache(1024)
def _is_secret_field(name: str) -> bool:
    return bool(_SECRET_FIELD.fullmatch(name[-40:]))


def _keys_in(item: Any, name: str = "", *, request: bool = False) -> Iterator[str]:
    """Outside the conversation of a `request`, a field's name is enough."""
    if isinstance(item, dict):
        for key in sorted(item):
            yield from _keys_in(item[key], key, request=request and key not in _CONVERSATION)
    elif isinstance(item, list):
        for inner in item:
            yield from _keys_in(inner, name, request=request)
    elif isinstance(item, str):
        if _is_secret_field(name) if request else _is_key(name, item):
            yield item.removeprefix("Bearer ")
        yield from (key for shape in _KEY_SHAPES for key in shape.findall(item))
        yield from (found[1] for found in _ASSIGNED.finditer(item) if _named(found))


def _named(found: re.Match[str]) -> bool:
    """Whether the name before an assigned value makes it a key."""
    before = _NAME_BEFORE.match(found.string[max(0, found.start() - 40) : found.start()][::-1])
    return bool(before and _is_key(before[1][::-1], found[1]))


def _first(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(key for key in keys if len(key) < 4096))[:MOST_SOUGHT]


def _mapped(item: Any, text: Callable[[str], str], name: str = "", *, settings: bool = False) -> Any:
    if isinstance(item, str):
        if settings and _is_secret_field(name):
            return MARK
        return MARK if (new := text(item)) == item and _is_key(name, item) else new
    if isinstance(item, dict):
        return {
            text(key): _mapped(inner, text, key, settings=settings and key not in _CONVERSATION)
            for key, inner in item.items()
        }
    return [_mapped(inner, text, name, settings=settings) for inner in item] if isinstance(item, list) else item


def url_keys(url: str) -> Iterator[str]:
    parts = urlsplit(url.strip())
    if parts.username or parts.password:
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        yield from (user, password, base64.b64encode(f"{user}:{password}".encode()).decode())
    yield from (segment for segment in parts.path.split("/") if len(segment) >= OPAQUE)
    yield from _query_keys(parts.query)


def _query_keys(query: str) -> Iterator[str]:
    for name, value in parse_qsl(query):
        if _SECRET_NAME.search(name) or len(value) >= OPAQUE:
            yield from (value, value.replace(" ", "+"))
