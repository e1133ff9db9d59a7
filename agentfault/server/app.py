"""The ASGI application: each request from its first byte to its last, or until the client hangs up."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from agentfault.faults.inject import open_blocks
from agentfault.server import faulting
from agentfault.server.apis.routes import api_at, asks_elsewhere, error_response
from agentfault.server.delivery import Delivery, send_body, send_head
from agentfault.server.exchange import Incoming, Outgoing, Refusal, Served
from agentfault.server.journal import Journal
from agentfault.server.reading import read
from agentfault.server.redaction import Redactor


class Connection(H11Protocol):
    """Hands each request its connection, since ASGI has no way to reset or cut one."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app_state = {"transport": transport}


@dataclass(eq=False)
class App:
    source: Served
    record: Journal
    redactor: Redactor
    members: Mapping[str, str]
    private: bool
    api_key: str | None = field(repr=False)
    _numbers: "count[int]" = field(default_factory=count)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            request = await read(Request(scope, receive), self.members, private=self.private, key=self.api_key)
        except ClientDisconnect:
            return
        except Refusal as refusal:
            response = error_response(api_at("POST", scope["path"]), *refusal.told)
            await send_head(send, response)
            await send_body(send, response.body)
            return
        delivery = Delivery(request, next(self._numbers), self.record, self.redactor)

        async def respond() -> None:
            await delivery.deliver(await self._answer(request), send, scope["state"]["transport"])

        async with request.cleanup, asyncio.TaskGroup() as group:
            responding = group.create_task(respond())
            await receive()  # Returns once the response is complete or the connection is gone.
            responding.cancel()
        delivery.record("hung_up")

    async def _answer(self, request: Incoming) -> Outgoing:
        blocks = open_blocks(self)
        try:
            if blocks and (request.api or asks_elsewhere(request)):
                return await faulting.answer(request, self.source, [block.conversation(request) for block in blocks])
            return await self.source.answer(request)
        except Refusal as refusal:
            return error_response(request.api, *refusal.told)
        except Exception as error:
            logging.getLogger(__name__).exception("The server could not answer a request.")
            message = f"agentfault: No fault caused this error: {error!r:.300}"
            return error_response(request.api, 500, "agentfault_error", message)
