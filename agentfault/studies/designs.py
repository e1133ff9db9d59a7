"""Ways to choose a campaign's faults, besides a count of fresh ones and a list to replay."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agentfault.errors import checks_keywords, unknown, whole_number
from agentfault.faults.base import agent_name
from agentfault.faults.biterrors import BitErrors
from agentfault.faults.filters import Names, Numbers, spelt
from agentfault.faults.weight import When, lifetime

MAX_WEIGHTS = 1_000

_OF_WEIGHTS = ("n_bits", "weights", "scale", "start", "stop", "agent", "layers", "modules", "bits", "include_bits")
_OF_TRANSIENTS = ("n_bits", "turns", "tokens", "agent", "layers", "bits", "include_bits")
_KINDS = {
    "flip": _OF_WEIGHTS,
    "stuck": ("value", *_OF_WEIGHTS),
    "errors": ("rate", "start", "stop", "agent", "layers", "modules", "bits"),
    "activation": _OF_TRANSIENTS,
    "cache": _OF_TRANSIENTS,
}


def _written(filters: dict[str, Any]) -> str:
    return "".join(f", {name}={value!r}" for name, value in filters.items())


@dataclass(frozen=True, init=False, repr=False)
class Stratum:
    """A part of the pool with its own `n` draws a task, which the tables weight back to the uniform rate.

        faults=[Stratum("query", 10, modules="q_proj", include_bits=14), Stratum("others", 5, rest=True)]

    The filters are those of `sample_faults`. Strata may not overlap. `rest=True` stands for every fault that is in no
    other stratum.
    """

    name: str
    n: int
    filters: dict[str, list[Any]]
    rest: bool

    @checks_keywords
    def __init__(
        self,
        name: str,
        n: int,
        *,
        layers: Numbers = None,
        modules: Names = None,
        bits: Numbers = None,
        include_bits: Numbers = None,
        rest: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise TypeError(f'A stratum starts with its name, as in Stratum("query", 10, ...), not {name!r:.200}.')
        filters = spelt(layers=layers, modules=modules, bits=bits, include_bits=include_bits)
        if rest and filters:
            raise ValueError(f"Stratum {name!r} is the rest of the pool, so it takes no {next(iter(filters))}.")
        vars(self).update(name=name, n=whole_number("n", n, low=1), filters=filters, rest=bool(rest))

    def __repr__(self) -> str:
        return f"Stratum({self.name!r}, {self.n}{_written({'rest': True} if self.rest else self.filters)})"


@dataclass(frozen=True, init=False, repr=False)
class Condition:
    """A named kind of fault, with its own `n` fresh draws a task, which no table pools with any others.

        faults = [af.Condition("one bit", 10, n_bits=1), af.Condition("stuck", 10, kind="stuck", value=1)]

    Args:
        name: Its name in the tables.
        n: Draws a task.
        draw: Your own sampler, in place of all the other keywords. `draw(model, rng)` returns a built-in fault, or a
            tuple that acts together. `rng` is a numpy `Generator` fixed by the seed, the task, `name` and the draw's
            number, and must be its only source of chance.
        kind: "flip" or "stuck" for bits of weights, "errors" for a `BitErrors`, or "activation" or "cache" for one
            transient flip.
        n_bits: Bits in each weight or value. The default is the campaign's.
        weights: How many weights one draw hits.
        rate: That of the `BitErrors`.
        value: What bits are stuck at, 0 or 1.
        scale: As in `BitFlip`, like `start`, `stop` and `agent`.
        turns: A transient flip lands in the first `turns` turns.
        tokens: And in the first `tokens` tokens of the reply.
        layers: As in `sample_faults`, like `modules`, `bits` and `include_bits`.
    """

    name: str
    n: int
    kind: str
    keywords: dict[str, Any]
    draw: Callable[..., Any] | None

    @checks_keywords
    def __init__(
        self,
        name: str,
        n: int,
        *,
        draw: Callable[..., Any] | None = None,
        kind: str = "flip",
        n_bits: int | None = None,
        weights: int = 1,
        rate: float | None = None,
        value: int | None = None,
        scale: bool = False,
        start: When = None,
        stop: When = None,
        turns: int | None = None,
        tokens: int | None = None,
        agent: str | None = None,
        layers: Numbers = None,
        modules: Names = None,
        bits: Numbers = None,
        include_bits: Numbers = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise TypeError(
                f'A condition starts with its name, as in Condition("one bit", 10, ...), not {name!r:.200}.'
            )
        if not isinstance(kind, str) or kind not in _KINDS:
            raise unknown("kind of condition", kind, _KINDS)
        if draw is not None and not callable(draw):
            raise TypeError(f"draw must be a function of (model, rng) that returns a fault, not {draw!r:.200}.")
        counts = {"n_bits": n_bits, "turns": turns, "tokens": tokens}
        given: dict[str, Any] = {
            **{key: whole_number(key, number, low=1) for key, number in counts.items() if number is not None},
            "weights": None if (count := whole_number("weights", weights, 1, MAX_WEIGHTS)) == 1 else count,
            "rate": None if rate is None else BitErrors(rate).rate,
            "value": None if value is None else whole_number("value", value, high=1),
            "scale": None if scale is False else scale,
            **{key: moment and list(moment) for key, moment in lifetime(start, stop).items()},
            "agent": agent_name(agent),
            **spelt(layers=layers, modules=modules, bits=bits, include_bits=include_bits),
        }
        keywords = {key: item for key, item in given.items() if item is not None}
        if draw and (others := [*keywords, *["kind"] * (kind != "flip")]):
            raise ValueError(f"Condition {name!r} has its own draw, so it takes no {others[0]}.")
        for key, item in keywords.items():
            if key not in _KINDS[kind]:
                fitting = " or ".join(f"kind={other!r}" for other in _KINDS if key in _KINDS[other])
                raise ValueError(f"Condition {name!r} is of the kind {kind!r}, and {key} goes with {fitting}.")
            if item == [] and key != "include_bits":
                raise ValueError(f"Condition {name!r} has nothing to draw from in {key}. Name some, or leave it out.")
        for key, example in (("value", 1), ("rate", 1e-8)):
            if key in _KINDS[kind] and key not in keywords:
                raise ValueError(f"Condition {name!r} is of the kind {kind!r}, which needs a {key}: {key}={example}.")
        vars(self).update(name=name, n=whole_number("n", n, low=1), kind=kind, keywords=keywords, draw=draw)

    @property
    def definition(self) -> dict[str, Any]:
        """What a study stores of it."""
        return {"kind": "own"} if self.draw else {"kind": self.kind, **self.keywords}

    def __repr__(self) -> str:
        return f"Condition({self.name!r}, {self.n}{_written({'draw': self.draw} if self.draw else self.definition)})"


@dataclass(frozen=True, repr=False)
class Sweep:
    n: int
    filters: dict[str, list[Any]]

    def __repr__(self) -> str:
        return f"sweep(n={self.n}{_written(self.filters)})"


@dataclass(frozen=True, repr=False)
class Placebo:
    n: int

    def __repr__(self) -> str:
        return f"placebo({self.n})"


@checks_keywords
def sweep(*, layers: Numbers = None, modules: Names = None, bits: Numbers = None, n: int = 1) -> Sweep:
    """One-bit flips for each combination of layer, module and bit. One that is left out stands for all.

        faults=sweep(layers=[0, 14, 27], modules="q_proj", bits=range(7, 16))

    Each task draws `n` weights in each matrix, and flips each of the bits of those same weights in turn.
    """
    return Sweep(whole_number("n", n, low=1), spelt(layers=layers, modules=modules, bits=bits))


@checks_keywords
def placebo(n: int) -> Placebo:
    """`n` fresh faults a task in the lowest mantissa bits: the control against which an effect is tested.

    faults=[20, placebo(5)]
    """
    return Placebo(whole_number("n", n, low=1))


Design = Stratum | Condition | Sweep | Placebo
