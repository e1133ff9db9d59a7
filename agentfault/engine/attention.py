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
        return [(group, most), (16, most), (most,)] if group < 16 < most else [(most,)]
    counts = [count for count in (4, 8, 16, 32, 64, 128, 192, 256, 384) if count < most] + [most]
    return [tuple(counts), tuple(counts[2:]), (16,)]


def quarantine(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Move each non-finite value into its key, as NaN.

    Masking gives a later position the weight 0, and 0 times infinity would carry NaN back to earlier ones. A NaN key
    is masked out cleanly, and still wrecks every position that may see it.
    """
    if values.is_cpu and values.sum(dtype=torch.float32).isfinite():  # Asking would make a GPU wait.
        return keys, values
    bad = ~values.isfinite().all(dim=-1, keepdim=True)
    return keys.masked_fill(bad, math.nan), values.masked_fill(bad, 0)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, start: int, counts: tuple[int, ...], scaling: float
) -> Tensor:
    """Causal attention, in float32, for queries [heads, n, size] at positions from `start`.

    `keys` and `values` are [key heads, at least block_end(start + n), size], and every value is finite.
    """
    parts = []
    position, end = start, start + queries.shape[1]
    while position < end:
        length = block_end(position + 1)
        block = queries[:, position - start : min(length, end) - start]
        parts.append(_attend_block(block, keys[:, :length], values[:, :length], position % BLOCK, counts, scaling))
        position = length
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def _attend_block(
    queries: Tensor, keys: Tensor, values: Tensor, offset: int, counts: tuple[int, ...], scaling: float
) -> Tensor:
    heads, n, size = queries.shape
    scores = by_rows(lambda rows: torch.bmm(rows, keys.mT), queries.float().reshape(len(keys), -1, size), counts)
    scores = _in_range(scores, queries.dtype).mul_(scaling)  # After the product, which must be free to overflow.
    scores[..., -BLOCK:].unflatten(1, (-1, n)).masked_fill_(_future(keys.device)[offset : offset + n], -math.inf)
    return by_rows(lambda rows: torch.bmm(rows.softmax(dim=-1), values), scores, counts).reshape(heads, n, -1)


def _in_range(scores: Tensor, dtype: torch.dtype) -> Tensor:
    """Float32 scores, infinite where `dtype` cannot hold them. Bfloat16 has the range of float32."""
    return scores.half().float() if dtype == torch.float16 else scores


def masked_overflow(queries: Tensor, keys: Tensor, dtype: torch.dtype) -> int | None:
    """A position of a prompt whose query overflows against a later key, if there is one.

    The model's own code reads a prompt in one pass and masks by adding a finite number. So a score of infinity or NaN
    wrecks its row even where it is masked, and from the next block on, every row.
    """
    for head, own in enumerate(queries):
        theirs = keys[head * len(keys) // len(queries)]
        if not torch.dot(*(part.abs().amax(dim=0).cpu().double() for part in (own, theirs))) < torch.finfo(dtype).max:
            for start in range(0, len(own), 8 * BLOCK):
                scores = _in_range(own[start : start + 8 * BLOCK] @ theirs[start:].T, dtype).triu(1)
                if (wrecked := ~(scores < math.inf).all(dim=1)).any():
                    return start + int(wrecked.nonzero()[0])
    return None
