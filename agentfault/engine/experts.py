"""A mixture of experts in which a token's numbers do not depend on where the others are sent."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from agentfault.engine.spans import Pass
from agentfault.engine.weights import Product

ROUTER_ROWS = 32


class Experts(nn.Module):
    """Stands in for transformers' stacked experts, with a `Product` for each matrix of each."""

    def __init__(self, activation: nn.Module, gate_up: list[Product], down: list[Product], now: Pass) -> None:
        super().__init__()
        self.activation, self.gate_up, self.down, self.now = activation, gate_up, down, now

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        out = torch.zeros_like(hidden)
        for expert in chosen.unique().tolist():
            tokens, rank = torch.where(chosen == expert)
            gate, up = self._patched(self.gate_up[expert], hidden[tokens], tokens).chunk(2, dim=-1)
            down = self._patched(self.down[expert], self.activation(gate) * up, tokens)
            out.index_add_(0, tokens, (down * shares[tokens, rank, None]).to(out.dtype))
        return out

    def _patched(self, product: Product, inputs: Tensor, tokens: Tensor) -> Tensor:
        out = product(inputs)
        for span, rows in self.now.running:
            for features, prepared in span.split.patches.get(product, []):
                if (own := (rows.start <= tokens) & (tokens < rows.stop)).any():
                    out[own, features] = product.multiply(inputs[own], prepared, features)
        return out


class TiledRouter(nn.Module):
    """Gives a router its tokens in tiles of one size."""

    def __init__(self, router: nn.Module) -> None:
        super().__init__()
        self.router = router

    def forward(self, hidden: Tensor) -> Any:
        tiles = functional.pad(hidden, (0, 0, 0, -len(hidden) % ROUTER_ROWS)).split(ROUTER_ROWS)
        return tuple(torch.cat(parts)[: len(hidden)] for parts in zip(*map(self.router, tiles), strict=True))
