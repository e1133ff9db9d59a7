"""Ranks a pool's bit flips by their first-order effect on the choice between two tokens."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from agentfault.bits import SCALE, get_format, mask
from agentfault.engine.architectures import decoder_blocks, linears, shapes_scores
from agentfault.engine.model import Model
from agentfault.engine.weights import Weights, matrix_of
from agentfault.faults.bitflip import BitFlip
from agentfault.faults.quantised import codes_of
from agentfault.faults.resolving import Region
from agentfault.faults.sampling import Pool
from agentfault.faults.storage import as_integers
from agentfault.faults.weight import layer_of

STEEPEST = 256
"""How many numbers of each matrix are considered."""
KEPT = 2_048


class Gradients:
    """Differentiates a copy of the model that shares its weights, so the user's module and gradients stay as they are.

    Blocks are recomputed on the way back, and each matrix's gradient is dropped as soon as it has been read.
    """

    def __init__(self, model: Model, pool: Pool, scale: bool) -> None:
        self._model = model
        self._regions = [Region.of(name, model.module.get_parameter(name), scale) for name in pool.shapes]
        self._bits = sorted({pool.draw("bits", n).bits for n in range(2_000)})  # All of them, unless there are many.
        self._module: Any = model.engine.call(self._copy)

    def _copy(self) -> nn.Module:
        module = Weights(self._model.module, None).module
        if any(tensor.is_inference() for tensor in chain(module.parameters(), module.buffers())):
            module = copy.deepcopy(module)  # Torch differentiates nothing that was made in inference mode.
        for block in decoder_blocks(module):
            block.forward = partial(_recomputed, block.forward)
        for linear in linears(module).values():
            if linear.weight.is_cpu:
                linear.forward = partial(_in_float32, linear)
        for region in self._regions:
            module.get_parameter(region.parameter).requires_grad_()
        return module

    def logits(self, tokens: Sequence[int], n: int) -> Tensor:
        """The clean logits after each of the last `n` tokens."""
        return self._model.engine.call(partial(self._logits, tokens, n)).cpu()

    def _logits(self, tokens: Sequence[int], n: int) -> Tensor:
        device = "cpu" if self._module.device.type == "meta" else self._module.device
        return self._module(torch.tensor([tokens], device=device), use_cache=False, logits_to_keep=n).logits[0].float()

    def rank(self, tokens: Sequence[int], written: int, wanted: int) -> list[BitFlip]:
        """The flips likeliest to make `wanted` follow `tokens` in place of `written`, one a number, best first."""
        found: list[tuple[float, str, int, int]] = []

        def read(region: Region, step: float, parameter: Tensor) -> None:
            gradient, parameter.grad = parameter.grad, None
            assert gradient is not None
            found.extend(self._candidates(region, gradient.float().cpu(), step))

        @torch.enable_grad()
        def differentiate() -> None:
            logits = self._logits(tokens, 1)[0]
            lead = logits[wanted] - logits[written]
            # The largest steps wreck the model, so the aim is a step that passes the margin with some to spare.
            step = 1 + 2 * max(0.0, -lead.item())
            parameters = ((region, self._module.get_parameter(region.parameter)) for region in self._regions)
            hooks = [p.register_post_accumulate_grad_hook(partial(read, region, step)) for region, p in parameters]
            lead.backward()
            for hook in hooks:
                hook.remove()

        self._model.engine.call(differentiate)
        regions = {region.parameter: region for region in self._regions}
        return [regions[name].flip(element, self._bits[nth]) for _, name, element, nth in sorted(found)[:KEPT]]

    def _candidates(self, region: Region, gradient: Tensor, step: float) -> list[tuple[float, str, int, int]]:
        """A matrix's steepest numbers, each with the bits whose gain is nearest `step`, and a cost to sort by.

        The cost prefers late layers, where first order holds best and a screen is cheapest. It puts off queries and
        keys, whose effect levels off, and it rises within a matrix, so that the first candidates are unalike.
        """
        numbers, slopes = _stored_with_slopes(self._model.module.get_parameter(region.parameter), gradient, region)
        elements = slopes.abs().nan_to_num_(0).topk(min(STEEPEST, len(slopes))).indices
        masks = torch.tensor([0, *map(mask, self._bits)])
        values = _values(region, as_integers(numbers[elements]).long()[:, None] ^ masks)
        gains = (values[:, 1:] - values[:, :1]) * slopes[elements, None]
        misses, nths = (gains / step).log().abs().nan_to_num(1e3, 1e3).min(dim=1)
        misses, order = (misses + torch.arange(len(misses)).log1p() / 8).sort(stable=True)
        layers = len(decoder_blocks(self._module))
        base = 2 * (1 - (layer_of(region.parameter) or 0) / layers) + 1.5 * shapes_scores(region.parameter)
        chosen = enumerate(zip(misses.tolist(), elements[order].tolist(), nths[order].tolist(), strict=True))
        return [(base + miss + math.log1p(n) / 3, region.parameter, at, nth) for n, (miss, at, nth) in chosen]


def _recomputed(forward: Any, *arguments: Any, **keywords: Any) -> Any:
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)


def _in_float32(linear: Any, inputs: Tensor) -> Tensor:
    """Most CPUs are many times slower in 16-bit formats."""
    bias = None if linear.bias is None else linear.bias.float()
    return functional.linear(inputs.float(), matrix_of(linear, linear.weight).float(), bias).to(inputs.dtype)


def _stored_with_slopes(parameter: Tensor, gradient: Tensor, region: Region) -> tuple[Tensor, Tensor]:
    """A region's stored numbers in a row, and the gradient by each. A quantised weight is its code times its scale."""
    if not (stored := codes_of(parameter)):
        return parameter.data.to("cpu", getattr(torch, region.format)).flatten(), gradient.flatten()
    within = stored.axis + 1
    codes, grouped = stored.codes.movedim(-1, within), gradient.unflatten(stored.axis, (-1, stored.group))
    if region.scale:
        return stored.scales.flatten(), (grouped * codes.float()).sum(within).flatten()
    return codes.flatten(), (grouped * stored.scales.unsqueeze(within)).flatten()


def _values(region: Region, patterns: Tensor) -> Tensor:
    """The numbers that these bit patterns stand for."""
    form = SCALE if region.scale else get_format(region.format)
    if form.width <= 8:
        return torch.tensor([form.value(pattern) for pattern in range(2**form.width)])[patterns % 2**form.width]
    return patterns.to(getattr(torch, f"int{form.width}")).view(getattr(torch, form.name)).double()
