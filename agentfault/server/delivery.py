"""Sends one response, with the ending that it asks for, and records what the client got."""

import asyncio
import socket
import struct
import time
from typing import Any

from starlette.types import Send

from agentfault.records import Firing
from agentfault.server import events
from agentfault.server.apis.routes import body_in
from agentfault.server.exchange import MAX_REPLY_BYTES, BrokenStream, Ending, Incoming, Outgoing, parsed, usage_in
from agentfault.server.journal import Journal, ServedCall
from agentfault.server.redaction import Redactor

KEPT_HEADERS = ("content-type", "retry-after", "retry-after-ms", "x-should-retry")
"""Those of a response that decide what a client does with it. No other header is recorded."""


async def send_head(send: Send, response: Outgoing) -> None:
    headers = list(response.headers)
    if isinstance(response.body, bytes) and response.body and response.ending == "complete":
        headers.append(("content-length", str(len(response.body))))
    raw = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
    await send({"type": "http.response.start", "status": response.status, "headers": raw})


async def send_body(send: Send, body: Any, *, more: bool = False) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": more})


class Delivery:
    """A call is recorded just before its last bytes go, so a client that has its reply finds it in the record."""

    def __init__(self, request: Incoming, number: int, record: Journal, redactor: Redactor) -> None:
        self._request, self._number, self._record, self._redactor = request, number, record, redactor
        self._started = time.monotonic()
        self._response: Outgoing | None = None
        self._sent = bytearray()
        self._at_last_event = self._recorded = False

    async def deliver(self, response: Outgoing, send: Send, transport: asyncio.Transport) -> None:
        """Returns early if the connection is to end, or to hang until the client ends it."""
        ending = response.ending
        if ending in ("reset", "timeout"):
            self.record(ending)
            if ending == "reset":  # Closing with no time to linger sends TCP's reset.
                linger = struct.pack("ii", 1, 0)
                transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                transport.abort()
            return
        self._response = response
        if self._request.firings:
            response.headers.append(("x-agentfault-trace-id", self._request.trace_id))
        if isinstance(response.body, bytes):
            self._sent += response.body
            self.record(ending)
            await send_head(send, response)
            await send_body(send, response.body, more=ending == "cut")
        else:
            await send_head(send, response)
            try:
                async for piece in response.body:
                    self._keep(piece)
                    await send_body(send, piece, more=True)
            except BrokenStream:
                ending = "cut"
            self.record(ending)
            await send_body(send, b"", more=ending == "cut")
        if ending == "cut":
            transport.close()

    def _keep(self, piece: bytes) -> None:
        if len(self._sent) <= MAX_REPLY_BYTES:
            self._sent += piece
        self._at_last_event |= bool(events.LAST.search(self._sent[-len(piece) - 40 :]))
        if self._at_last_event and events.END.search(self._sent[-3:]):
            self.record("complete")

    def record(self, ending: Ending) -> None:
        """Only the first ending counts."""
        if self._recorded:
            return
        self._recorded = True
        request, response = self._request, self._response
        redactor = self._redactor.knowing(request.json, request.headers, request.query)
        headers = {name: value for name, value in response.headers if name in KEPT_HEADERS} if response else {}
        told = [request.conversation, request.agent, request.path, list(headers.values())]
        conversation, agent, path, values = redactor.request(told)
        body = self._kept_body(response) if response else None
        call = ServedCall(
            number=self._number,
            trace_id=request.trace_id,
            conversation=conversation,
            agent=agent,
            method=request.method,
            path=path,
            status=response.status if response else None,
            ending=ending,
            seconds=round(time.monotonic() - self._started, 4),
            firings=tuple(_cleaned(firing, redactor) for firing in request.firings),
            headers=dict(zip(headers, values, strict=True)),
            request=redactor.request(request.json),
            response=redactor.reply(body, error=response.status >= 400) if response else None,
            usage=redactor.reply(response.usage or usage_in(body)) if response else None,
        )
        self._record.add(call)

    def _kept_body(self, response: Outgoing) -> Any:
        """Only what can be searched for secrets. In a raw stream or a body that is cut, one may be in pieces."""
        body, api = bytes(self._sent), self._request.api
        if len(body) > MAX_REPLY_BYTES:
            return None
        if response.streams:
            return body_in(api, response, body) if api else None
        if response.ending == "cut":
            return ""
        if isinstance(data := parsed(body), dict | list):
            return data
        return body.decode(errors="replace") if api or response.status >= 400 else None


def _cleaned(firing: Firing, redactor: Redactor) -> Firing:
    agent, before, after = redactor.reply([firing.agent, firing.before, firing.after])
    return Firing(firing.trace_id, firing.fault, agent, firing.turn, firing.place, before, after)
