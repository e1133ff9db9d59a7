"""The engine's own view of a model, which holds exactly the faults that it is told to.

The user's module is never written to, and what `inject()` shows there never reaches a request.
"""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from agentfault.engine.architectures import linears
from agentfault.engine.identity import hooks
from agentfault.engine.kernels import Kernel
from agentfault.faults.showing import shows_faults, steady_weights, values_under
from agentfault.faults.weight import WeightFault, by_parameter, layer_of

HEAD_ROWS = 64
"""The most rows that go through the output head at once. It is the largest matrix, and slow to probe."""

MAX_WORN_BYTES = 2e9
"""The faulted copies of matrices that are kept from pass to pass. Any others are made for each product."""


def matrix_of(linear: nn.Module, values: Tensor) -> Tensor:
    """A linear layer's weight as [out, in]. GPT-2 stores the transpose."""
    return values.T if isinstance(linear, Conv1D) else values


def kernel_for(module: nn.Module, linear: nn.Module, kernel: Kernel) -> Kernel:
    if linear is not module.get_output_embeddings():  # type: ignore[operator]
        return kernel
    counts = tuple(count for count in kernel.counts if count <= HEAD_ROWS)
    return Kernel(kernel.dtype, counts or kernel.counts, kernel.onednn)


class Product(nn.Module):
    """Stands in for a linear layer, or one `expert` of a stack, and multiplies by a prepared copy of its weight."""

    def __init__(self, part: Any, clean: Tensor, kernel: Kernel, expert: int | None = None) -> None:
        super().__init__()
        self.bias: Tensor | None = getattr(part, "bias", None)
        self.weight: Tensor | None = getattr(part, "weight", None)
        self.kernel, self.expert = kernel, expert
        self.transposed = isinstance(part, Conv1D)
        self.device, self.features = clean.device, len(self.matrix(clean))
        self.clean = self.prepare(clean)
        self.worn: Tensor | Callable[[], Tensor] = self.clean

    def matrix(self, values: Tensor) -> Tensor:
        return values.T if self.transposed else values if self.expert is None else values[self.expert]

    def hit(self, faults: Iterable[WeightFault]) -> set[int]:
        """The output features that these faults of its parameter change."""
        return {f.index[-1 if self.transposed else -2] for f in faults if self.expert in (None, f.index[0])}

    def prepare(self, values: Tensor, features: slice = slice(None)) -> Tensor:
        return self.kernel.prepare(self.matrix(values)[features])

    def multiply(self, rows: Tensor, prepared: Tensor, features: slice = slice(None)) -> Tensor:
        out = self.kernel.multiply(rows, prepared)
        return (out + self.bias[features] if isinstance(self.bias, Tensor) else out).to(rows.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        prepared = self.prepare(self.worn()) if callable(self.worn) else self.worn
        return self.multiply(inputs.flatten(0, -2).to(self.device), prepared).unflatten(0, inputs.shape[:-1])


class Weights:
    """A copy of `source` that shares its weights and hooks. With a `kernel`, its linear layers are `Product`s."""

    def __init__(self, source: nn.Module, kernel: Kernel | None) -> None:
        self.source, self.kernel = source, kernel
        self.sources = dict(source.named_parameters())
        offloaded = (getattr(getattr(part, "_hf_hook", None), "weights_map", None) for part in source.modules())
        shared: dict[int, object] = {id(kept): kept for kept in (*offloaded, *(hook for _, hook in hooks(source)))}
        shared |= {id(parameter): nn.Parameter(parameter.data, False) for parameter in source.parameters()}
        self.module = copy.deepcopy(source, shared).eval()
        self.products: dict[str, list[Product]] = {}
        self._parameters = dict(self.module.named_parameters())
        self._worn: dict[str, list[WeightFault] | None] = {}
        if kernel:
            names = {id(parameter): name for name, parameter in self._parameters.items()}
            for path, linear in linears(self.module).items():
                name = names[id(linear.weight)]
                with steady_weights():
                    product = Product(linear, values_under(self.sources[name]), kernel_for(self.module, linear, kernel))
                self.module.set_submodule(path, product)
                self.products.setdefault(name, []).append(product)

    def unstack(self, name: str) -> list[Product]:
        """A product for each expert's matrix in this parameter."""
        assert self.kernel
        with steady_weights():
            values = values_under(self.sources[name])
            self.products[name] = [Product(None, values, self.kernel, expert) for expert in range(len(values))]
        return self.products[name]

    def wear(self, faults: Iterable[WeightFault]) -> None:
        """Hold exactly these faults. Call inside `steady_weights()`, and run the module before leaving it."""
        wanted: dict[str, list[WeightFault]] = {
            name: [] for name, source in self.sources.items() if shows_faults(source)
        }
        wanted |= by_parameter(faults)
        for name in self._worn.keys() - wanted.keys():
            self._parameters[name].data = self.sources[name].data
            for product in self.products.get(name, []):
                product.worn = product.clean
            del self._worn[name]
        size = 0
        for name, here in wanted.items():
            source, products = self.sources[name], self.products.get(name, [])
            size += source.nbytes + sum(product.clean.nbytes for product in products)
            if self._worn.get(name) != here:
                values = partial(values_under, source, here)
                passing = products and size > MAX_WORN_BYTES and layer_of(name) is not None
                self._worn[name] = None  # Memory may run out before it is whole.
                self._parameters[name].data = held = source.data if passing else values()
                for product in products:
                    product.worn = values if passing else product.prepare(held)
                self._worn[name] = here
