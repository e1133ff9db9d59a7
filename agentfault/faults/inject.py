"""`inject()`: which faults are in force, for which model and caller."""

import asyncio
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Self

from agentfault.bits import WeightChange
from agentfault.display import view
from agentfault.faults.base import Fault, checked_fault, refuse_hardware
from agentfault.faults.weight import is_shown
from agentfault.settings import hosted_name

_open: list["Injection"] = []
"""Every block that is in force, oldest first."""
_entered: ContextVar[tuple[object, ...]] = ContextVar("agentfault_entered", default=())
"""The marks of the blocks around this code. Tasks and `asyncio.to_thread` inherit them."""


class Injection:
    """The `with` block that `inject()` returns.

    Whatever stands in for a model, as a server or a stored study does, has a method `_inject(faults)`. It checks the
    faults and returns one of these, with itself as `model`.
    """

    def __init__(self, model: Any, faults: Iterable[Fault], changes: Iterable[WeightChange] = ()) -> None:
        self._model, self._faults, self._changes = model, tuple(faults), tuple(changes)

    @property
    def changes(self) -> tuple[WeightChange, ...]:
        """What each weight fault does to its weight."""
        return self._changes

    def __enter__(self) -> Self:
        if self in _open:
            raise ValueError("This injection is already in force. Call inject() again for another block.")
        self._mark, self._thread, self._task = object(), threading.current_thread(), _current_task()
        around = [block._mark for block in list(_open) if block._mark in _entered.get()]
        _entered.set((*around, self._mark))
        try:
            self._begin()
            _open.append(self)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._end()
        finally:
            if self in _open:
                _open.remove(self)

    def _begin(self) -> None:
        """What entering does before the block is listed."""

    def _end(self) -> None:
        """Undo `_begin`, however far it got."""

    def _is_around_caller(self) -> bool:
        """A block that outlives its task, as one left open by a notebook's cell does, is its thread's."""
        taskless = self._task is None or self._task.done()
        return self._mark in _entered.get() or (taskless and self._thread is threading.current_thread())

    def _faults_in(self, model: Any) -> Sequence[Fault] | None:
        """Its faults under the names of `model`, or None if it is a block for another model."""
        # Two objects are two models, whatever they are called. A name stands for every model of that name.
        named = str in (type(self._model), type(model)) and hosted_name(self._model) == hosted_name(model)
        return self._faults if named or self._model is model else None

    def __repr__(self) -> str:
        return "\n".join(view("weights.faults_text")(self._faults, self.changes)) or "No faults"

    def _repr_html_(self) -> str:
        return view("weights.faults_html")(self._faults, self.changes)


class _InWeights(Injection):
    """A block whose model has a torch module, which shows the lasting weight faults. Only this one needs torch."""

    def __init__(self, model: Any, faults: Iterable[Fault]) -> None:
        from agentfault.faults.resolving import module_in, resolve
        from agentfault.faults.showing import Showing

        module = module_in(model)
        super().__init__(module, resolve(module, faults))
        self._showing = Showing(module, filter(is_shown, self._faults))

    @property
    def changes(self) -> tuple[WeightChange, ...]:
        from agentfault.faults.showing import describe

        return describe(self._model, self._faults)

    def _begin(self) -> None:
        self._showing.show()

    def _end(self) -> None:
        self._showing.restore()

    def _faults_in(self, model: Any) -> Sequence[Fault] | None:
        from agentfault.faults.resolving import module_in

        if hosted_name(model) or _stands_in(model):
            return None
        module = module_in(model)
        return self._faults if module is self._model else self._showing.under_names_of(module) or None


def inject(model: Any, *faults: Fault | Sequence[Fault]) -> Injection:
    """Put faults in force for the code inside a `with` block.

    All faults are checked first. A module's own weights show them inside the block, unless they have `start`, `stop` or
    `agent`, and are restored bit for bit however it ends. Blocks nest, and a bit flipped twice is as it was.

    A run has exactly the faults of the blocks around it. Each thread and coroutine has its own, and `asyncio` tasks and
    `asyncio.to_thread` inherit them. A pool's worker inherits none, so its run is refused while a block is open
    elsewhere: open the block in the worker, or an empty `inject(model)` for a clean run.

    Args:
        model: From `load_model()` or `Results.playback()`, or any torch module. For API, tool and team faults, also an
            Inspect model or its name. On a server from `serve()`, the faults cover every request, from any thread.
        *faults: Faults, or lists of them.

    Returns:
        The block. Its `changes` say what each weight fault does to its weight.

    Example:
        ```python
        with af.inject(model, fault) as injection:
            print(injection)  # the bits by field, and the old and new value
            faulty = af.run_agent(model, "classroom/pay-bill", max_tokens=8)
        ```
    """
    groups: list[Any] = [group if isinstance(group, list | tuple) else [group] for group in faults]
    listed = tuple(checked_fault(fault) for group in groups for fault in group)
    if _stands_in(model):
        return model._inject(listed)
    return Injection(model, refuse_hardware(model, listed)) if hosted_name(model) else _InWeights(model, listed)


def open_blocks(model: Any) -> list[Any]:
    """The blocks that anyone has open on something that stands in for a model, oldest first."""
    return [block for block in list(_open) if block._model is model]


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


def _stands_in(model: Any) -> bool:
    return hasattr(type(model), "_inject")


def _current_task() -> "asyncio.Task[Any] | None":
    with suppress(RuntimeError):  # No event loop runs here.
        return asyncio.current_task()
    return None
