"""The fault that flips each stored bit of a model with one small chance."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Context, Decimal
from itertools import count
from numbers import Real
from typing import Any

from agentfault.bits import get_format
from agentfault.errors import checks_keywords, whole_number
from agentfault.faults.base import Moment, agent_name
from agentfault.faults.bitflip import Timed, When, lifetime
from agentfault.faults.filters import Names, Numbers, chance, spelt

MAX_FLIPS = 100_000
"""The most flips that a `BitErrors` may have on average."""


@dataclass(frozen=True, init=False, repr=False)
class BitErrors(Timed):
    """Flips each stored bit of the model with the chance `rate`, independently of the others.

        BitErrors(1e-8, seed=3)

    It covers every parameter, with the codes and scales of quantised ones, unless `layers`, `modules` or `bits`
    narrow it. The same seed gives the same flips on any machine. The other keywords are those of `BitFlip`.
    """

    rate: float
    seed: int
    layers: tuple[int, ...]
    modules: tuple[str, ...]
    bits: tuple[int, ...]
    format: str | None
    start: Moment | None
    stop: Moment | None
    agent: str | None

    @checks_keywords
    def __init__(
        self,
        rate: float,
        *,
        seed: int = 0,
        layers: Numbers = (),
        modules: Names = (),
        bits: Numbers = (),
        format: object = None,
        start: When = None,
        stop: When = None,
        agent: str | None = None,
    ) -> None:
        if isinstance(rate, bool) or not isinstance(rate, Real):
            raise TypeError(f"rate must be a number such as 1e-8, not {rate!r:.200}.")
        if not 0 <= rate <= 1:
            raise ValueError(f"rate is each bit's chance to flip, from 0 to 1, such as 1e-8, not {rate!r:.200}.")
        filters = spelt(layers=layers, modules=modules, bits=bits)
        vars(self).update({name: tuple(filters.get(name, ())) for name in ("layers", "modules", "bits")})
        vars(self).update(lifetime(start, stop), rate=float(rate), seed=whole_number("seed", seed))
        vars(self).update(format=None if format is None else get_format(format).name, agent=agent_name(agent))

    def flips(self, model: Any) -> list[Any]:
        """The `BitFlip`s that this fault stands for in `model`."""
        from agentfault.faults.sites import expand, module_in

        return list(expand(module_in(model), [self]))

    def positions(self, size: int) -> Iterator[int]:
        """Which of `size` bits flip. The gaps are geometric, in decimals, whose logarithm is the same everywhere."""
        exact = Context(prec=40)
        intact = exact.ln(exact.subtract(1, Decimal(self.rate)))
        position = -1
        for nth in count() if intact else ():
            uniform = exact.divide(chance("bit errors", self.seed, nth) % 2**128 + 1, 2**128)
            position += 1 + int(exact.divide(exact.ln(uniform), intact))
            if position >= size:
                return
            yield position
