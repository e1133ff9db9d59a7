"""OpenAI's Responses API."""

from collections.abc import Iterator

from agentfault.faults.api_effects import ApiReply, ReplyCall
from agentfault.server.apis import chat
from agentfault.server.apis.parts import Sent, call_of, like, spelt, spliced, text_in, with_text
from agentfault.server.events import event, merged, words
from agentfault.server.exchange import Json

DONE = b""
error = chat.error

_CALLS = {"function_call": "arguments", "custom_tool_call": "input", "apply_patch_call": "operation"}
_CALLS |= dict.fromkeys(("shell_call", "local_shell_call", "computer_call"), "action")
"""The items that the client executes, and where each has its arguments."""

_STREAMED = {"function_call": "function_call_arguments", "custom_tool_call": "custom_tool_call_input"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


def reply_in(body: Json) -> ApiReply:
    calls = tuple(_read(item) for item in body["output"] if item["type"] in _CALLS)
    why = (body.get("incomplete_details") or {}).get("reason")
    reason = "length" if why == "max_output_tokens" else why or ("tool_calls" if calls else "stop")
    return ApiReply(text_in(_parts(body), "output_text"), calls, reason)


def with_reply(body: Json, reply: ApiReply) -> Json:
    old, output = reply_in(body), spliced(body["output"], _CALLS, [*map(_written, reply.calls)])
    said = [item for item in output if item["type"] == "message"]
    if reply.content != old.content or not (said or reply.calls):
        blank = {"type": "message", "id": f"msg_{body['id']}", "role": "assistant", "status": "completed"}
        parts = with_text(_parts(body), reply.content, "output_text") or [{"type": "output_text", "text": ""}]
        parts = [{"annotations": []} | one | {"logprobs": []} if "text" in one else one for one in parts]
        new = [(said[-1] if said else blank) | {"content": parts}] if reply.content or not reply.calls else []
        output = spliced(output[::-1], {"message"}, new)[::-1] if said else spliced(output, (), new, _CALLS)
    altered = body | {"output": output} | ({"output_text": reply.content} if "output_text" in body else {})
    if reply.finish_reason == old.finish_reason:
        return altered
    details = {"reason": _INCOMPLETE[reply.finish_reason]} if reply.finish_reason in _INCOMPLETE else None
    return altered | {"status": "incomplete" if details else "completed", "incomplete_details": details}


def _parts(body: Json) -> list[Json]:
    return [part for item in body["output"] if item["type"] == "message" for part in item["content"]]


def _read(item: Json) -> ReplyCall:
    sent = Sent(item.get("call_id"), item.get(_CALLS[item["type"]]), item, item["type"] == "custom_tool_call")
    return call_of(item.get("name") or item["type"], sent)


def _written(call: ReplyCall) -> Json:
    sent = call.origin
    if sent.wire.get("type") in _CALLS:
        return sent.wire if call == _read(sent.wire) else sent.wire | {_CALLS[sent.wire["type"]]: like(call)}
    kind = "custom_tool_call" if sent.custom else "function_call"
    return {"type": kind, "id": f"fc_{sent.id}", "call_id": sent.id, "name": call.name, _CALLS[kind]: spelt(call)}


def assembled(events: list[Json]) -> Json:
    """Items and the response come whole as they end, so deltas matter only in a stream that is cut."""
    body: Json = {}
    items: dict[int, list[Json]] = {}
    for part in events:
        kind = part.get("type", "").removeprefix("response.")
        if part.get("response"):
            body |= part["response"]
        elif kind == "error":
            body["error"] = part.get("error") or {key: part.get(key) for key in ("code", "message", "param")}
        elif part.get("item"):
            items[part["output_index"]] = [part["item"]]
        elif kind == "output_text.delta" and part["output_index"] in items:
            items[part["output_index"]].append({"content": [{"type": "output_text", "text": part["delta"]}]})
        elif kind.removesuffix(".delta") in _STREAMED.values() and part["output_index"] in items:
            pieces = items[part["output_index"]]
            pieces.append({_CALLS[pieces[0]["type"]]: part["delta"]})
    return body | {"output": body.get("output") or [merged(items[at]) for at in sorted(items)]}


def events(body: Json) -> Iterator[bytes]:
    return (event(data | {"sequence_number": at}, named=True) for at, data in enumerate(_events(body)))


def _events(body: Json) -> Iterator[Json]:
    ended = body.get("status") in ("completed", "incomplete", "failed")
    opening = body | {"status": "in_progress", "output": []} | dict.fromkeys(("usage", "incomplete_details", "error"))
    yield from ({"type": f"response.{kind}", "response": opening} for kind in ("created", "in_progress"))
    for at, item in enumerate(body["output"]):
        for kind, data in _item_events(item):
            if ended or not (kind.endswith(".done") and item.get("status") == "in_progress"):
                place = {"output_index": at} | ({} if "item" in data else {"item_id": item.get("id")})
                yield {"type": f"response.{kind}"} | place | data
    if ended:
        yield {"type": f"response.{body['status']}", "response": body}
    elif body.get("error"):
        yield body["error"] | {"type": "error"}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    kind = item["type"]
    field = _CALLS[kind] if kind in _STREAMED else None
    empty: Json = {field: ""} if field else {key: [] for key in ("content", "summary") if item.get(key)}
    running = kind in ("message", "reasoning") or (field and isinstance(item.get(field), str))
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"} if running else item}
    if running and field:
        yield from _text_events(_STREAMED[kind], field, item[field], {})
    for key in ("summary", "content") if running else ():
        name = "reasoning_summary_part" if key == "summary" else "content_part"
        for index, part in enumerate(item.get(key) or ()):
            place: Json = {f"{key}_index": index}
            field = "refusal" if "refusal" in part else "text"
            yield f"{name}.added", place | {"part": part | {field: ""}}
            more: Json = {"logprobs": []} if part["type"] == "output_text" else {}
            text = part["type"].replace("summary", "reasoning_summary")
            yield from _text_events(text, field, part.get(field) or "", place | more)
            yield f"{name}.done", place | {"part": part}
    yield "output_item.done", {"item": item}


def _text_events(name: str, field: str, text: str, place: Json) -> Iterator[tuple[str, Json]]:
    yield from ((f"{name}.delta", place | {"delta": word}) for word in words(text))
    yield f"{name}.done", place | {field: text}


def as_chat(request: Json) -> Json:
    rest = {key: value for key, value in request.items() if value is not None and value != []}
    for key in ("store", "include", "metadata", "prompt_cache_key", "stream_options"):  # None changes a reply.
        rest.pop(key, None)
    for key, idle in ("truncation", "disabled"), ("background", False):
        if rest.get(key) == idle:
            del rest[key]
    if rest.get("reasoning") == {"effort": "none"}:
        del rest["reasoning"]
        rest["thinking"] = False
    messages: list[Json] = [{"role": "system", "content": told}] if (told := rest.pop("instructions", None)) else []
    given = rest.pop("input", [])
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        if item.get("type") == "reasoning":
            continue
        said = _said(item)
        if said["role"] == "assistant" and messages and messages[-1]["role"] == "assistant":  # One reply's items.
            for key in said.keys() - {"role"}:
                messages[-1].setdefault(key, []).extend(said[key])
        else:
            messages.append(said)
    if "max_output_tokens" in rest:
        rest["max_tokens"] = rest.pop("max_output_tokens")
    if (form := rest.pop("text", {}).get("format")) and form["type"] != "text":
        rest["response_format"] = form
    if "tools" in rest:
        rest["tools"] = [*map(_nested, rest["tools"])]
    if isinstance(rest.get("tool_choice"), dict):
        rest["tool_choice"] = _nested(rest["tool_choice"])
    return rest | {"messages": messages}


def _nested(tool: Json) -> Json:
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": "function", "function": function} if tool.get("type") == "function" else tool


def _said(item: Json) -> Json:
    """An item that chat completions lack becomes a part of that type, which a local model refuses by name."""
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if kind == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        return {"role": "assistant", "tool_calls": [{"id": item["call_id"], "type": "function", "function": function}]}
    if kind not in ("message", "function_call_output"):
        return {"role": "assistant" if kind in _CALLS else "user", "content": [{"type": kind}]}
    given = item["content" if kind == "message" else "output"] or ""
    parts = [{"text": given}] if isinstance(given, str) else given
    content = [{"type": "text", "text": part["text"]} if "text" in part else part for part in parts]
    who = {"role": item["role"]} if kind == "message" else {"role": "tool", "tool_call_id": item.get("call_id")}
    return who | {"content": content}


def from_chat(completion: Json, request: Json) -> Json:
    used = completion["usage"]
    body = {"id": f"resp_{completion['id']}", "object": "response", "created_at": completion["created"]}
    body |= {"model": completion["model"], "status": "completed", "output": [], "store": False}
    body |= {"tools": request.get("tools") or [], "tool_choice": request.get("tool_choice") or "auto"}
    body["parallel_tool_calls"] = request.get("parallel_tool_calls") is not False
    body["usage"] = {
        "input_tokens": used["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": used["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": used["total_tokens"],
    }
    return with_reply(body, chat.reply_in(completion))
