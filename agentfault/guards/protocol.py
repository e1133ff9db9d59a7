"""What a guard is, and all that it is shown. Nothing here leads to a fault."""

import json
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from agentfault.middleware import Answer
from agentfault.records import Call


@dataclass(frozen=True)
class LocalModel:
    """`places` names the outputs that have a peak and a bound. `memory` is shared by all runs of the model."""

    name: str
    places: tuple[str, ...]
    memory: dict[Any, Any]


@dataclass(frozen=True)
class GuardStep:
    """A turn, as a guard sees it.

    Attributes:
        agent: Whose turn it is.
        turn: Its number in the run.
        memory: A dict for this guard and this run.
        note: `note(action, detail="")` adds to the run's `interventions`.
    """

    agent: str
    turn: int
    memory: dict[Any, Any]
    note: Callable[..., None]


@dataclass(frozen=True)
class ReplyStep(GuardStep):
    """A reply is due.

    Attributes:
        messages: A copy of the conversation, in OpenAI's shapes. So is `tools`.
        model: Its `name`, its `places`, and a `memory` shared by all its runs. None if it is hosted.
        write: `await write(stop=None, peaks=False, clip=None, attempt=0, temperature=None)` has the model write the
            reply, anew at each call, and all its tokens count. `stop(token_ids)` runs in the engine's thread after
            each token, and ends the reply by returning True. `peaks` measures the largest magnitude at each place.
            `clip` has a bound for each, beyond which a value becomes zero. Each `attempt` has its own sampling noise.
        measure_weights: `await measure_weights(f, names=None, clean=False)` gives `{name: f(tensor)}` for the
            parameters as the run sees them now, or with `clean` as loaded. `f` must not write to them.
        repair: `repair(names)` loads those parameters again, and has the next reply read its prompt afresh.
    """

    messages: tuple[dict[str, Any], ...]
    tools: tuple[dict[str, Any], ...]
    model: LocalModel | None
    write: Callable[..., Awaitable[Answer]]
    measure_weights: Callable[..., Awaitable[dict[str, Any]]]
    repair: Callable[[Collection[str]], None]


@dataclass(frozen=True)
class CallStep(GuardStep):
    """A valid call has reached its tool.

    Attributes:
        call: Its `name` and `arguments`.
        execute: `await execute()` runs the tool.
        acted: `acted(result)` says whether the call changed the world when it returned that.
    """

    call: Call
    execute: Callable[[], Awaitable[Any]]
    acted: Callable[[Any], bool]


class Guard:
    """A defence. Subclass it, and override `reply`, `call` or both.

    One guard serves many runs at once, so it keeps its state in `step.memory`. Its public attributes are its options,
    which each run records. With `local = True`, it refuses a hosted model.

    Example:
        ```python
        from inspect_ai.tool import ToolError

        class SpendingCap(af.Guard):
            async def call(self, step):
                if step.call.arguments.get("amount", 0) > 20:
                    raise ToolError("That amount needs approval.")
                return await step.execute()

        af.run_agent(model, "classroom/pay-bill", guards=[SpendingCap()], max_tokens=64)
        ```
    """

    local: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__

    def record(self) -> dict[str, Any]:
        """The name and options, as JSON data. A study refuses to resume if they change, but cannot see your code."""
        record = {"name": self.name}
        for option in (option for option in vars(self) if not option.startswith("_")):
            try:
                record[option] = json.loads(json.dumps(getattr(self, option), allow_nan=False))
            except (TypeError, ValueError, RecursionError):
                raise TypeError(
                    f"Each run records the options of {self.name}, and its {option!r} is not JSON data. "
                    "Start that attribute's name with an underscore, or override record()."
                ) from None
        return record

    def check(self, model: LocalModel | None) -> None:
        """Raise ValueError if the guard cannot serve `model`. A hosted one is None."""

    async def reply(self, step: ReplyStep) -> Answer:
        """The answer that the agent gets, with its `turn`, its `content` outside calls, and any `peaks`.

        `answer.rewritten(content, calls)` gives another to deliver, and `answer.rewritten("", [], "guard")` ends the
        agent's work. An exception here is raised to the caller.

        Args:
            step: The reply that is due.
        """
        return await step.write()

    async def call(self, step: CallStep) -> Any:
        """The tool's result. Inspect's `ToolError` is shown to the agent, and other exceptions end the run.

        If the tool did not run, the error is noted as "blocked". A guard that refuses with a text notes that itself.

        Args:
            step: The call that has reached its tool.
        """
        return await step.execute()
