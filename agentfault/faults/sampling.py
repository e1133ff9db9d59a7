"""Draws random bit flips."""

import bisect
import hashlib
import itertools
import json
import math
from collections.abc import Iterable
from typing import Any

from torch import nn

from agentfault.errors import checks_keywords, unknown, whole_number
from agentfault.faults.bitflip import BitFlip, layer_of, module_of
from agentfault.faults.sites import module_in, storage_of

MAX_DRAWS = 1_000_000

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _matches(parameter: str, module: str) -> bool:
    return module == "all" or f".{module}." in f".{parameter}."


def _select(module: nn.Module, layers: Numbers, modules: Names) -> dict[str, nn.Parameter]:
    """The parameters to draw from. A tied tensor counts once, and answers to each of its names."""
    named = dict(module.named_parameters(remove_duplicate=False))
    if modules is not None:
        wanted = _listed(modules)
        for name in wanted:
            if not any(_matches(parameter, name) for parameter in named):
                raise unknown("module", name, sorted({module_of(parameter) for parameter in named}))
        chosen = [parameter for parameter in named if any(_matches(parameter, name) for name in wanted)]
    elif hasattr(module, "get_input_embeddings"):
        chosen = [name for name, parameter in named.items() if layer_of(name) is not None and parameter.ndim >= 2]
    else:
        chosen = list(named)
    if layers is not None:
        last = max((layer_of(name) or 0 for name in named), default=0)
        numbers = {whole_number("A layer", layer, high=last) for layer in _listed(layers)}
        chosen = [name for name in chosen if layer_of(name) in numbers]
    kept = {id(named[name]) for name in chosen if named[name].numel()}
    if not kept:
        raise ValueError(f"No parameter matches layers={layers!r} with modules={modules!r}. Widen one of them.")
    return {name: parameter for name, parameter in module.named_parameters() if id(parameter) in kept}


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
    ) -> None:
        parameters = _select(module, layers, modules)
        self.shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        self._formats = {name: storage_of(name, parameter) for name, parameter in parameters.items()}
        widths = {form.width for form in self._formats.values()}
        if len(widths) > 1:
            raise ValueError("These parameters mix 16-bit and 32-bit formats. Choose one kind with modules=.")
        (width,) = widths

        def checked(values: Numbers) -> set[int]:
            return {whole_number("A bit", bit, high=width - 1) for bit in _listed(values)}

        self.include_bits = tuple(sorted(checked(() if include_bits is None else include_bits)))
        self.bits = tuple(sorted(checked(range(width) if bits is None else bits) | set(self.include_bits)))
        self.n_bits = whole_number("n_bits", n_bits, low=max(1, len(self.include_bits)))
        if self.n_bits > len(self.bits):
            raise ValueError(f"n_bits is {n_bits}, but only bits {self.bits} may flip. Use n_bits={len(self.bits)}.")
        self._ends = list(itertools.accumulate(map(math.prod, self.shapes.values())))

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
        """The fault for a key. It comes from a hash, so that no library's version can change a study's draws."""
        chance = int.from_bytes(hashlib.sha512(json.dumps(key).encode()).digest())
        chance, element = divmod(chance, self._ends[-1])
        which = bisect.bisect_right(self._ends, element)
        name = list(self.shapes)[which]
        element -= self._ends[which - 1] if which else 0
        index: list[int] = []
        for size in reversed(self.shapes[name]):
            element, at = divmod(element, size)
            index.insert(0, at)
        bits = list(self.include_bits)
        free = [bit for bit in self.bits if bit not in bits]
        while len(bits) < self.n_bits:
            chance, at = divmod(chance, len(free))
            bits.append(free.pop(at))
        return BitFlip(name, index, bits, format=self._formats[name].name)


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
) -> list[BitFlip]:
    """Draw `n` faults, each `n_bits` distinct bits of one weight. A longer list starts with the shorter one.

        sample_faults(model, 100, seed=0)
        sample_faults(model, 10, modules=["q_proj", "k_proj"], include_bits=[14])

    Every element of the decoder blocks' matrices is as likely as any other; in a module that is no transformers
    model, every element of every parameter. `layers`, `modules` and `bits` narrow the pool, and `include_bits`
    are in every draw. `modules` takes parts of parameter names, norms and embeddings too, or "all".
    """
    n, seed = whole_number("n", n, high=MAX_DRAWS), whole_number("seed", seed)
    pool = Pool(module_in(model), n_bits=n_bits, layers=layers, modules=modules, bits=bits, include_bits=include_bits)
    return [pool.draw(seed, nth) for nth in range(n)]
