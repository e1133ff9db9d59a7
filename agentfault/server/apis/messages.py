"""Anthropic's Messages API."""

import json
from collections.abc import Iterator

from agentfault.faults.api_effects import ApiReply, ReplyCall
from agentfault.server.apis import chat
from agentfault.server.apis.parts import Sent, call_of, spliced, text_in, with_text
from agentfault.server.events import event, latest, merged, words
from agentfault.server.exchange import Json, parsed

DONE = event({"type": "message_stop"}, named=True)

_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "content_filter": "refusal"}
_FINISHES = {theirs: ours for ours, theirs in _REASONS.items()} | {"stop_sequence": "stop", None: "stop"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def reply_in(body: Json) -> ApiReply:
    blocks, reason = body["content"], body.get("stop_reason")
    uses = (block for block in blocks if block["type"] == "tool_use")
    calls = tuple(call_of(use["name"], Sent(use["id"], use["input"], use)) for use in uses)
    return ApiReply(text_in(blocks), calls, _FINISHES.get(reason, str(reason)))


def with_reply(body: Json, reply: ApiReply) -> Json:
    blocks = spliced(body["content"], {"tool_use"}, [*map(_written, reply.calls)])
    altered = body | {"content": with_text(blocks, reply.content, before={"tool_use"})}
    if reply.finish_reason == reply_in(body).finish_reason:
        return altered
    return altered | {"stop_reason": _REASONS.get(reply.finish_reason, reply.finish_reason), "stop_sequence": None}


def _written(call: ReplyCall) -> Json:
    sent = call.origin
    own = sent.wire if sent.wire.get("type") == "tool_use" else {"type": "tool_use", "id": sent.id}
    return own | {"name": call.name, "input": sent.arguments if call.arguments is None else call.arguments}


def assembled(events: list[Json]) -> Json:
    heads, usages, blocks = [], [], dict[int, list[Json]]()
    for part in events:
        if part.get("type") == "content_block_start":
            blocks[part["index"]] = [part["content_block"]]
        elif part.get("type") == "content_block_delta":
            delta = {key: value for key, value in part["delta"].items() if key != "type"}
            blocks[part["index"]].append({"citations": [delta["citation"]]} if "citation" in delta else delta)
        elif part.get("type") in ("message_start", "message_delta", "error"):
            rest = {key: value for key, value in part.items() if key not in ("type", "message", "delta")}
            heads.append(rest | (part.get("message") or part.get("delta") or {}))
            usages.append(heads[-1].get("usage") or {})
    return latest(heads) | {"content": [_block(merged(pieces)) for pieces in blocks.values()], "usage": latest(usages)}


def _block(block: Json) -> Json:
    """Arguments that were cut off stay text."""
    text = block.pop("partial_json", "")
    return block | {"input": found if isinstance(found := parsed(text), dict) else text} if text else block


def events(body: Json) -> Iterator[bytes]:
    return (event(data, named=True) for data in _events(body))


def _events(body: Json) -> Iterator[Json]:
    ending = {key: body[key] for key in ("stop_reason", "stop_sequence", "stop_details", "container") if key in body}
    opening: Json = (
        {key: value for key, value in body.items() if key != "error"} | dict.fromkeys(ending) | {"content": []}
    )
    if "id" in body:
        yield {"type": "message_start", "message": opening}
    for index, block in enumerate(body["content"]):
        empty, deltas = _deltas(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        if body.get("stop_reason") or index + 1 < len(body["content"]):
            yield {"type": "content_block_stop", "index": index}
    if body.get("stop_reason"):
        edits = {key: body[key] for key in ("context_management",) if key in body}
        yield {"type": "message_delta", "delta": ending, "usage": body["usage"]} | edits
    if body.get("error"):
        yield {"type": "error", "error": body["error"]}


def _deltas(block: Json) -> tuple[Json, list[Json]]:
    """What a block's start leaves empty, and the deltas that fill it."""
    if "input" in block:
        text = block["input"] if isinstance(block["input"], str) else json.dumps(block["input"], ensure_ascii=False)
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": word} for word in words(text)]
    texts = {"text": ["text"], "thinking": ["thinking", "signature"]}.get(block["type"], [])
    pieces = {key: [block.get(key) or ""] if key == "signature" else words(block[key]) for key in texts}
    deltas = [{"type": f"{key}_delta", key: piece} for key in texts for piece in pieces[key]]
    cited = [{"type": "citations_delta", "citation": one} for one in block.get("citations") or ()] if texts else []
    return dict.fromkeys(texts, "") | ({"citations": []} if cited else {}), cited + deltas


def as_chat(request: Json) -> Json:
    rest = dict(request)
    rest.pop("cache_control", None)
    if rest.get("thinking") == {"type": "disabled"}:
        rest["thinking"] = False
    system = [{"role": "system", "content": content}] if (content := rest.pop("system", None)) else []
    rest["messages"] = [*system, *(said for message in request["messages"] for said in _said(message))]
    if stops := rest.pop("stop_sequences", None):
        rest["stop"] = stops
    if user := (rest.pop("metadata", None) or {}).get("user_id"):
        rest["user"] = user
    if rest.get("tools"):
        rest["tools"] = [_tool(tool) if "input_schema" in tool else tool for tool in rest["tools"]]
    if choice := rest.get("tool_choice"):
        named = {"type": "function", "function": {"name": choice.get("name")}}
        rest["tool_choice"] = {"any": "required", "tool": named}.get(choice["type"], choice["type"])
        rest |= {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    return rest


def _tool(tool: Json) -> Json:
    told = {key: tool[key] for key in ("name", "description", "strict") if key in tool}
    return {"type": "function", "function": told | {"parameters": tool["input_schema"]}}


def _said(message: Json) -> Iterator[Json]:
    """Each result of a tool is a message of its own."""
    if not isinstance(message["content"], list):
        yield message
        return
    parts, calls = [], []
    for block in message["content"]:
        if block["type"] == "tool_result":
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": block.get("content") or ""}
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": json.dumps(block["input"], ensure_ascii=False)}
            calls.append({"id": block["id"], "type": "function", "function": function})
        elif block["type"] not in ("thinking", "redacted_thinking"):
            parts.append(block)
    if parts or message["role"] == "assistant":
        yield {"role": message["role"], "content": parts} | ({"tool_calls": calls} if calls else {})


def from_chat(completion: Json, request: Json) -> Json:
    used = completion["usage"]
    body = {"id": f"msg_{completion['id']}", "type": "message", "role": "assistant", "model": completion["model"]}
    body |= {"content": [], "stop_reason": "end_turn", "stop_sequence": None}
    body["usage"] = {"input_tokens": used["prompt_tokens"], "output_tokens": used["completion_tokens"]}
    return with_reply(body, chat.reply_in(completion))


def error(status: int, code: str, message: str) -> Json:
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
