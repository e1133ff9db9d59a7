"""Lets replies under different weight faults share a pass, each recomputing its own faulted features."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from agentfault.engine.architectures import decoder_blocks, shapes_scores
from agentfault.engine.weights import Product, Weights
from agentfault.faults.base import Fault, at_site
from agentfault.faults.resolving import expand
from agentfault.faults.showing import steady_weights, values_under
from agentfault.faults.weight import WeightFault, by_parameter

MAX_PATCHED = 128
"""The most faulted weights that are patched. For more, it is cheaper to rebuild their matrices."""

Patches = dict[Product, list[tuple[slice, Tensor]]]
"""For each faulted linear layer, output features to compute again, with their faulted weights."""


class Split(NamedTuple):
    """Faults in the blocks' linear layers become `patches`. The others are `worn`, and need a pass to themselves.

    `scored` has the blocks, but for the last, whose attention scores the faults could make overflow.
    """

    worn: tuple[WeightFault, ...]
    patches: Patches
    scored: frozenset[int | None] = frozenset()


class Patcher:
    """`width` is how many output features are recomputed around a faulted one, or None for all of them."""

    def __init__(self, weights: Weights, width: int | None) -> None:
        blocks = decoder_blocks(weights.module)
        layer_by_id = {id(parameter): at for at, block in enumerate(blocks) for parameter in block.parameters()}
        self._layer_of = {name: layer_by_id.get(id(parameter)) for name, parameter in weights.module.named_parameters()}
        self._weights, self._width, self._last_layer = weights, width, len(blocks) - 1

    def first_layer(self, faults: Iterable[Fault]) -> int:
        """The lowest block whose output can differ from the clean model's, and at most the last."""
        listed = list(faults)
        layers = [fault.layer for fault in at_site(listed, "activation", "cache")]
        layers += [self._layer_of[fault.parameter] or 0 for fault in expand(self._weights.source, listed)]
        return min(layers, default=self._last_layer)

    def split(self, faults: Iterable[Fault], *, patch: bool = True) -> Split:
        weights, flips = self._weights, expand(self._weights.source, faults)
        scored = frozenset(self._layer_of[name] for name in by_parameter(flips) if shapes_scores(name))
        scored -= {self._last_layer}
        if not patch or len(flips) > MAX_PATCHED:
            return Split(flips, {}, scored)
        worn: list[WeightFault] = []
        patches: Patches = {}
        for name, here in by_parameter(flips).items():
            if self._layer_of[name] is None or name not in weights.products:
                worn += here
                continue
            with steady_weights():
                values = values_under(weights.sources[name], here)
                for product in weights.products[name]:
                    parts = patch_slices(product.hit(here), product.features, self._width)
                    patches[product] = [(part, product.prepare(values, part).clone()) for part in parts]
        return Split(tuple(worn), patches, scored)


def patch_slices(features: set[int], n_features: int, width: int | None) -> list[slice]:
    """Equally wide runs of output features that cover `features`."""
    width = min(width or n_features, n_features)
    starts = {min(feature // width * width, n_features - width) for feature in features}
    return [slice(start, start + width) for start in sorted(starts)]
