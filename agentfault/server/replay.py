"""Answers from a record, as they were delivered."""

import hashlib
import json
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from itertools import cycle
from typing import Any

from agentfault.server.apis.routes import with_body
from agentfault.server.exchange import Incoming, Outgoing, Refusal, encoded
from agentfault.server.journal import ServedCall
from agentfault.server.redaction import MARK, SHORT, Redactor

_QUERY_KEY = re.compile(r"[?&](?i:(?:api[-_]?)?key|(?:access[-_])?token|sig)=[^\s&\"'\\]+")


class Replay:
    """A request that was made several times gets its answers in their order, and then from the first again."""

    name = "a record"
    module = None

    def __init__(self, calls: Iterable[ServedCall], redactor: Redactor) -> None:
        self._redactor = redactor
        found: dict[bytes, list[ServedCall]] = {}
        lossy = 0
        for call in calls:
            if not isinstance(call, ServedCall):
                raise TypeError(f"replay takes a record's path or a server's calls, not a {type(call).__name__}.")
            lossy += call.status == 200 and MARK in json.dumps(call.response)
            # An earlier version may have left in what a request is now matched without.
            request = Redactor().knowing(call.request).request(call.request)
            found.setdefault(_key(call.method, call.path, request), []).append(replace(call, request=None))
        if not found:
            raise ValueError("The record has no calls to replay.")
        if lossy:
            message = f"Text was redacted from {lossy:,} of the record's replies, which replay with {MARK} for it."
            warnings.warn(message, stacklevel=4)
        self._answers = {key: cycle(sorted(alike, key=lambda call: call.number)) for key, alike in found.items()}

    async def answer(self, request: Incoming) -> Outgoing:
        redactor = self._redactor.knowing(request.json, request.headers, request.query)
        # Format 1 also took out keys that are words, and whatever followed ?key=.
        words = {key for key in redactor.keys if len(key) >= SHORT}
        eager = replace(redactor, texts=redactor.texts | words, patterns=(_QUERY_KEY, *redactor.patterns))
        keys = (_key(request.method, one.request(request.path), one.request(request.json)) for one in (redactor, eager))
        if (key := next(filter(self._answers.__contains__, keys), None)) is None:
            message = "The record has no such request. A replay needs the same requests, and the same `redact`."
            raise Refusal(404, "not_recorded", message)
        call = next(self._answers[key])
        if call.status is None:
            return Outgoing(0, [], ending="reset" if call.ending == "reset" else "timeout")
        if call.response is None or (request.body and request.json is None):
            raise Refusal(404, "not_recorded", "The record does not keep bodies of this kind.")
        response = Outgoing(
            call.status, [*call.headers.items()], ending="complete" if call.ending == "complete" else "cut"
        )
        body = redactor.restored(call.response)
        if request.api and response.streams:
            return with_body(request.api, response, body)
        return replace(response, body=body.encode() if isinstance(body, str) else encoded(body))

    async def close(self) -> None:
        """There is nothing to let go of."""


def _key(method: str, path: str, body: Any) -> bytes:
    return hashlib.sha256(json.dumps([method, path, body], sort_keys=True).encode()).digest()
