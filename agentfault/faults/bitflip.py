"""The faults that flip bits of one weight, or hold them."""

from collections.abc import Iterable
from dataclasses import dataclass

from agentfault.errors import checks_keywords, whole_number
from agentfault.faults.weight import WeightFault, When


@dataclass(frozen=True, init=False, repr=False)
class BitFlip(WeightFault):
    """Flips `bits` of the element at `index` of a parameter. The arguments are those of `WeightFault`.

    Like every fault it is frozen and hashable, and its repr can be pasted back in.

    Example:
        ```python
        af.inject(model, af.BitFlip("model.layers.1.self_attn.q_proj.weight", (12, 7), bits=(2, 14)))
        ```
    """

    always_fires = True

    def applied(self, pattern: int) -> int:
        return pattern ^ self.mask


@dataclass(frozen=True, init=False, repr=False)
class StuckAt(WeightFault):
    """Holds `bits` of one weight at `value`, 0 or 1. The other arguments are those of `WeightFault`.

    It fires only if one of them had the other value. A stuck bit beats a flip, and stuck at 1 beats stuck at 0.

    Example:
        ```python
        af.StuckAt("model.layers.1.self_attn.q_proj.weight", (12, 7), bits=14, value=1)
        ```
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
        super().__init__(parameter, index, bits, format=format, scale=scale, start=start, stop=stop, agent=agent)
        vars(self).update(value=whole_number("value", value, high=1))

    def applied(self, pattern: int) -> int:
        return pattern | self.mask if self.value else pattern & ~self.mask

    @property
    def precedence(self) -> int:
        return 1 + self.value
