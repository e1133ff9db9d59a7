"""A completion on the wire as the `Reply` that faults act on, and back."""

import json
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from agentfault.faults.api_effects import Reply, ReplyCall
from agentfault.server import streams
from agentfault.server.exchange import Json, Outgoing, encoded


def parsed(data: bytes | str) -> Any:
    """JSON data, or None for anything else."""
    try:
        return from_json(data)
    except (ValueError, TypeError):
        return None


def reply_in(completion: Any) -> Reply | None:
    """The first choice of a completion, unless it has another shape or reports an error."""
    try:
        choice = completion["choices"][0]
        content = choice["message"].get("content") or ""
        calls = tuple(map(reply_call, choice["message"].get("tool_calls") or ()))
    except (LookupError, TypeError, AttributeError):
        return None
    if not isinstance(content, str) or completion.get("error"):
        return None
    return Reply(content, calls, choice.get("finish_reason") or "stop")


def reply_call(call: Json) -> ReplyCall:
    arguments = parsed(call["function"]["arguments"])
    return ReplyCall(call["function"]["name"], arguments if isinstance(arguments, dict) else None, call)


def wire_call(call: ReplyCall) -> Json:
    """A call that no fault changed keeps its own spelling."""
    if call == reply_call(call.origin):
        return call.origin
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return call.origin | {"function": function}


def completion_in(response: Outgoing, body: bytes) -> Any:
    return streams.assemble(body) if response.streams else parsed(body)


def with_reply(response: Outgoing, completion: Json, reply: Reply) -> Outgoing:
    """`response` with another first choice. All else in its `completion` stays, such as the id and the usage."""
    first, *others = completion["choices"]
    message = {key: value for key, value in first["message"].items() if key != "tool_calls"}
    message["content"] = reply.content or (None if reply.calls else "")
    if reply.calls:
        message["tool_calls"] = [wire_call(call) for call in reply.calls]
    choice = first | {"message": message, "finish_reason": reply.finish_reason, "logprobs": None}
    altered = completion | {"choices": [choice, *others]}
    body = b"".join([*streams.events(altered), streams.DONE]) if response.streams else encoded(altered)
    return replace(response, body=body)
