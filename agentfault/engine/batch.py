"""One forward pass over the new tokens of several replies, each with its own cache, faults and first layer.

The tokens go through the model's own code as one long row. Blocks, linear layers, norms and attention are wrapped so
that each span of that row gets what belongs to it.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from agentfault.engine.architectures import norms
from agentfault.engine.attention import attend, quarantine
from agentfault.engine.kernels import by_rows
from agentfault.engine.patches import Split
from agentfault.engine.taps import Gauge, Places, Rows, Tap
from agentfault.engine.weights import Product
from agentfault.engine.workspace import Workspace


@dataclass
class Span:
    """Consecutive tokens of one reply. Logits are wanted for the last `n_logits`.

    With `outputs`, each block that runs leaves its output there.
    """

    tokens: list[int]
    start: int
    workspace: Workspace
    tap: Tap
    n_logits: int = 0
    split: Split = Split((), {})  # noqa: RUF009
    outputs: dict[int, list[Tensor]] | None = None

    @property
    def first_layer(self) -> int:
        return self.workspace.first_layer if self.start < self.workspace.shared else 0

    @property
    def n_needed(self) -> int:
        """For how many of the last tokens anything reads the last block's output."""
        return self.n_logits if self.outputs is None else len(self.tokens)


class Batch:
    """Runs passes of `module`, which it rewires. One thread uses it, so the wrappers read the pass from here."""

    def __init__(
        self,
        module: Any,
        blocks: nn.ModuleList,
        attention_counts: tuple[int, ...],
        norm_counts: tuple[int, ...],
        places: Places,
    ) -> None:
        self.module = module
        self.attention_counts = attention_counts
        self.last_layer = len(blocks) - 1
        self.running: list[tuple[Span, slice]] = []
        self.waiting: list[tuple[Span, slice]] = []
        self.layer = 0
        self.needed: Tensor | None = None
        self.gauge = Gauge()
        place_of = {module.get_submodule(name): place for place, name in enumerate(places.names)}
        module.config._attn_implementation = "agentfault"
        for name, norm in norms(module).items():
            module.set_submodule(name, TiledNorm(norm, norm_counts))
        for layer, block in enumerate(blocks):
            for name, part in list(block.named_modules()):
                if isinstance(part, Product):
                    block.set_submodule(name, _PatchedProduct(part, place_of[part], self))
                elif name.rpartition(".")[2] in ("act", "act_fn", "activation"):
                    block.set_submodule(name, _AlignedActivation(part))
            blocks[layer] = _Block(block, layer, place_of[block], self)

    def run(self, spans: list[Span]) -> list[Tensor]:
        """The wanted logits of each span."""
        order = sorted(spans, key=lambda span: span.first_layer)
        ends = accumulate(len(span.tokens) for span in order)
        placed = [(span, slice(end - len(span.tokens), end)) for span, end in zip(order, ends, strict=True)]
        self.running, self.waiting, self.needed = [], list(placed), None
        self.gauge = Gauge([Rows(span.tap, span.start, rows, span.first_layer) for span, rows in placed])
        try:
            logits = self.module(
                input_ids=self.numbers([[token for span in order for token in span.tokens]]),
                position_ids=self.numbers([[span.start + at for span in order for at in range(len(span.tokens))]]),
                logits_to_keep=self.numbers([row for s, rows in placed for row in _last(rows, s.n_logits)]),
                use_cache=False,
                agentfault_batch=self,
            ).logits[0]
            self.gauge.close()
        finally:
            self.running, self.waiting, self.gauge = [], [], Gauge()
        by_span = dict(zip(map(id, order), logits.split([span.n_logits for span in order]), strict=True))
        return [by_span[id(span)] for span in spans]

    def numbers(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.module.device)


def _last(rows: slice, n: int) -> range:
    return range(rows.stop - n, rows.stop)


