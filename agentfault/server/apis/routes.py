"""Which API a path belongs to, and the work that is the same for each."""

import re
from dataclasses import replace
from typing import Any

from agentfault.faults.api_effects import ApiReply
from agentfault.server.apis import chat, messages, responses
from agentfault.server.events import events_in
from agentfault.server.exchange import (
    JSON,
    Api,
    Incoming,
    Json,
    Outgoing,
    encoded,
    parsed,
)

MISSHAPEN = (ValueError, TypeError, LookupError, AttributeError)
"""What a codec raises on JSON of another shape."""

# Azure has a deployment's name before the route, and Anthropic's client adds a /v1 of its own.
_ROUTES: dict[str, Api] = {r".*/chat/completions": chat, r".*/responses": responses, r"(.*/v1)?/messages": messages}
_OTHER_REPLIES = re.compile(r".*(/completions|/complete|/batches|/threads/.*runs.*|[:a-z][gG]enerateContent)")


def api_at(method: str, path: str) -> Api | None:
    found = (api for route, api in _ROUTES.items() if re.fullmatch(route, path.rstrip("/")))
    return next(found, None) if method == "POST" else None


def asks_elsewhere(request: Incoming) -> bool:
    """Whether it asks for a reply on a route that has no codec."""
    return request.method == "POST" and not request.api and bool(_OTHER_REPLIES.fullmatch(request.path.rstrip("/")))


def error_response(api: Api | None, status: int, code: str, message: str) -> Outgoing:
    headers = [("content-type", JSON), *([("retry-after", "1")] if status == 429 else [])]
    return Outgoing(status, headers, encoded((api or chat).error(status, code, message)))


def body_in(api: Api, response: Outgoing, data: bytes) -> Any:
    """The JSON that `data` is, or that it spells as a stream. None if it is neither."""
    try:
        return api.assembled(events_in(data)) if response.streams else parsed(data)
    except MISSHAPEN:
        return None


def reply_in(api: Api, body: Any) -> ApiReply | None:
    """None for an error, or a body of another shape."""
    try:
        return None if body.get("error") else api.reply_in(body)
    except MISSHAPEN:
        return None


def with_body(api: Api, response: Outgoing, body: Json) -> Outgoing:
    done = api.DONE if response.ending == "complete" else b""
    return replace(response, body=b"".join([*api.events(body), done]) if response.streams else encoded(body))
