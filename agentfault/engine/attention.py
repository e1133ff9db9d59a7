"""Attention that gives a position the same numbers whether it is prefilled, decoded or batched.

A query always meets the keys up to the end of its own block of positions, with later ones masked. The shapes that
decide the order of summation then depend on its position alone.
"""

import math
from functools import cache

import torch
from torch import Tensor

from agentfault.engine.kernels import by_rows

BLOCK = 64


def block_end(length: int) -> int:
    return math.ceil(length / BLOCK) * BLOCK


@cache
def _future(device: torch.device) -> Tensor:
    return torch.ones(BLOCK, BLOCK, dtype=torch.bool, device=device).triu(1)


def candidate_counts(device: torch.device, group: int) -> list[tuple[int, ...]]:
    """The row counts to try for attention's products, fastest first. `group` query heads share a key head."""
    most = group * BLOCK
    if device.type != "cpu":
        return [(most,)]
    counts = [count for count in (4, 8, 16, 32, 64, 128, 192, 256, 384) if count < most] + [most]
    return [tuple(counts), tuple(counts[2:]), (16,)]


def quarantine(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Move each non-finite value into its key, as NaN.

    Masking gives a later position the weight 0, and 0 times infinity would carry NaN back to earlier ones. A NaN key
    is masked out cleanly, and still wrecks every position that may see it.
    """
    if values.sum(dtype=torch.float32).isfinite():
        return keys, values
    bad = ~values.isfinite().all(dim=-1, keepdim=True)
    return keys.masked_fill(bad, math.nan), values.masked_fill(bad, 0)


def attend(queries: Tensor, keys: Tensor, values: Tensor, start: int, counts: tuple[int, ...]) -> Tensor:
    """Causal attention for scaled queries [heads, n, size] at positions from `start`.

    `keys` and `values` are [key heads, at least block_end(start + n), size], and every value is finite.
    """
    parts = []
    position, end = start, start + queries.shape[1]
    while position < end:
        length = block_end(position + 1)
        block = queries[:, position - start : min(length, end) - start]
        parts.append(_attend_block(block, keys[:, :length], values[:, :length], position % BLOCK, counts))
        position = length
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def _attend_block(queries: Tensor, keys: Tensor, values: Tensor, offset: int, counts: tuple[int, ...]) -> Tensor:
    heads, n, size = queries.shape
    scores = by_rows(lambda rows: torch.bmm(rows, keys.mT), queries.reshape(len(keys), -1, size), counts)
    scores[..., -BLOCK:].unflatten(1, (-1, n)).masked_fill_(_future(keys.device)[offset : offset + n], -math.inf)
    return by_rows(lambda rows: torch.bmm(rows, values), scores.softmax(dim=-1), counts).reshape(heads, n, -1)
