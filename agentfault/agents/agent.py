"""The model's side of one run: it turns each conversation into an engine request, and keeps the turns."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

from inspect_ai.model import ChatMessage, ModelOutput
from inspect_ai.tool import ToolInfo
from inspect_ai.util import LimitExceededError

from agentfault.agents.messages import assistant_message, chat_message, model_output, tool_schema
from agentfault.agents.settings import Settings
from agentfault.engine.requests import ContextError, Reply, Request
from agentfault.faults.bitflip import BitFlip
from agentfault.records import GUESS, Message, Turn, hash_tokens

if TYPE_CHECKING:
    from agentfault.engine.chat import ChatFormat

MAX_CALLS = 32
"""The most calls of one reply that are run. A reply with more is the run's last."""


@dataclass(frozen=True)
class Backend:
    """What an agent needs of a model."""

    name: str
    chat: "ChatFormat"
    submit: Callable[[Request], Future[Reply]]


@dataclass(frozen=True)
class Exchange:
    """A turn whose results are not known yet, with its text outside calls and thinking, and the tools on offer."""

    turn: Turn
    content: str
    tools: frozenset[str]


@dataclass(eq=False)
class Agent:
    """Writes the replies of one run on `task`, each under exactly `faults`.

    `on_tokens` is told the turn and the number of new tokens, from the engine's thread. `limit` names the limit that
    ended the run. `failure` keeps an exception of ours, so that no tool or solver can pass it off as an outcome.
    """

    backend: Backend
    task: str
    settings: Settings
    faults: tuple[BitFlip, ...] = ()
    priority: int = 0
    on_tokens: Callable[[int, int], None] | None = None
    name: str = "agent"
    exchanges: dict[int, Exchange] = field(default_factory=dict, init=False)
    opening: tuple[Message, ...] = field(default=(), init=False)
    limit: str | None = field(default=None, init=False)
    failure: Exception | None = field(default=None, init=False)
    _started: int = field(default=0, init=False)

    async def reply(
        self, messages: Sequence[ChatMessage], tools: Sequence[ToolInfo], max_tokens: int | None = None
    ) -> ModelOutput:
        """The next reply. A task's own `max_tokens` holds where it is lower than the settings'."""
        number = self._started
        if self.limit or number >= self.settings.max_turns:
            self._stop(self.limit or "max_turns")
        self._started += 1
        try:
            return await self._write(number, messages, tools, min(max_tokens or 2**63, self.settings.max_tokens))
        except Exception as error:
            if isinstance(error, ContextError) and number > 0:
                self._stop("context")
            self.failure = error
            error.add_note(f"In turn {number} of {self.task}.")
            raise

    def _stop(self, limit: str) -> NoReturn:
        self.limit = limit
        turns = self._started
        raise LimitExceededError("custom", value=turns, limit=turns, message=f"The run reached its limit: {limit}.")

    async def _write(
        self, number: int, messages: Sequence[ChatMessage], tools: Sequence[ToolInfo], max_tokens: int
    ) -> ModelOutput:
        chat, settings = self.backend.chat, self.settings
        history, schemas = [chat_message(message) for message in messages], [tool_schema(tool) for tool in tools]
        if number == 0:
            self.opening = tuple(Message(message["role"], message["content"]) for message in history)
        request = Request(
            prompt=chat.render(history, schemas, reply_prefix=settings.reply_prefix),
            faults=self.faults,
            max_tokens=max_tokens,
            temperature=settings.temperature,
            noise=(settings.run_seed, self.task, self.name, number),
            engine=settings.engine,
            priority=self.priority,
            on_tokens=partial(_count, self.on_tokens, number) if self.on_tokens else None,
        )
        reply = await asyncio.wrap_future(self.backend.submit(request))
        text = settings.reply_prefix + chat.decode(reply.token_ids)
        parsed = chat.parse(text, schemas, reply_prefix=settings.reply_prefix)
        turn = Turn(
            agent=self.name,
            token_ids=reply.token_ids,
            text=text,
            calls=parsed.calls,
            stop_reason=reply.stop_reason,
            nonfinite_at=reply.nonfinite_at,
            input_tokens=len(request.prompt),
            prompt_hash=hash_tokens(request.prompt),
            prompt=request.prompt,
            **self._spell(reply),
        )
        self.exchanges[number] = Exchange(turn, parsed.content, frozenset(tool.name for tool in tools))
        if len(parsed.calls) > MAX_CALLS:
            self.limit = "max_calls"
        message = assistant_message(number, text, parsed.content, parsed.calls[:MAX_CALLS], parsed.reasoning)
        return model_output(self.backend.name, turn, message)

    def _spell(self, reply: Reply) -> dict[str, Any]:
        piece = cache(self.backend.chat.piece)
        top = {at: tuple((piece(token), chance) for token, chance in best) for at, best in enumerate(reply.top)}
        guesses = sum(best[0][1] < GUESS for best in reply.top if best)
        return {"pieces": tuple(map(piece, reply.token_ids)), "top": top, "guesses": guesses}


def _count(on_tokens: Callable[[int, int], None], turn: int, token_ids: list[int]) -> None:
    on_tokens(turn, len(token_ids))
