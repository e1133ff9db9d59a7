"""Runs any architecture through its own attention and cache: one reply at a time, one token at a time."""

from typing import Any

import torch
from torch import Tensor

from agentfault.engine.architectures import decoder_blocks
from agentfault.engine.weights import Weights
from agentfault.engine.writing import Writing
from agentfault.faults.bitflip import BitFlip
from agentfault.faults.injection import steady_weights


class StockRunner:
    """The runner without shortcuts. A cache lasts for one turn, so a recurrent one never has to rewind."""

    clean_capacity = 0

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._caches: dict[Writing, Any] = {}

    def start(self, writing: Writing) -> bool:
        if self._caches:
            return False
        self._caches[writing] = None
        return True

    def pick(self, active: list[Writing]) -> list[Writing]:
        return active

    def step(self, writings: list[Writing]) -> list[list[int]]:
        (writing,) = writings
        fed = writing.tokens[writing.computed :]
        output = self._forward(fed, writing.request.faults, self._caches[writing])
        self._caches[writing] = output.cache
        return [writing.advance(fed, output.logits[0, -1:])]

    def finish(self, writing: Writing) -> None:
        del self._caches[writing]

    def block_outputs(self, tokens: list[int], faults: tuple[BitFlip, ...]) -> list[Tensor]:
        outputs: list[Tensor] = []
        hooks = [
            block.register_forward_hook(lambda _, __, out: outputs.append((out[0] if type(out) is tuple else out)[0]))
            for block in decoder_blocks(self.weights.module)
        ]
        try:
            self._forward(tokens, faults, None)
        finally:
            for hook in hooks:
                hook.remove()
        return outputs

    def _forward(self, tokens: list[int], faults: tuple[BitFlip, ...], cache: Any) -> Any:
        module: Any = self.weights.module
        device = "cpu" if module.device.type == "meta" else module.device
        with steady_weights():
            self.weights.wear(faults)
            return module(torch.tensor([tokens], device=device), cache=cache, use_cache=True, logits_to_keep=1)
