"""Remembers clean replies, for the requests that faulted runs share with their twins and with each other."""

from collections import OrderedDict
from collections.abc import Hashable

from agentfault.engine.requests import Reply, Watch
from agentfault.engine.writing import Writing

KEPT_REPLIES = 2048


def question(writing: Writing) -> Hashable | None:
    """All that decides a reply which no fault or guard touches. None for any other, and for the plain engine's."""
    request = writing.request
    if request.engine != "fast" or writing.timeline.faults or writing.tap.clips or request.watch != Watch():
        return None
    return request.prompt, request.max_tokens, request.decoding, request.noise if request.temperature else ()


class Memo:
    """The replies that were asked for last."""

    def __init__(self) -> None:
        self._replies: OrderedDict[Hashable, Reply] = OrderedDict()

    def find(self, asked: Hashable) -> Reply | None:
        if asked in self._replies:
            self._replies.move_to_end(asked)
        return self._replies.get(asked)

    def add(self, writing: Writing, reply: Reply) -> None:
        if asked := question(writing):
            self._replies[asked] = reply
            if len(self._replies) > KEPT_REPLIES:
                self._replies.popitem(last=False)
