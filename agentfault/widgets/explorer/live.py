"""All that the explorer asks of a model. Faults travel with each request, so none is ever put in force."""

import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from threading import Event
from typing import Any

import numpy as np
from IPython import get_ipython

from agentfault.agents.jobs import Job, run_jobs
from agentfault.analysis.tracing import Trace, measure, pictured_turn, trace
from agentfault.bits import WeightChange
from agentfault.engine.model import Model
from agentfault.engine.requests import Request
from agentfault.faults.base import Fault
from agentfault.faults.bitflip import BitFlip
from agentfault.faults.resolving import resolve
from agentfault.faults.sampling import sample_faults
from agentfault.faults.selection import block_matrices
from agentfault.faults.showing import describe, steady_weights, values_under
from agentfault.records import Candidates, Run
from agentfault.settings import Settings
from agentfault.tasks.registry import WORKLOADS, resolve_tasks
from agentfault.widgets.explorer.choice import Choice
from agentfault.widgets.explorer.pictures import Picture

STREAM_PAUSE = 0.1

Faults = tuple[Fault, ...]
OnText = Callable[[str, int, str], None]
"""Is told "clean" or "faulty", the turn, and the reply so far."""


class Live:
    """A model, its tasks, and their clean runs. The methods that take `stop` are slow, and belong on a worker."""

    live = True

    def __init__(self, model: Model, tasks: Any, settings: dict[str, Any]) -> None:
        self.model, self.settings = model, Settings(**settings)
        self.storage, self.arithmetic = model.storage, model.dtype
        self._cases = {case.name: case for case in resolve_tasks(tasks)}
        self.tasks = list(self._cases)
        self.shapes = {name: tuple(p.shape) for name, p in block_matrices(model.module).items() if p.ndim in (2, 3)}
        self._twins: dict[str, Run] = {}
        self._stored = cache(partial(_stored, model))  # Reading a weight waits for the engine's pass to end.

    def resolve(self, faults: Iterable[Fault]) -> Faults:
        return resolve(self.model.module, faults)

    def stored(self, parameter: str, index: tuple[int, ...], scale: bool) -> WeightChange:
        return self._stored(parameter, index, scale)

    def largest(self, parameter: str) -> tuple[int, ...]:
        with steady_weights():
            at = int(values_under(self.model.module.get_parameter(parameter)).abs().argmax())
        return tuple(map(int, np.unravel_index(at, self.shapes[parameter])))

    def enter(self, parameter: str, choice: Choice) -> Choice:
        """Move to this matrix, and keep the row and the column as far as it has them."""
        shape = self.shapes[parameter]
        wanted = (0, *choice.index)[-len(shape) :]
        index = tuple(max(min(at, size - 1), 0) for at, size in zip(wanted, shape, strict=True))
        return replace(choice, parameter=parameter, index=index)

    def random(self, task: str) -> Choice:
        return Choice.of(task, sample_faults(self.model, 1, seed=random.getrandbits(32))[0])

    def spell_model(self) -> str:
        if self.model.source is None:
            return _variable(self.model, "model")
        named = {name: value for name, value in self.model.source.items() if value is not None}
        keywords = [repr(named.pop("model")), *(f"{name}={value!r}" for name, value in named.items())]
        return f"af.load_model({', '.join(keywords)}, reuse=True)"

    def spell_task(self, task: str) -> str:
        """The user's own task has no name that would bring it back."""
        own = self._cases[task].suite.task
        if task.split("/")[0] in WORKLOADS:
            return repr(task)
        return _variable(own if len(own.dataset) == 1 else self._cases[task], "task")

    def twin(self, task: str, stop: Event, on_text: OnText) -> Run:
        if task not in self._twins:
            self._run(task, [()], stop, on_text, lambda _, run: self._twins.update({task: run}))
        return self._twins[task]

    def run(
        self, task: str, faults: Sequence[Faults], stop: Event, on_text: OnText, on_trace: Callable[[int, Trace], None]
    ) -> None:
        """Run the task under each set of faults, in one batch. `on_trace` is told the set's number as it ends."""
        if task in self._twins and self._twins[task].numerics != self.model.numerics():  # Weights edited by hand.
            self._twins.clear()
            self._stored.cache_clear()
        clean = self.twin(task, stop, on_text)
        self._run(task, faults, stop, on_text, lambda number, run: on_trace(number, trace(clean, run)))

    def _run(
        self, task: str, faults: Sequence[Faults], stop: Event, on_text: OnText, on_run: Callable[[int, Run], None]
    ) -> None:
        jobs = [Job(self._cases[task], together, self.settings) for together in faults]
        written: dict[int, list[int]] = {}
        last = 0.0

        def stream(turn: int, tokens: list[int]) -> None:
            nonlocal last
            written.setdefault(turn, []).extend(tokens)
            if time.monotonic() - last >= STREAM_PAUSE:
                last = time.monotonic()
                on_text("faulty" if faults[0] else "clean", turn, self.model.chat.decode(written[turn]))

        on_tokens = stream if len(jobs) == 1 else None
        run_jobs(self.model, jobs, lambda job, run: on_run(jobs.index(job), run), on_tokens=on_tokens, stop=stop)

    def preview(self, clean: Run, faults: Faults) -> Picture:
        """The picture before any faulted run: of the first turn in which a fault is in force."""
        first = min(getattr(fault, "turn", (getattr(fault, "start", None) or (0,))[0]) for fault in faults)
        number = min(first, len(clean.turns) - 1)
        return Picture(clean, faults, None, number, *self._measure(clean, number, faults))

    def picture(self, found: Trace) -> Picture:
        return Picture.of(found, *self._measure(found.clean, pictured_turn(found), found.faulty.faults))

    def _measure(self, clean: Run, number: int, faults: Faults) -> tuple[np.ndarray, tuple[str, ...]]:
        if not clean.turns:
            raise ValueError(f"The clean run of {clean.task!r} has no turn, so there is nothing to measure.")
        return measure(self.model, clean, number, faults)

    def likeliest(self, prompt: Sequence[int], faults: Faults) -> Candidates:
        """The five likeliest tokens after `prompt`. The faults must be lasting ones."""
        (top,) = self.model.engine.submit(Request(tuple(prompt), faults, max_tokens=1)).result().top
        return tuple((self.model.chat.piece(token), chance) for token, chance in top)


def _variable(value: object, kind: str) -> str:
    """What the notebook calls `value`. If nothing, a name that makes the code fail, and not run something else."""
    for name, held in getattr(get_ipython(), "user_ns", {}).copy().items():
        places = (
            {f"{name}[{at}]": item for at, item in enumerate(held)} if type(held) in (list, tuple) else {name: held}
        )
        for place in (place for place, item in places.items() if item is value and not name.startswith("_")):
            return place
    return f"PUT_YOUR_{kind.upper()}_HERE"


def _stored(model: Model, parameter: str, index: tuple[int, ...], scale: bool) -> WeightChange:
    (change,) = describe(model.module, [BitFlip(parameter, index, 0, scale=scale)])
    return replace(change, new=change.old, new_weight=change.old_weight)
