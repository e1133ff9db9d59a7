"""`inject()`: which faults are in force, for which model and thread."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Self

from agentfault.bits import WeightChange
from agentfault.faults import injection
from agentfault.faults.base import Fault
from agentfault.faults.hosted import hosted_name, refuse_hardware
from agentfault.faults.sites import module_in, resolve
from agentfault.views.weights import faults_html, faults_text

_open: list["Injection"] = []


def _key(model: Any) -> object:
    return hosted_name(model) or module_in(model)


class Injection:
    """The `with` block that `inject()` returns. `changes` says what each weight fault does to its weight."""

    def __init__(self, model: Any, faults: Iterable[Fault]) -> None:
        self._key = _key(model)
        self._module = None if hosted_name(model) else module_in(model)
        self._faults = refuse_hardware(model, faults) if self._module is None else resolve(self._module, faults)
        shown = filter(injection.is_shown, self._faults)
        self._showing = nullcontext() if self._module is None else injection.Showing(self._module, shown)
        self._thread: int | None = None

    @property
    def changes(self) -> tuple[WeightChange, ...]:
        return () if self._module is None else injection.describe(self._module, self._faults)

    def __enter__(self) -> Self:
        if self in _open:
            raise ValueError("This injection is already in force. Call inject() again for another block.")
        try:
            self._thread = threading.get_ident()
            _open.append(self)
            self._showing.__enter__()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._showing.__exit__(None, None, None)
        finally:
            if self in _open:
                _open.remove(self)

    def __repr__(self) -> str:
        return "\n".join(faults_text(self._faults, self.changes)) or "No faults"

    def _repr_html_(self) -> str:
        return faults_html(self._faults, self.changes)


def inject(model: Any, *faults: Fault | Sequence[Fault]) -> Injection:
    """Put faults in force for the calling thread, inside a `with` block.

        with inject(model, BitFlip("model.layers.0.self_attn.q_proj.weight", (18, 780), bits=(10, 14))):
            faulty = run_agent(model, "agentdojo/slack-u3-i3")

    `model` comes from `load_model()`, or is any torch module. Its weights show lasting flips inside the block, and
    are restored bit for bit however the block ends. Blocks nest, and a bit flipped twice is as it was.

    For API, tool and team faults `model` may also be an Inspect model or its name. On a server from `serve()`, the
    faults cover every request, from any thread, while the block is open.
    """
    groups: list[Any] = [group if isinstance(group, list | tuple) else [group] for group in faults]
    listed = [fault for group in groups for fault in group]
    return model._inject(listed) if hasattr(type(model), "_inject") else Injection(model, listed)


def injected(model: Any) -> tuple[Fault, ...]:
    """The faults that the calling thread has in force in `model`."""
    key = _key(model)
    ours = (block for block in list(_open) if block._key == key and block._thread == threading.get_ident())
    others = (fault for block in ours for fault in block._faults if not injection.is_shown(fault))
    return (*(() if hosted_name(model) else injection.injected(module_in(model))), *others)
