"""Answers from a record, as they were delivered."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from itertools import cycle
from typing import Any

from agentfault.server import streams
from agentfault.server.exchange import Incoming, Outgoing, Refusal, encoded
from agentfault.server.record import ServedCall
from agentfault.server.redaction import Redactor


class Replay:
    """A request that was made several times gets its answers in their order, and then from the first again."""

    name = "a record"
    module = None

    def __init__(self, calls: Iterable[ServedCall], redactor: Redactor) -> None:
        self._redactor = redactor
        found: dict[bytes, list[ServedCall]] = {}
        for call in calls:
            if not isinstance(call, ServedCall):
                raise TypeError(f"replay takes a record's path or a server's calls, not a {type(call).__name__}.")
            found.setdefault(_key(call.method, call.path, call.request), []).append(replace(call, request=None))
        if not found:
            raise ValueError("The record has no calls to replay.")
        self._answers = {key: cycle(sorted(alike, key=lambda call: call.number)) for key, alike in found.items()}

    async def answer(self, request: Incoming) -> Outgoing:
        key = _key(request.method, *self._redactor.knowing(request).clean([request.path, request.json]))
        if key not in self._answers:
            message = "The record has no such request. A replay needs the same requests, and the same `redact`."
            raise Refusal(404, "not_recorded", message)
        call = next(self._answers[key])
        if call.status is None:
            return Outgoing(0, [], ending="reset" if call.ending == "reset" else "timeout")
        if call.response is None or (request.body and request.json is None):
            raise Refusal(404, "not_recorded", "The record does not keep bodies of this kind.")
        whole = call.ending == "complete"
        response = Outgoing(call.status, list(call.headers.items()), ending="complete" if whole else "cut")
        if response.streams:
            return replace(response, body=b"".join([*streams.events(call.response), streams.DONE if whole else b""]))
        text = call.response
        return replace(response, body=text.encode() if isinstance(text, str) else encoded(text))

    async def close(self) -> None:
        """There is nothing to let go of."""


def _key(method: str, path: str, body: Any) -> bytes:
    return hashlib.sha256(json.dumps([method, path, body], sort_keys=True).encode()).digest()
