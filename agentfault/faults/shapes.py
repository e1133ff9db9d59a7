"""The sizes of what a transformers model computes, from its configuration."""

from typing import Any, NamedTuple


class Attention(NamedTuple):
    heads: int
    key_heads: int
    head_size: int


def text_config(module: Any) -> Any:
    if not hasattr(module, "generation_config"):
        raise TypeError(f"This fault strikes while a model from load_model() writes. It got a {type(module).__name__}.")
    return module.config.get_text_config()


def attention_layers(module: Any) -> list[int]:
    """The blocks that have keys and values."""
    config = text_config(module)
    kinds = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
    return [layer for layer, kind in enumerate(kinds) if "attention" in kind and kind != "linear_attention"]


def attention_shape(module: Any) -> Attention:
    config = text_config(module)
    if not (heads := getattr(config, "num_attention_heads", 0)):
        raise ValueError(f"A {config.model_type} model has no keys or values. Use an ActivationFlip.")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return Attention(heads, getattr(config, "num_key_value_heads", None) or heads, head_size)
