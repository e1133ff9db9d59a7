"""Forwarding to the one URL that the server was started with."""

from collections.abc import AsyncIterator
from dataclasses import replace
from urllib.parse import urlsplit

import httpx

from agentfault.server.exchange import CHAT, BrokenStream, Headers, Incoming, Outgoing, Refusal

TIMEOUT = httpx.Timeout(600, connect=10)

# These describe one connection, or the framing of a body on it.
_NOT_FORWARDED = frozenset(
    ["connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host", "content-length", "accept-encoding", "x-agentfault-conversation", "x-agentfault-agent"]
)


class Upstream:
    """`name` leaves out all of the URL that could hold a key."""

    module = None

    def __init__(self, url: str) -> None:
        try:
            self._url = urlsplit(url.strip())
            valid = self._url.scheme in ("http", "https") and httpx.URL(url.strip()).host and self._url.port != 0
        except (ValueError, httpx.InvalidURL):
            valid = False
        if not valid:
            raise ValueError(
                "The upstream must be a URL such as 'http://localhost:8000/v1'. "
                "For a local model, pass load_model(name)."
            )
        if self._url.path.rstrip("/").endswith(CHAT):
            raise ValueError(f"The upstream must be a base URL. Leave out {CHAT}.")
        self.name = f"{self._url.scheme}://{self._url.netloc.rpartition('@')[2]}"
        self._client = httpx.AsyncClient(limits=httpx.Limits(max_connections=None, max_keepalive_connections=20))

    async def answer(self, request: Incoming) -> Outgoing:
        query = "&".join(filter(None, [self._url.query, request.query]))
        url = self._url._replace(path=self._url.path.rstrip("/") + request.path, query=query, fragment="").geturl()
        headers = [*_forwarded(request.headers), ("accept-encoding", "identity")]
        # Built apart from the client, so that it adds no header of its own, and no cookie from another's reply.
        onward = httpx.Request(
            request.method,
            url,
            headers=[(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers],
            content=request.body,
            extensions={"timeout": TIMEOUT.as_dict()},
        )
        try:
            reply = await self._client.send(onward, stream=True)
        except httpx.TransportError as error:
            status = 504 if isinstance(error, httpx.TimeoutException) else 502
            message = f"The upstream {self.name} did not answer ({type(error).__name__})."
            raise Refusal(status, "upstream_unreachable", message) from None
        request.cleanup.push_async_callback(reply.aclose)
        sent = [(name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in reply.headers.raw]
        decoded = [(name, value) for name, value in _forwarded(sent) if name != "content-encoding"]
        response = Outgoing(reply.status_code, decoded, _pieces(reply))
        if response.streams:
            return response
        body, ending = await response.whole()
        return replace(response, body=body, ending=ending)

    async def close(self) -> None:
        await self._client.aclose()


def _forwarded(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name not in _NOT_FORWARDED]


async def _pieces(reply: httpx.Response) -> AsyncIterator[bytes]:
    try:
        async for piece in reply.aiter_bytes():
            yield piece
    except httpx.RequestError:
        raise BrokenStream from None
