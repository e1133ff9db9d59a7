"""The engine's own view of a model, which holds exactly the faults that it is told to.

The user's module is never written to, and what `inject()` shows there never reaches a request.
"""

import copy
from collections.abc import Iterable

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from agentfault.engine.architectures import linears
from agentfault.engine.identity import hooks
from agentfault.engine.kernels import Kernel
from agentfault.faults.showing import shows_faults, steady_weights, values_under
from agentfault.faults.weight import WeightFault, by_parameter

HEAD_ROWS = 64
"""The most rows that go through the output head at once. It is the largest matrix, and slow to probe."""


def matrix_of(linear: nn.Module, values: Tensor) -> Tensor:
    """A linear layer's weight as [out, in]. GPT-2 stores the transpose."""
    return values.T if isinstance(linear, Conv1D) else values


def kernel_for(module: nn.Module, linear: nn.Module, kernel: Kernel) -> Kernel:
    if linear is not module.get_output_embeddings():  # type: ignore[operator]
        return kernel
    counts = tuple(count for count in kernel.counts if count <= HEAD_ROWS)
    return Kernel(kernel.dtype, counts or kernel.counts, kernel.onednn)


class Product(nn.Module):
    """Stands in for a linear layer, and multiplies by a prepared copy of its weight."""

    def __init__(self, linear: nn.Module, clean: Tensor, kernel: Kernel) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.kernel = kernel
        self.transposed = isinstance(linear, Conv1D)
        self.clean = self.prepared = self.prepare(clean)

    def prepare(self, values: Tensor, features: slice = slice(None)) -> Tensor:
        return self.kernel.prepare((values.T if self.transposed else values)[features])

    def multiply(self, rows: Tensor, prepared: Tensor, features: slice = slice(None)) -> Tensor:
        out = self.kernel.multiply(rows, prepared)
        return (out + self.bias[features] if isinstance(self.bias, Tensor) else out).to(rows.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.multiply(inputs.flatten(0, -2), self.prepared).unflatten(0, inputs.shape[:-1])


class Weights:
    """A copy of `source` that shares its weights and hooks. With a `kernel`, its linear layers are `Product`s."""

    def __init__(self, source: nn.Module, kernel: Kernel | None) -> None:
        self.source = source
        self.sources = dict(source.named_parameters())
        offloaded = (getattr(getattr(part, "_hf_hook", None), "weights_map", None) for part in source.modules())
        shared: dict[int, object] = {id(kept): kept for kept in (*offloaded, *(hook for _, hook in hooks(source)))}
        shared |= {id(parameter): nn.Parameter(parameter.data, False) for parameter in source.parameters()}
        self.module = copy.deepcopy(source, shared).eval()
        self.products: dict[str, list[Product]] = {}
        self._parameters = dict(self.module.named_parameters())
        self._worn: dict[str, list[WeightFault]] = {}
        if kernel:
            names = {id(parameter): name for name, parameter in self._parameters.items()}
            for path, linear in linears(self.module).items():
                name = names[id(linear.weight)]
                with steady_weights():
                    product = Product(linear, values_under(self.sources[name]), kernel_for(self.module, linear, kernel))
                self.module.set_submodule(path, product)
                self.products.setdefault(name, []).append(product)

    def wear(self, faults: Iterable[WeightFault]) -> None:
        """Hold exactly these faults. Call inside `steady_weights()`, and run the module before leaving it."""
        wanted: dict[str, list[WeightFault]] = {
            name: [] for name, source in self.sources.items() if shows_faults(source)
        }
        wanted |= by_parameter(faults)
        for name in self._worn.keys() - wanted.keys():
            self._parameters[name].data = self.sources[name].data
            for product in self.products.get(name, []):
                product.prepared = product.clean
            del self._worn[name]
        for name, here in wanted.items():
            if self._worn.get(name) != here:
                values = self._parameters[name].data = values_under(self.sources[name], here)
                for product in self.products.get(name, []):
                    product.prepared = product.prepare(values)
                self._worn[name] = here
