"""`serve()`."""

import asyncio
import re
import socket
import threading
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import uvicorn

from agentfault.display import MOST_ROWS, printable
from agentfault.errors import checks_keywords, whole_number
from agentfault.faults.base import Fault
from agentfault.server.app import App, Protocol
from agentfault.server.blocks import Block
from agentfault.server.exchange import Source
from agentfault.server.journal import Record, ServedCall, read_record
from agentfault.server.reading import is_loopback
from agentfault.server.redaction import Redact, Redactor, url_keys
from agentfault.server.replay import Replay
from agentfault.server.upstream import Upstream
from agentfault.views import markup

if TYPE_CHECKING:
    from agentfault.engine.model import Model

KEEP_ALIVE = 600
"""Longer than clients keep an idle connection, or a request could meet a closing one and fail with no fault."""


@checks_keywords
def serve(
    source: "Model | str | None" = None,
    *,
    replay: str | PathLike[str] | Iterable[ServedCall] | None = None,
    record: str | PathLike[str] | None = None,
    redact: Redact | Iterable[Redact] = (),
    agents: Mapping[str, str] | None = None,
    api_key: str | None = None,
    host: str = "127.0.0.1",
    port: int = 0,
) -> "Server":
    """Start an endpoint with OpenAI's and Anthropic's APIs, on which `inject()` puts faults in force for any agent.

        with serve("http://localhost:8000/v1") as server, inject(server, ApiFault("http_500_single")):
            my_agent(base_url=server.url)
        server.calls

    Args:
        source: A model from `load_model()`, or the base URL of an upstream to forward to.
        replay: In place of a source, the file of an earlier `record`, or an earlier server's `calls`.
        record: A new file, to which each call is written.
        redact: Texts and compiled patterns to keep out of the record, besides keys.
        agents: For `agent=`, each member's name with its model's name or with words from its system prompt.
        api_key: A key that every client must send.
        host: The address to listen on.
        port: 0 takes any that is free.
    """
    if (source is None) == (replay is None):
        raise TypeError("serve() takes a model, an upstream's URL or replay=, and just one of them.")
    members = _members({} if agents is None else agents)
    upstream = Upstream(source) if isinstance(source, str) else None
    if api_key is not None and not (isinstance(api_key, str) and re.fullmatch(r"[!-~]+", api_key)):
        raise TypeError("api_key must be ASCII text without spaces.")
    keys = list(url_keys(source)) if isinstance(source, str) else []
    if keys and not (api_key or is_loopback(str(host))):
        raise ValueError(f"Anyone who can reach {host!r} could use the key in the upstream's URL. Set api_key too.")
    redactor = Redactor.of(redact, filter(None, [*keys, api_key]))
    served: Source
    if replay is not None:
        calls = read_record(Path(replay).expanduser()) if isinstance(replay, str | PathLike) else replay
        served = Replay(calls, redactor)
    elif upstream:
        served = upstream
    else:
        from agentfault.server.local import Local

        served = Local(source)
    with ExitStack() as on_error:
        listener = on_error.enter_context(_listen(host, whole_number("port", port, 0, 65535)))
        private = is_loopback(listener.getsockname()[0])
        if not (private or api_key):
            warnings.warn(f"The server asks for no key, and anyone who can reach {host!r} can use it.", stacklevel=3)
        kept = Record(None if record is None else Path(record).expanduser())
        app = App(served, kept, redactor, members, private, api_key)
        on_error.pop_all()
    return Server(app, listener)


def _members(agents: Any) -> dict[str, str]:
    if not isinstance(agents, Mapping) or not all(
        isinstance(text, str) and text for text in (*agents, *agents.values())
    ):
        raise TypeError(f"agents must be like {{'planner': 'You are the planner'}}, not {agents!r:.200}.")
    if len(set(agents.values())) < len(agents):
        raise ValueError("Two of the agents have the same words, so the server could not tell them apart.")
    return dict(agents)


def _listen(host: str, port: int) -> socket.socket:
    if not (isinstance(host, str) and host):
        raise TypeError(f"host must be an address such as '127.0.0.1', not {host!r:.200}.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(
            f"Cannot listen on {host!r}, port {port}: {error.strerror}. Port 0 takes a free one."
        ) from None
    # Connections inherit this. Without it, a body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server:
    """A running endpoint, on a thread of its own. `url` is the base URL for a client, and ends in /v1."""

    def __init__(self, app: App, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        self._app = app
        self._closing: Future[None] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(listener)], name="agentfault-server", daemon=True
        )
        self._thread.start()

    @property
    def calls(self) -> list[ServedCall]:
        """The latest calls that have ended, in the order in which they came. They outlast the server."""
        return self._app.record.calls()

    def close(self) -> None:
        """Stop, and drop the connections that are still open."""
        if not self._closing.done():
            self._closing.set_result(None)
        self._thread.join()
        self._app.record.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _inject(self, faults: Iterable[Fault]) -> Block:
        if self._closing.done():
            raise ValueError("This server is closed. Start another with serve().")
        return Block(faults, self._app.source, self._app.members, self._app.blocks)

    async def _serve(self, listener: socket.socket) -> None:
        config = uvicorn.Config(
            self._app,
            http=Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=1,
        )
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        await asyncio.wrap_future(self._closing)
        server.should_exit = True
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving
        await self._app.source.close()

    def _summary(self) -> tuple[str, list[list[str]]]:
        calls = self.calls
        state = "closed" if self._closing.done() else f"at {self.url}"
        title = f"Server of {self._app.source.name}, {state}: {len(calls):,} calls, "
        title += f"{sum(bool(call.firings) for call in calls):,} of them faulted"
        rows = [
            [
                str(call.number),
                call.agent,
                str(call.status or ""),
                call.ending,
                ", ".join(f.fault for f in call.firings),
            ]
            for call in calls[-MOST_ROWS:]
        ]
        return title, rows

    def __repr__(self) -> str:
        title, rows = self._summary()
        return printable("\n".join([title, *(f"  {'  '.join(row)}".rstrip() for row in rows)]))

    def _repr_html_(self) -> str:
        title, rows = self._summary()
        head = ["call", "agent", "status", "ending", "faults"] if rows else []
        return markup.code(title) + markup.table(head, [[*map(markup.code, row)] for row in rows])
