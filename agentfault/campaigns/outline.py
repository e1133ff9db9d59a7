"""A model without its weights, which is enough to plan a study."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from agentfault.bits import QUANTISED, get_format
from agentfault.engine.chat import ChatFormat
from agentfault.engine.loading import DEFAULT_MODEL, fetch, storage_for
from agentfault.faults.quantised import quantise


@dataclass(frozen=True)
class Outline:
    """`module` has its shapes and storage format, and takes no memory. `dtype` is the format of the arithmetic."""

    module: nn.Module
    chat: ChatFormat
    dtype: str


def outline(source: dict[str, Any]) -> Outline:
    """What `load_model(**source)` would load, from its configuration and tokenizer alone."""
    location, revision = source.get("model", DEFAULT_MODEL), source.get("revision")
    config = fetch(AutoConfig, location, revision)
    storage, loaded_as = storage_for(config, source.get("storage"), source.get("dtype"))
    dtype = get_format(source.get("dtype", loaded_as)).name
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, loaded_as), trust_remote_code=False)
    # Faults do not resolve on the meta device, so each tensor becomes a view of one number.
    hollow = {name: torch.zeros((), dtype=t.dtype).expand(t.shape) for name, t in module.state_dict().items()}
    module.load_state_dict(hollow, assign=True)
    module.tie_weights()
    if storage in QUANTISED:
        quantise(module, storage, hollow=True)
    return Outline(module, ChatFormat(fetch(AutoTokenizer, location, revision)), dtype)
