"""Finds the first value of a pass that is no longer finite."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from agentfault.engine.architectures import decoder_blocks, linears, norms


@dataclass
class NonFinite(Exception):
    """Where a value overflowed. It is raised to end the pass there."""

    layer: int
    place: str
    position: int


def first_overflow(
    source: nn.Module, blocks: Sequence[nn.Module], read: Callable[[], NonFinite | None]
) -> NonFinite | None:
    """Watch `blocks`, the engine's copies of those of `source`, while `read` runs tokens through them in order.

    A norm squares its input, so it overflows on a finite one, and then gives zeros.
    """
    seen: Counter[int] = Counter()
    rows = 0

    def look(layer: int, place: str, values: Any) -> None:
        values = values[0] if isinstance(values, tuple) else values
        if not values.isfinite().all():
            by_position = values.movedim(values.shape.index(rows), 0) if rows in values.shape[:-1] else values
            bad = ~by_position.reshape(rows, -1).isfinite().all(dim=1)
            raise NonFinite(layer, place, seen[layer] - rows + int(bad.nonzero()[0]))

    def enter(layer: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal rows
        rows = inputs[0].shape[1]
        seen[layer] += rows
        look(layer, "input", inputs)

    def before_norm(layer: int, name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        look(layer, name.rpartition(".")[0] or "residual stream", inputs)
        look(layer, name, inputs[0].float().square().sum(dim=-1, keepdim=True))

    def before_product(layer: int, name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        look(layer, name.rpartition(".")[0], inputs)

    def after(layer: int, name: str, _: nn.Module, inputs: object, outputs: object) -> None:
        look(layer, name, outputs)

    with ExitStack() as hooks:
        for layer, (own, block) in enumerate(zip(decoder_blocks(source), blocks, strict=True)):
            hooks.enter_context(block.register_forward_pre_hook(partial(enter, layer)))
            hooks.enter_context(block.register_forward_hook(partial(after, layer, "output")))
            for names, before in ((norms(own), before_norm), (linears(own), before_product)):
                for name in (name for name in names if "experts." not in name):
                    part = block.get_submodule(name)
                    hooks.enter_context(part.register_forward_pre_hook(partial(before, layer, name)))
                    hooks.enter_context(part.register_forward_hook(partial(after, layer, name)))
        try:
            return read()
        except NonFinite as found:
            return found.with_traceback(None)
