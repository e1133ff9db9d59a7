"""Checks faults against a module, and finds the stored numbers that they hit."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor, nn

from agentfault.bits import FORMATS, QUANTISED, SCALE, Format
from agentfault.errors import unknown
from agentfault.faults.base import Fault, at_site, checked_fault
from agentfault.faults.bitflip import BitFlip
from agentfault.faults.filters import Names, Numbers, unravel
from agentfault.faults.quantised import Codes, codes_of
from agentfault.faults.selection import select
from agentfault.faults.storage import Floats, Index
from agentfault.faults.weight import WeightFault

AnyFault = TypeVar("AnyFault", bound=Fault)

STORAGE_ATTRIBUTE = "agentfault_storage"
"""Set on a parameter whose values are held in a wider format than the one whose bits flip."""


def module_in(target: Any) -> nn.Module:
    """The torch module of a loaded model, or `target` if it is a module itself."""
    module = target if isinstance(target, nn.Module) else getattr(target, "module", None)
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a model from load_model() or a torch.nn.Module, not {target!r:.100}.")
    return module


def stored(parameter: Tensor, name: str = "This parameter") -> Floats | Codes:
    held = getattr(parameter, STORAGE_ATTRIBUTE, str(parameter.dtype).removeprefix("torch."))
    plain = type(parameter) in (nn.Parameter, Tensor)
    if held not in FORMATS or not plain:
        kind = held if plain else f"{type(parameter).__name__} ({held})"
        raise ValueError(
            f"{name} is stored as {kind}. Bits can be flipped in {', '.join(FORMATS)}, and in the "
            f"{', '.join(QUANTISED)} that load_model(storage=...) makes of those."
        )
    return codes_of(parameter) or Floats(held)


def storage_of(name: str, parameter: Tensor, scale: bool = False) -> Format:
    """The format whose bits flip in a parameter, or in its scales."""
    form = stored(parameter, name).form
    if scale and form.name not in QUANTISED:
        raise ValueError(
            f"{name} is stored as {form.name}, which has no scales. "
            "The blocks' matrices have them after load_model(storage='int8'), 'fp8' or 'int4'."
        )
    return SCALE if scale else form


def storage_in(module: nn.Module) -> str:
    """The `storage` of a whole module: that of its quantised matrices, or else of its first parameter."""
    quantised = next(filter(None, map(codes_of, module.parameters())), None)
    name, first = next(module.named_parameters())
    return (quantised or stored(first, name)).form.name


@dataclass(frozen=True)
class Region:
    """The weights of one parameter, or its scales: stored numbers of one format, and the faults that hit them."""

    parameter: str
    shape: tuple[int, ...]
    width: int
    format: str
    scale: bool
    steps: Index
    """For each axis, how many weights lie between one of these numbers and the next."""

    @classmethod
    def of(cls, name: str, parameter: Tensor, scale: bool = False) -> "Region":
        refuse_offloaded(name, parameter)
        width, codes = storage_of(name, parameter, scale).width, codes_of(parameter)
        shape = tuple(codes.scales.shape if codes and scale else parameter.shape)
        steps = tuple(whole // part for whole, part in zip(parameter.shape, shape, strict=True))
        return cls(name, shape, width, storage_of(name, parameter).name, scale, steps)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def flip(self, element: int, bits: Iterable[int], **keywords: Any) -> BitFlip:
        index = [at * step for at, step in zip(unravel(element, self.shape), self.steps, strict=True)]
        return BitFlip(self.parameter, index, bits, format=self.format, scale=self.scale, **keywords)


def regions(module: nn.Module, layers: Numbers, modules: Names) -> list[Region]:
    """All stored numbers of the parameters that the filters choose: their weights, and any scales."""
    return [
        Region.of(name, parameter, scale)
        for name, parameter in select(module, layers, modules).items()
        for scale in ([False, True] if codes_of(parameter) else [False])
    ]


def resolve(module: nn.Module, faults: Iterable[AnyFault]) -> tuple[AnyFault, ...]:
    """Check faults against a module. A weight fault comes back with its format, and a tied tensor's first name."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    resolved: list[Any] = []
    for fault in map(checked_fault, faults):
        if isinstance(fault, WeightFault):
            if fault.parameter not in parameters:
                raise unknown("parameter", fault.parameter, parameters)
            parameter = parameters[fault.parameter]
            name, form = first_names[id(parameter)], _check(fault, parameter)
            settled = (name, form) == (fault.parameter, fault.format)
            resolved.append(fault if settled else replace(fault, parameter=name, format=form))
        else:
            resolved.append(fault.resolved(module))
    return tuple(resolved)


def expand(module: nn.Module, faults: Iterable[Fault]) -> tuple[WeightFault, ...]:
    """The faults in single weights that these resolved faults come to."""
    return tuple(flip for fault in at_site(faults, "weight") for flip in fault.flips(module))


def _check(fault: WeightFault, parameter: Tensor) -> str:
    """The format of a fault that fits `parameter`."""
    name, shape = fault.parameter, tuple(parameter.shape)
    storage = storage_of(name, parameter).name
    refuse_offloaded(name, parameter)
    if len(fault.index) != len(shape):
        raise ValueError(f"{name} has shape {shape}, so its index needs {len(shape)} numbers, not {fault.index}.")
    closest = tuple(min(at, size - 1) for at, size in zip(fault.index, shape, strict=True))
    if closest != fault.index:
        raise ValueError(f"Index {fault.index} is outside {name}, of shape {shape}. The nearest valid is {closest}.")
    checked_format(fault.format, name, storage)
    form = storage_of(name, parameter, fault.scale)
    if fault.bits[-1] >= form.width:
        raise ValueError(f"Bit {fault.bits[-1]} is outside {form.name}, whose highest bit is {form.width - 1}.")
    return storage


def refuse_offloaded(name: str, parameter: Tensor) -> None:
    if parameter.is_meta:
        raise ValueError(
            f"{name} is offloaded, so a flip would not reach it. Load the model with it in memory, "
            "or keep to the weights that are there, with layers=."
        )


def checked_format(wanted: str | None, place: str, storage: str) -> str:
    if wanted not in (None, storage):
        raise ValueError(
            f"This fault flips {wanted} bits, but {place} is stored as {storage}. "
            f"Load the model with storage={wanted!r}."
        )
    return storage
