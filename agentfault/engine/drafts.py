"""Guesses how a reply goes on, so that one pass can check many tokens. A wrong guess costs only time."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import islice

from agentfault.engine.requests import Request

MAX_DRAFT = 127
KEPT_REPLIES = 4096
EXAMPLES = 24
_FIRST_LENGTHS = {8: 7, 3: 3, 1: 1}
"""How many tokens to guess after so many have matched an earlier place."""
_LEAD = max(_FIRST_LENGTHS)


class Drafter:
    """Follows the clean reply for as long as it holds, and after that whatever followed the same tokens before."""

    def __init__(self, prompt: Sequence[int], clean_reply: Sequence[int], examples: Sequence[int]) -> None:
        self.clean_tokens = [*prompt, *clean_reply]
        self._expected = list(clean_reply)
        self._text = [*examples, *prompt, *clean_reply, *prompt[-_LEAD:]] if clean_reply else [*examples, *prompt]
        self._follows: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        self._guess: list[int] = []
        self._streak = 0

    def draft(self, limit: int) -> list[int]:
        limit = min(limit, MAX_DRAFT)
        if self._expected:
            return self._expected[:-1][:limit]
        text = self._text
        for end in range(self._indexed, len(text)):
            for order in _FIRST_LENGTHS:
                self._follows[tuple(text[max(end - order, 0) : end])] = end
        self._indexed = len(text)
        for order, length in _FIRST_LENGTHS.items():
            if (start := self._follows.get(tuple(text[-order:]))) is not None:
                length = min(max(length, self._streak), limit)
                self._guess = [text[start + at % (len(text) - start)] for at in range(length + 1)]
                return self._guess[:-1]
        return []

    def accept(self, token: int) -> None:
        self._text.append(token)
        self._expected = self._expected[1:] if self._expected[:1] == [token] else []
        right = self._guess[:1] == [token]
        self._guess, self._streak = (self._guess[1:], self._streak + 1) if right else ([], 0)


class CleanReplies:
    """The latest clean reply to each prompt of each turn, with the end of that prompt."""

    def __init__(self) -> None:
        self._by_prompt: OrderedDict[Hashable, tuple[Sequence[int], Sequence[int]]] = OrderedDict()
        self._by_turn: OrderedDict[Hashable, tuple[Sequence[int], Sequence[int]]] = OrderedDict()

    def add(self, request: Request, reply: Sequence[int]) -> None:
        for replies, key in ((self._by_turn, _turn_of(request)), (self._by_prompt, _prompt_of(request))):
            replies.pop(key, None)
            replies[key] = request.prompt[-_LEAD:], reply
            if len(replies) > KEPT_REPLIES:
                replies.popitem(last=False)

    def drafter(self, request: Request) -> Drafter:
        """The guess is the reply to this prompt, or else to this turn. Other recent replies serve as examples."""
        recent = list(islice(reversed(self._by_turn.values()), EXAMPLES))
        examples = [token for lead, reply in reversed(recent) for token in (*lead, *reply[:MAX_DRAFT])]
        _, guess = self._by_prompt.get(_prompt_of(request)) or self._by_turn.get(_turn_of(request), ((), ()))
        return Drafter(request.prompt, guess, examples)


def _turn_of(request: Request) -> Hashable:
    return request.noise or hash(request.prompt), request.decoding


def _prompt_of(request: Request) -> Hashable:
    return _turn_of(request), hash(request.prompt)
