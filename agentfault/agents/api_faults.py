"""API faults as middleware, with the client that retries them."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Any

from agentfault.faults.api import ApiFault
from agentfault.faults.api_effects import ApiReply, ReplyCall
from agentfault.faults.api_injector import WIRE_ERRORS, ApiInjector
from agentfault.middleware import Answer, Ask, Asking, InjectedError, Log, Middleware
from agentfault.records import Call, Intervention


class ApiFaults(Middleware):
    """A request that fails on the wire is sent again at once, up to `retries` times."""

    def __init__(self, faults: Sequence[ApiFault], retries: int, log: Log) -> None:
        self._injector, self._retries, self._log = ApiInjector(faults), retries, log
        self._requests: Counter[tuple[str, int]] = Counter()

    async def reply(self, ask: Ask, onward: Asking) -> Answer:
        for retry in range(1, self._retries + 2):
            key = (*self._log.seed, ask.agent, ask.turn, self._requests[ask.agent, ask.turn])
            self._requests[ask.agent, ask.turn] += 1
            fault = self._injector.request(key, ask.agent)
            if fault is None:
                return await self._deliver(ask, await onward(ask), key)
            error = await self._fail(fault, ask, onward)
            if retry <= self._retries:
                action = f"retry {retry} of {self._retries}"
                self._log.interventions.append(Intervention("client", ask.agent, ask.number, action, error))
        raise InjectedError(f"{error}. The client gave up, with retries={self._retries}.")

    async def _fail(self, fault: ApiFault, ask: Ask, onward: Asking) -> str:
        config = fault.config
        # Only a cut stream has reached the model, whose tokens are then spent.
        before = str(_reply(await onward(ask))) if config.type == "http_cut_stream" else "A request for a reply"
        error = WIRE_ERRORS[config.type]
        self._log.fire(fault, agent=ask.agent, turn=ask.number, place="request", before=before, after=error)
        await asyncio.sleep(config.delay)
        return error

    async def _deliver(self, ask: Ask, answer: Answer, key: tuple[Any, ...]) -> Answer:
        written = delivered = _reply(answer)
        for hit in self._injector.reply(written, key, ask.agent):
            before, delivered = str(hit.before), hit.after
            self._log.fire(
                hit.fault, agent=ask.agent, turn=ask.number, place="reply", before=before, after=hit.delivered
            )
            await asyncio.sleep(hit.fault.config.delay)
        if delivered == written:
            return answer
        reason: Any = delivered.finish_reason
        return answer.rewritten(delivered.content, [_call(call) for call in delivered.calls], reason)


def _reply(answer: Answer) -> ApiReply:
    calls = (ReplyCall(call.name, None if call.parse_error else call.arguments, call) for call in answer.turn.calls)
    return ApiReply(answer.content, tuple(calls), answer.turn.stop_reason)


def _call(call: ReplyCall) -> Call:
    if call.arguments is None or call.arguments == call.origin.arguments:
        return call.origin
    return Call(call.name, call.arguments)
