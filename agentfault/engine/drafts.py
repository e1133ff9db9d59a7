"""Guesses how a reply goes on, so that one pass can check many tokens. A wrong guess costs only time."""

from collections.abc import Sequence

MAX_DRAFT = 127
_FIRST_LENGTHS = {8: 7, 3: 3, 1: 1}
"""How many tokens to guess after so many have matched an earlier place."""


class Drafter:
    """Follows the clean reply for as long as it holds, and after that whatever followed the same tokens before."""

    def __init__(self, prompt: Sequence[int], clean_reply: Sequence[int]) -> None:
        self._expected = list(clean_reply)
        self._text = [*prompt, *clean_reply, *prompt[-max(_FIRST_LENGTHS) :]]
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
