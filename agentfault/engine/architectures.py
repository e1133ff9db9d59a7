"""What the engine needs to know about an architecture."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from agentfault.engine.identity import hooks
from agentfault.faults.selection import text_modules
from agentfault.faults.shapes import attention_layers

_DELTANET = ("qwen3_5_text", "qwen3_5_moe_text")
_MIXTURES = ("granitemoe", "granitemoehybrid", "mixtral", "qwen3_moe")
FAMILIES = ("gpt2", "granite", "llama", "qwen2", "qwen3", *_MIXTURES, *_DELTANET)
"""The model types for which the shortcuts are tested."""


def decoder_blocks(module: Any) -> nn.ModuleList:
    n_layers = module.config.get_text_config().num_hidden_layers
    parts = text_modules(module).values()
    return next(part for part in parts if isinstance(part, nn.ModuleList) and len(part) == n_layers)


def linears(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    return {name: part for name, part in module.named_modules(prefix=prefix) if type(part) in (nn.Linear, Conv1D)}


def norms(module: nn.Module) -> dict[str, nn.Module]:
    return {name: part for name, part in module.named_modules() if type(part).__name__.endswith("Norm")}


def routers(module: nn.Module) -> dict[str, nn.Module]:
    return {name: part for name, part in module.named_modules() if type(part).__name__.endswith("TopKRouter")}


def experts(module: nn.Module) -> dict[str, Any]:
    return {name: part for name, part in module.named_modules() if name.endswith(".experts")}


def recurrent_layers(module: Any) -> list[int]:
    """The blocks that keep a state in place of keys and values."""
    return sorted(set(range(module.config.num_hidden_layers)) - set(attention_layers(module)))


def shapes_scores(parameter: str) -> bool:
    """Whether this parameter of one of the `FAMILIES` sets the size of its block's queries or keys."""
    return any(part in parameter for part in (".q_", ".k_", ".c_attn.", ".input_layernorm.", ".ln_1."))


def watched(module: Any) -> list[str]:
    """The modules whose outputs a `Watch` measures and clips: each block's linear layers, and then that block.

    A routed expert is left out, since it sees only some of the positions.
    """
    blocks = decoder_blocks(module)
    path = next(name for name, part in module.named_modules() if part is blocks)
    names = (name for at, block in enumerate(blocks) for name in (*linears(block, f"{path}.{at}"), f"{path}.{at}"))
    return [name for name in names if ".experts." not in name]


def context_length(module: Any) -> int:
    """A model without a limit on positions gets one of ours, so that every run still ends."""
    return int(getattr(module.config.get_text_config(), "max_position_embeddings", None) or 2**20)


def on_one_device(module: nn.Module) -> bool:
    devices = {parameter.device for parameter in module.parameters()}
    return len(devices) == 1 and devices.pop().type != "meta"


def why_no_shortcuts(module: Any) -> str | None:
    """Why a token's numbers could depend on what else is in a pass, or None if they need not."""
    config = module.config
    kinds = getattr(config, "layer_types", None) or ["sliding" if getattr(config, "sliding_window", 0) else "attention"]
    delta = config.model_type in _DELTANET and config.hidden_act == "silu" and kinds[-1] == "full_attention"
    if set(kinds) - {"full_attention", "attention", *["linear_attention"] * delta}:
        return "it has recurrent or sliding-window layers"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the length of a pass"
    if config.model_type not in FAMILIES or getattr(config, "scale_attn_by_inverse_layer_idx", False):
        return f"they are not tested on this kind of {config.model_type} model"
    if getattr(config, "reorder_and_upcast_attn", False):
        return "it reorders its attention"
    if hooks(module):
        return "it has forward hooks"
    if len({p.device.type for p in module.parameters()}) > 1 or not all(map(on_one_device, decoder_blocks(module))):
        return "it is offloaded, or a block is spread over devices"
    if getattr(module, "is_quantized", False):
        return "it is quantised"
    return None
