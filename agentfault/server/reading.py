"""Reads a request, refuses what the server must not take, and finds out who sent it."""

import gzip
import io
import ipaddress
import secrets
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json
from starlette.requests import Request

from agentfault.server.apis.routes import MISSHAPEN, api_at
from agentfault.server.exchange import JSON, Headers, Incoming, Json, Refusal

MAX_BODY_BYTES = 32 * 2**20
MAX_NAME = 200
SOLO = "agent"


async def read(request: Request, members: Mapping[str, str], *, private: bool, key: str | None) -> Incoming:
    """A `private` server answers only to the names of loopback, and one with a `key` only to those who have it."""
    _refuse_web_pages(request, private)
    headers = _admitted(request.headers.items(), key) if key else request.headers.items()
    path = request.scope["raw_path"].decode("latin-1")
    if not path.startswith("/v1/"):
        raise Refusal(404, "unknown_url", "The base URL must end in /v1, as in /v1/chat/completions.")
    if any(part in request.scope["path"] for part in ("..", "\\", "%", "#")):
        raise Refusal(400, "invalid_path", "A path may not lead out of /v1, so it cannot hold .. \\ % or #.")
    conversation, agent = (request.headers.get(f"x-agentfault-{name}") for name in ("conversation", "agent"))
    if max(len(conversation or ""), len(agent or "")) > MAX_NAME:
        raise Refusal(400, "invalid_header", f"A conversation or an agent has a name of at most {MAX_NAME} characters.")
    body = await _body(request)
    is_json = request.headers.get("content-type", "").lower().startswith(JSON)
    if is_json and body:
        body = _unpacked(body, request.headers.get("content-encoding", "identity").lower())
        headers = [(name, value) for name, value in headers if name != "content-encoding"]
    incoming = Incoming(
        method=request.method,
        path=path.removeprefix("/v1"),
        query=request.scope["query_string"].decode("latin-1"),
        headers=headers,
        body=body,
        json=_json(body) if is_json and body else None,
        conversation=conversation,
        agent=agent or SOLO,
        trace_id=secrets.token_hex(8),
        api=api_at(request.method, path),
    )
    if incoming.api is None:
        return incoming
    if not is_json:
        raise Refusal(415, "unsupported_media_type", f"Send the header Content-Type: {JSON}.")
    try:
        chat = incoming.api.as_chat(incoming.json)
        turn = [message.get("role") for message in chat["messages"]].count("assistant")
        agent = agent or _member(chat, members)
    except MISSHAPEN as error:
        why = f"It lacks {error}." if isinstance(error, KeyError) else "Its conversation must be a list of objects."
        raise Refusal(400, "invalid_request", f"The body is not a request for {path}. {why}") from None
    return replace(incoming, agent=agent, turn=turn)


def _admitted(headers: Headers, key: str) -> Headers:
    """Without those that hold the server's key, which is not for an upstream."""
    others = [
        (name, value)
        for name, value in headers
        if name not in ("authorization", "x-api-key", "api-key")
        or not secrets.compare_digest(value.rpartition(" ")[2].encode(), key.encode())
    ]
    if len(others) == len(headers):
        raise Refusal(401, "invalid_api_key", "This server asks for the api_key that it was started with.")
    return others


def _refuse_web_pages(request: Request, private: bool) -> None:
    """Any page that the user visits can send requests to loopback, also under a name of its own that resolves there."""
    if "origin" in request.headers or request.headers.get("sec-fetch-site", "none") != "none":
        raise Refusal(403, "browser_refused", "Requests from web pages are refused.")
    host = request.headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if private and not is_loopback(name):
        raise Refusal(403, "host_refused", "This server listens on loopback. Call it as 127.0.0.1 or localhost.")


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _within_limit(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, "request_too_large", f"A body may have at most {MAX_BODY_BYTES:,} bytes.")


async def _body(request: Request) -> bytes:
    _within_limit(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for piece in request.stream():
        body += piece
        _within_limit(len(body))
    return bytes(body)


def _unpacked(body: bytes, encoding: str) -> bytes:
    try:
        if encoding in ("gzip", "x-gzip"):
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
        elif encoding == "deflate":
            body = zlib.decompressobj().decompress(body, MAX_BODY_BYTES + 1)
        elif encoding != "identity":
            raise Refusal(415, "unsupported_media_type", f"A body may be in gzip or deflate, not in {encoding!r:.50}.")
    except (OSError, EOFError, zlib.error):
        raise Refusal(400, "invalid_json", f"The body is not valid {encoding}.") from None
    _within_limit(len(body))
    return body


def _json(body: bytes) -> Any:
    try:
        return from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, "invalid_json", f"The body is not valid JSON: {error}.") from None


def _member(body: Json, members: Mapping[str, str]) -> str:
    """The member whose mark is the model's or the user's name, or else comes first in the opening messages."""
    if not members:
        return SOLO
    for name, mark in members.items():
        if mark in (body.get("model"), body.get("user")):
            return name
    system = [message for message in body["messages"] if message.get("role") in ("system", "developer")]
    opening = "\n".join(text_of(message.get("content")) for message in system or body["messages"][:1])
    found = [(opening.find(mark), -len(mark), name) for name, mark in members.items() if mark in opening]
    return min(found)[2] if found else SOLO


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
    return content if isinstance(content, str) else ""


class _Shape(BaseModel):
    model_config = ConfigDict(strict=True)


class _Part(_Shape):
    type: str
    text: str = ""


class _Function(_Shape):
    name: str
    arguments: str = "{}"
    parameters: Json | None = None


class _Tool(_Shape):
    """A tool on offer, or a call of one."""

    id: str | None = None
    function: _Function


class _Message(_Shape):
    role: str
    content: str | list[_Part] | None = None
    tool_calls: list[_Tool] | None = None


class Chat(_Shape):
    """What is read of a chat request by those that look inside it. An upstream is its own judge."""

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    seed: int | None = None
    n: int | None = None
    stop: str | list[str] | None = None
    stream_options: Json | None = None


def checked_chat(body: Json) -> Chat:
    try:
        return Chat.model_validate(body)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda found: len(found["loc"]))
        place = ".".join(str(part) for part in problem["loc"] if part != "str" and "[" not in str(part))
        raise Refusal(400, "invalid_request", f"In {place}: {problem['msg']}.") from None
