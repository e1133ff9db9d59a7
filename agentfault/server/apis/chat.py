"""OpenAI's chat completions."""

from collections.abc import Iterator

from agentfault.faults.api_effects import ApiReply, ReplyCall
from agentfault.server.apis.parts import Sent, call_of, like, spelt, text_in, with_text
from agentfault.server.events import event, latest, merged, words
from agentfault.server.exchange import Json

DONE = b"data: [DONE]\n\n"


def reply_in(body: Json) -> ApiReply:
    choice = body["choices"][0]
    message = choice["message"]
    content = message.get("content") or ""
    single = [{"function": message["function_call"]}] if message.get("function_call") else []
    calls = tuple(map(_read, message.get("tool_calls") or single))
    reason = (choice.get("finish_reason") or "stop").replace("function_call", "tool_calls")
    return ApiReply(content if isinstance(content, str) else text_in(content), calls, reason)


def with_reply(body: Json, reply: ApiReply) -> Json:
    (choice, *others), old = body["choices"], reply_in(body)
    message = {key: value for key, value in choice["message"].items() if key not in ("tool_calls", "function_call")}
    if isinstance(message.get("content"), list):
        message["content"] = with_text(message["content"], reply.content)
    elif reply.content != old.content or not reply.calls:
        message["content"] = reply.content or (None if reply.calls else "")
    if reply.calls and choice["message"].get("function_call"):
        message["function_call"] = _written(reply.calls[0])["function"]
    elif reply.calls:
        message["tool_calls"] = [*map(_written, reply.calls)]
    choice = choice | {"message": message} | ({} if reply.content == old.content else {"logprobs": None})
    if reply.finish_reason != old.finish_reason or not choice.get("finish_reason"):
        choice["finish_reason"] = reply.finish_reason
    return body | {"choices": [choice, *others]}


def _fields(call: Json) -> tuple[str, str]:
    return ("custom", "input") if call.get("custom") else ("function", "arguments")


def _read(call: Json) -> ReplyCall:
    kind, field = _fields(call)
    return call_of(call[kind]["name"], Sent(call.get("id"), call[kind].get(field), call, kind == "custom"))


def _written(call: ReplyCall) -> Json:
    sent = call.origin
    kind, field = ("custom", "input") if sent.custom else ("function", "arguments")
    if kind in sent.wire:
        return sent.wire | {kind: sent.wire[kind] | {"name": call.name, field: like(call)}}
    return {"id": sent.id, "type": kind, kind: {"name": call.name, field: spelt(call)}}


def assembled(events: list[Json]) -> Json:
    choices: dict[int, list[Json]] = {}
    for choice in (choice for part in events for choice in part.get("choices") or ()):
        choices.setdefault(choice.get("index") or 0, []).append(choice)
    return latest(events) | {"object": "chat.completion", "choices": [_choice(choices[at]) for at in sorted(choices)]}


def _choice(parts: list[Json]) -> Json:
    message = {"content": None} | merged([{}, *(part.get("delta") for part in parts)]) | {"role": "assistant"}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [{key: value for key, value in call.items() if key != "index"} for call in calls]
    choice = {key: value for key, value in latest(parts).items() if key != "delta"}
    if choice.get("logprobs"):
        choice["logprobs"] = merged(part.get("logprobs") for part in parts)
    return {"index": 0, "finish_reason": None} | choice | {"message": message}


def chunk(head: Json, delta: Json, index: int = 0, rest: Json | None = None) -> bytes:
    """`head` has what all chunks of a reply share, such as its id. `rest` is what else the choice has."""
    choice = {"index": index, "delta": delta, "finish_reason": None} | (rest or {})
    return event(head | {"object": "chat.completion.chunk", "choices": [choice]})


def events(body: Json) -> Iterator[bytes]:
    shared = {key: value for key, value in body.items() if key not in ("choices", "usage", "error")}
    head = {key: value for key, value in shared.items() if not isinstance(value, list | dict)}
    for index, choice in enumerate(body["choices"]):
        for at, delta in enumerate(_deltas(choice["message"])):
            yield chunk(head if at else shared, delta, index)
        if choice.get("finish_reason"):
            yield chunk(shared, {}, index, {key: value for key, value in choice.items() if key != "message"})
    if body.get("usage"):
        yield event(head | {"object": "chat.completion.chunk", "choices": [], "usage": body["usage"]})
    if body.get("error"):
        yield event({"error": body["error"]})


def _deltas(message: Json) -> Iterator[Json]:
    content = message.get("content")
    opening = {key: value for key, value in message.items() if key != "tool_calls"}
    yield opening | {"content": ""} if isinstance(content, str) else opening
    yield from ({"content": word} for word in words(content if isinstance(content, str) else ""))
    for index, call in enumerate(message.get("tool_calls") or ()):
        kind, field = _fields(call)
        if not isinstance(text := (call.get(kind) or {}).get(field), str):
            yield {"tool_calls": [call | {"index": index}]}
            continue
        yield {"tool_calls": [call | {"index": index, kind: call[kind] | {field: ""}}]}
        yield from ({"tool_calls": [{"index": index, kind: {field: word}}]} for word in words(text))


def as_chat(request: Json) -> Json:
    return request


def from_chat(completion: Json, request: Json) -> Json:
    return completion


def error(status: int, code: str, message: str) -> Json:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
