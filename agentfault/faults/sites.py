"""Finds the weight that a fault names, and reads and writes its bits."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from agentfault.bits import FORMATS, Format, get_format
from agentfault.errors import unknown
from agentfault.faults.base import Fault
from agentfault.faults.bitflip import WeightFault
from agentfault.faults.hosted import checked_fault

AnyFault = TypeVar("AnyFault", bound=Fault)

STORAGE_ATTRIBUTE = "agentfault_storage"
"""Set on a parameter whose values are held in a wider format than the one whose bits flip."""


def module_in(target: Any) -> nn.Module:
    """The torch module of a loaded model, or `target` if it is a module itself."""
    module = target if isinstance(target, nn.Module) else getattr(target, "module", None)
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a model from load_model() or a torch.nn.Module, not {target!r:.100}.")
    return module


def storage_of(name: str, parameter: Tensor) -> Format:
    """The format whose bits flip in a parameter."""
    held = getattr(parameter, STORAGE_ATTRIBUTE, str(parameter.dtype).removeprefix("torch."))
    plain = type(parameter) in (nn.Parameter, Tensor)
    if held not in FORMATS or not plain:
        kind = held if plain else f"{type(parameter).__name__} ({held})"
        raise ValueError(f"{name} is stored as {kind}. Bits can be flipped in {', '.join(FORMATS)}.")
    return get_format(held)


def resolve(module: nn.Module, faults: Iterable[AnyFault]) -> tuple[AnyFault, ...]:
    """Check faults against a module. A weight fault comes back with its format, and a tied tensor's first name."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    resolved: list[Any] = []
    for fault in faults:
        if not isinstance(fault, WeightFault):
            resolved.append(checked_fault(fault))
            continue
        if fault.parameter not in parameters:
            raise unknown("parameter", fault.parameter, parameters)
        parameter = parameters[fault.parameter]
        form = storage_of(fault.parameter, parameter)
        _check(fault, parameter, form)
        resolved.append(replace(fault, parameter=first_names[id(parameter)], format=form.name))
    return tuple(resolved)


def expand(module: nn.Module, faults: Iterable[Fault]) -> tuple[Fault, ...]:
    """`resolve`, with each `BitErrors` turned into its flips."""
    return resolve(module, faults)


def _check(fault: WeightFault, parameter: Tensor, form: Format) -> None:
    name, shape = fault.parameter, tuple(parameter.shape)
    if parameter.is_meta:
        raise ValueError(f"{name} is offloaded, so a flip would not reach it. Load the model with it in memory.")
    if len(fault.index) != len(shape):
        raise ValueError(f"{name} has shape {shape}, so its index needs {len(shape)} numbers, not {fault.index}.")
    closest = tuple(min(at, size - 1) for at, size in zip(fault.index, shape, strict=True))
    if closest != fault.index:
        raise ValueError(f"Index {fault.index} is outside {name}, of shape {shape}. The nearest valid is {closest}.")
    if fault.format not in (None, form.name):
        raise ValueError(
            f"This fault flips {fault.format} bits, but {name} is stored as {form.name}. "
            f"Load the model with storage={fault.format!r}."
        )
    if fault.bits[-1] >= form.width:
        raise ValueError(f"Bit {fault.bits[-1]} is outside {form.name}, whose highest bit is {form.width - 1}.")


def as_integers(tensor: Tensor) -> Tensor:
    """A view of a tensor's bits. Copying through it keeps even a NaN's payload."""
    return tensor.detach().view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def pattern_of(value: Tensor, form: Format) -> int:
    return int(as_integers(value.to(getattr(torch, form.name)))) % 2**form.width


def flipped(value: Tensor, form: Format, mask: int) -> Tensor:
    """One number with the bits of `mask` flipped in its stored form."""
    if not mask:
        return value
    stored = value.to("cpu", getattr(torch, form.name), copy=True)
    as_integers(stored).bitwise_xor_(mask - (mask >> form.width - 1 << form.width))
    return stored


def write(tensor: Tensor, index: tuple[int, ...], value: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        as_integers(tensor.data)[index] = as_integers(value.to(tensor.dtype)).item()
