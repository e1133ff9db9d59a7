"""Answers a request for a reply under faults: those on the wire, then in the prompt, the model and the reply."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace

from agentfault.faults.api import ApiFault
from agentfault.faults.api_effects import ApiReply
from agentfault.faults.api_injector import WIRE_ERRORS
from agentfault.faults.base import HARDWARE, at_site
from agentfault.faults.team_rewrites import Rewriter
from agentfault.server import events
from agentfault.server.apis import chat
from agentfault.server.apis.parts import call_of, spelt
from agentfault.server.apis.routes import body_in, error_response, reply_in, with_body
from agentfault.server.exchange import Api, Incoming, Outgoing, Refusal, Served, encoded, usage_in
from agentfault.server.injection import Conversation
from agentfault.server.reading import checked_chat

_STATUS = {
    "http_429": (429, "rate_limit_exceeded"),
    "http_500": (500, "internal_error"),
    "http_503": (503, "service_unavailable"),
    "http_timeout": (504, "gateway_timeout"),
}


async def answer(request: Incoming, source: Served, conversations: Sequence[Conversation]) -> Outgoing:
    """`conversations` has one for each open block. What no fault changes keeps its bytes."""
    agent, api = request.agent, request.api
    faults = [fault for conversation in conversations for fault in conversation.reaching(agent)]
    rewriters = [rewriter for conversation in conversations for rewriter in conversation.rewriters(agent)]
    if faults and (api is None or request.json.get("background")):
        how = "with background=true" if api else f"on {request.path}"
        routes = "/chat/completions, /responses or /messages"
        raise _unfit(faults[0], f"a reply that is asked for {how}. Have the agent wait for it on {routes}")
    if api is None:
        return await source.answer(request)
    if rewriters and api is not chat:
        raise _unfit(rewriters[0].fault, f"{request.path}. Team faults need /chat/completions")
    if rewriters:
        said = [{key: message.get(key) for key in ("role", "content")} for message in request.json["messages"]]
        checked_chat({"messages": said})
    injectors = [(conversation.api, conversation.key(request)) for conversation in conversations]
    on_wire = next(filter(None, (injector.request(key, agent) for injector, key in injectors)), None)
    if on_wire and on_wire.config.type != "http_cut_stream":
        return await _failed(request, on_wire)

    response = await source.answer(await _prompted(replace(request, hardware=at_site(faults, *HARDWARE)), rewriters))
    if on_wire:
        return await _cut(request, api, on_wire, response)
    rewriters = [rewriter for rewriter in rewriters if rewriter.fault.edits in ("text", "call")]
    if response.status != 200 or not (rewriters or any(injector.awaits_reply(agent) for injector, _ in injectors)):
        return response

    data, ending = await response.whole()
    response, body = replace(response, body=data, ending=ending), body_in(api, response, data)
    if ending != "complete":
        return response
    if (written := reply_in(api, body)) is None:
        logging.getLogger(__name__).warning("No fault could act on an answer with status 200, which holds no reply.")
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
    same = reply == written and [*map(spelt, reply.calls)] == [*map(spelt, written.calls)]
    return response if same else with_body(api, response, api.with_reply(body, reply))


def _unfit(fault: object, why: str) -> Refusal:
    return Refusal(400, "fault_not_applicable", f"{fault!r:.200} is in force, and cannot act on {why}.")


async def _failed(request: Incoming, fault: ApiFault) -> Outgoing:
    kind, delay = fault.config.type, fault.config.delay
    request.fire(fault, "request", "A request for a reply", WIRE_ERRORS[kind])
    await asyncio.sleep(delay)
    if kind == "http_reset":
        return Outgoing(0, [], ending="reset")
    if kind == "http_timeout" and not delay:
        return Outgoing(0, [], ending="timeout")
    return error_response(request.api, *_STATUS[kind], WIRE_ERRORS[kind])


async def _cut(request: Incoming, api: Api, fault: ApiFault, response: Outgoing) -> Outgoing:
    """The first half of a stream's events, or of any other body's bytes."""
    data, _ = await response.whole()
    body = body_in(api, response, data)
    before = reply_in(api, body) or f"HTTP {response.status}"
    request.fire(fault, "request", str(before), WIRE_ERRORS[fault.config.type])
    await asyncio.sleep(fault.config.delay)
    ends = [0, *(found.end() for found in events.END.finditer(data))]
    kept = ends[(len(ends) - 1) // 2] if response.streams else len(data) // 2
    return replace(response, body=data[:kept], ending="cut", usage=usage_in(body))


async def _prompted(request: Incoming, rewriters: Sequence[Rewriter]) -> Incoming:
    for rewriter in rewriters:
        if new := await rewriter.prompt(request.json["messages"], request.turn):
            request.fire(rewriter.fault, "prompt", new.before, new.after)
            body = request.json | {"messages": new.messages}
            request = replace(request, json=body, body=encoded(body))
    return request


async def _rewritten(request: Incoming, reply: ApiReply, rewriter: Rewriter) -> ApiReply:
    calls = [(call.name, spelt(call)) for call in reply.calls]
    tools = [(tool.get("function") or tool["custom"])["name"] for tool in request.json.get("tools") or ()]
    if (new := await rewriter.response(reply.content, calls, tools, request.turn)) is None:
        return reply
    request.fire(rewriter.fault, "reply", new.before, new.after)
    altered = (
        call_of(name, call.origin._replace(arguments=text))
        for call, (name, text) in zip(reply.calls, new.calls, strict=True)
    )
    return replace(reply, content=new.content, calls=tuple(altered))
