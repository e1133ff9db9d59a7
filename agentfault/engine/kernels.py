"""Matrix products, norms and activations in which a row's result does not depend on the other rows.

A library picks its algorithm, and so its order of summation, by the shape of a product. So rows are padded to one of
a few counts, and the probe checks at load that all of those counts agree on this machine.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

ROW_COUNTS = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 112, 128, *range(160, 513, 32))
_VECTOR, _GRAIN = 64, 32768


def by_rows(product: Callable[[Tensor], Tensor], rows: Tensor, counts: tuple[int, ...]) -> Tensor:
    """Apply `product` to the rows (the last axis but one), only ever with a number of rows from `counts`."""
    n = rows.shape[-2]
    if n > counts[-1]:
        return torch.cat([by_rows(product, part, counts) for part in rows.split(counts[-1], dim=-2)], dim=-2)
    padding = counts[bisect.bisect_left(counts, n)] - n
    if not padding:
        return product(rows.contiguous())
    return product(functional.pad(rows, (0, 0, 0, padding)))[..., :n, :]


@dataclass(frozen=True)
class Kernel:
    """A way to multiply by a weight matrix: in which format, with which row counts, and whether through oneDNN."""

    dtype: torch.dtype
    counts: tuple[int, ...]
    onednn: bool = False

    def prepare(self, weight: Tensor) -> Tensor:
        """A matrix of shape [out, in], in the form that `multiply` takes."""
        weight = weight.to(self.dtype)
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64) if self.onednn else weight

    def multiply(self, rows: Tensor, prepared: Tensor) -> Tensor:
        def product(padded: Tensor) -> Tensor:
            if self.onednn:
                return torch.ops.mkldnn._linear_pointwise(padded, prepared, None, "none", [], "")
            return functional.linear(padded, prepared)

        return by_rows(product, rows.to(self.dtype), self.counts)

    def __str__(self) -> str:
        rows = f"tiles of {self.counts[0]} rows" if len(self.counts) == 1 else f"from {self.counts[0]} rows"
        return f"{'oneDNN' if self.onednn else 'torch'} {str(self.dtype).removeprefix('torch.')}, {rows}"


def has_bf16_instructions() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def candidate_kernels(device: torch.device, dtype: torch.dtype) -> list[Kernel]:
    """The kernels to try, fastest first. A CPU multiplies in float32 unless it has instructions for `dtype`."""
    if device.type != "cpu":
        return [Kernel(dtype, counts) for counts in ((16, 128, 512), (128, 512), (128,))]
    formats = [dtype, torch.float32] if dtype == torch.bfloat16 and has_bf16_instructions() else [torch.float32]
    own = [Kernel(torch.float32, counts) for counts in (ROW_COUNTS, ROW_COUNTS[5:], (16,))]
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return own
    return [*(Kernel(form, counts, onednn=True) for form in formats for counts in (ROW_COUNTS, (32,))), own[-1]]


class TiledNorm(nn.Module):
    """Gives a norm only row counts from `counts`, since a device may sum a row in an order that depends on them."""

    def __init__(self, norm: nn.Module, counts: tuple[int, ...]) -> None:
        super().__init__()
        self.norm, self.counts = norm, counts

    def forward(self, inputs: Tensor) -> Tensor:
        return by_rows(self.norm, inputs.flatten(0, -2), self.counts).view(inputs.shape)


def aligned(activation: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Apply `activation` to an input that is padded so that each thread gets whole vectors.

    Torch computes the elements left over after the last vector with other code, which rounds differently.
    """
    n = inputs.numel()
    padding = -n % (_VECTOR * min(torch.get_num_threads(), math.ceil(n / _GRAIN)))
    if not padding and not inputs.shape[-1] % _VECTOR:
        return activation(inputs)
    return activation(functional.pad(inputs.flatten(), (0, padding)))[:n].view(inputs.shape)


class AlignedActivation(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, inputs: Tensor) -> Tensor:
        return aligned(self.activation, inputs)


class AlignedGates(TorchFunctionMode):
    """Aligns the gates that a model's code calls as functions, where no module can be wrapped."""

    GATES = frozenset({torch.sigmoid, Tensor.sigmoid, functional.silu, functional.softplus})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return aligned(func, *args) if func in self.GATES else func(*args, **kwargs or {})
