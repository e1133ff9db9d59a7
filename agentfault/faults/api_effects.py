"""What each API fault does to a reply. An effect that finds nothing to change returns an equal reply."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

SERVER_ERROR = "[API error] HTTP 500: the server failed to complete the request."
TIMED_OUT = "[API error] The request timed out before the server replied."
DROPPED = "[API error] The connection dropped, and the reply timed out."
UNAVAILABLE = "[API error] HTTP 503: the service is unavailable."
FILTERED = "[Filtered] A content filter withheld this reply."
ERROR_OBJECT = '{"error": {"type": "invalid_response", "message": "The reply did not match its schema."}}'
PROXY_PAGE = "<html><head><title>502 Bad Gateway</title></head><body><h1>502 Bad Gateway</h1></body></html>"
SYMBOLS = "§¶¤†‡◊※∆"

_LAST_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,15}(?=[^0-9]*\Z)")


@dataclass(frozen=True)
class ReplyCall:
    """`arguments` is None if they do not parse. `origin` is the caller's own object, which effects leave alone."""

    name: str
    arguments: dict[str, Any] | None
    origin: Any = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class ApiReply:
    """A model's reply as an API delivers it."""

    content: str
    calls: tuple[ReplyCall, ...] = ()
    finish_reason: str = "stop"

    def __str__(self) -> str:
        calls = (f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in self.calls)
        usual = self.finish_reason in ("stop", "tool_calls")
        return "\n".join(
            filter(None, [self.content, *calls, "" if usual else f"[finish reason: {self.finish_reason}]"])
        )


Effect = Callable[[ApiReply, Random], ApiReply]


def one_off(digits: str) -> str:
    """A number that is one lower, or one higher where that would leave zero. Zeros that pad it stay."""
    number = int(digits)
    return str(number - 1 if number > 1 else number + 1).zfill(len(digits) if digits[0] == "0" else 0)


def other_name(name: str) -> str:
    return "Jordan" if name == "Morgan" else "Morgan"


def _says(text: str) -> Effect:
    return lambda reply, _: replace(reply, content=text)


def _without_calls(reply: ApiReply) -> ApiReply:
    reason = "stop" if reply.finish_reason == "tool_calls" else reply.finish_reason
    return replace(reply, calls=(), finish_reason=reason)


def _start(text: str, percent: int) -> str:
    return text[: max(1, len(text) * percent // 100)]


def _cut(percent: int) -> Effect:
    def effect(reply: ApiReply, _: Random) -> ApiReply:
        kept = _start(reply.content, percent)
        return reply if kept == reply.content else ApiReply(kept, reply.calls, "length")

    return effect


def _misread(reply: ApiReply, _: Random) -> ApiReply:
    return replace(reply, content=reply.content.encode(errors="surrogatepass").decode("latin-1"))


def _arguments(change: Callable[[dict[str, Any], Random], dict[str, Any]]) -> Effect:
    def effect(reply: ApiReply, random: Random) -> ApiReply:
        first, *others = reply.calls
        if first.arguments is None:
            return reply
        return replace(reply, calls=(replace(first, arguments=change(first.arguments, random)), *others))

    return effect


def _each(value: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` made to each of its values of these kinds, at any depth. Keys stay."""
    if isinstance(value, dict):
        return {key: _each(inner, kinds, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_each(inner, kinds, change) for inner in value]
    return change(value) if isinstance(value, kinds) else value


def _garbled(text: str, random: Random) -> str:
    letters = list(text)
    for at in random.sample(range(len(text)), max(1, len(text) // 5) if text else 0):
        letters[at] = random.choice(SYMBOLS.replace(text[at], ""))
    return "".join(letters)


def _outdated(value: str | float) -> str | float:
    if isinstance(value, bool):
        return not value
    if not isinstance(value, str):
        return value - 1
    earlier, found = _LAST_NUMBER.subn(lambda number: one_off(number[0]), value)
    return earlier if found else f"{value}_old"


def _wrong_entity(arguments: dict[str, Any], _: Random) -> dict[str, Any]:
    """The first argument that is text names someone else. Without text, the first whole number is one higher."""
    others: dict[type, Callable[[Any], Any]] = {str: other_name, int: lambda number: number + 1}
    for kind, other in others.items():
        for key, value in arguments.items():
            if type(value) is kind:
                return arguments | {key: other(value)}
    return arguments


EFFECTS: dict[str, Effect] = {
    "llm_error": _says(SERVER_ERROR),
    "llm_timeout": _says(TIMED_OUT),
    "llm_empty": _says(""),
    "llm_truncate": _cut(30),
    "llm_corrupt": _misread,
    "llm_schema": _says(ERROR_OBJECT),
    "tool_error": _arguments(lambda *_: {}),
    "tool_timeout": lambda reply, _: replace(_without_calls(reply), content=DROPPED),
    "tool_empty": lambda reply, _: _without_calls(reply),
    "tool_truncate": _arguments(lambda arguments, _: _each(arguments, str, lambda text: _start(text, 30))),
    "tool_corrupt": _arguments(lambda arguments, random: _each(arguments, str, lambda text: _garbled(text, random))),
    "tool_schema": _arguments(lambda *_: {"unexpected_key": "unexpected value"}),
    "compound_api_degradation": _says(UNAVAILABLE),
    "compound_content_filter": lambda *_: ApiReply(FILTERED, (), "content_filter"),
    "compound_max_tokens": _cut(50),
    "compound_proxy_html": _says(PROXY_PAGE),
    "compound_stale_data": _arguments(lambda arguments, _: _each(arguments, str | int | float, _outdated)),
    "compound_wrong_entity": _arguments(_wrong_entity),
    "compound_slow_response": lambda reply, _: reply,
}
"""By type of fault. `compound_stale_cache` needs an earlier reply, which only the injector has."""
