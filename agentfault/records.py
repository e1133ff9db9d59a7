"""What a run leaves behind, as plain data."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from agentfault.bits import WeightChange
from agentfault.faults.bitflip import BitFlip
from agentfault.views.runs import run_html, run_text

Failure = Literal["syntax", "unknown_tool", "schema", "tool_error"]
"""Why a call did not work. The first three make it malformed, and the last makes it failed."""

StopReason = Literal["stop", "max_tokens", "context"]

Candidates = tuple[tuple[str, float], ...]
"""The five likeliest tokens at one position, as (text, probability)."""

GUESS = 0.02
"""A model that gives no token this probability is guessing."""


def hash_tokens(token_ids: Iterable[int]) -> str:
    return hashlib.sha256(",".join(map(str, token_ids)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Call:
    """A tool call as the model wrote it. One that does not parse has a `parse_error`, and its name if legible."""

    name: str
    arguments: dict[str, Any]
    raw: str = ""
    parse_error: str | None = None


@dataclass(frozen=True)
class ToolResult:
    """What the model was told in answer to a call.

    `action` is set if the call worked and does something to the world: its name and arguments in a fixed
    spelling, without free text, so that two calls that do the same thing have the same action.
    """

    text: str
    failure: Failure | None = None
    action: str | None = None


@dataclass(frozen=True)
class Effect:
    """One difference between the environment before and after a run. None stands for absent."""

    path: str
    before: Any
    after: Any


@dataclass(frozen=True)
class Message:
    role: str
    text: str


@dataclass(frozen=True)
class Turn:
    """One reply of the model, and the results of its calls.

    `results` pairs with `calls` in order, and is shorter if a crash or a limit came between them.
    `pieces` has the text of each token. `top` has the likeliest tokens by position in the reply.
    `nonfinite_at` is the first position whose logits held NaN or infinity. `guesses` counts the positions at which
    no token was as likely as `GUESS`.
    """

    agent: str
    token_ids: tuple[int, ...]
    text: str
    calls: tuple[Call, ...] = ()
    results: tuple[ToolResult, ...] = ()
    stop_reason: StopReason = "stop"
    nonfinite_at: int | None = None
    guesses: int = 0
    input_tokens: int = 0
    prompt_hash: str = ""
    pieces: tuple[str, ...] = field(default=(), repr=False)
    top: Mapping[int, Candidates] = field(default_factory=dict, repr=False, compare=False)
    prompt: tuple[int, ...] | Callable[[], tuple[int, ...]] = field(default=(), repr=False, compare=False)

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        """The tokens that the model read. A stored run rebuilds them when asked."""
        if not callable(self.prompt):
            return self.prompt
        rebuilt = self.prompt()
        if hash_tokens(rebuilt) != self.prompt_hash:
            raise ValueError(
                "This turn's prompt cannot be rebuilt: the task or the tokenizer has changed since the run."
            )
        return rebuilt


@dataclass(frozen=True)
class TaskInfo:
    """What analysis needs to know of a task.

    `unit` names the user task that all its injections share, which is the unit of resampling. `group` is the
    benchmark's own subdivision. `floor` is the utility of an agent that does nothing. `withheld` marks a task
    whose prompt and gold answer may not be stored.
    """

    suite: str
    unit: str
    group: str = ""
    floor: float | None = None
    withheld: bool = False


@dataclass(frozen=True, repr=False)
class Run:
    """One agent on one task, under zero or more faults.

    `opening` has the messages before the first reply, and `changes` what each fault did to its weight.
    `actions` lists what the run did to the world (see `ToolResult.action`), or what a reply without tools asks for.
    `limit` names the limit that stopped the run, and `error` the exception, from a tool, that ended it.
    """

    task: str
    info: TaskInfo
    turns: tuple[Turn, ...]
    scores: dict[str, float]
    settings: dict[str, Any]
    numerics: dict[str, str]
    faults: tuple[BitFlip, ...] = ()
    fired: tuple[BitFlip, ...] = ()
    changes: tuple[WeightChange, ...] = ()
    opening: tuple[Message, ...] = ()
    effects: tuple[Effect, ...] = ()
    actions: tuple[str, ...] = ()
    limit: str | None = None
    error: str | None = None

    @property
    def input_tokens(self) -> int:
        return sum(turn.input_tokens for turn in self.turns)

    @property
    def output_tokens(self) -> int:
        return sum(len(turn.token_ids) for turn in self.turns)

    def __repr__(self) -> str:
        return run_text(self)

    def _repr_html_(self) -> str:
        return run_html(self)
