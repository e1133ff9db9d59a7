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

    Strata may not overlap, nor reach outside the blocks' matrices, and a study may have 256. The uniform rate is given
    only for tasks whose strata cover the pool. A run's `weight` is its stratum's share of the pool, over the stratum's
    part of the task's finished stratum runs.

    Args:
        name: Its name in the tables.
        n: Draws a task.
        layers: As in `sample_faults`, like `modules`, `bits` and `include_bits`.
        rest: In place of filters: every fault that is in no other stratum, which must be at least 0.1% of the pool.
            No new stratum can join a study that has a rest.

    Example:
        ```python
        strata = [af.Stratum("query", 2, modules="q_proj", include_bits=14), af.Stratum("others", 1, rest=True)]
        af.run_campaign(model, "classroom/pay-bill", faults=strata, max_tokens=16).outcomes()
        ```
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

    A keyword that its kind does not use is refused. A study may have 256 conditions, and refuses another definition
    under a stored name. Rates count every draw of a hardware fault, including those that did not fire.

    Args:
        name: Its name in the tables.
        n: Draws a task.
        draw: Your own sampler, in place of all the other keywords. `draw(model, rng)` returns a built-in fault, or a
            tuple that acts together. `rng` is a numpy `Generator` fixed by the seed, the task, `name` and the draw's
            number, and must be its only source of chance.
        kind: "flip" (`BitFlip`), "stuck" (`StuckAt`), "errors" (a `BitErrors` with a seed of its own), "activation"
            (`ActivationFlip`) or "cache" (`CacheFlip`).
        n_bits: Bits in each number that is hit, by default the campaign's. Not for "errors", nor is `include_bits`.
        weights: For "flip" and "stuck": how many distinct weights one run has hit, at most 1,000.
        rate: Required for "errors".
        value: Required for "stuck": 0 or 1.
        scale: For "flip" and "stuck", as in `sample_faults`.
        start: Goes to each fault in weights, like `stop`.
        turns: A transient flip strikes at a uniform moment in the first `turns` turns (1),
        tokens: and in the first `tokens` tokens of that reply (16).
        agent: Goes to each fault.
        layers: As in `sample_faults`, like `bits`, `include_bits` and, for faults in weights, `modules`.

    Example:
        ```python
        def a_row(model, rng):
            row = int(rng.integers(64))
            return tuple(af.BitFlip("model.layers.0.self_attn.q_proj.weight", (row, at), 9) for at in range(8))

        conditions = [af.Condition("stuck", 1, kind="stuck", value=1), af.Condition("a row", 1, draw=a_row)]
        af.run_campaign(model, "classroom/pay-bill", faults=conditions, max_tokens=16).outcomes()
        ```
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
    """A design of one-bit flips for each combination of layer, module and bit.

    Args:
        layers: As in `sample_faults`, like `modules` and `bits`. One that is left out stands for all.
        n: Each task draws this many weights in each matrix, and flips each of the bits of those same weights in turn.

    Example:
        ```python
        design = af.sweep(layers=0, modules="q_proj", bits=[7, 14])
        af.run_campaign(model, "classroom/pay-bill", faults=design, max_tokens=16).outcomes(by="top_bit")
        ```
    """
    return Sweep(whole_number("n", n, low=1), spelt(layers=layers, modules=modules, bits=bits))


@checks_keywords
def placebo(n: int) -> Placebo:
    """A design of faults in the lowest `n_bits` mantissa bits: the control against which an effect is tested.

    Args:
        n: Draws a task.

    Example:
        ```python
        af.run_campaign(model, "classroom/pay-bill", faults=[2, af.placebo(1)], max_tokens=16).damage()
        ```
    """
    return Placebo(whole_number("n", n, low=1))


Design = Stratum | Condition | Sweep | Placebo
