"""The model's side of one run: it passes each conversation through the run's middleware, and keeps the turns."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NoReturn

from inspect_ai.model import ChatMessage, ChatMessageTool, ChatMessageUser, ModelOutput
from inspect_ai.tool import ToolError, ToolInfo
from inspect_ai.util import LimitExceededError

from agentfault.agents.api_faults import ApiFaults
from agentfault.agents.hosted_model import HostedModel
from agentfault.agents.local_model import Backend, OnTokens
from agentfault.agents.messages import assistant_message, call_id, chat_message, model_output, tool_result, tool_schema
from agentfault.agents.tool_faults import ToolFaults
from agentfault.engine.requests import ContextError
from agentfault.faults.base import Fault, at_site
from agentfault.middleware import Ask, Asking, InjectedError, Log, Middleware, ToolUse
from agentfault.records import Call, Message, Turn
from agentfault.settings import Settings

MAX_CALLS = 32
"""The most calls of one reply that are run. A reply with more is the run's last."""

REMINDER = "That call failed. Correct it and call the tool again. The request was: "

SOLO = "agent"
speaking: ContextVar[str] = ContextVar("agentfault_speaking", default=SOLO)
"""The member of a team whose replies are being written."""


@dataclass(frozen=True)
class Exchange:
    """A turn whose results are not known yet, with its text outside calls and thinking, and the tools on offer."""

    turn: Turn
    content: str
    tools: frozenset[str]


