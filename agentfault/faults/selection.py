"""Which of a module's parameters the filters `layers` and `modules` choose."""

from torch import nn

from agentfault.errors import unknown, whole_number
from agentfault.faults.bitflip import layer_of, module_of
from agentfault.faults.filters import Names, Numbers, listed


def block_matrices(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in module.named_parameters() if layer_of(name) is not None and p.ndim >= 2}


def _matches(parameter: str, module: str) -> bool:
    return module == "all" or f".{module}." in f".{parameter}."


def select(module: nn.Module, layers: Numbers, modules: Names) -> dict[str, nn.Parameter]:
    """The parameters to draw from. A tied tensor counts once, and answers to each of its names."""
    named = dict(module.named_parameters(remove_duplicate=False))
    if modules is not None:
        wanted = listed(modules)
        for name in wanted:
            if not any(_matches(parameter, name) for parameter in named):
                raise unknown("module", name, sorted({module_of(parameter) for parameter in named}))
        chosen = [parameter for parameter in named if any(_matches(parameter, name) for name in wanted)]
    elif hasattr(module, "get_input_embeddings"):
        chosen = list(block_matrices(module))
    else:
        chosen = list(named)
    if layers is not None:
        last = max((layer_of(name) or 0 for name in named), default=0)
        numbers = {whole_number("A layer", layer, high=last) for layer in listed(layers)}
        chosen = [name for name in chosen if layer_of(name) in numbers]
    kept = {id(named[name]) for name in chosen if named[name].numel()}
    if not kept:
        raise ValueError(f"No parameter matches layers={layers!r} with modules={modules!r}. Widen one of them.")
    return {name: parameter for name, parameter in module.named_parameters() if id(parameter) in kept}
