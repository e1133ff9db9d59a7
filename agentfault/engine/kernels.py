"""Matrix products in which a row's result does not depend on the other rows.

A library picks its algorithm, and so its order of summation, by the shape of a product. So rows are padded to one of
a few counts, and the probe checks at load that all of those counts agree on this machine.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

ROW_COUNTS = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 112, 128, *range(160, 513, 32))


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
        return [Kernel(dtype, (128,))]
    formats = [dtype, torch.float32] if dtype == torch.bfloat16 and has_bf16_instructions() else [torch.float32]
    tiled = Kernel(torch.float32, (16,))
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return [tiled]
    return [*(Kernel(form, counts, onednn=True) for form in formats for counts in (ROW_COUNTS, (32,))), tiled]
