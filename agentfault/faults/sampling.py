"""Draws random bit flips."""

import bisect
import itertools
import math
from typing import Any

from torch import nn

from agentfault.errors import checks_keywords, whole_number
from agentfault.faults.bitflip import BitFlip
from agentfault.faults.filters import Names, Numbers, chance, listed
from agentfault.faults.resolving import Region, module_in
from agentfault.faults.selection import select

MAX_DRAWS = 1_000_000


class Pool:
    """A set of bit flips, from which each is drawn with the same chance. See `sample_faults`."""

    def __init__(
        self,
        module: nn.Module,
        *,
        n_bits: int = 2,
        layers: Numbers = None,
        modules: Names = None,
        bits: Numbers = None,
        include_bits: Numbers = None,
        scale: bool = False,
    ) -> None:
        self._regions = [Region.of(name, p, scale) for name, p in select(module, layers, modules).items()]
        self.shapes = {region.parameter: region.shape for region in self._regions}
        widths = {region.width for region in self._regions}
        if len(widths) > 1:
            mixed = " and ".join(f"{width}-bit" for width in sorted(widths))
            raise ValueError(f"These parameters mix {mixed} formats. Choose one kind with modules=.")
        (width,) = widths

        def checked(values: Numbers) -> set[int]:
            return {whole_number("A bit", bit, high=width - 1) for bit in listed(values)}

        self.include_bits = tuple(sorted(checked(() if include_bits is None else include_bits)))
        self.bits = tuple(sorted(checked(range(width) if bits is None else bits) | set(self.include_bits)))
        self.n_bits = whole_number("n_bits", n_bits, low=max(1, len(self.include_bits)))
        if self.n_bits > len(self.bits):
            raise ValueError(f"n_bits is {n_bits}, but only bits {self.bits} may flip. Use n_bits={len(self.bits)}.")
        self._starts = [0, *itertools.accumulate(region.size for region in self._regions)]

    @property
    def numbers(self) -> int:
        """How many stored numbers its faults can hit."""
        return self._starts[-1]

    @property
    def size(self) -> int:
        return self.overlap(self)

    def overlap(self, other: "Pool") -> int:
        """How many faults are in both pools."""
        allowed, required = set(self.bits) & set(other.bits), {*self.include_bits, *other.include_bits}
        if self.n_bits != other.n_bits or len(required) > self.n_bits or not required <= allowed:
            return 0
        weights = sum(math.prod(shape) for name, shape in self.shapes.items() if name in other.shapes)
        return weights * math.comb(len(allowed - required), self.n_bits - len(required))

    def __contains__(self, fault: BitFlip) -> bool:
        fits = len(fault.bits) == self.n_bits and set(self.include_bits) <= set(fault.bits) <= set(self.bits)
        return fits and fault.parameter in self.shapes

    def draw(self, *key: int | str) -> BitFlip:
        """The fault for a key."""
        left, element = divmod(chance(*key), self.numbers)
        which = bisect.bisect_right(self._starts, element) - 1
        bits = list(self.include_bits)
        free = [bit for bit in self.bits if bit not in bits]
        while len(bits) < self.n_bits:
            left, at = divmod(left, len(free))
            bits.append(free.pop(at))
        return self._regions[which].flip(element - self._starts[which], bits)


@checks_keywords
def sample_faults(
    model: Any,
    n: int,
    *,
    seed: int = 0,
    n_bits: int = 2,
    layers: Numbers = None,
    modules: Names = None,
    bits: Numbers = None,
    include_bits: Numbers = None,
    scale: bool = False,
) -> list[BitFlip]:
    """Draw `n` independent `BitFlip`s, each in one weight.

    Every element of the decoder layers' matrices is equally likely, experts and routers included; in a module that is
    no transformers model, every element of every parameter. A tied tensor counts once. A filter that matches nothing
    raises, and so does a pool with offloaded or packed weights.

    Args:
        model: From `load_model()`, or any torch module.
        n: At most 1,000,000. A longer list starts with the shorter one.
        seed: The same seed gives the same faults on any machine and library version.
        n_bits: How many distinct bits each fault flips.
        layers: Only these layers, by the first number in a parameter's name.
        modules: Only parameters whose dotted name holds one of these, such as "q_proj", "self_attn" or "lm_head".
            Norms, embeddings and biases count here, and "all" is every parameter.
        bits: Only these bits.
        include_bits: Bits that are in every draw. The others come from `bits`.
        scale: Hit the scales of quantised matrices, in place of their codes.

    Example:
        ```python
        af.sample_faults(model, 10, modules=["q_proj", "k_proj"], include_bits=[14])
        ```
    """
    n, seed = whole_number("n", n, high=MAX_DRAWS), whole_number("seed", seed)
    pool = Pool(
        module_in(model),
        n_bits=n_bits,
        layers=layers,
        modules=modules,
        bits=bits,
        include_bits=include_bits,
        scale=scale,
    )
    return [pool.draw(seed, nth) for nth in range(n)]
