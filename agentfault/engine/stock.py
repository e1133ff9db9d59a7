"""Runs any architecture through its own eager attention and cache: one reply at a time, one token at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agentfault.engine.architectures import decoder_blocks, watched
from agentfault.engine.history import Timeline
from agentfault.engine.overflow import NonFinite, first_overflow
from agentfault.engine.taps import Gauge, Places, Rows, Tap
from agentfault.engine.weights import Weights
from agentfault.engine.writing import Writing
from agentfault.faults.resolving import expand
from agentfault.faults.showing import steady_weights


class StockRunner:
    """The runner without shortcuts. A cache lasts for one turn, so a recurrent one never has to rewind.

    A prompt is always read in one pass, since stock kernels round differently in two. So its weights cannot change
    part of the way, and nor can its cache.
    """

    clean_capacity = 0

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        weights.module.set_attn_implementation("eager")  # type: ignore[operator]
        self.places = Places(watched(weights.source), skips=False)
        self._blocks = decoder_blocks(weights.module)
        self._caches: dict[Writing, Any] = {}

    def start(self, writing: Writing) -> bool:
        if self._caches:
            return False
        if len({part.weights for part in writing.timeline.stretches}) > 1:
            raise ValueError("Without shortcuts, a change of weights needs the prompt read again: Watch(afresh=True).")
        self._caches[writing] = None
        return True

    def pick(self, active: list[Writing]) -> list[Writing]:
        return active

    def step(self, writings: list[Writing]) -> None:
        (writing,) = writings
        module: Any = self.weights.module
        cache, start = self._caches[writing], writing.computed
        # A model may ask for its cache to be made anew, as Phi does when its position encoding changes.
        if cache is not None:
            asked = module.prepare_inputs_for_generation(torch.tensor([writing.tokens]), cache=cache, use_cache=True)
            if asked.get("cache") is None:
                writing.tap.forget(start)
                cache, start = None, 0
        output = self._forward(writing.tokens[start:], start, writing.timeline, writing.tap, cache)
        self._caches[writing] = output.cache
        writing.advance(writing.tokens[writing.computed :], output.logits[0, -1:])

    def finish(self, writing: Writing) -> None:
        del self._caches[writing]

    def shrink(self) -> bool:
        """One reply at a time, with no cache, leaves nothing to give up."""
        return False

    def block_outputs(self, tokens: list[int], timeline: Timeline) -> list[Tensor]:
        outputs: list[Tensor] = []
        self._forward(tokens, 0, timeline, Tap(timeline, self.places, 0), None, outputs)
        return outputs

    def first_overflow(self, tokens: list[int], n_prompt: int, timeline: Timeline) -> NonFinite | None:
        def read() -> None:
            tap, cache, start = Tap(timeline, self.places, 0), None, 0
            for end in range(n_prompt, len(tokens) + 1):
                cache, start = self._forward(tokens[start:end], start, timeline, tap, cache).cache, end

        return first_overflow(self.weights.source, list(self._blocks), read)

    def _forward(
        self,
        tokens: list[int],
        start: int,
        timeline: Timeline,
        tap: Tap,
        cache: Any,
        outputs: list[Tensor] | None = None,
    ) -> Any:
        module: Any = self.weights.module
        device = "cpu" if module.device.type == "meta" else module.device
        gauge = Gauge([Rows(tap, start, slice(0, len(tokens)))])
        with ExitStack() as hooks, steady_weights():

            def after(part: Any, visit: Callable[[Tensor], None]) -> None:
                def hook(_: Any, __: Any, out: Any) -> None:
                    visit((out[0] if type(out) is tuple else out).view(len(tokens), -1))

                hooks.enter_context(part.register_forward_hook(hook))

            for layer, block in enumerate(self._blocks):
                after(block, partial(tap.flip_output, layer, start))
                if outputs is not None:
                    after(block, outputs.append)
            for place, name in enumerate(self.places.names if tap.measures else ()):
                after(module.get_submodule(name), partial(gauge.visit, place))
            self.weights.wear(expand(self.weights.source, timeline.stretches[0].weights))
            output = module(torch.tensor([tokens], device=device), cache=cache, use_cache=True, logits_to_keep=1)
        gauge.close()
        return output
