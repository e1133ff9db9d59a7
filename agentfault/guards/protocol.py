"""What a guard is, and all that it is shown. Nothing here leads to a fault."""

import json
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from agentfault.middleware import Answer
from agentfault.records import Call

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LocalModel:
    """`places` names the outputs that have a peak and a bound. `memory` is shared by all runs of the model."""

    name: str
    places: tuple[str, ...]
    memory: dict[Any, Any]


class Write(Protocol):
    async def __call__(
        self,
        *,
        stop: Callable[[list[int]], bool] | None = None,
        peaks: bool = False,
        clip: Sequence[float] | None = None,
        attempt: int = 0,
        temperature: float | None = None,
    ) -> Answer:
        """Have the model write this turn's reply. Each call writes it anew, and all its tokens are counted.

        `stop` is shown the token ids after each token, and ends the reply by returning True. With `peaks`, the answer
        has the largest magnitude at each of the model's places. `clip` has a bound for each place, and a value beyond
        it becomes zero. Each `attempt` has its own sampling noise.
        """


class Measure(Protocol):
    async def __call__(
        self, measure: Callable[["Tensor"], Any], names: Collection[str] | None = None, *, clean: bool = False
    ) -> dict[str, Any]:
        """`measure` of each parameter, or of those named, as the run sees it now, or with `clean` as it was loaded.

        The tensors are not copies, so `measure` must not write to them.
        """


class Note(Protocol):
    def __call__(self, action: str, detail: str = "") -> None:
        """Add to the run's `interventions`."""


@dataclass(frozen=True)
class GuardStep:
    """The run's `turn`, as a guard sees it. `memory` is the guard's own, and lasts for this run."""

    agent: str
    turn: int
    memory: dict[Any, Any]
    note: Note


@dataclass(frozen=True)
class ReplyStep(GuardStep):
    """A reply is due. `repair` loads the named parameters again, and has the next reply read its prompt afresh."""

    messages: tuple[dict[str, Any], ...]
    tools: tuple[dict[str, Any], ...]
    model: LocalModel | None
    write: Write
    measure_weights: Measure
    repair: Callable[[Collection[str]], None]


@dataclass(frozen=True)
class CallStep(GuardStep):
    """A valid call has reached its tool. `acted(result)` says whether it changed the world when it returned that."""

    call: Call
    execute: Callable[[], Awaitable[Any]]
    acted: Callable[[Any], bool]


class Guard:
    """A defence. Subclass it, and override `reply`, `call` or both.

        @dataclass(frozen=True)
        class SpendingCap(af.Guard):
            most: float = 100

            async def call(self, step):
                if step.call.arguments.get("amount", 0) > self.most:
                    step.note("blocked", step.call.name)
                    raise ToolError("That amount needs approval.")
                return await step.execute()

    One guard serves many runs at once, so it keeps its state in `step.memory`. Its public attributes are its options,
    which each run records. With `local`, it refuses a hosted model.
    """

    local: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__

    def record(self) -> dict[str, Any]:
        """The guard's name and options, as JSON data."""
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
        """Raise ValueError if the guard cannot serve this model. A hosted one is None."""

    async def reply(self, step: ReplyStep) -> Answer:
        """The answer that the agent gets."""
        return await step.write()

    async def call(self, step: CallStep) -> Any:
        """The tool's result. Inspect's `ToolError` is shown to the agent, and other exceptions end the run."""
        return await step.execute()
