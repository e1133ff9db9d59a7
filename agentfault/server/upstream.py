"""Forwarding to the one URL that the server was started with."""

import base64
import re
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import cached_property
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx
from yarl import URL

from agentfault.server.exchange import BrokenStream, Headers, Incoming, Outgoing, Refusal

TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)
KEEP_ALIVE = 4
"""Shorter than common servers keep an idle connection, or a request could meet a closing one."""

# These describe one connection or the framing of a body on it, or are meant for this server.
_NOT_FORWARDED = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer", "upgrade", "host"),
    *("transfer-encoding", "content-length", "accept-encoding", "expect"),
    *("x-agentfault-conversation", "x-agentfault-agent"),
}


class Upstream:
    """`name` leaves out all of the URL that could hold a key."""

    module = None

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(str(URL(url.strip())))
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(
                "The upstream must be a URL such as 'http://localhost:8000/v1'. "
                "For a local model, pass load_model(name)."
            )
        if route := re.search(r"/(chat/completions|responses|messages)/?$", parts.path):
            raise ValueError(f"The upstream must be a base URL. Leave out {route[0]}.")
        login, _, address = parts.netloc.rpartition("@")
        self.name = f"{parts.scheme}://{address}"
        self._base, self._query = self.name + parts.path.rstrip("/"), parts.query
        self._proxy = None if proxy_bypass(parts.hostname) else getproxies().get(parts.scheme)
        self._own = {"accept-encoding": "identity"}
        if login:
            pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
            self._own["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """It adds no header of its own, and no cookie from another client's reply."""
        # The certificates that OpenAI's client trusts, which the system's own Python may lack.
        trust = httpx.create_ssl_context() if self.name.startswith("https") else True
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE, ssl=trust),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "content-type", "user-agent"),
            timeout=TIMEOUT,
        )

    async def answer(self, request: Incoming) -> Outgoing:
        query = "&".join(filter(None, [self._query, request.query]))
        # Anthropic's client adds a /v1 of its own to a base URL.
        base = self._base.removesuffix("/v1") if request.path.startswith("/v1/") else self._base
        headers = [(name, value) for name, value in _forwarded(request.headers) if name not in self._own]
        try:
            reply = await self._session.request(
                request.method,
                URL(f"{base}{request.path}?{query}", encoded=True),
                headers=[*headers, *self._own.items()],
                data=request.body or None,
                allow_redirects=False,
                proxy=self._proxy,
            )
        except aiohttp.ClientError as error:
            message = f"The upstream {self.name} did not answer ({type(error).__name__})."
            raise Refusal(504 if isinstance(error, TimeoutError) else 502, "upstream_unreachable", message) from None
        request.cleanup.callback(reply.release)
        sent = [(name.decode("latin-1").lower(), value.decode("latin-1").strip()) for name, value in reply.raw_headers]
        decoded = [(name, value) for name, value in _forwarded(sent) if name != "content-encoding"]
        response = Outgoing(reply.status, decoded, _pieces(reply))
        if response.streams:
            return response
        body, ending = await response.whole()
        return replace(response, body=body, ending=ending)

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()


def _forwarded(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name not in _NOT_FORWARDED]


async def _pieces(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    try:
        async for piece in reply.content.iter_any():
            yield piece
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
        raise BrokenStream from None
