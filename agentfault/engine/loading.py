"""Loads a model in the formats and on the device asked for."""

import copy
import math
import warnings
from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationMixin,
    PreTrainedModel,
)
from transformers.utils.hub import resolve_revision
from transformers.utils.logging import is_progress_bar_enabled, set_tqdm_hook

from agentfault.bits import FORMATS, QUANTISED, get_format
from agentfault.display import progress_bar
from agentfault.engine.model import Model
from agentfault.errors import checks_keywords, nearest
from agentfault.faults.quantised import quantise
from agentfault.faults.resolving import STORAGE_ATTRIBUTE, storage_in
from agentfault.faults.showing import shows_faults

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
TESTED_MODELS = (DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
CPU_MEMORY_GB = 2.2
_loaded = WeakSet[Model]()
_FILL = 0.8
_FEWEST_TOKENS = 16
"""Where its files are missing, transformers builds a tokenizer of a few placeholders."""


@checks_keywords
def load_model(
    model: str | PathLike[str] | nn.Module = DEFAULT_MODEL,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    device: str | torch.device | None = None,
    device_map: str | dict[str, Any] | None = None,
    storage: str | torch.dtype | None = None,
    dtype: str | torch.dtype | None = None,
    memory: float | None = None,
    reuse: bool = False,
) -> Model:
    """Load a model to run agents on. Code from its repository is never run.

    Refused, with the cause: a checkpoint that lacks a tensor, is already quantised or is no causal language model; a
    tokenizer that is empty or too large; a wrapper such as `torch.compile` or PEFT; a chat template that cannot carry
    a run.

    Args:
        model: A Hub id, a folder, or a transformers causal model, which is copied only for another format or device.
        tokenizer: For a model object, or in place of the checkpoint's.
        revision: A branch or commit on the Hub. The commit is recorded.
        device: Any torch device. By default CUDA if present, else the CPU.
        device_map: "auto" spreads a model that is too large for one GPU over several.
        storage: The format whose bits flip, by default the checkpoint's: "bfloat16", "float16" or "float32". "int8",
            "fp8" and "int4" quantise the layers' matrices with torchao, weight-only.
        dtype: The format of the arithmetic: that of `storage`, or "float32". With quantised storage, any of the three
            float formats, by default the checkpoint's.
        memory: The budget in GB for the engine's caches. By default 2.2 on a CPU, and half of what is free on CUDA.
        reuse: Return a model that this process has loaded with the same arguments, if one is still there.

    Example:
        ```python
        # Needs a download
        model = af.load_model()
        model = af.load_model("openai-community/gpt2", storage="bfloat16")
        ```
    """
    storage, dtype = (None if form is None else get_format(form).name for form in (storage, dtype))
    if memory is not None and (
        isinstance(memory, bool) or not isinstance(memory, int | float) or not 0 <= memory < 1e6
    ):
        raise ValueError(f"memory is the caches' budget in GB, such as {CPU_MEMORY_GB}, not {memory!r}.")
    if device is not None and device_map is not None:
        raise ValueError("Give device or device_map, not both.")
    place = None if device is None else _device(device)
    source = None
    module: Any
    if isinstance(model, str | PathLike):
        is_folder = Path(model).expanduser().is_dir()
        location = str(Path(model).expanduser().resolve()) if is_folder else str(model)
        name = Path(location).name if is_folder else location
        if place is None and device_map is None:
            place = _device("cuda" if torch.cuda.is_available() else "cpu")
        revision = getattr(resolve_revision(location, revision), "resolved", revision)
        config, own_tokenizer = fetch(AutoConfig, location, revision), tokenizer is None
        storage, loaded_as = storage_for(config, storage, dtype)
        tokenizer = fetch(AutoTokenizer, location, revision) if own_tokenizer else tokenizer
        _check_tokenizer(tokenizer, config, name)
        if device_map == "auto" and torch.cuda.is_available() and gpus_for(config, dtype or loaded_as) == 1:
            place = _device("cuda")
        elif device_map == "auto" and torch.backends.mps.is_available():
            place = _device("cpu")
        if own_tokenizer:
            source = {"model": location, "revision": revision, "storage": storage, "dtype": dtype, "memory": memory}
            source |= {"device": device and str(device), "device_map": device_map}
            if reuse and (same := next((other for other in _loaded if other.source == source), None)):
                return same
        module = _whole(location, revision, dtype=loaded_as, device_map=place or device_map)
        _stored(module, storage, dtype)
    else:
        module = _passed(model, tokenizer, revision, device_map)
        name = module.name_or_path
        name = Path(name).name if name and Path(name).is_dir() else name or type(module).__name__
        _check_tokenizer(tokenizer, module.config, name)
        held, present = get_format(module.dtype).name, storage_in(module)
        storage = storage or present
        loaded_as = _loaded_as(storage, dtype, held)
        if (storage, dtype or loaded_as) != (present, held) or place not in (None, module.device):
            module = _stored(_converted(copy.deepcopy(module).to(place), loaded_as), storage, dtype)
    budget = _default_memory(module) if memory is None else int(memory * 1e9)
    loaded = Model(module, tokenizer, name=name, revision=revision or "", storage=storage, memory=budget, source=source)
    _loaded.add(loaded)
    if loaded.chat.name == "generic":
        warnings.warn(
            f"{name}'s chat template writes no tool calls that agentfault reads, so tools are offered in a generic "
            "format. The model may not have been trained on it, and its clean scores may understate it.",
            stacklevel=3,
        )
    return loaded


def fetch(auto_class: Any, location: str, revision: str | None, **keywords: Any) -> Any:
    try:
        found = auto_class.from_pretrained(location, revision=revision, trust_remote_code=False, **keywords)
    except (OSError, ValueError, SafetensorError) as error:
        raise ValueError(_why_not(location, revision, error, auto_class is AutoTokenizer)) from error
    if auto_class is AutoConfig and type(found) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"{location!r} has the architecture {found.model_type!r}, which transformers does not load as a causal "
            "language model. Use a checkpoint of its text decoder alone, if it has one."
        )
    return found


