"""What the engine is asked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from agentfault.bits import Format, get_format
from agentfault.faults.base import Fault, Moment
from agentfault.faults.transient import Transient
from agentfault.faults.weight import Timed
from agentfault.records import StopReason


class ContextError(ValueError):
    """A prompt leaves no room for a reply in the model's context."""


@dataclass(frozen=True)
class Watch:
    """What guards ask of the engine for one reply. None of it depends on which faults are in force.

    `stop` is shown the reply after each token, and ends it there with the stop reason "guard" by returning True.
    With `peaks`, the reply has the largest magnitude at each place of `architectures.watched()`. `clip` has a bound
    for each place, and a value that is not within it becomes 0 after the peak is taken. Position 0 has far larger
    values than any other, so only `clip_first` bounds it. With `afresh`, the whole prompt is read again, so
    nothing that was computed under an earlier fault is kept.
    """

    stop: Callable[[list[int]], bool] | None = None
    peaks: bool = False
    clip: tuple[float, ...] | None = None
    clip_first: tuple[float, ...] | None = None
    afresh: bool = False


@dataclass(frozen=True)
class Strike:
    """A transient fault, with the position of the value that it flips."""

    fault: Transient
    position: int


@dataclass(frozen=True)
class Stretch:
    """Positions from `start` that are computed with the same `weights` and bounds. `strikes` come at the first."""

    start: int
    weights: tuple[Timed, ...] = ()
    strikes: tuple[Strike, ...] = ()
    clip: tuple[float, ...] | None = None
    clip_first: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Past:
    """What an agent's cache holds, and the latest `moment` that the agent has reached."""

    tokens: tuple[int, ...] = field(default=(), repr=False)
    stretches: tuple[Stretch, ...] = ()
    moment: Moment = (0, 0)


@dataclass(frozen=True)
class Request:
    """One reply to write, under exactly `faults`.

    `noise` names the turn, as (run seed, task, agent, that agent's turn). With the position it fixes the sampling
    noise, which twins therefore share. Requests with a lower `priority` start first. `on_tokens` is called from the
    engine's thread with each batch of new tokens. `turn` is the agent's turn, by which faults are timed, and `past`
    is what its simulated cache holds. With `reuse`, a request that no fault or guard touches may get the reply that
    the same one got before.
    """

    prompt: tuple[int, ...]
    faults: tuple[Fault, ...] = ()
    max_tokens: int = 512
    temperature: float = 0.0
    noise: tuple[int | str, ...] = ()
    engine: str = "fast"
    priority: int = 0
    on_tokens: Callable[[list[int]], None] | None = field(default=None, compare=False)
    watch: Watch = Watch()
    turn: int = 0
    past: Past = Past()
    reuse: bool = False
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    @property
    def decoding(self) -> tuple[float, ...]:
        """All that decides a token, besides its logits and the noise."""
        return self.temperature, self.top_k, self.top_p, self.repetition_penalty


@dataclass(frozen=True)
class Hit:
    """What a transient fault did to a value of `position`. `old` and `new` are bit patterns."""

    fault: Transient
    position: int
    old: int
    new: int

    @property
    def form(self) -> Format:
        return get_format(self.fault.format)


@dataclass(frozen=True)
class Reply:
    """The tokens written, with the end token if one came. `top` has five (token id, probability) a position.

    `peaks` cover the positions that were new to the simulated cache, with infinity for NaN. Position 0 is apart, in
    `first_peaks`, which is empty unless it was new.
    """

    token_ids: tuple[int, ...]
    stop_reason: StopReason
    nonfinite_at: int | None = None
    top: tuple[tuple[tuple[int, float], ...], ...] = ()
    peaks: tuple[float, ...] = ()
    first_peaks: tuple[float, ...] = ()
    hits: tuple[Hit, ...] = ()
