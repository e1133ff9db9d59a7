"""Shows weight faults in a module's own weights, and gives its values under any others."""

import heapq
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from agentfault.bits import WeightChange
from agentfault.display import MOST_ROWS
from agentfault.faults.base import Fault, at_site
from agentfault.faults.resolving import expand, resolve, stored
from agentfault.faults.storage import Patterns, from_integers, read, write
from agentfault.faults.weight import Timed, WeightFault, by_parameter

_turnstile = threading.RLock()
_weights = threading.RLock()


@dataclass(eq=False)
class _Shown:
    """The faults that a parameter shows now, by block, and the bits that they have replaced."""

    parameter: Tensor
    blocks: dict["Showing", list[WeightFault]] = field(default_factory=dict)
    clean: Patterns = field(default_factory=dict)

    def refresh(self) -> None:
        """Write what the blocks ask for. An interrupt at any line leaves enough to do it again."""
        faulty = _held(self.parameter, [fault for faults in self.blocks.values() for fault in faults])
        self.clean = read(self.parameter, list(faulty)) | self.clean
        write(self.parameter, self.clean | faulty)
        self.clean = {index: self.clean[index] for index in faulty}


_shown: dict[int, _Shown] = {}
"""By the id of the parameter."""


class Showing:
    """Has `module` hold these resolved faults, from `show()` until `restore()`."""

    def __init__(self, module: nn.Module, faults: Iterable[Timed]) -> None:
        self.module, self.faults = module, tuple(faults)
        self._made: list[_Shown] = []

    def under_names_of(self, module: nn.Module) -> list[Fault]:
        """Those of its faults that are in parameters of `module`, which may hold its own module or be part of it."""
        by_id = {id(shown.parameter): shown.blocks.get(self, ()) for shown in self._made}
        return [replace(f, parameter=name) for name, p in module.named_parameters() for f in by_id.get(id(p), ())]

    def show(self) -> None:
        by_name = by_parameter(expand(self.module, self.faults))
        with _turnstile, _weights:
            for name, faults in by_name.items():
                parameter = self.module.get_parameter(name)
                shown = _shown.get(id(parameter)) or _Shown(parameter)
                self._made.append(shown)
                _shown[id(parameter)] = shown
                shown.blocks[self] = faults
                shown.refresh()

    def restore(self) -> None:
        """Undo `show`, however far it got."""
        interrupt = None
        while self._made:
            try:
                self._undo()
            except KeyboardInterrupt as error:  # The weights come first; the interrupt follows.
                interrupt = error
        if interrupt:
            raise interrupt

    def _undo(self) -> None:
        with _turnstile, _weights:
            for shown in self._made:
                shown.blocks.pop(self, None)
                shown.refresh()
                if not shown.blocks and _shown.get(id(shown.parameter)) is shown:
                    del _shown[id(shown.parameter)]
            self._made = []


def describe(module: nn.Module, faults: Iterable[Fault]) -> tuple[WeightChange, ...]:
    """What weight faults do to their stored numbers, in order from the clean ones. One in many gives its largest."""
    earlier: dict[object, list[WeightFault]] = {}

    def change(fault: WeightFault) -> WeightChange:
        parameter = module.get_parameter(fault.parameter)
        storage, clean = stored(parameter), _clean(parameter, [fault])[fault.index]
        here = earlier.setdefault((fault.parameter, storage.number(fault)), [])
        here.append(fault)
        return storage.change(here[:-1], fault, from_integers([clean], parameter.dtype)[0])

    changes: list[WeightChange] = []
    with _turnstile, _weights:
        for fault in at_site(resolve(module, faults), "weight"):
            changes += heapq.nlargest(MOST_ROWS, map(change, fault.flips(module)), _size)
    return tuple(changes)


def alters(module: nn.Module, fault: Fault) -> bool:
    """False for a resolved fault that leaves the weights as they are, as a bit does that is stuck at its own value."""
    flips = expand(module, [fault])
    if fault.site != "weight" or any(flip.always_fires for flip in flips):
        return True
    with _turnstile, _weights:
        return any(_held(module.get_parameter(flip.parameter), [flip]) for flip in flips)


@contextmanager
def steady_weights() -> Iterator[None]:
    """Keep every `inject()` from writing meanwhile. One that is waiting goes first, so that it cannot starve."""
    with _turnstile:
        pass
    with _weights:
        yield


def shows_faults(parameter: Tensor) -> bool:
    return id(parameter) in _shown


def values_under(parameter: Tensor, faults: Iterable[WeightFault] = ()) -> Tensor:
    """A parameter's values under exactly `faults`, whatever it shows. Call inside `steady_weights()`; do not write."""
    listed = list(faults)
    if not listed and not shows_faults(parameter):
        return parameter.data
    values = parameter.data.clone()
    write(values, _replaced(parameter) | _held(parameter, listed))
    return values


def _size(change: WeightChange) -> float:
    old, new = change.weight
    return math.inf if math.isnan(new - old) else abs(new - old)


def _replaced(parameter: Tensor) -> Patterns:
    return _shown[id(parameter)].clean if shows_faults(parameter) else {}


def _clean(parameter: Tensor, faults: Sequence[WeightFault]) -> Patterns:
    now, replaced = read(parameter, [fault.index for fault in faults]), _replaced(parameter)
    return {index: replaced.get(index, pattern) for index, pattern in now.items()}


def _held(parameter: Tensor, faults: Sequence[WeightFault]) -> Patterns:
    return stored(parameter).held(faults, _clean(parameter, faults), parameter.dtype) if faults else {}
