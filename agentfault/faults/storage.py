"""How a parameter is stored, and what faults in the stored bits do to the values that it holds."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from agentfault.bits import FORMATS, Format, WeightChange
from agentfault.faults.weight import WeightFault, grouped, under

Index = tuple[int, ...]
Patterns = dict[Index, int]
"""The bits of some of a tensor's elements, as signed integers."""

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Floats:
    """A floating-point format. The parameter holds it as it is, or widened. `Codes` has the same methods."""

    def __init__(self, name: str) -> None:
        self.form = FORMATS[name]
        self._dtype = getattr(torch, name)

    def number(self, fault: WeightFault) -> object:
        """Equal for faults that hit the same stored number."""
        return fault.index

    def held(self, faults: Sequence[WeightFault], clean: Patterns, dtype: torch.dtype) -> Patterns:
        """The elements that `faults` change, as a parameter of `dtype` holds them. `clean` has their bits before."""
        hit = grouped(faults, lambda fault: fault.index)
        old = as_integers(from_integers([clean[index] for index in hit], dtype).to(self._dtype)).tolist()
        new = [signed_under(pattern, here, self.form) for pattern, here in zip(old, hit.values(), strict=True)]
        held = as_integers(from_integers(new, self._dtype).to(dtype)).tolist()
        return {index: value for index, value, a, b in zip(hit, held, old, new, strict=True) if a != b}

    def change(self, earlier: Sequence[WeightFault], fault: WeightFault, clean: Tensor) -> WeightChange:
        """What `fault` adds to `earlier` faults in the same number. `clean` is the value held at its index."""
        stored = pattern_of(clean.to(self._dtype), self.form)
        old, new = under(stored, earlier), under(stored, [*earlier, fault])
        return WeightChange(fault.parameter, fault.index, self.form.name, old, new)


def signed_under(signed: int, faults: Iterable[WeightFault], form: Format) -> int:
    """`under` for a pattern that is read and written as a signed integer, as torch does."""
    pattern = under(signed % 2**form.width, faults)
    return pattern - (pattern >> form.width - 1 << form.width)


def as_integers(tensor: Tensor) -> Tensor:
    """A view of a tensor's bits. Copying through it keeps even a NaN's payload."""
    return tensor.detach().view(INTEGERS[tensor.element_size()])


def bit_sums(tensor: Tensor) -> list[Tensor]:
    """The sums of a tensor's bits down its columns and along its rows. Changes in up to three numbers always show."""
    bits = as_integers(tensor).reshape(len(tensor) if tensor.ndim else 1, -1)
    return [bits.sum(axis, dtype=bits.dtype) for axis in (0, 1)]


def from_integers(patterns: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.tensor(patterns, dtype=INTEGERS[dtype.itemsize]).view(dtype)


def pattern_of(value: Tensor, form: Format) -> int:
    return int(as_integers(value)) % 2**form.width


def read(tensor: Tensor, indices: Sequence[Index]) -> Patterns:
    if not indices:
        return {}
    return dict(zip(indices, torch.atleast_1d(as_integers(tensor.data))[_axes(indices)].tolist(), strict=True))


def write(tensor: Tensor, patterns: Patterns) -> None:
    if patterns:
        with torch.inference_mode(tensor.is_inference()):
            bits = torch.atleast_1d(as_integers(tensor.data))
            bits[_axes(patterns)] = bits.new_tensor(list(patterns.values()))


def _axes(indices: Iterable[Index]) -> tuple[Tensor, ...]:
    return torch.tensor([index or (0,) for index in indices]).unbind(1)
