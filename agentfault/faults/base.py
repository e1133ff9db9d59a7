"""What all faults have in common, and the sites at which they act."""

import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, ClassVar, Literal, Self

from agentfault.errors import unknown

Site = Literal["weight", "activation", "cache", "api", "tool", "team"]
"""Where a fault acts. Sites are a closed set, and kinds are open: code that runs faults knows only sites."""
HARDWARE: tuple[Site, ...] = ("weight", "activation", "cache")

Moment = tuple[int, int]
"""A turn of one agent and a token of its reply, both from 0. Token 0 comes with the reading of the prompt."""

_signature: Callable[[type], inspect.Signature] = cache(inspect.signature)


class Fault:
    """A frozen value. Each kind is a dataclass whose constructor takes its own fields, as literals.

    `agent` confines it to one member of a team.
    """

    site: ClassVar[Site]
    agent: str | None

    @property
    def level(self) -> Literal["hardware", "runtime", "team"]:
        """The group that its site belongs to."""
        return "hardware" if self.site in HARDWARE else "team" if self.site == "team" else "runtime"

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments that do not have their default. They make this fault again, also from JSON."""
        parameters = _signature(type(self)).parameters.values()
        return {p.name: getattr(self, p.name) for p in parameters if getattr(self, p.name) != p.default}

    def resolved(self, module: Any) -> Self:
        """This fault, checked against a torch module, with what it leaves to the model filled in."""
        return self

    def __repr__(self) -> str:
        (_, first), *rest = self.arguments().items()
        return f"{type(self).__name__}({first!r}{''.join(f', {name}={value!r}' for name, value in rest)})"


def at_site(faults: Iterable[Fault], *sites: Site) -> tuple[Any, ...]:
    """Those of `faults` that act at one of `sites`, in order. All faults of one site have the same methods."""
    return tuple(fault for fault in faults if fault.site in sites)


def checked_fault(fault: object) -> Fault:
    if not (isinstance(fault, Fault) and is_dataclass(fault)):
        raise TypeError(f"Expected a fault such as BitFlip(...), not {fault!r:.100}.")
    if hidden := vars(fault).keys() - {field.name for field in fields(fault)}:
        raise TypeError(
            f"{type(fault).__name__} keeps {min(hidden)!r} outside its fields, so faults that differ in it would pass "
            "for equal. Make the class a @dataclass(frozen=True), and declare it there."
        )
    return fault


def refuse_hardware(model: Any, faults: Iterable[Fault]) -> tuple[Fault, ...]:
    listed = tuple(map(checked_fault, faults))
    for fault in listed:
        if fault.level == "hardware":
            raise TypeError(
                f"A {type(fault).__name__} needs a model from load_model(), and the weights of {model!s:.100} are "
                "out of reach. A hosted model takes ApiFault, ToolFault and TeamFault."
            )
    return listed


def known_name(name: object, names: Collection[str], what: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be text, such as {next(iter(names))!r}, not {name!r:.200}.")
    if name not in names:
        raise unknown(what, name, names)
    return name


def agent_name(agent: object) -> str | None:
    if agent is not None and not (isinstance(agent, str) and agent):
        raise TypeError(f'agent must be the name of a team member, such as "planner", not {agent!r:.200}.')
    return agent