@dataclass(eq=False)
class Agent:
    """Writes the replies of one run on `task`, for every member of its team, under exactly `faults`.

    `limit` names the limit that ended the run. `failure` keeps an exception of ours, so that no tool or solver can
    pass it off as an outcome. `executions` has, by call id, what a tool really returned each time that it ran, for
    the calls that passed through middleware. `in_force` are the settings with the options of the task's first request.
    """

    backend: Backend | HostedModel
    task: str
    settings: Settings
    faults: tuple[Fault, ...] = ()
    priority: int = 0
    on_tokens: OnTokens | None = None
    exchanges: dict[int, Exchange] = field(default_factory=dict, init=False)
    executions: dict[str, list[Any]] = field(default_factory=dict, init=False)
    opening: tuple[Message, ...] = field(default=(), init=False)
    limit: str | None = field(default=None, init=False)
    failure: Exception | None = field(default=None, init=False)
    acted: Callable[[Call, Any], bool] = field(default=lambda call, result: True, init=False)
    failed: Callable[[Call, str], bool] = field(default_factory=lambda: lambda call, text: False, init=False)
    tool_timeout: float | None = field(default=None, init=False)
    in_force: Settings = field(init=False)
    _started: Counter[str] = field(default_factory=Counter, init=False)
    _requests: dict[str, str] = field(default_factory=dict, init=False)
    _reviewed: set[int] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        self.in_force = self.settings

    @cached_property
    def log(self) -> Log:
        return Log((self.settings.run_seed, self.task), self.faults)

    @cached_property
    def middleware(self) -> list[Middleware]:
        """From the agent to the model: guards, the API, the tools, and last a team's. Tool calls go the other way.

        So a guard sees a reply as it is delivered, and a call as it reaches the tool.
        """
        guards, log = self.settings.guards, self.log
        stack: list[Middleware] = [guards.middleware(log, self.backend.module)] if guards else []
        if api := at_site(self.faults, "api"):
            stack.append(ApiFaults(api, self.settings.retries, log))
        return stack + [ToolFaults(fault, log) for fault in at_site(self.faults, "tool")]

    @cached_property
    def _write(self) -> Asking:
        return self.backend.writer(self.settings, self.log, self.priority, self.on_tokens)

    async def reply(
        self, messages: Sequence[ChatMessage], tools: Sequence[ToolInfo], options: dict[str, Any]
    ) -> ModelOutput:
        """The next reply. A setting that the user chose holds over `options`, but for a lower `max_tokens`."""
        member, number = speaking.get(), self._started.total()
        turn = self._started[member]
        if self.limit or turn >= self.settings.max_turns:
            self.stop(self.limit or "max_turns")
        self._started[member] += 1
        hardware = tuple(fault for fault in self.faults if fault.level == "hardware" and fault.agent in (None, member))
        try:
            most = options.get("max_tokens") or self.settings.max_tokens
            most = min(most, self.settings.max_tokens) if self.settings.states("max_tokens") else most
            own = {name: value for name, value in options.items() if not self.settings.states(name)}
            if number == 0:
                self.in_force = self.settings.under(own | {"max_tokens": max(most, self.settings.max_tokens)})
            if self.settings.feedback != "tool":
                messages = list(self._with_feedback(messages, member))
            history, schemas = tuple(map(chat_message, messages)), tuple(map(tool_schema, tools))
            return await self._answer(Ask(member, number, turn, history, schemas, most, hardware, options=own))
        except (InjectedError, LimitExceededError):
            raise
        except Exception as error:
            if isinstance(error, ContextError) and number > 0:
                self.stop("context")
            self.failure = error
            error.add_note(f"In turn {number} of {self.task}.")
            raise

    def forget(self) -> None:
        """Let go of all that the run's record has taken over."""
        self.exchanges.clear()
        self.executions.clear()
        self._requests.clear()
        self.opening = ()
        for name in ("log", "middleware", "_write", "acted"):
            vars(self).pop(name, None)

    def stop(self, limit: str) -> NoReturn:
        self.limit = limit
        turns = self._started.total()
        raise LimitExceededError("custom", value=turns, limit=turns, message=f"The run reached its limit: {limit}.")

    async def use_tool(self, id: str, execute: Callable[[], Awaitable[Any]]) -> Any:
        """The result of the call with this id, which `execute` really makes."""
        uses = (
            ToolUse(exchange.turn.agent, number, index, call, partial(self.acted, call), ToolError)
            for number, exchange in self.exchanges.items()
            for index, call in enumerate(exchange.turn.calls)
            if call_id(number, index) == id
        )
        if not self.middleware or (use := next(uses, None)) is None:  # The latter is another model's call.
            return await execute()
        returned = self.executions.setdefault(id, [])

        async def onward(use: ToolUse) -> Any:
            returned.append(result := await execute())
            return result

        for middleware in self.middleware:
            onward = partial(middleware.use, onward=onward)
        return await onward(use)

    def _with_feedback(self, messages: Sequence[ChatMessage], member: str) -> Iterator[ChatMessage]:
        """Only the model reads feedback, so it is put back into each request, whatever solver keeps the messages."""
        request = self._requests.setdefault(member, next((m.text for m in messages[::-1] if m.role == "user"), ""))
        numbers = {call_id(number, 0): number for number in self.exchanges}
        for _, group in groupby(messages, lambda message: message.role):
            yield from (alike := list(group))
            told = {m.tool_call_id or "": m for m in alike if isinstance(m, ChatMessageTool)}
            for number in (numbers[id] for id in told if id in numbers):
                if number not in self._reviewed:
                    self._review(number, told, request)
                if text := self.exchanges[number].turn.feedback:
                    yield ChatMessageUser(content=text)

    def _review(self, number: int, told: dict[str, ChatMessageTool], request: str) -> None:
        """Settle the one user message that follows the failed calls of a reply, if any does."""
        exchange, feedback, texts = self.exchanges[number], self.settings.feedback, []
        for at, call in enumerate(exchange.turn.calls):
            if not (said := told.get(call_id(number, at))):
                continue
            result = tool_result(call, said.text, said.error, exchange.tools, self.failed(call, said.text))
            if result.failure:
                message = REMINDER + request if feedback == "reminder" else feedback(deepcopy(call), result)
                if not isinstance(message, str | ChatMessageUser | None):
                    raise TypeError(f"feedback must return the text of a user message, or None, not {message!r:.200}.")
                texts.append(message.text if isinstance(message, ChatMessageUser) else message)
        text = "\n\n".join(dict.fromkeys(filter(None, texts)))
        self.exchanges[number] = replace(exchange, turn=replace(exchange.turn, feedback=text))
        self._reviewed.add(number)

    async def _answer(self, ask: Ask) -> ModelOutput:
        if ask.number == 0:
            self.opening = tuple(Message(message["role"], message["content"]) for message in ask.messages)
        onward = self._write
        for middleware in reversed(self.middleware):
            onward = partial(middleware.reply, onward=onward)
        try:
            answer = await onward(ask)
        except (InjectedError, LimitExceededError):
            if lost := self.log.spent.get(ask.number):  # Written and paid for, though never delivered.
                read, written = map(sum, zip(*lost, strict=True))
                unsaid = Turn(ask.agent, (), "", extra_input=read, extra_output=written)
                self.exchanges[ask.number] = Exchange(unsaid, "", frozenset())
            raise
        turn, spent = answer.turn, self.log.spent.get(ask.number, [])
        turn = replace(
            turn,
            extra_input=sum(read for read, _ in spent) - turn.input_tokens,
            extra_output=sum(written for _, written in spent) - len(turn.token_ids),
        )
        self.exchanges[ask.number] = Exchange(turn, answer.content, frozenset(ask.tool_names))
        if len(turn.calls) > MAX_CALLS:
            self.limit = "max_calls"
        parts = answer.content, turn.calls[:MAX_CALLS], answer.reasoning, answer.signed
        message = assistant_message(ask.number, turn.text, *parts, continued=ask.messages[-1]["role"] == "assistant")
        return model_output(self.backend.name, turn, message)
