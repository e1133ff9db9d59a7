"""Shows weight faults in a module's own weights, and gives its values under any others."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeGuard

from torch import Tensor, nn

from agentfault.bits import WeightChange, get_format
from agentfault.faults.base import Fault
from agentfault.faults.bitflip import WeightFault, under
from agentfault.faults.sites import flipped, pattern_of, resolve, write

_turnstile = threading.RLock()
_weights = threading.RLock()


@dataclass(frozen=True, eq=False)
class _Flip:
    """A fault that a parameter shows now, with the value that the weight has without any fault."""

    thread: int
    parameter: Tensor
    fault: WeightFault
    clean: Tensor


_flips: dict[int, dict[tuple[int, ...], list[_Flip]]] = {}
"""By the id of the parameter, then by index."""


def is_shown(fault: Fault) -> TypeGuard[WeightFault]:
    """Whether `inject()` writes this fault into the module: it is in a weight, for every agent and all the time."""
    return isinstance(fault, WeightFault) and fault.agent is None and fault.lasting


class Showing:
    """A `with` block in which `module` holds these resolved faults."""

    def __init__(self, module: nn.Module, faults: Iterable[WeightFault]) -> None:
        self._module, self._faults = module, tuple(faults)
        self._made: list[_Flip] = []

    def __enter__(self) -> None:
        try:
            with _turnstile, _weights:
                for fault in self._faults:
                    parameter = self._module.get_parameter(fault.parameter)
                    flip = _Flip(threading.get_ident(), parameter, fault, _clean_value(parameter, fault.index))
                    self._made.append(flip)
                    _flips.setdefault(id(parameter), {}).setdefault(fault.index, []).append(flip)
                    _show(flip)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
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
            for flip in self._made:
                index, by_index = flip.fault.index, _flips.get(id(flip.parameter), {})
                by_index[index] = [other for other in by_index.get(index, []) if other is not flip]
                _show(flip)
                if not by_index[index]:
                    del by_index[index]
                if not by_index:
                    _flips.pop(id(flip.parameter), None)
            self._made = []


def injected(module: nn.Module) -> tuple[WeightFault, ...]:
    """The faults that the calling thread has in force in `module`, under that module's names."""
    if not _flips:
        return ()
    with _turnstile, _weights:
        return tuple(
            replace(flip.fault, parameter=name)
            for name, parameter in module.named_parameters()
            for flips in _flips.get(id(parameter), {}).values()
            for flip in flips
            if flip.thread == threading.get_ident()
        )


def describe(module: nn.Module, faults: Iterable[Fault]) -> tuple[WeightChange, ...]:
    """What each weight fault does to its weight, starting from the clean value and applying them in order."""
    patterns: dict[tuple[str, tuple[int, ...]], int] = {}
    changes = []
    for fault in resolve(module, [fault for fault in faults if isinstance(fault, WeightFault)]):
        site, form = (fault.parameter, fault.index), get_format(fault.format)
        if site not in patterns:
            patterns[site] = pattern_of(_clean_value(module.get_parameter(fault.parameter), fault.index), form)
        old = patterns[site]
        patterns[site] = fault.applied(old)
        changes.append(WeightChange(fault.parameter, fault.index, form.name, old, patterns[site]))
    return tuple(changes)


@contextmanager
def steady_weights() -> Iterator[None]:
    """Keep every `inject()` from writing meanwhile. One that is waiting goes first, so that it cannot starve."""
    with _turnstile:
        pass
    with _weights:
        yield


def shows_faults(parameter: Tensor) -> bool:
    return id(parameter) in _flips


def values_under(parameter: Tensor, faults: Iterable[WeightFault] = ()) -> Tensor:
    """A parameter's values under exactly `faults`, whatever it shows. Call inside `steady_weights()`; do not write."""
    by_index: dict[tuple[int, ...], list[WeightFault]] = {}
    for fault in faults:
        by_index.setdefault(fault.index, []).append(fault)
    if not by_index and not shows_faults(parameter):
        return parameter.data
    values = parameter.data.clone()
    for index, flips in _flips.get(id(parameter), {}).items():
        write(values, index, flips[0].clean)
    for index, here in by_index.items():
        write(values, index, _under(values[index], here))
    return values


def _under(clean: Tensor, faults: list[WeightFault]) -> Tensor:
    if not faults:
        return clean
    form = get_format(faults[0].format)
    old = pattern_of(clean, form)
    return flipped(clean, form, old ^ under(old, faults))


def _flips_at(parameter: Tensor, index: tuple[int, ...]) -> list[_Flip]:
    return _flips.get(id(parameter), {}).get(index, [])


def _clean_value(parameter: Tensor, index: tuple[int, ...]) -> Tensor:
    with _turnstile, _weights:
        shown = _flips_at(parameter, index)
        return shown[0].clean if shown else parameter.data[index].clone()


def _show(flip: _Flip) -> None:
    index = flip.fault.index
    write(flip.parameter, index, _under(flip.clean, [other.fault for other in _flips_at(flip.parameter, index)]))
