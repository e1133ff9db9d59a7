"""Models whose weights are out of reach, and the faults that they can take."""

from collections.abc import Iterable
from typing import Any

from agentfault.faults.base import Fault, checked_fault


def hosted_name(model: Any) -> str | None:
    """The name of an Inspect model, given as an object or by that name. None for anything else."""
    if isinstance(model, str):
        return model
    return str(model) if any(kind.__module__.startswith("inspect_ai.model") for kind in type(model).__mro__) else None


def same_hosted(one: Any, other: Any) -> bool:
    """Two objects are two models, whatever they are called. A name stands for every model of that name."""
    return one is other or (str in (type(one), type(other)) and hosted_name(one) == hosted_name(other))


def refuse_hardware(model: Any, faults: Iterable[Fault]) -> tuple[Fault, ...]:
    listed = tuple(map(checked_fault, faults))
    for fault in listed:
        if fault.level == "hardware":
            raise TypeError(
                f"A {type(fault).__name__} needs a model from load_model(), and the weights of {model!s:.100} are "
                "out of reach. A hosted model takes ApiFault, ToolFault and TeamFault."
            )
    return listed
