"""The fault that flips each stored bit of a model with one small chance."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from functools import lru_cache
from itertools import accumulate, count
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

from agentfault.bits import get_format
from agentfault.errors import checks_keywords, whole_number
from agentfault.faults.base import Moment, agent_name
from agentfault.faults.filters import Names, Numbers, chance, spelt
from agentfault.faults.weight import Timed, WeightFault, When, lifetime

if TYPE_CHECKING:
    from agentfault.faults.resolving import Region

Exposed = tuple[tuple["Region", tuple[int, ...]], ...]
"""Regions, each with the bits of its numbers that may flip."""

MAX_FLIPS = 100_000
"""The most flips that a `BitErrors` may have on average."""


@dataclass(frozen=True, init=False, repr=False)
class BitErrors(Timed):
    """Flips each stored bit of the model with one small chance, independently of the others.

    It covers every parameter, with embeddings, norms, codes and scales, and fires if any bit flips. A run stores it as
    one fault, with the 12 `changes` that move a weight furthest. The keywords not listed are those of `WeightFault`.

    Args:
        rate: Each bit's chance. One that would flip more than 100,000 bits on average is refused.
        seed: The same seed gives the same flips on any machine.
        layers: Only these layers.
        modules: Only these parts of parameter names, as in `sample_faults`.
        bits: Only these bits of each number.

    Example:
        ```python
        af.BitErrors(1e-9, seed=3).flips(model)
        ```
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

    def resolved(self, module: Any) -> Self:
        from agentfault.faults.resolving import checked_format, storage_in

        self._exposed(module)
        return replace(self, format=checked_format(self.format, "this model", storage_in(module)))

    def flips(self, model: Any) -> list[WeightFault]:
        """The `BitFlip`s that this fault stands for in `model`, which may be any torch module."""
        from agentfault.faults.resolving import module_in

        module = module_in(model)
        return list(_flips(self.resolved(module), self._exposed(module)))

    def _exposed(self, module: Any) -> Exposed:
        from agentfault.faults.resolving import regions

        covered = regions(module, self.layers or None, self.modules or "all")
        widest = max(region.width for region in covered)
        if self.bits and self.bits[-1] >= widest:
            raise ValueError(f"Bit {self.bits[-1]} is outside these parameters, whose highest bit is {widest - 1}.")
        exposed = tuple((r, tuple(bit for bit in self.bits or range(widest) if bit < r.width)) for r in covered)
        size = sum(region.size * len(bits) for region, bits in exposed)
        if self.rate * size > MAX_FLIPS:
            raise ValueError(
                f"A rate of {self.rate:g} flips about {self.rate * size:,.0f} of these {size:,} bits, and the limit is "
                f"{MAX_FLIPS:,}. Use a rate below {MAX_FLIPS / size:.2g}, or narrow it with layers= or modules=."
            )
        return exposed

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


@lru_cache(maxsize=16)
def _flips(fault: BitErrors, exposed: Exposed) -> tuple[WeightFault, ...]:
    starts = [0, *accumulate(region.size * len(bits) for region, bits in exposed)]
    hit: dict[tuple[int, int], list[int]] = {}
    for position in fault.positions(starts[-1]):
        which = bisect.bisect_right(starts, position) - 1
        bits = exposed[which][1]
        element, nth = divmod(position - starts[which], len(bits))
        hit.setdefault((which, element), []).append(bits[nth])
    shared = {"start": fault.start, "stop": fault.stop, "agent": fault.agent}
    return tuple(exposed[which][0].flip(element, bits, **shared) for (which, element), bits in hit.items())