def _why_not(location: str, revision: str | None, error: Exception, is_tokenizer: bool) -> str:
    if Path(location).is_dir():
        lacks = "tokenizer that loads. Add its files, or pass tokenizer=" if is_tokenizer else "model that loads"
        return f"The folder {location!r} holds no {lacks}. The cause: {error}"
    if Path(location).is_absolute() or location.startswith((".", "~")):
        return f"There is no folder {location!r}. Name the one with the model's config.json."
    if isinstance(error.__cause__, GatedRepoError):
        return (
            f"The model {location!r} is gated. Accept its licence on its page on the Hugging Face Hub, "
            "and log in with `hf auth login` or HF_TOKEN."
        )
    cannot = f"Cannot load the model {location!r}" + (f" at revision {revision!r}." if revision else ".")
    if not isinstance(error, OSError):
        return f"{cannot} The cause: {error}"
    guess = "" if location in TESTED_MODELS else f" {nearest(location, TESTED_MODELS)}"
    return (
        f"{cannot}{guess} The first use of a Hub model needs the network; without one, pass the folder of a copy. "
        f"The cause: {error}"
    )


def _whole(location: str, revision: str | None, **keywords: Any) -> Any:
    """A checkpoint's model. transformers would fill what the checkpoint lacks with random numbers."""
    keywords |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    earlier = set_tqdm_hook(_text_bar)
    try:
        module, report = fetch(AutoModelForCausalLM, location, revision, **keywords)
    finally:
        set_tqdm_hook(earlier)
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    if missing := report["missing_keys"]:
        instead = f" It has {_some(report['unexpected_keys'])} instead." if report["unexpected_keys"] else ""
        raise ValueError(f"The checkpoint {location!r} lacks {_some(missing)}, which would be random.{instead}")
    if misshapen:
        raise ValueError(f"In {location!r}, the shape of {_some(misshapen)} is not what config.json says.")
    return module


