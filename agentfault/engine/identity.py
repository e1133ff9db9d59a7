"""What decides a model's numbers besides its faults: its weights, its code and the machine."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from agentfault.faults.showing import steady_weights, values_under
from agentfault.faults.storage import bit_sums

ARITHMETIC = "overflows as eager attention does"
"""Changes whenever the engine comes to compute something else."""

_KERNEL_PACKAGES = ("fla", "causal_conv1d", "mamba_ssm", "kernels")


def checksum(module: nn.Module) -> str:
    """A digest of the clean weights, wherever they are, from the sums of their bits along rows and along columns."""
    digest = hashlib.sha256()
    with steady_weights():
        for values in _clean_weights(module):
            for sums in bit_sums(values) if values.numel() else ():
                digest.update(sums.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _clean_weights(module: Any) -> Iterator[Tensor]:
    for name, parameter in list(module.named_parameters()):
        if not parameter.is_meta:
            yield values_under(parameter)
        elif name not in module.all_tied_weights_keys:  # Offloading unties weights.
            owner = module.get_submodule(name.rpartition(".")[0])
            with align_module_device(owner, "cpu"):
                yield module.get_parameter(name).data


def hooks(module: nn.Module) -> list[tuple[str, Callable[..., Any]]]:
    """The user's forward hooks, each with the name of its module."""
    found = [("every module", hook) for hook in torch_modules._global_forward_pre_hooks.values()]
    found += [("every module", hook) for hook in torch_modules._global_forward_hooks.values()]
    for name, part in module.named_modules():
        found += [(name, hook) for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values())]
    return [(name, hook) for name, hook in found if not getattr(hook, "__module__", "").startswith("transformers.")]


def state(module: Any) -> list[Any]:
    """All that the engine's copy of `module` was made from, with the checksum first."""
    parts: list[Any] = [checksum(module), hooks(module), module.config.to_dict(), machine(module)]
    for name, part in module.named_modules():
        if vars(part).get("_old_forward", vars(part).get("forward", part.forward)) != type(part).forward.__get__(part):
            raise ValueError(
                f"The forward method of {name or 'this model'} was replaced, and runs could not give it their faults. "
                "Use a forward hook or a subclass."
            )
        plain = {key: v for key, v in vars(part).items() if isinstance(v, int | float | str) and key != "training"}
        buffers = [b.cpu().double().nan_to_num().sum().item() for b in part.buffers(recurse=False) if not b.is_meta]
        parts.append((name, type(part), type(part).forward, plain, buffers))
    return parts


def machine(module: Any) -> dict[str, str]:
    """The devices, their settings and the libraries."""
    devices = sorted({parameter.device for parameter in module.parameters()}, key=str)
    named = (f"cuda ({torch.cuda.get_device_name(d)})" if d.type == "cuda" else d.type for d in devices)
    found = {"device": ", ".join(named), "torch": version("torch"), "transformers": version("transformers")}
    backends: Any = torch.backends
    precision = {"matmul": backends.mkldnn.matmul.fp32_precision}
    if any(device.type == "cuda" for device in devices):
        matmul = backends.cuda.matmul
        precision = {"matmul": matmul.fp32_precision, "convolution": backends.cudnn.conv.fp32_precision}
        precision |= {form: getattr(matmul, f"allow_{form}_reduced_precision_reduction") for form in ("bf16", "fp16")}
    found["precision"] = ", ".join(f"{name} {v}" for name, v in precision.items() if v not in ("none", "ieee"))
    if len(devices) > 1:
        places = [
            (name, parameter.device.type, parameter.device.index) for name, parameter in module.named_parameters()
        ]
        found["device_map"] = hashlib.sha256(repr(places).encode()).hexdigest()[:16]
    found["extensions"] = ", ".join(map(_with_version, filter(find_spec, _KERNEL_PACKAGES)))
    return {name: value for name, value in found.items() if value}


@cache
def _with_version(package: str) -> str:
    return " ".join([package, *map(version, packages_distributions().get(package, ()))])