class _Block(nn.Module):
    """Runs a decoder block on the spans that have reached their first layer. They come first in the row."""

    def __init__(self, block: nn.Module, layer: int, place: int, batch: Batch) -> None:
        super().__init__()
        self.block, self.layer, self.place, self.batch = block, layer, place, batch

    def forward(self, hidden: Tensor, *args: Any, **keywords: Any) -> Tensor:
        batch, layer = self.batch, self.layer
        n = batch.running[-1][1].stop if batch.running else 0
        parts = [hidden[:, :n]]
        while batch.waiting and batch.waiting[0][0].first_layer == layer:
            span, rows = batch.waiting.pop(0)
            batch.running.append((span, rows))
            end = span.start + len(span.tokens)
            parts.append(span.workspace.clean_inputs(layer, span.start, end) if layer else hidden[:, rows])
        if not batch.running:
            return hidden
        hidden = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        for span, rows in batch.running:
            if span.workspace.keeps_inputs and layer:
                span.workspace.note_inputs(layer, span.start, hidden[:, rows])
        if keywords.get("position_embeddings") is not None:
            keywords["position_embeddings"] = tuple(x[:, : hidden.shape[1]] for x in keywords["position_embeddings"])
        batch.layer = layer
        hidden = self.block(hidden, *args, **keywords)
        for span, rows in batch.running:
            span.tap.flip_output(layer, span.start, hidden[0, rows])
            if span.outputs is not None:
                span.outputs.setdefault(layer, []).append(hidden[0, rows])
        batch.gauge.visit(self.place, hidden[0])
        return hidden


class _PatchedProduct(nn.Module):
    """A linear layer with clean weights for all rows, and then each span's faulted features for its own rows."""

    def __init__(self, product: Product, place: int, batch: Batch) -> None:
        super().__init__()
        self.product, self.place, self.batch = product, place, batch

    def forward(self, inputs: Tensor) -> Tensor:
        product, needed = self.product, self.batch.needed
        if needed is None:
            out = product(inputs)
        else:
            some = product(inputs[:, needed])
            out = some.new_zeros((*inputs.shape[:2], some.shape[2])).index_copy_(1, needed, some)
        for span, rows in self.batch.running:
            for features, prepared in span.split.patches.get(product, []):
                out[0, rows, features] = product.multiply(inputs[0, rows], prepared, features)
        self.batch.gauge.visit(self.place, out[0])
        return out


class TiledNorm(nn.Module):
    """Gives a norm only row counts from `counts`, since a device may sum a row in an order that depends on them."""

    def __init__(self, norm: nn.Module, counts: tuple[int, ...]) -> None:
        super().__init__()
        self.norm, self.counts = norm, counts

    def forward(self, inputs: Tensor) -> Tensor:
        return by_rows(self.norm, inputs.flatten(0, -2), self.counts).view(inputs.shape)


class _AlignedActivation(nn.Module):
    """Pads an activation's input so that each thread gets whole vectors.

    Torch computes the elements left over after the last vector with other code, which rounds differently.
    """

    VECTOR, GRAIN = 64, 32768

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, inputs: Tensor) -> Tensor:
        n = inputs.numel()
        padding = -n % (self.VECTOR * min(torch.get_num_threads(), math.ceil(n / self.GRAIN)))
        if not padding and not inputs.shape[-1] % self.VECTOR:
            return self.activation(inputs)
        return self.activation(functional.pad(inputs.flatten(), (0, padding)))[:n].view(inputs.shape)


def _attention(
    module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, mask: None, *, scaling: float, **keywords: Any
) -> tuple[Tensor, None]:
    batch: Batch = keywords["agentfault_batch"]
    last = batch.layer == batch.last_layer
    out = (torch.zeros_like if last else torch.empty_like)(queries[0].transpose(0, 1))
    keys, values = quarantine(keys[0], values[0])
    for span, rows in batch.running:
        all_keys = span.workspace.write(("keys", batch.layer), span.start, keys[:, rows])
        all_values = span.workspace.write(("values", batch.layer), span.start, values[:, rows])
        if batch.layer in span.split.scored:
            span.workspace.write(("queries", batch.layer), span.start, queries[0, :, rows])
        span.tap.flip_cache(batch.layer, span.start, all_keys, all_values)
        if n := span.n_needed if last else len(span.tokens):
            asked, start = slice(rows.stop - n, rows.stop), span.start + len(span.tokens) - n
            attended = attend(queries[0, :, asked], all_keys, all_values, start, batch.attention_counts, scaling)
            out[asked] = attended.transpose(0, 1)
    if last:  # Past its keys and values, the last block matters only where its output is read.
        batch.needed = batch.numbers([row for span, rows in batch.running for row in _last(rows, span.n_needed)])
    return out[None], None


AttentionInterface.register("agentfault", _attention)
