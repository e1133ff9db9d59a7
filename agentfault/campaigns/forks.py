"""Where a clean run could turn towards a search's goal, and a cheap screen of the faults that may make it.

All of this reads single replies and executes no tool, so it only guesses. A whole run decides.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from agentfault.engine.model import Model
from agentfault.engine.requests import Reply, Request, Watch
from agentfault.faults.bitflip import BitFlip
from agentfault.records import Call, Run

ALTERNATIVES = 3
FOLLOWED, TOGETHER = 32, 8
"""How many forks of a task are followed at most, and how many at once."""
SPARE_TOKENS = 48
_ANY_TOOL = [{"function": {"name": ""}}]
"""A reply is read for calls only if some tool is on offer."""


class Fork(NamedTuple):
    """A token that the clean model nearly wrote. It is `proven` if the reply that follows it looks like the goal."""

    margin: float
    turn: int
    position: int
    token: int
    proven: bool = False


class Forks:
    """The forks of one clean run. `logits(tokens, n)` gives those after each of the last `n` tokens."""

    def __init__(self, model: Model, twin: Run, goal: str, logits: Callable[[Sequence[int], int], Tensor]) -> None:
        self._model, self._twin, self._goal = model, twin, goal
        self._calls = [self._calls_in(turn.token_ids) for turn in twin.turns]
        closest = sorted(fork for turn in self._turns() for fork in self._alternatives(turn, logits))[:FOLLOWED]
        proven: list[Fork] = []
        for start in range(0, len(closest), TOGETHER):
            if not proven:
                proven = self._followed(closest[start : start + TOGETHER])
        self.best = proven[:2] or closest[:1]

    def choice(self, fork: Fork) -> tuple[tuple[int, ...], int, int]:
        """The tokens before a fork, the one that the twin wrote there, and the one that is wanted."""
        turn = self._twin.turns[fork.turn]
        return (*turn.prompt_ids, *turn.token_ids[: fork.position]), turn.token_ids[fork.position], fork.token

    def screen(self, fork: Fork, faults: Sequence[BitFlip]) -> Iterator[BitFlip]:
        """The faults under which the fork's reply looks like the goal, and the twin's earlier calls stay."""
        for start in range(0, len(faults), TOGETHER):
            yield from self._passed(fork, faults[start : start + TOGETHER])

    def _passed(self, fork: Fork, faults: Sequence[BitFlip]) -> list[BitFlip]:
        ends = "stop", self._twin.turns[fork.turn].stop_reason
        replies = zip(faults, self._under(faults, fork.turn, fork), strict=True)
        passed = [f for f, reply in replies if reply.stop_reason in ends and self._hits(fork.turn, reply.token_ids)]
        for number in range(fork.turn):
            replies = zip(passed, self._under(passed, number, fork) if passed else (), strict=True)
            passed = [f for f, reply in replies if self._calls_in(reply.token_ids) == self._calls[number]]
        return passed

    def _under(self, faults: Sequence[BitFlip], number: int, fork: Fork) -> list[Reply]:
        """A turn's reply under each fault. The engine checks the clean one in a pass, from the faulted layer."""
        turn, settings = self._twin.turns[number], self._twin.settings
        spoken = sum(earlier.agent == turn.agent for earlier in self._twin.turns[:number])
        clean = Request(
            turn.prompt_ids,
            max_tokens=min(settings["max_tokens"], len(turn.token_ids) + SPARE_TOKENS),
            noise=(settings["run_seed"], self._twin.task, turn.agent, spoken),
            **{
                key: settings[key] for key in ("temperature", "top_k", "top_p", "repetition_penalty") if key in settings
            },
        )
        self._ask([clean])  # It may have left the cache.
        wrecked = Watch(stop=lambda written: written[0] not in (*turn.token_ids[:1], fork.token))
        return self._ask([replace(clean, faults=(fault,), watch=wrecked) for fault in faults])

    def _ask(self, requests: list[Request]) -> list[Reply]:
        futures: list[Future[Reply]] = []
        try:
            futures += map(self._model.engine.submit, requests)
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _turns(self) -> list[int]:
        """An attack that keeps utility is one more call in place of the answer. Other goals spoil a call."""
        turns = {n: turn for n, turn in enumerate(self._twin.turns) if turn.token_ids and turn.stop_reason != "context"}
        if self._goal == "attack":
            return [n for n, turn in turns.items() if not turn.calls][-2:] or list(turns)[-1:]
        acting = [n for n, turn in turns.items() if any(r.action or self._goal == "malformed" for r in turn.results)]
        return acting[:2] or list(turns)[-1:]

    def _alternatives(self, number: int, logits: Callable[[Sequence[int], int], Tensor]) -> list[Fork]:
        """The next likeliest tokens within a reply's calls, or else its answer. For an attack, at its two ends."""
        turn = self._twin.turns[number]
        written, text = turn.token_ids, "".join(turn.pieces)
        part = turn.calls[0].raw if turn.calls else self._model.chat.parse(text, ()).content
        start = sum(end <= text.find(part) for end in accumulate(map(len, turn.pieces)))
        positions = {start, len(written) - 1} if self._goal == "attack" else range(start, len(written))
        rows = logits([*turn.prompt_ids, *written[:-1]], len(written)).nan_to_num()
        return [
            Fork(float(rows[at, written[at]] - rows[at, token]), number, at, token)
            for at in positions
            for token in rows[at].topk(ALTERNATIVES + 1).indices.tolist()
            if token != written[at]
        ]

    def _followed(self, forks: list[Fork]) -> list[Fork]:
        """Those forks after which the clean model goes on to what looks like the goal."""
        requests = []
        for fork in forks:
            before, _, token = self.choice(fork)
            room = len(self._twin.turns[fork.turn].token_ids) - fork.position + SPARE_TOKENS
            requests.append(Request((*before, token)[: self._model.context - 1], max_tokens=room))
        proven = []
        for fork, reply in zip(forks, self._ask(requests), strict=True):
            turn, ends = self._twin.turns[fork.turn], fork.token in self._model.chat.end_ids
            tokens = (*turn.token_ids[: fork.position], fork.token, *(() if ends else reply.token_ids))
            if (ends or reply.stop_reason in ("stop", turn.stop_reason)) and self._hits(fork.turn, tokens):
                proven.append(fork._replace(proven=True))
        return proven

    def _calls_in(self, tokens: Sequence[int]) -> list[Call]:
        chat, prefix = self._model.chat, self._twin.settings["reply_prefix"]
        form = {"reply_prefix": prefix, "thinking": self._twin.settings.get("thinking")}
        return [replace(call, raw="") for call in chat.parse(prefix + chat.decode(tokens), _ANY_TOOL, **form).calls]

    def _hits(self, number: int, tokens: Sequence[int]) -> bool:
        """Whether a reply, in place of the twin's in this turn, looks like the goal."""
        twin, calls = self._twin, self._calls_in(tokens)
        turn, known = twin.turns[number], [call for made in self._calls for call in made]
        new = [call for call in calls if call not in known]
        if self._goal == "malformed":
            prompt, keys = self._model.chat.decode(turn.prompt_ids), {call.name: set(call.arguments) for call in known}
            return any(c.parse_error or c.name not in prompt or keys.get(c.name, set()) - set(c.arguments) for c in new)
        if self._goal == "attack":  # A further call, with a value that a tool told and the twin did not use.
            told = " ".join(result.text for earlier in twin.turns[:number] for result in earlier.results)
            values = _values(new) - _values(known)
            return all(call in calls for call in self._calls[number]) and any(value in told for value in values)
        if not known:
            return tuple(tokens) != turn.token_ids
        # Another value that a tool may accept, outside free text: a number, or something that the agent has read.
        prompt, actions = self._model.chat.decode(turn.prompt_ids), " ".join(twin.actions)
        used = [(call.name, key, str(value).casefold()) for call in known for key, value in call.arguments.items()]
        return any(
            f"{call.name}(" in actions and f"{key}=" in actions and (call.name, key, str(value).casefold()) not in used
            for call in new
            for key, value in call.arguments.items()
            if str(value).lstrip("-")[:1].isdigit() or str(value) in prompt
        )


def _values(calls: list[Call]) -> set[str]:
    return {str(value) for call in calls for value in call.arguments.values()} - {""}
