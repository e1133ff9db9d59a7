"""A request and its response, as they pass between the client, the faults and what the server serves."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from pydantic_core import from_json

from agentfault.faults.api_effects import ApiReply
from agentfault.faults.base import Fault
from agentfault.records import Firing

Json = dict[str, Any]
Headers = list[tuple[str, str]]

Ending = Literal["complete", "cut", "reset", "timeout", "hung_up"]
"""How an exchange ended. The server breaks off the three in the middle, and the client the last."""

JSON = "application/json"
EVENTS = "text/event-stream"
MAX_REPLY_BYTES = 64 * 2**20


class Api(Protocol):
    """A codec between one API's JSON and the `ApiReply` that faults act on. `DONE` follows a whole stream's events."""

    DONE: bytes

    def reply_in(self, body: Json) -> ApiReply: ...

    def with_reply(self, body: Json, reply: ApiReply) -> Json:
        """All else in the body stays, such as the id, the usage and the reasoning."""

    def assembled(self, events: list[Json]) -> Json:
        """The body that a stream spells, as far as it goes."""

    def events(self, body: Json) -> Iterator[bytes]:
        """The reverse, about a word at a time."""

    def as_chat(self, request: Json) -> Json:
        """A request as one for a chat completion. A field with no counterpart keeps its name."""

    def from_chat(self, completion: Json, request: Json) -> Json: ...

    def error(self, status: int, code: str, message: str) -> Json: ...


@dataclass(frozen=True)
class Incoming:
    """`path` follows /v1, as it was spelt. `json` is the body, if that is JSON. `api` is None on a route with no codec.

    `agent` is the member of a team that sent it, and `hardware` the faults for the model that answers it. `firings`
    grows as faults act. `cleanup` is closed when the exchange ends, however it does.
    """

    method: str
    path: str
    query: str
    headers: Headers
    body: bytes
    json: Any
    conversation: str | None
    agent: str
    trace_id: str
    api: Api | None = None
    turn: int = 0
    hardware: tuple[Fault, ...] = ()
    firings: list[Firing] = field(default_factory=list)
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)

    def fire(self, fault: Fault, place: str, before: str, after: str) -> None:
        trace_id = f"{self.trace_id}-{len(self.firings)}"
        self.firings.append(Firing(trace_id, repr(fault), self.agent, self.turn, place, before, after))


@dataclass(frozen=True)
class Outgoing:
    """With the ending "cut" the connection closes after `body`. With "reset" or "timeout" nothing is sent.

    `usage` is what the source reported for a body that has since been cut.
    """

    status: int
    headers: Headers
    body: bytes | AsyncIterator[bytes] = b""
    ending: Ending = "complete"
    usage: Json | None = None

    @property
    def streams(self) -> bool:
        return dict(self.headers).get("content-type", "").startswith(EVENTS)

    async def whole(self) -> tuple[bytes, Ending]:
        """All of the body, and whether it came to its end."""
        if isinstance(self.body, bytes):
            return self.body, self.ending
        data = bytearray()
        try:
            async for piece in self.body:
                data += piece
                if len(data) > MAX_REPLY_BYTES:
                    raise Refusal(502, "reply_too_large", f"The reply is past the limit of {MAX_REPLY_BYTES:,} bytes.")
        except BrokenStream:
            return bytes(data), "cut"
        return bytes(data), self.ending


class Served(Protocol):
    """What a server serves: an upstream, a local model or a record. `module` has the weights, if they are at hand."""

    name: str
    module: Any

    async def answer(self, request: Incoming) -> Outgoing: ...

    async def close(self) -> None: ...


class Refusal(Exception):
    """An error that the client is told of, in the shape of the API that it called."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.told = status, code, f"agentfault: {message}"


class BrokenStream(Exception):
    """A source's stream ended before its time."""


def encoded(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def json_response(value: Any, status: int = 200) -> Outgoing:
    return Outgoing(status, [("content-type", JSON)], encoded(value))


def parsed(data: Any) -> Any:
    """JSON data, or None for anything else."""
    try:
        return from_json(data)
    except (ValueError, TypeError):
        return None


def usage_in(body: Any) -> Json | None:
    return body["usage"] or None if isinstance(body, dict) and isinstance(body.get("usage"), dict) else None
