"""`inject()`: which faults are in force, for which model and caller."""

import asyncio
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Self

from agentfault.bits import WeightChange
from agentfault.display import view
from agentfault.faults.base import Fault
from agentfault.faults.hosted import hosted_name, refuse_hardware, same_hosted
from agentfault.faults.showing import Showing, describe, is_shown
from agentfault.faults.sites import module_in, resolve

_open: list["Injection"] = []
_entered: ContextVar[tuple[object, ...]] = ContextVar("agentfault_entered", default=())
"""The marks of the blocks around this code. Tasks and `asyncio.to_thread` inherit them."""


class Injection:
    """The `with` block that `inject()` returns. `changes` says what each weight fault does to its weight."""

    def __init__(self, model: Any, faults: Iterable[Fault]) -> None:
        self._model = model
        module = None if hosted_name(model) else module_in(model)
        self._faults = refuse_hardware(model, faults) if module is None else resolve(module, faults)
        self._showing = None if module is None else Showing(module, filter(is_shown, self._faults))

    @property
    def changes(self) -> tuple[WeightChange, ...]:
        return describe(self._showing.module, self._faults) if self._showing else ()

    def __enter__(self) -> Self:
        if self in _open:
            raise ValueError("This injection is already in force. Call inject() again for another block.")
        self._mark, self._thread, self._task = object(), threading.current_thread(), _current_task()
        around = [block._mark for block in list(_open) if block._mark in _entered.get()]
        _entered.set((*around, self._mark))
        try:
            _open.append(self)
            if self._showing:
                self._showing.__enter__()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self._showing:
                self._showing.__exit__()
        finally:
            if self in _open:
                _open.remove(self)

    def _is_around_caller(self) -> bool:
        """A block that outlives its task, as one left open by a notebook's cell does, is its thread's."""
        taskless = self._task is None or self._task.done()
        return self._mark in _entered.get() or (taskless and self._thread is threading.current_thread())

    def _faults_in(self, model: Any) -> Sequence[Fault] | None:
        """Its faults under the names of `model`, or None if it is a block for another model."""
        if self._showing is None:
            return self._faults if hosted_name(model) and same_hosted(self._model, model) else None
        if hosted_name(model):
            return None
        module = module_in(model)
        return self._faults if module is self._showing.module else self._showing.under_names_of(module) or None

    def __repr__(self) -> str:
        return "\n".join(view("weights.faults_text")(self._faults, self.changes)) or "No faults"

    def _repr_html_(self) -> str:
        return view("weights.faults_html")(self._faults, self.changes)


def inject(model: Any, *faults: Fault | Sequence[Fault]) -> Injection:
    """Put faults in force for the code inside a `with` block.

        with inject(model, BitFlip("model.layers.0.self_attn.q_proj.weight", (18, 780), bits=(10, 14))):
            faulty = run_agent(model, "agentdojo/slack-u3-i3")

    `model` comes from `load_model()`, or is any torch module. Its weights show lasting flips inside the block, and
    are restored bit for bit however the block ends. Blocks nest, and a bit flipped twice is as it was. Each thread
    and coroutine has its own.

    For API, tool and team faults `model` may also be an Inspect model or its name. On a server from `serve()`, the
    faults cover every request, from any thread, while the block is open.
    """
    groups: list[Any] = [group if isinstance(group, list | tuple) else [group] for group in faults]
    listed = [fault for group in groups for fault in group]
    return model._inject(listed) if hasattr(type(model), "_inject") else Injection(model, listed)


def injected(model: Any) -> tuple[Fault, ...]:
    """The faults that the caller has in force in `model`. Without a block of its own, no other may have any."""
    blocks = [(block, faults) for block in list(_open) if (faults := block._faults_in(model)) is not None]
    own = [faults for block, faults in blocks if block._is_around_caller()]
    if not own and (others := [faults[0] for _, faults in blocks if faults]):
        raise ValueError(
            f"Another thread or coroutine has injected {others[0]!r:.200} into this model, and its block does not "
            "reach here. For a faulted run, open the inject() block in this worker. For a clean one, open an empty "
            "one: with inject(model)."
        )
    return tuple(sorted((fault for faults in own for fault in faults), key=is_shown, reverse=True))


def _current_task() -> "asyncio.Task[Any] | None":
    with suppress(RuntimeError):  # No event loop runs here.
        return asyncio.current_task()
    return None
