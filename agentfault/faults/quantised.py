"""Matrices stored as codes and scales. torchao quantises and dequantises, and the parameter holds the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from agentfault.bits import QUANTISED, SCALE, Format, WeightChange
from agentfault.faults.selection import CODES_ATTRIBUTE, block_matrices
from agentfault.faults.storage import Index, Patterns, as_integers, pattern_of, signed_under
from agentfault.faults.weight import WeightFault, grouped, under

INT4_GROUP = 32
TORCHAO = "0.18"
"""Other releases of torchao choose other codes, or lack these tensors."""


@cache
def _torchao() -> Any:
    try:
        found = version("torchao")
    except PackageNotFoundError:
        found = "none"
    if not found.startswith(f"{TORCHAO}."):
        raise ValueError(
            f"Quantised storage needs torchao {TORCHAO}, and {found} is installed. "
            'Install it with: pip install "agentfault-lab[quantised]"'
        )
    return import_module("torchao.quantization")


@dataclass(frozen=True, eq=False)
class Codes:
    """A quantised matrix, on the CPU. Runs of weights along `axis`, the input's, form groups that share a scale.

    `scales` has the matrix's shape with one entry a group on that axis, and `codes` has a further axis for the group.
    """

    form: Format
    axis: int
    codes: Tensor
    scales: Tensor

    @property
    def group(self) -> int:
        return self.codes.shape[-1]

    def first_weight(self, scale: Index) -> Index:
        """The index of the first weight that uses the scale at this index of `scales`."""
        return self._along(scale, scale[self.axis] * self.group)

    def number(self, fault: WeightFault) -> object:
        return fault.scale, self._scale_of(fault.index) if fault.scale else fault.index

    def held(self, faults: Sequence[WeightFault], clean: Patterns, dtype: torch.dtype) -> Patterns:
        groups = grouped(faults, lambda fault: self._scale_of(fault.index))
        old = as_integers(self._values({at: [] for at in groups}, dtype))
        new = as_integers(self._values(groups, dtype))
        firsts, differs = [self.first_weight(at) for at in groups], old != new
        return {
            self._along(firsts[row], firsts[row][self.axis] + offset): value
            for (row, offset), value in zip(differs.nonzero().tolist(), new[differs].tolist(), strict=True)
        }

    def change(self, earlier: Sequence[WeightFault], fault: WeightFault, clean: Tensor) -> WeightChange:
        at, offset = self._scale_of(fault.index), fault.index[self.axis] % self.group
        form, number = (SCALE, self.scales[at]) if fault.scale else (self.form, self.codes[at][offset])
        stages = (list(earlier), [*earlier, fault])
        old, new = (under(pattern_of(number, form), faults) for faults in stages)
        weights = (pattern_of(self._values({at: faults}, clean.dtype)[0, offset].float(), SCALE) for faults in stages)
        return WeightChange(fault.parameter, fault.index, form.name, old, new, fault.scale * self.group, *weights)

    def _values(self, groups: dict[Index, list[WeightFault]], dtype: torch.dtype) -> Tensor:
        """These groups, one a row, dequantised under their faults."""
        picked = torch.tensor(list(groups)).unbind(1)
        codes, scales = as_integers(self.codes)[picked], as_integers(self.scales)[picked]
        for row, faults in enumerate(groups.values()):
            by_offset = grouped(faults, lambda fault: None if fault.scale else fault.index[self.axis] % self.group)
            for offset, here in by_offset.items():
                form, number = (SCALE, scales[row]) if offset is None else (self.form, codes[row, offset])
                number.fill_(signed_under(int(number), here, form))
        return _dequantised(codes.view(self.codes.dtype), scales.view(self.scales.dtype)).to(dtype)

    def _scale_of(self, index: Index) -> Index:
        return self._along(index, index[self.axis] // self.group)

    def _along(self, index: Index, at: int) -> Index:
        return (*index[: self.axis], at, *index[self.axis + 1 :])


def codes_of(parameter: Tensor) -> Codes | None:
    return getattr(parameter, CODES_ATTRIBUTE, None)


def quantise(module: nn.Module, storage: str, *, hollow: bool = False) -> None:
    """Store the blocks' linear layers and experts in this format. `hollow` gives only its shapes, as a plan needs."""
    form, library = QUANTISED[storage], _torchao()
    for name, parameter in block_matrices(module).items():
        if (axis := _input_axis(module.get_submodule(name.rpartition(".")[0]), parameter)) is None:
            continue
        if parameter.is_meta:
            raise ValueError(f"{name} is offloaded, so it cannot be stored as {storage}. Load it into memory.")
        length = parameter.shape[axis]
        group = INT4_GROUP if storage == "int4" and length % INT4_GROUP == 0 else length
        shape = (*parameter.movedim(axis, -1).shape[:-1], length // group, group)
        if hollow:
            codes, scales = torch.zeros((), dtype=torch.int8).expand(shape), torch.zeros(()).expand(shape[:-1])
        else:
            rows = parameter.data.movedim(axis, -1).cpu().reshape(-1, group).contiguous()
            codes, scales = _quantised(library, rows, form)
            values = _dequantised(codes, scales).view(*shape[:-2], length).movedim(-1, axis)
            parameter.data = values.to(parameter.device, parameter.dtype).contiguous()
        stored = Codes(form, axis, codes.view(shape).movedim(-2, axis), scales.view(shape[:-1]).movedim(-1, axis))
        setattr(parameter, CODES_ATTRIBUTE, stored)


def _input_axis(owner: nn.Module, matrix: Tensor) -> int | None:
    """The axis that a product sums over. None for what torchao leaves alone, such as a convolution or a bare router."""
    if isinstance(owner, Conv1D):
        return 0
    if matrix.ndim == 3 and "Experts" in type(owner).__name__:
        return 1 if getattr(owner, "is_transposed", type(owner).__name__ == "Llama4TextExperts") else 2
    return 1 if isinstance(owner, nn.Linear) else None


def _quantised(library: Any, rows: Tensor, form: Format) -> tuple[Tensor, Tensor]:
    """The codes of each row and its scale, from `quantize_` on an `nn.Linear` that holds these rows."""
    # Left on, set_inductor_config lowers the precision of float32 products in the whole process.
    if form.name == "int8":
        config = library.Int8WeightOnlyConfig(set_inductor_config=False)
    elif form.name == "fp8":
        config = library.Float8WeightOnlyConfig(set_inductor_config=False)
    else:
        codes_as = getattr(torch, form.name)
        config = library.IntxWeightOnlyConfig(codes_as, library.PerGroup(rows.shape[1]), scale_dtype=torch.float32)
    linear: Any = nn.Linear(1, 1, bias=False, device="meta")
    linear.weight = nn.Parameter(rows, requires_grad=False)
    library.quantize_(linear, config)
    codes, scales = linear.weight.qdata, linear.weight.scale.flatten()
    # In fp8 a row of zeros gets the scale 0 and NaN codes, which would wreck the clean model.
    as_integers(codes)[scales == 0] = 0
    return codes, scales


def _dequantised(codes: Tensor, scales: Tensor) -> Tensor:
    return _torchao().dequantize_affine(codes, (1, codes.shape[1]), scales, None, codes.dtype)
