"""Which of a module's parameters the filters `layers` and `modules` choose."""

from torch import nn
from transformers import PreTrainedModel

from agentfault.errors import unknown, whole_number
from agentfault.faults.filters import Names, Numbers, listed
from agentfault.faults.weight import layer_of, module_of

CODES_ATTRIBUTE = "agentfault_codes"
"""Set on a parameter that is stored as codes and scales."""


def text_modules(module: nn.Module) -> dict[str, nn.Module]:
    """A module's parts by name, less those that text never passes through, such as a vision tower and its projector."""
    parts = dict(module.named_modules(remove_duplicate=False))
    if not isinstance(module, PreTrainedModel):
        return parts
    text = type(module.config.get_text_config())
    models = [part for part in module.modules() if isinstance(part, PreTrainedModel)]
    decoder = next((model for model in models if type(model.config) is text), module)
    towers = [model for model in models if type(model.config) not in (text, type(module.config))]
    kept = {*decoder.modules(), module.get_output_embeddings()} - {part for tower in towers for part in tower.modules()}
    return {name: part for name, part in parts.items() if part in kept}


def _text_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Each parameter of `text_modules`, under each of its names."""
    parts = text_modules(module)
    return {name: p for name, p in module.named_parameters(remove_duplicate=False) if name.rpartition(".")[0] in parts}


def block_matrices(module: nn.Module) -> dict[str, nn.Parameter]:
    """The matrices of the text decoder's blocks. In a quantised model, those that are quantised."""
    text = _text_parameters(module)
    found = {n: p for n, p in module.named_parameters() if n in text and layer_of(n) is not None and p.ndim >= 2}
    return {name: p for name, p in found.items() if hasattr(p, CODES_ATTRIBUTE)} or found


def _matches(parameter: str, module: str) -> bool:
    return module == "all" or f".{module}." in f".{parameter}."


def select(module: nn.Module, layers: Numbers, modules: Names) -> dict[str, nn.Parameter]:
    """The parameters to draw from. A tied tensor counts once, and answers to each of its names."""
    named = _text_parameters(module)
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
