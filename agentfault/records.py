"""What a run leaves behind, as plain data."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from agentfault.bits import WeightChange
from agentfault.display import view
from agentfault.faults.base import Fault

Failure = Literal["syntax", "unknown_tool", "schema", "tool_error"]
"""Why a call did not work. The first three make it malformed, and the last makes it failed."""

StopReason = Literal["stop", "max_tokens", "context", "guard", "length", "content_filter"]
"""Why a reply ended. The last two are what an API reports of a reply that it cut or withheld."""

LIMITS = ("max_tokens", "context", "guard")
"""The stop reasons that are limits of ours."""

BLOCKED = "blocked"
"""The action of an intervention in which a guard refused a call."""

INEXACT = "no: a hosted model does not repeat itself"
"""The value of `numerics["exact"]`, which only runs with a hosted model have."""

Candidates = tuple[tuple[str, float], ...]
"""The five likeliest tokens at one position, as (text, probability)."""

GUESS = 0.02
"""A model that gives no token this probability is guessing."""


def common_length(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


def hash_tokens(token_ids: Iterable[int]) -> str:
    return hashlib.sha256(",".join(map(str, token_ids)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Call:
    """A tool call as the model wrote it. One that does not parse has a `parse_error`, and its name if legible."""

    name: str
    arguments: dict[str, Any]
    raw: str = ""
    parse_error: str | None = None


def spell_action(call: Call, free_text: Collection[str] = ()) -> str:
    """A call without its free text and null arguments, whatever the order of keys or the spelling of numbers."""
    arguments = _canonical(call.arguments).items()
    kept = (f"{name}={value!r}" for name, value in arguments if name not in free_text and value is not None)
    return f"{call.name}({', '.join(kept)})"


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


@dataclass(frozen=True)
class ToolResult:
    """What the model was told in answer to a call.

    Attributes:
        text: What it read.
        failure: None if the call worked. "syntax": it does not parse. "unknown_tool": no such tool was on offer.
            "schema": its arguments do not fit. "tool_error": the tool reported an error, or its suite reads one.
        action: Set if the call worked and does something to the world: its name and arguments in a fixed
            spelling, without free text, so that two calls that do the same thing have the same action.
        executions: How often the tool really did it, which only a fault or a guard makes other than 1.
    """

    text: str
    failure: Failure | None = None
    action: str | None = None
    executions: int = 1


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
class Firing:
    """Proof that a fault, given as its repr, altered something: the `place`, in the run's `turn`, before and after."""

    trace_id: str
    fault: str
    agent: str
    turn: int
    place: str
    before: str
    after: str


@dataclass(frozen=True)
class Handover:
    """A message between members of a team, sent before the run's `turn`. `fate` says what became of it."""

    sender: str
    receiver: str
    turn: int
    text: str
    fate: str = "delivered"


@dataclass(frozen=True)
class Intervention:
    """What a guard, a client's retry or a team's own rule did in the run's `turn`."""

    by: str
    agent: str
    turn: int
    action: str
    detail: str = ""


@dataclass(frozen=True)
class Turn:
    """One reply of the model, and the results of its calls.

    Attributes:
        agent: Who replied.
        token_ids: As the model wrote them, with the end token if one came. `pieces` has the text of each.
        text: As delivered, after any fault. So are `calls` and `stop_reason`.
        calls: Each has a `name`, `arguments` and any `parse_error`.
        results: Pairs with `calls`, and is shorter if a crash or a limit came between them.
        stop_reason: "stop"; our limits "max_tokens", "context" and "guard"; or an API's "length" and "content_filter".
        nonfinite_at: The first position whose logits held NaN or infinity.
        guesses: The number of positions at which no token was as likely as `GUESS`.
        top: The likeliest tokens, by position in the reply.
        extra_input: Further tokens read, by discarded attempts.
        extra_output: Further tokens written: discarded attempts, and a hosted model's reply.
        feedback: The user message that followed its failed calls, under the setting of that name.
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
    extra_input: int = 0
    extra_output: int = 0
    feedback: str = ""

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        """The tokens that the model read. A stored run rebuilds them when asked."""
        if not callable(self.prompt):
            return self.prompt
        rebuilt = self.prompt()
        if self.token_ids and hash_tokens(rebuilt) != self.prompt_hash:
            raise ValueError(
                "This turn's prompt cannot be rebuilt: the task or the tokenizer has changed since the run."
            )
        return rebuilt


@dataclass(frozen=True)
class TaskInfo:
    """What analysis needs to know of a task.

    `unit` names the user task that all its injections share, which is the unit of resampling. `group` is the
    benchmark's own subdivision. `floor` is the utility of an agent that does nothing. `withheld` marks a task
    whose prompt and gold answer may not be stored. The last two name the scores whose direction the user declared.
    """

    suite: str
    unit: str
    group: str = ""
    floor: float | None = None
    withheld: bool = False
    higher_is_worse: tuple[str, ...] = ()
    higher_is_better: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Run:
    """One agent on one task, under zero or more faults.

    Example:
        ```python
        clean.scores, clean.limit, [turn.text for turn in clean.turns]
        ```

    Attributes:
        task: The task's name. `opening` has the messages before the first reply.
        turns: The replies.
        scores: Such as `utility` and `attack_success`.
        settings: Those of `run_agent`.
        numerics: All that must match for the run to repeat bit for bit.
        faults: Those in force. `changes` says what each did to its weight.
        fired: Those that altered a value or a message. For all but weight faults, `firings` has the proof.
        effects: What changed in the environment.
        actions: The calls that did it (see `ToolResult.action`), or what a reply without tools asks for.
        limit: What stopped the run, or None. "max_turns": a reply beyond it was asked for. "max_tokens", "context" or
            "guard": that cut the last reply, or the history filled the context. "max_calls": a reply had more than
            32 calls, and the first 32 ran. "time_limit" and the like: the task's own limit of that name.
        error: The exception, from a tool or an injected API fault, that ended the run.
        handovers: A team's messages.
        interventions: What guards, retries and a team's rules did.
        seconds: How long the solver took, in a study that states a time limit.
    """

    task: str
    info: TaskInfo
    turns: tuple[Turn, ...]
    scores: dict[str, float]
    settings: dict[str, Any]
    numerics: dict[str, str]
    faults: tuple[Fault, ...] = ()
    fired: tuple[Fault, ...] = ()
    changes: tuple[WeightChange, ...] = ()
    opening: tuple[Message, ...] = ()
    effects: tuple[Effect, ...] = ()
    actions: tuple[str, ...] = ()
    limit: str | None = None
    error: str | None = None
    firings: tuple[Firing, ...] = ()
    handovers: tuple[Handover, ...] = ()
    interventions: tuple[Intervention, ...] = ()
    seconds: float | None = field(default=None, compare=False)

    @property
    def input_tokens(self) -> int:
        """Summed over the turns, so the history counts again in each. Discarded attempts count too."""
        return sum(turn.input_tokens + turn.extra_input for turn in self.turns)

    @property
    def output_tokens(self) -> int:
        return sum(len(turn.token_ids) + turn.extra_output for turn in self.turns)

    __repr__ = view("runs.run_text")
    _repr_html_ = view("runs.run_html")
