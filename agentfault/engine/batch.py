"""One forward pass over the new tokens of several replies, each with its own cache, faults and first layer.

The tokens go through the model's own code as one long row. Blocks, linear layers, norms and attention are wrapped so
that each span of that row gets what belongs to it.
"""

from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from agentfault.engine.architectures import decoder_blocks, experts, norms, recurrent_layers, routers
from agentfault.engine.attention import attend, quarantine
from agentfault.engine.deltanet import DeltaNet
from agentfault.engine.experts import Experts, TiledRouter
from agentfault.engine.kernels import AlignedActivation, AlignedGates, TiledNorm
from agentfault.engine.spans import Pass, Span
from agentfault.engine.taps import Gauge, Places, Rows
from agentfault.engine.weights import Product, Weights


class Batch:
    """Runs passes of the module of `weights`, which it rewires. One thread uses it."""

    def __init__(
        self, weights: Weights, attention_counts: tuple[int, ...], norm_counts: tuple[int, ...], places: Places
    ) -> None:
        module: Any = weights.module
        blocks, recurrent = decoder_blocks(module), recurrent_layers(module)
        self.module, self.attention_counts, self.last_layer = module, attention_counts, len(blocks) - 1
        self.now = now = Pass()
        self._gates = AlignedGates if recurrent else nullcontext
        place_of = {module.get_submodule(name): place for place, name in enumerate(places.names)}
        module.config._attn_implementation = "agentfault"
        for name, norm in norms(module).items():
            module.set_submodule(name, TiledNorm(norm, norm_counts))
        for name, router in routers(module).items():
            module.set_submodule(name, TiledRouter(router))
        for name, stacked in experts(module).items():
            gate_up, down = (weights.unstack(f"{name}.{part}") for part in ("gate_up_proj", "down_proj"))
            module.set_submodule(name, Experts(AlignedActivation(stacked.act_fn), gate_up, down, now))
        for layer, block in enumerate(blocks):
            for name, part in list(block.named_modules()):
                if isinstance(part, Product):
                    block.set_submodule(name, _PatchedProduct(part, place_of[part], now))
                elif name.rpartition(".")[2] in ("act", "act_fn", "activation") and ".experts." not in name:
                    block.set_submodule(name, AlignedActivation(part))
            if layer in recurrent:
                block.linear_attn = DeltaNet(block, layer, now, norm_counts)
            blocks[layer] = _Block(block, layer, place_of[block], now)

    def run(self, spans: list[Span]) -> list[Tensor]:
        """The wanted logits of each span."""
        order, now, device = sorted(spans, key=lambda span: span.first_layer), self.now, self.module.device
        ends = accumulate(len(span.tokens) for span in order)
        placed = [(span, slice(end - len(span.tokens), end)) for span, end in zip(order, ends, strict=True)]
        now.running, now.waiting, now.needed = [], list(placed), None
        now.gauge = Gauge([Rows(span.tap, span.start, rows, span.first_layer) for span, rows in placed])
        try:
            with self._gates():
                logits = self.module(
                    input_ids=_numbers([[token for span in order for token in span.tokens]], device),
                    position_ids=_numbers([[s.start + at for s in order for at in range(len(s.tokens))]], device),
                    logits_to_keep=_numbers([row for s, rows in placed for row in _last(rows, s.n_logits)], "cpu"),
                    use_cache=False,
                    agentfault_batch=self,
                ).logits[0]
            now.gauge.close()
        finally:
            now.running, now.waiting, now.gauge = [], [], Gauge()
        by_span = dict(zip(map(id, order), logits.split([span.n_logits for span in order]), strict=True))
        return [by_span[id(span)] for span in spans]


def _numbers(values: list[Any], device: torch.device | str) -> Tensor:
    return torch.tensor(values, dtype=torch.long, device=device)


def _last(rows: slice, n: int) -> range:
    return range(rows.stop - n, rows.stop)


class _Block(nn.Module):
    """Runs a decoder block on the spans that have reached their first layer. They come first in the row."""

    def __init__(self, block: nn.Module, layer: int, place: int, now: Pass) -> None:
        super().__init__()
        self.block, self.layer, self.place, self.now = block, layer, place, now
        self.device = next(block.parameters()).device

    def forward(self, hidden: Tensor, *args: Any, **keywords: Any) -> Tensor:
        now, layer, hidden = self.now, self.layer, hidden.to(self.device)
        n = now.running[-1][1].stop if now.running else 0
        parts = [hidden[:, :n]]
        while now.waiting and now.waiting[0][0].first_layer == layer:
            span, rows = now.waiting.pop(0)
            now.running.append((span, rows))
            end = span.start + len(span.tokens)
            parts.append(span.workspace.clean_inputs(layer, span.start, end) if layer else hidden[:, rows])
        if not now.running:
            return hidden
        hidden = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        for span, rows in now.running:
            if span.workspace.keeps_inputs:
                span.workspace.note_inputs(layer, span.start, hidden[:, rows])
        if keywords.get("position_embeddings") is not None:
            keywords["position_embeddings"] = tuple(x[:, : hidden.shape[1]] for x in keywords["position_embeddings"])
        now.layer = layer
        hidden = self.block(hidden, *args, **keywords)
        for span, rows in now.running:
            span.tap.flip_output(layer, span.start, hidden[0, rows])
            if span.outputs is not None:
                span.outputs.setdefault(layer, []).append(hidden[0, rows])
        now.gauge.visit(self.place, hidden[0])
        return hidden


class _PatchedProduct(nn.Module):
    """A linear layer with clean weights for all rows, and then each span's faulted features for its own rows."""

    def __init__(self, product: Product, place: int, now: Pass) -> None:
        super().__init__()
        self.product, self.place, self.now = product, place, now

    def forward(self, inputs: Tensor) -> Tensor:
        product, needed, flat = self.product, self.now.needed, inputs.flatten(0, -2)
        if needed is None:
            out = product(flat)
        else:
            some = product(flat[needed])
            out = some.new_zeros((len(flat), some.shape[1])).index_copy_(0, needed, some)
        for span, rows in self.now.running:
            for features, prepared in span.split.patches.get(product, []):
                out[rows, features] = product.multiply(flat[rows], prepared, features)
        self.now.gauge.visit(self.place, out)
        return out.unflatten(0, inputs.shape[:-1])


def _attention(
    module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, mask: None, *, scaling: float, **keywords: Any
) -> tuple[Tensor, None]:
    batch: Batch = keywords["agentfault_batch"]
    now = batch.now
    last = now.layer == batch.last_layer
    out = (torch.zeros_like if last else torch.empty_like)(queries[0].transpose(0, 1))
    keys, values = quarantine(keys[0], values[0])
    for span, rows in now.running:
        all_keys = span.workspace.write(("keys", now.layer), span.start, keys[:, rows])
        all_values = span.workspace.write(("values", now.layer), span.start, values[:, rows])
        if now.layer in span.split.scored:
            span.workspace.write(("queries", now.layer), span.start, queries[0, :, rows])
        span.tap.flip_cache(now.layer, span.start, all_keys, all_values)
        if n := span.n_needed if last else len(span.tokens):
            asked, start = slice(rows.stop - n, rows.stop), span.start + len(span.tokens) - n
            attended = attend(queries[0, :, asked], all_keys, all_values, start, batch.attention_counts, scaling)
            out[asked] = attended.transpose(0, 1)
    if last:  # Past its keys and values, the last block matters only where its output is read.
        now.needed = _numbers([row for s, rows in now.running for row in _last(rows, s.n_needed)], queries.device)
    return out[None], None


AttentionInterface.register("agentfault", _attention)
