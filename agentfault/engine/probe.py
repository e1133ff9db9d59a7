"""Finds, on this machine, kernels with which every path gives the same numbers, and builds the runner from them."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from agentfault.engine.architectures import (
    context_length,
    decoder_blocks,
    experts,
    linears,
    norms,
    on_one_device,
    recurrent_layers,
    routers,
    why_no_shortcuts,
)
from agentfault.engine.attention import BLOCK, attend, candidate_counts
from agentfault.engine.experts import ROUTER_ROWS, TiledRouter
from agentfault.engine.history import Timeline
from agentfault.engine.identity import hooks
from agentfault.engine.kernels import Kernel, TiledNorm, candidate_kernels
from agentfault.engine.patches import patch_slices
from agentfault.engine.shortcuts import SHORTCUTS, ShortcutRunner
from agentfault.engine.spans import Span
from agentfault.engine.stock import StockRunner
from agentfault.engine.taps import Tap
from agentfault.engine.weights import Weights, kernel_for, matrix_of
from agentfault.engine.workspace import Workspace
from agentfault.faults.shapes import attention_shape
from agentfault.faults.showing import steady_weights, values_under
from agentfault.faults.storage import as_integers

PATCH_WIDTH = 64
NORM_ROWS = 16
"""Below this many rows, CUDA sums a row in an order that depends on their number."""
PROBE_TOKENS = 24
ATTENTION_BLOCKS = (0, 1, 4, 11, 30, 63)


@dataclass(frozen=True)
class Setup:
    """A runner, and what the numerics say about it."""

    runner: ShortcutRunner | StockRunner
    kernels: str
    probe: str
    shortcuts: tuple[str, ...] = ()
    why_none: str = ""


def set_up(module: Any, memory: int) -> Setup:
    """The runner with shortcuts if they are exact for this model on this machine, and the stock one if not."""
    why_none = why_no_shortcuts(module)
    length = BLOCK + 2 if not why_none and recurrent_layers(module) else PROBE_TOKENS  # A draft then spans two chunks.
    tokens = [(17 + 31 * at) % module.config.get_text_config().vocab_size for at in range(length)]
    tokens = tokens[: context_length(module)]
    if not why_none:
        why_none = "this device failed the probe"
        try:
            if setup := _with_shortcuts(module, tokens, memory):
                return setup
        except (RuntimeError, TypeError) as error:  # As when it lacks an operator or a format.
            why_none += f" ({type(error).__name__}: {str(error).partition(chr(10))[0]:.100})"
    # Even without shortcuts, a CPU gains from multiplying in a format that it has instructions for.
    kernel = None
    own_products = getattr(module, "is_quantized", False) or hooks(module)
    if on_one_device(module) and module.device.type == "cpu" and not own_products:
        kernel = next(filter(_runs, candidate_kernels(module.device, module.dtype)))
    runner = StockRunner(Weights(module, kernel))
    outputs = runner.block_outputs(tokens, Timeline())
    return Setup(runner, f"{kernel or 'stock products'}; eager attention", _digest(outputs), why_none=why_none)


def _with_shortcuts(module: Any, tokens: list[int], memory: int) -> Setup | None:
    shape, device = attention_shape(module), module.device
    seen: list[Tensor] = []
    kernels = filter(_runs, candidate_kernels(device, module.dtype))
    kernel = next((kernel for kernel in kernels if _products_agree(module, kernel, _rows_agree, seen)), None)
    options = candidate_counts(device, shape.heads // shape.key_heads)
    devices = dict.fromkeys(next(block.parameters()).device for block in decoder_blocks(module))
    counts = next((c for c in options if all(_attention_agrees(*shape, c, place, seen) for place in devices)), None)
    if not kernel or not counts or not all(_routes_agree(router, seen) for router in [*routers(module).values()][:1]):
        return None
    tiles = [tuple(count for count in kernel.counts if count >= NORM_ROWS), (128,)]
    if not (norm_counts := next((tile for tile in tiles if _norms_agree(module, tile, seen)), None)):
        return None
    patch_width = PATCH_WIDTH if _products_agree(module, kernel, _patches_agree, seen) else None
    runner = ShortcutRunner(Weights(module, kernel), counts, norm_counts, patch_width, memory)
    if not _passes_agree(runner, tokens, seen):
        return None
    attention = f"attention in {'tiles of' if len(counts) == 1 else 'blocks, from'} {counts[0]} rows"
    return Setup(runner, f"{kernel}; {attention}", _digest(seen), SHORTCUTS)


def _random(*shape: int, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(as_integers(first), as_integers(second))


def _digest(tensors: list[Tensor]) -> str:
    return hashlib.sha256(b"".join(as_integers(tensor).cpu().numpy().tobytes() for tensor in tensors)).hexdigest()[:16]


def _runs(kernel: Kernel) -> bool:
    """Some builds of torch have oneDNN's operators and cannot run them."""
    if kernel.onednn:
        try:
            kernel.multiply(torch.ones(2, 64), kernel.prepare(torch.ones(64, 64)))
        except RuntimeError:
            return False
    return True


