"""The faults that change bits of one weight."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from agentfault.bits import FORMATS, Format, get_format, mask
from agentfault.errors import checks_keywords, whole_number
from agentfault.faults.base import Fault, Moment, agent_name
from agentfault.faults.filters import listed

When = int | Iterable[int] | None


def whole_numbers(name: str, values: int | Iterable[int], high: int | None = None) -> tuple[int, ...]:
    return tuple(whole_number(name, value, high=high) for value in listed(values))


def distinct_bits(bits: int | Iterable[int], form: Format | None) -> tuple[int, ...]:
    """The bits of a fault, in order. Without a format they may be those of the widest."""
    hit = tuple(sorted(whole_numbers("A bit", bits, high=(form or FORMATS["float32"]).width - 1)))
    if not hit:
        raise ValueError("bits is empty. Name at least one, such as bits=(14,).")
    if len(set(hit)) < len(hit):
        raise ValueError(f"bits={hit} repeats a bit, which would flip it back. Name each bit once.")
    return hit


def _moment(name: str, when: When) -> Moment | None:
    if when is None:
        return None
    numbers = whole_numbers(f"Each number of {name}", when)
    if len(numbers) not in (1, 2):
        raise ValueError(f"{name} is a turn or (turn, token), such as 1 or (1, 5), not {when!r:.200}.")
    return numbers[0], sum(numbers[1:])


def lifetime(start: When, stop: When) -> dict[str, Moment | None]:
    """`start` and `stop` in one spelling: (turn, token), or None for the run's own start and end."""
    first, gone = _moment("start", start) or (0, 0), _moment("stop", stop)
    if gone is not None and gone <= first:
        raise ValueError(
            f"stop={gone} is not after start={first}, so the fault would never be in force. "
            f"For one token, use stop={(first[0], first[1] + 1)}."
        )
    return {"start": first if any(first) else None, "stop": gone}


class Timed(Fault):
    """A fault in the weights that is in force from `start`, and gone from `stop`, for each agent that it reaches."""

    level = "hardware"

    start: Moment | None
    stop: Moment | None

    def active(self, turn: int, token: int) -> bool:
        """Whether it is in force while this token of this turn's reply is computed."""
        return (self.start or (0, 0)) <= (turn, token) and (self.stop is None or (turn, token) < self.stop)

    @property
    def lasting(self) -> bool:
        return self.start is None and self.stop is None


@dataclass(frozen=True, init=False, repr=False)
class WeightFault(Timed):
    """A fault in `bits` of the element at `index` of a parameter, or with `scale`, of the scale that it uses."""

    parameter: str
    index: tuple[int, ...]
    bits: tuple[int, ...]
    format: str | None
    scale: bool
    start: Moment | None
    stop: Moment | None
    agent: str | None

    def _fill(self, parameter: str, index: Any, bits: Any, format: object, scale: bool, agent: str | None) -> None:
        if not isinstance(parameter, str):
            raise TypeError(f"parameter must be a name from named_parameters(), not a {type(parameter).__name__}.")
        if not isinstance(scale, bool):
            raise TypeError(f"scale must be True or False, not {scale!r:.200}.")
        form = None if format is None else get_format(format)
        hit = distinct_bits(bits, form if form and not scale else None)
        vars(self).update(parameter=parameter, index=whole_numbers("An index", index), bits=hit)
        vars(self).update(format=form and form.name, scale=scale, agent=agent_name(agent))

    def applied(self, pattern: int) -> int:
        """A stored number's bits under this fault."""
        raise NotImplementedError

    @property
    def layer(self) -> int | None:
        """The first number in the parameter's name, which is its block's."""
        return layer_of(self.parameter)

    @property
    def module(self) -> str:
        """The parameter's place in its block, such as "self_attn.q_proj"."""
        return module_of(self.parameter)

    def __repr__(self) -> str:
        keywords = "".join(f", {name}={value!r}" for name, value in list(self.arguments().items())[2:])
        return f"{type(self).__name__}({self.parameter!r}, {self.index}{keywords})"


@dataclass(frozen=True, init=False, repr=False)
class BitFlip(WeightFault):
    """Flips `bits` of the element at `index` of a parameter, for as long as it is injected.

        BitFlip("model.layers.10.shared_mlp.input_linear.weight", (12, 57), bits=(2, 14))

    Bit 0 is the least significant bit of the stored value. With a `format`, a model stored in another refuses it.
    In a quantised matrix the bits are those of the weight's code, or with `scale=True`, of the scale that it shares.
    It begins at `start` and is scrubbed at `stop`, each a turn or (turn, token), counted from 0.
    """

    @checks_keywords
    def __init__(
        self,
        parameter: str,
        index: int | Iterable[int],
        bits: int | Iterable[int],
        *,
        format: object = None,
        scale: bool = False,
        start: When = None,
        stop: When = None,
        agent: str | None = None,
    ) -> None:
        self._fill(parameter, index, bits, format, scale, agent)
        vars(self).update(lifetime(start, stop))

    def applied(self, pattern: int) -> int:
        return pattern ^ mask(self.bits)


@dataclass(frozen=True, init=False, repr=False)
class StuckAt(WeightFault):
    """Holds `bits` of one weight at `value`, 0 or 1. It fires only if one of them had the other value.

        StuckAt("model.layers.10.shared_mlp.input_linear.weight", (12, 57), bits=14, value=1)

    The other arguments are those of `BitFlip`. A flip of a stuck bit has no effect.
    """

    value: int

    @checks_keywords
    def __init__(
        self,
        parameter: str,
        index: int | Iterable[int],
        bits: int | Iterable[int],
        value: int,
        *,
        format: object = None,
        scale: bool = False,
        start: When = None,
        stop: When = None,
        agent: str | None = None,
    ) -> None:
        self._fill(parameter, index, bits, format, scale, agent)
        vars(self).update(lifetime(start, stop), value=whole_number("value", value, high=1))

    def applied(self, pattern: int) -> int:
        return pattern | mask(self.bits) if self.value else pattern & ~mask(self.bits)


def under(pattern: int, faults: Iterable[WeightFault]) -> int:
    """A stored number's bits under faults in any order: a stuck bit beats a flip, and stuck at 1 beats stuck at 0."""
    for fault in sorted(faults, key=lambda fault: getattr(fault, "value", -1)):
        pattern = fault.applied(pattern)
    return pattern


def layer_of(parameter: str) -> int | None:
    return next((int(part) for part in parameter.split(".") if part.isdecimal()), None)


def module_of(parameter: str) -> str:
    inside = f".{parameter}".split(f".{layer_of(parameter)}.", 1)[-1]
    return inside.removeprefix(".").removesuffix(".weight")
