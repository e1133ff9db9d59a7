"""What passes between an agent and its model or tools, and the middleware through which it passes.

API, tool and team faults are middleware, and so are guards. Each is made for one run, so it may count and remember.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from json import dumps
from typing import Any

from agentfault.engine.requests import Watch
from agentfault.faults.base import Fault
from agentfault.records import Call, Firing, Handover, Intervention, StopReason, Turn, hash_tokens

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    **dict.fromkeys(("n", "num_choices", "best_of"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "logprobs", "top_logprobs"), (0,)),
}
"""Values that ask for what happens anyway."""


class InjectedError(Exception):
    """An injected fault that the agent's client gave up on. It ends the run as a crash."""


@dataclass(frozen=True)
class Ask:
    """One request for a reply. `messages` and `tools` have OpenAI's shapes, with arguments as dicts.

    `number` is the turn's place in the run, and `turn` its place among those of `agent`. `faults` are the hardware
    faults that reach this agent. `attempt` counts the times that a guard has asked again, and changes the sampling
    noise. `temperature`, if set, replaces the run's. `options` are the request's own, by Inspect's names.
    """

    agent: str
    number: int
    turn: int
    messages: tuple[dict[str, Any], ...]
    tools: tuple[dict[str, Any], ...]
    max_tokens: int
    faults: tuple[Fault, ...] = ()
    watch: Watch = Watch()  # noqa: RUF009
    attempt: int = 0
    temperature: float | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]

    def refuse(self, names: Collection[str], model: str) -> None:
        """Refuse any of these options that asks for something."""
        for name, value in self.options.items():
            if name in names and value not in (None, [], {}, *(neutral := _NEUTRAL.get(name, ()))):
                instead = "".join(f", or set {name}={value!r}" for value in neutral[:1])
                raise ValueError(f"{model} cannot honour {name:.100}={value!r:.200}. Leave it out{instead}.")


@dataclass(frozen=True)
class Answer:
    """A turn whose results are not known yet, with its text outside calls and thinking.

    `peaks` and `first_peaks` are those of the engine's `Reply`, if `Ask.watch` asked for them. `signed` has a
    hosted model's reasoning as its provider wants it back.
    """

    turn: Turn
    content: str
    reasoning: str = ""
    peaks: tuple[float, ...] = ()
    first_peaks: tuple[float, ...] = ()
    signed: tuple[Any, ...] = ()

    def rewritten(self, content: str, calls: Sequence[Call], stop_reason: StopReason | None = None) -> "Answer":
        """This answer as it is delivered. Its tokens stay those that the model wrote."""
        spelt = (call.raw or dumps({"name": call.name, "arguments": call.arguments}) for call in calls)
        text = "\n".join(filter(None, [content, *spelt]))
        turn = replace(self.turn, text=text, calls=tuple(calls), stop_reason=stop_reason or self.turn.stop_reason)
        return replace(self, turn=turn, content=content)


@dataclass(frozen=True)
class ToolUse:
    """A valid call that is about to execute: the `index`th of the run's turn `number`.

    `acted(result)` says whether the call changed the world when it returned that. The message of an `error` is shown
    to the agent, and any other exception ends the run.
    """

    agent: str
    number: int
    index: int
    call: Call
    acted: Callable[[Any], bool] = field(compare=False)
    error: type[Exception]


Asking = Callable[[Ask], Awaitable[Answer]]
Using = Callable[[ToolUse], Awaitable[Any]]


class Middleware:
    """Passes everything on unchanged. `onward` may be called once, several times or never."""

    async def reply(self, ask: Ask, onward: Asking) -> Answer:
        return await onward(ask)

    async def use(self, use: ToolUse, onward: Using) -> Any:
        return await onward(use)


@dataclass(eq=False)
class Log:
    """What one run's middleware leaves in its record. `seed` is (run seed, task), for their own randomness.

    `spent` has the input and output tokens of every reply that the model wrote, delivered or not.
    """

    seed: tuple[int, str]
    faults: tuple[Fault, ...] = ()
    fired: set[Fault] = field(default_factory=set)
    firings: list[Firing] = field(default_factory=list)
    handovers: list[Handover] = field(default_factory=list)
    interventions: list[Intervention] = field(default_factory=list)
    spent: dict[int, list[tuple[int, int]]] = field(default_factory=dict)

    def fire(self, fault: Fault, *, agent: str, turn: int, place: str, before: str, after: str) -> None:
        """Note that `fault` altered something in the run's turn number `turn`."""
        trace_id = hash_tokens(ascii((self.seed, fault, len(self.firings))).encode())
        self.fired.add(fault)
        self.firings.append(Firing(trace_id, repr(fault), agent, turn, place, before, after))