def _text_bar(_: object, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """In place of transformers' own, which is a widget that a saved notebook cannot show."""
    counted = {"iterable": next(iter(arguments), None), "total": options.get("total"), "desc": options.get("desc")}
    return progress_bar(None if is_progress_bar_enabled() else False, leave=False, **counted)


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _check_tokenizer(tokenizer: Any, config: Any, name: str) -> None:
    ordinary = set(tokenizer.get_vocab().values()) - tokenizer.added_tokens_decoder.keys()
    if len(ordinary) < _FEWEST_TOKENS:
        raise ValueError(
            f"The tokenizer of {name} has no vocabulary, as when its folder lacks the tokenizer files, such as "
            "tokenizer.json. Add them, or pass tokenizer=."
        )
    if max(ordinary) >= (size := getattr(config.get_text_config(), "vocab_size", math.inf)):
        raise ValueError(f"This tokenizer has {len(ordinary):,} tokens and {name} has {size:,}. Pass the model's own.")


def storage_for(config: Any, storage: str | None, dtype: str | None) -> tuple[str, str]:
    """The format whose bits flip, which is `storage` or else the checkpoint's, and the format to load weights in."""
    _refuse_quantised(config)
    own = config.dtype or config.get_text_config().dtype or "float32"
    storage = get_format(storage or own).name
    return storage, _loaded_as(storage, dtype and get_format(dtype).name, own)


def _refuse_quantised(config: Any) -> None:
    if settings := getattr(config, "quantization_config", None):
        method = (settings if isinstance(settings, dict) else vars(settings)).get("quant_method", "an unknown method")
        raise ValueError(
            f"This checkpoint is already quantised, with {getattr(method, 'value', method)!s:.100}, and its "
            "stored bits cannot be flipped. Load the original checkpoint with storage='int8', 'fp8' or 'int4'."
        )


def _passed(model: Any, tokenizer: Any, revision: str | None, device_map: object) -> Any:
    parts = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    inner = next((name for name, part in parts.items() if isinstance(part, GenerationMixin)), None)
    if inner or any(name.endswith("._orig_mod") for name in parts):
        way_out = f"Pass model.{inner}, with any adapter merged into it" if inner else "Pass it before torch.compile"
        raise TypeError(f"This {type(model).__name__} holds a wrapper, which runs would bypass. {way_out}.")
    if inner is None or not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder:
        raise TypeError(f"Expected a Hub id, a folder or a transformers causal model, not a {type(model).__name__}.")
    if tokenizer is None:
        raise TypeError("A model object needs its tokenizer: load_model(model, tokenizer=tokenizer).")
    if revision is not None or device_map is not None:
        raise ValueError("revision and device_map apply to a Hub id or a folder, and this model is already loaded.")
    if any(map(shows_faults, model.parameters())):
        raise ValueError("This model is inside an inject() block. Load it first, and inject afterwards.")
    _refuse_quantised(getattr(model, "config", None))
    return model


def _loaded_as(storage: str, dtype: str | None, own: object) -> str:
    if dtype and dtype not in FORMATS:
        raise ValueError(f"dtype is the format of the arithmetic, which cannot be {dtype}. Use storage={dtype!r}.")
    if storage in QUANTISED:
        return dtype or get_format(own).name
    if dtype not in (None, storage, "float32"):
        raise ValueError(
            f"dtype={dtype!r} cannot hold weights stored as {storage}, so some flips would be lost. "
            f"Use storage={dtype!r} or dtype='float32'."
        )
    return storage


def _stored(module: Any, storage: str, dtype: str | None) -> Any:
    if storage in QUANTISED:
        quantise(module, storage)
    elif dtype not in (None, storage):
        _converted(module, str(dtype), stored_as=storage)
    return module


def _converted(module: Any, form: str, stored_as: str | None = None) -> Any:
    """Convert the weights alone: rounding buffers, such as rotary frequencies, would change the model."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            if stored_as:
                setattr(parameter, STORAGE_ATTRIBUTE, get_format(parameter.dtype).name)
            parameter.data = parameter.data.to(getattr(torch, form))
    return module


def _device(name: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise ValueError(f"Cannot use the device {name!r}: {cause}. Try device='cpu'.") from error


def gpus_for(config: Any, dtype: str) -> int:
    """How many GPUs like this machine's first the model needs, with room for its caches."""
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()
    return math.ceil(
        weights * getattr(torch, dtype).itemsize / (_FILL * torch.cuda.get_device_properties(0).total_memory)
    )


def _default_memory(module: nn.Module) -> int:
    """A layer's caches are on its own device, so each device counts as the fullest does."""
    free = [torch.cuda.mem_get_info(device)[0] for device in {p.device for p in module.parameters() if p.is_cuda}]
    return min(free) * len(free) // 2 if free else int(CPU_MEMORY_GB * 1e9)