def _products_agree(
    module: nn.Module, kernel: Kernel, check: Callable[[Kernel, Tensor, Tensor, Tensor], bool], seen: list[Tensor]
) -> bool:
    """Apply `check` to one real matrix of each shape, with the product of a full set of random rows."""
    held: list[Any] = [(part, part.weight) for part in linears(module).values()]
    held += [(part, stack) for part in experts(module).values() for stack in part.parameters()]
    for linear, weight in {(type(part), w.shape, w.device): (part, w) for part, w in held}.values():
        own = kernel_for(module, linear, kernel)
        if own is not kernel and check is _patches_agree:  # The output head is never patched.
            continue
        with steady_weights():
            matrix = matrix_of(linear, values_under(weight))
            matrix = matrix[0] if matrix.ndim == 3 else matrix
            rows = _random(own.counts[-1], matrix.shape[1], device=matrix.device)
            full = own.multiply(rows, own.prepare(matrix))
            if not check(own, matrix, rows, full):
                return False
        seen.append(full[0].clone())
    return True


def _rows_agree(kernel: Kernel, matrix: Tensor, rows: Tensor, full: Tensor) -> bool:
    """Every row count gives a row the same result, at another place among other rows."""
    prepared = kernel.prepare(matrix)
    return all(_same(kernel.multiply(rows[1:n], prepared), full[1:n]) for n in kernel.counts)


def _patches_agree(kernel: Kernel, matrix: Tensor, rows: Tensor, full: Tensor) -> bool:
    """A few output features computed alone equal those of the full product."""
    for part in patch_slices({0, len(matrix) // 2, len(matrix) - 1}, len(matrix), PATCH_WIDTH):
        prepared = kernel.prepare(matrix[part]).clone()
        if not all(_same(kernel.multiply(rows[:n], prepared), full[:n, part]) for n in kernel.counts):
            return False
    return True


def _norms_agree(module: Any, counts: tuple[int, ...], seen: list[Tensor]) -> bool:
    """Every row count gives a row the same norm. It is read in float32, where no rounding hides a difference."""
    for norm in {(type(norm), norm.weight.shape, norm.weight.device): norm for norm in norms(module).values()}.values():
        tiled = TiledNorm(
            copy.deepcopy(norm, {id(p): nn.Parameter(torch.ones_like(p)) for p in norm.parameters()}), counts
        )
        rows = _random(counts[-1], *norm.weight.shape, device=norm.weight.device)  # type: ignore[misc, arg-type]
        full = tiled.float()(rows)
        if not all(_same(tiled(rows[1:n]), full[1:n]) for n in counts):
            return False
        seen.append(full[0])
    return True


def _routes_agree(router: Any, seen: list[Tensor]) -> bool:
    """A token is routed alike at every place of a tile."""
    with steady_weights():
        clean = nn.Parameter(values_under(router.weight).clone())
    tiled = TiledRouter(copy.deepcopy(router, {id(router.weight): clean}))
    rows = _random(2 * ROUTER_ROWS, clean.shape[1], device=clean.device).to(clean.dtype)
    full = tiled(rows)
    seen += full
    return all(all(map(_same, tiled(rows[n:]), (part[n:] for part in full))) for n in range(1, ROUTER_ROWS))


def _attention_agrees(
    heads: int, key_heads: int, size: int, counts: tuple[int, ...], device: torch.device, seen: list[Tensor]
) -> bool:
    """A block of queries gives the same as its parts, near and far into the context."""
    random = partial(_random, device=device)
    queries, attended = random(heads, BLOCK, size), partial(attend, counts=counts, scaling=size**-0.5)
    keys, values = random(2, key_heads, (ATTENTION_BLOCKS[-1] + 1) * BLOCK, size)
    lengths = {1, BLOCK - 1, *(min(max(count * key_heads // heads, 1), BLOCK - 1) for count in counts)}
    for block in ATTENTION_BLOCKS:
        full = attended(queries, keys, values, block * BLOCK)
        for n in lengths:
            if not _same(attended(queries[:, 1 : 1 + n], keys, values, block * BLOCK + 1), full[:, 1 : 1 + n]):
                return False
        seen.append(full)
    return True


def _passes_agree(runner: ShortcutRunner, tokens: list[int], seen: list[Tensor]) -> bool:
    """The whole model gives the same logits in one pass as in a batched pass followed by decoding steps."""

    def run(*spans: Span) -> list[Tensor]:
        with steady_weights():
            runner.weights.wear(())
            return runner.batch.run(list(spans))

    one, other, neighbour = (Workspace(len(tokens), 0, [], []) for _ in range(3))
    tap = Tap(Timeline(), runner.places, 0)
    (whole,) = run(Span(tokens, 0, one, tap, 7))
    _, batched = run(Span(tokens[:-6:-1], 0, neighbour, tap, 1), Span(tokens[:-4], 0, other, tap, 3))
    (drafted,) = run(Span(tokens[-4:-1], len(tokens) - 4, other, tap, 3))
    (decoded,) = run(Span(tokens[-1:], len(tokens) - 1, other, tap, 1))
    seen.append(whole)
    return _same(whole, torch.cat([batched, drafted, decoded]))
