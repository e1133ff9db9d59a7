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

from agentfault.display import view
from agentfault.errors import checks_keywords, whole_number
from agentfault.faults.base import Fault
from agentfault.server.app import App, Connection
from agentfault.server.exchange import Served
from agentfault.server.injection import ServerInjection
from agentfault.server.journal import Journal, ServedCall, read_record
from agentfault.server.reading import is_loopback
from agentfault.server.redaction import Redact, Redactor, url_keys
from agentfault.server.replay import Replay
from agentfault.server.upstream import Upstream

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

    The agent's tools really execute, with corrupted arguments and sometimes twice. Keep them away from real data.

    Args:
        source: A model from `load_model()`, or the base URL of an upstream to forward to.
        replay: In place of a source, the file of an earlier `record`, or an earlier server's `calls`.
        record: A new file for its owner alone, to which each call is written. One with content is refused.
        redact: Texts and compiled patterns to keep out of the record, besides keys.
        agents: For `agent=`, each member's name with its model's name or with words from its system prompt.
        api_key: A key that every client must send.
        host: The address to listen on.
        port: 0 takes any that is free.

    Example:
        ```python
        import httpx

        with af.serve(model) as server, af.inject(server, af.ApiFault("http_500_single")):
            httpx.post(f"{server.url}/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]})
        [call.status for call in server.calls]  # [500]
        ```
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
    served: Served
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
        kept = Journal(None if record is None else Path(record).expanduser())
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
    """What `serve()` returns: an endpoint on a thread of its own, until its `with` block ends or `close()`.

    Attributes:
        url: The base URL for a client. It ends in /v1.
        name: What it serves, without any key.
    """

    def __init__(self, app: App, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        self.name, self._app = app.source.name, app
        self._closing: Future[None] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(listener)], name="agentfault-server", daemon=True
        )
        self._thread.start()

    @property
    def calls(self) -> list[ServedCall]:
        """The latest calls that have ended, up to 10,000 or 64 MB, in the order in which they came. They outlast it."""
        return self._app.record.calls()

    @property
    def closed(self) -> bool:
        """Whether `close()` has been called."""
        return self._closing.done()

    def close(self) -> None:
        """Stop, and drop the connections that are still open."""
        if not self.closed:
            self._closing.set_result(None)
        self._thread.join()
        self._app.record.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _inject(self, faults: tuple[Fault, ...]) -> ServerInjection:
        if self.closed:
            raise ValueError("This server is closed. Start another with serve().")
        return ServerInjection(self._app, faults, self._app.source, self._app.members)

    async def _serve(self, listener: socket.socket) -> None:
        config = uvicorn.Config(
            self._app,
            http=Connection,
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

    __repr__ = view("server.server_text")
    _repr_html_ = view("server.server_html")
