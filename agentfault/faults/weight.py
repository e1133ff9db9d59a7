"""What faults in weights have in common: a lifetime, and `WeightFault`, the base of those in one weight."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, ClassVar, TypeGuard, TypeVar

from agentfault.bits import FORMATS, Format, get_format, mask
from agentfault.errors import checks_keywords, whole_number
from agentfault.faults.base import Fault, Moment, agent_name
from agentfault.faults.filters import listed

Key = TypeVar("Key")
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


class Timed(Fault, ABC):
    """A fault in the weights that is in force from `start`, and gone from `stop`, for each agent that it reaches."""

    site = "weight"

    start: Moment | None
    stop: Moment | None

    def active(self, turn: int, token: int) -> bool:
        """Whether it is in force while this token of this turn's reply is computed."""
        return (self.start or (0, 0)) <= (turn, token) and (self.stop is None or (turn, token) < self.stop)

    @property
    def lasting(self) -> bool:
        return self.start is None and self.stop is None

    @abstractmethod
    def flips(self, model: Any) -> "list[WeightFault]":
        """The faults in single weights that this one stands for in `model`."""


@dataclass(frozen=True, init=False, repr=False)
class WeightFault(Timed):
    """A fault in some bits of one weight. A kind of your own is a subclass with the method `applied`.

    For arguments of its own, make it a `@dataclass(frozen=True)` with those fields. `inject()`, `run_agent()` and
    `trace()` take it, and it fires if it changes the weight. Campaigns refuse it: a study must open without your code.

    Args:
        parameter: A name from `named_parameters()`. A tied tensor answers to each of its names.
        index: The element, as one number for each axis.
        bits: The distinct bits that it may change. Bit 0 is the least significant bit of the stored value.
        format: Such as "bfloat16". A model that is stored in another refuses the fault.
        scale: In a quantised matrix, hit the float32 scale that the weight uses, in place of its code.
        start: The turn, or (turn, token), at which it begins, from 0. Token 0 comes with the reading of the prompt.
        stop: The first such moment at which it is gone. The cache keeps what was computed under it. A model without
            shortcuts refuses `start` and `stop`.
        agent: The one member of a team that it reaches.

    Example:
        ```python
        class Cleared(af.WeightFault):
            def applied(self, pattern):
                return pattern & ~self.mask

        af.inject(model, Cleared("model.layers.1.self_attn.q_proj.weight", (12, 7), bits=range(7)))
        ```
    """

    always_fires: ClassVar[bool] = False
    """Whether it counts as fired without a look at the weight."""

    parameter: str
    index: tuple[int, ...]
    bits: tuple[int, ...]
    _: KW_ONLY
    format: str | None = None
    scale: bool = False
    start: Moment | None = None
    stop: Moment | None = None
    agent: str | None = None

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
        vars(self).update(parameter=parameter, index=index, bits=bits, format=format, scale=scale)
        vars(self).update(start=start, stop=stop, agent=agent)
        self.__post_init__()

    def __post_init__(self) -> None:
        if not isinstance(self.parameter, str):
            raise TypeError(f"parameter must be a name from named_parameters(), not a {type(self.parameter).__name__}.")
        if not isinstance(self.scale, bool):
            raise TypeError(f"scale must be True or False, not {self.scale!r:.200}.")
        form = None if self.format is None else get_format(self.format)
        vars(self).update(bits=distinct_bits(self.bits, None if self.scale else form), format=form and form.name)
        vars(self).update(index=whole_numbers("An index", self.index), agent=agent_name(self.agent))
        vars(self).update(lifetime(self.start, self.stop))

    @abstractmethod
    def applied(self, pattern: int) -> int:
        """The stored number under this fault. It may differ only in `bits`, and depend only on the fault and `pattern`.

        Args:
            pattern: The stored number's bits, as a whole number from 0.
        """

    @property
    def mask(self) -> int:
        """The whole number in which just `bits` are set."""
        return mask(self.bits)

    @property
    def precedence(self) -> int:
        """Faults in the same number act from the lowest precedence up, and among equals in the order given."""
        return 0

    @property
    def layer(self) -> int | None:
        """The first number in the parameter's name, which is its block's."""
        return layer_of(self.parameter)

    @property
    def module(self) -> str:
        """The parameter's place in its block, such as "self_attn.q_proj"."""
        return module_of(self.parameter)

    def flips(self, model: Any) -> "list[WeightFault]":
        return [self]

    def __repr__(self) -> str:
        keywords = "".join(f", {name}={value!r}" for name, value in list(self.arguments().items())[2:])
        return f"{type(self).__name__}({self.parameter!r}, {self.index}{keywords})"


def under(pattern: int, faults: Iterable[WeightFault]) -> int:
    """A stored number's bits under `faults`."""
    for fault in sorted(faults, key=lambda fault: fault.precedence):
        new = fault.applied(pattern)
        if not isinstance(new, Integral) or (int(new) ^ pattern) & ~fault.mask:
            raise ValueError(
                f"{fault!r:.200} turns the pattern {pattern} into {new!r:.50}. "
                "applied() must return a whole number that differs from it only in the fault's bits."
            )
        pattern = int(new)
    return pattern


def grouped(faults: Iterable[WeightFault], key: Callable[[WeightFault], Key]) -> dict[Key, list[WeightFault]]:
    groups: dict[Key, list[WeightFault]] = {}
    for fault in faults:
        groups.setdefault(key(fault), []).append(fault)
    return groups


def by_parameter(faults: Iterable[WeightFault]) -> dict[str, list[WeightFault]]:
    return grouped(faults, lambda fault: fault.parameter)


def is_shown(fault: Fault) -> TypeGuard[Timed]:
    """Whether `inject()` writes this fault into the module: it is in weights, for every agent and all the time."""
    return isinstance(fault, Timed) and fault.agent is None and fault.lasting


def layer_of(parameter: str) -> int | None:
    return next((int(part) for part in parameter.split(".") if part.isdecimal()), None)


def module_of(parameter: str) -> str:
    inside = f".{parameter}".split(f".{layer_of(parameter)}.", 1)[-1]
    return inside.removeprefix(".").removesuffix(".weight")
