"""Answers a chat request under faults: those on the wire, then in the prompt, the model and the reply."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace

from agentfault.faults.api import ApiFault
from agentfault.faults.api_effects import Reply
from agentfault.faults.api_injector import WIRE_ERRORS
from agentfault.faults.team import KINDS
from agentfault.faults.team_rewrites import Rewriter
from agentfault.server.blocks import Conversation
from agentfault.server.completions import completion_in, reply_call, reply_in, wire_call, with_reply
from agentfault.server.exchange import Incoming, Outgoing, Source, encoded, error_response
from agentfault.server.reading import checked_chat

_STATUS = {
    "http_429": (429, "rate_limit_exceeded"),
    "http_500": (500, "internal_error"),
    "http_503": (503, "service_unavailable"),
    "http_timeout": (504, "gateway_timeout"),
}
_EVENT_END = re.compile(rb"\n\r?\n")


async def answer(request: Incoming, source: Source, conversations: Sequence[Conversation]) -> Outgoing:
    """`conversations` has one for each open block. What no fault changes keeps its bytes."""
    agent = request.agent
    injectors = [(conversation.api, conversation.key(request)) for conversation in conversations]
    rewriters = [rewriter for conversation in conversations for rewriter in conversation.rewriters(agent)]
    if rewriters:
        checked_chat(request.json)
    on_wire = next(filter(None, (injector.request(key, agent) for injector, key in injectors)), None)
    if on_wire and on_wire.config.type != "http_cut_stream":
        return await _failed(request, on_wire)

    hardware = tuple(fault for conversation in conversations for fault in conversation.hardware(agent))
    response = await source.answer(await _prompted(replace(request, hardware=hardware), rewriters))
    if on_wire:
        return await _cut(request, on_wire, response)
    rewriters = [rewriter for rewriter in rewriters if KINDS[rewriter.fault.name].edits in ("text", "call")]
    if response.status != 200 or not (rewriters or any(injector.awaits_reply(agent) for injector, _ in injectors)):
        return response

    body, ending = await response.whole()
    response, completion = replace(response, body=body, ending=ending), completion_in(response, body)
    if ending != "complete" or (written := reply_in(completion)) is None:
        return response
    reply, delay = written, 0.0
    for rewriter in rewriters:
        reply = await _rewritten(request, reply, rewriter)
    for injector, key in injectors:
        for hit in injector.reply(reply, key, agent):
            request.fire(hit.fault, "reply", str(hit.before), hit.delivered)
            reply, delay = hit.after, delay + hit.fault.config.delay
    await asyncio.sleep(delay)
    # Calls that do not parse compare equal, whatever their text.
    same = reply == written and [*map(wire_call, reply.calls)] == [*map(wire_call, written.calls)]
    return response if same else with_reply(response, completion, reply)


async def _failed(request: Incoming, fault: ApiFault) -> Outgoing:
    kind, delay = fault.config.type, fault.config.delay
    request.fire(fault, "request", "A request for a reply", WIRE_ERRORS[kind])
    await asyncio.sleep(delay)
    if kind == "http_reset":
        return Outgoing(0, [], ending="reset")
    if kind == "http_timeout" and not delay:
        return Outgoing(0, [], ending="timeout")
    return error_response(*_STATUS[kind], WIRE_ERRORS[kind])


async def _cut(request: Incoming, fault: ApiFault, response: Outgoing) -> Outgoing:
    """The first half of a stream's events, or of any other body's bytes."""
    body, _ = await response.whole()
    reply = reply_in(completion_in(response, body))
    request.fire(fault, "request", str(reply or f"HTTP {response.status}"), WIRE_ERRORS[fault.config.type])
    await asyncio.sleep(fault.config.delay)
    ends = [0, *(found.end() for found in _EVENT_END.finditer(body))]
    kept = ends[(len(ends) - 1) // 2] if response.streams else len(body) // 2
    return replace(response, body=body[:kept], ending="cut")


async def _prompted(request: Incoming, rewriters: Sequence[Rewriter]) -> Incoming:
    for rewriter in rewriters:
        if new := await rewriter.prompt(request.json["messages"], request.turn):
            request.fire(rewriter.fault, "prompt", new.before, new.after)
            body = request.json | {"messages": new.messages}
            request = replace(request, json=body, body=encoded(body))
    return request


async def _rewritten(request: Incoming, reply: Reply, rewriter: Rewriter) -> Reply:
    calls = [wire_call(call) for call in reply.calls]
    spelt = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    tools = [tool["function"]["name"] for tool in request.json.get("tools") or ()]
    if (new := await rewriter.response(reply.content, spelt, tools, request.turn)) is None:
        return reply
    request.fire(rewriter.fault, "reply", new.before, new.after)
    altered = (
        call | {"function": {"name": name, "arguments": arguments}}
        for call, (name, arguments) in zip(calls, new.calls, strict=True)
    )
    return replace(reply, content=new.content, calls=tuple(map(reply_call, altered)))
