"""An explorer's state, and what each action does to it. It knows no widget."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from agentfault.analysis.tracing import Trace
from agentfault.bits import Format, WeightChange, get_format
from agentfault.faults.base import Fault
from agentfault.faults.weight import layer_of, module_of
from agentfault.records import Candidates
from agentfault.widgets.explorer.choice import Choice
from agentfault.widgets.explorer.examples import Examples
from agentfault.widgets.explorer.history import Attempt, History
from agentfault.widgets.explorer.pictures import Picture
from agentfault.widgets.explorer.worker import Worker

if TYPE_CHECKING:
    from agentfault.engine.model import Model
    from agentfault.widgets.explorer.live import Live

PAUSE = 0.2
"""Seconds without a click before the heatmap of a new fault is computed."""


class Session:
    """All that is shown belongs to `choice`: a new one clears it, and makes the work in progress stale.

    `busy` says what the worker is doing, `stream` is the reply being written, and `sweep` has the last sweep's runs.
    A sweep outlives the choice: it says what is `swept`, and goes on until `sweep_over` is set.
    `lists` is a token of the picture, with what both models would write after it.
    With `rates`, the map of the recordings shows the larger study, and not the grid.
    """

    def __init__(self, examples: Examples, tasks: Any, settings: dict[str, Any], blocking: bool) -> None:
        self.examples, self._tasks, self.settings = examples, tasks, settings
        self.source: Examples | Live = examples
        self.model_name = examples.model["model"]
        self.on_change: Callable[[], None] = lambda: None
        self.worker = Worker(lambda: self.on_change(), self.fail, blocking)
        self.history, self.has_presets, self.loading = History(), True, False
        self.sweep: dict[str, Attempt | None] = {}
        self.swept, self.several, self.rates = "", False, False
        self.closed, self.sweep_over = threading.Event(), threading.Event()
        self.sweep_over.set()
        self.choice = self._opening = examples.choice(examples.opening.faulty)
        self._clear()

    def _clear(self) -> None:
        self.worker.cancel()
        self.faults: tuple[Fault, ...] = ()
        self.stored: WeightChange | None = None
        self.attempt: Attempt | None = None
        self.picture: Picture | None = None
        self.lists: tuple[int, Candidates | None, Candidates | None] | None = None
        self.stream: tuple[str, int, str] | None = None
        self.error: Exception | None = None
        self.busy = self.notice = ""

    def fail(self, error: Exception) -> None:
        self.error, self.busy, self.stream = error, "", None
        self.sweep_over.set()

    @property
    def cells(self) -> dict[tuple[int, str], str]:
        return {(layer_of(name) or 0, module_of(name)): name for name in self.source.shapes}

    @property
    def form(self) -> Format:
        """The format whose bits are on offer."""
        if self.stored:
            return self.stored.form
        return get_format(self.source.storage if self.choice.in_weight else self.source.arithmetic)

    def choose(self, choice: Choice) -> None:
        self._clear()
        self.choice, source = choice, self.source
        self.stored = source.stored(choice.parameter, choice.index, choice.scale) if choice.in_weight else None
        self.choice = replace(choice, bits=tuple(bit for bit in choice.bits if bit < self.form.width))
        self.faults = source.resolve(self.choice.faults())
        self.attempt = self.history.attempts.get((choice.task, self.faults))
        if isinstance(source, Examples):
            self.attempt = self.attempt or self._recorded(self.choice)
            if self.attempt:
                self.attempt.picture = self.attempt.picture or source.picture(self.attempt.trace)
        if self.attempt and self.attempt.picture:
            self._show(self.attempt.picture)
        elif self.faults and not isinstance(source, Examples):
            self.busy = "Measuring the layers…"
            self.worker.submit(partial(self._measure, source, choice.task, self.faults, self.attempt), pause=PAUSE)

    def change(self, **fields: Any) -> None:
        self.choose(replace(self.choice, **fields))

    def toggle(self, bit: int) -> None:
        """Choose this bit alone, as the recordings have it, or with `several`, add or remove it."""
        bits = self.choice.bits if self.several else ()
        recorded = self.attempt and not self.source.live and not self.several
        self.change(bits=tuple(other for other in bits if other != bit) if bit in bits else (*bits, bit))
        if recorded and self.faults and not self.attempt:
            self.nearest()
            self.notice = "That preset has no recording of this bit, so this is the map's weight in the same matrix."

    def switch_map(self) -> None:
        self.rates = not self.rates

    def read_ahead(self) -> None:
        """Read the grid once the screen is up, so that the first click need not wait for it."""
        if not self.worker.blocking:
            self.worker.submit(lambda _: self.examples.grid, pause=2 * PAUSE, stale=self.closed)

    def combine(self, several: bool) -> None:
        self.several = several

    def nearest(self) -> None:
        self.choose(self.examples.nearest(self.choice))

    def cell(self, layer: int, module: str) -> None:
        """Move to a matrix, or to the layer's first if it has none of that name."""
        cells = self.cells
        parameter = cells.get((layer, module)) or next(name for (at, _), name in cells.items() if at == layer)
        self.choose(self.source.enter(parameter, self.choice))

    def largest(self) -> None:
        self.change(index=self.source.largest(self.choice.parameter))

    def preset(self, name: str) -> None:
        self.choose(self.examples.choice(self.examples.presets[name].faulty))

    def random(self) -> None:
        self.choose(self.source.random(self.choice.task))

    def keep(self) -> None:
        """Keep the fault, to act together with the next."""
        self.change(kept=self.faults or self.choice.faults(), bits=(), kind="flip")

    def recall(self, number: int) -> None:
        self.choose([*self.history.attempts.values()][number].choice)

    def reset(self) -> None:
        self.sweep_over.set()
        self.sweep = {}
        self.choose(self._opening)

    def token(self, token: int) -> None:
        picture, source = self.picture, self.source
        if picture is None or not 0 <= token < len(picture.tokens):
            return
        self.lists = wanted = (token, *picture.lists(token))
        lasting = all(getattr(fault, "lasting", False) for fault in picture.faults)
        if None in wanted and lasting and not isinstance(source, Examples):
            turn = picture.clean.turns[picture.number]
            read = (*turn.prompt_ids, *turn.token_ids)[: token + 1]

            def compute(stale: threading.Event) -> None:
                if self.lists is wanted:
                    clean, faulty = (source.likeliest(read, faults) for faults in ((), picture.faults))
                    with self.worker.changing(stale):
                        self.lists = (token, clean, faulty) if self.lists is wanted else self.lists

            self.worker.submit(compute)

    def run(self) -> None:
        if isinstance(self.source, Examples):
            raise ValueError("A run needs the model. Press Go live first.")
        choice, faults = self.choice, self.source.resolve(self.choice.faults())
        if not faults:
            raise ValueError("No bit is chosen. Click one, and then run.")
        self.worker.cancel()
        self.attempt, self.error, self.notice, self.busy = None, None, "", "Running the agent…"
        self.worker.submit(partial(self._run, self.source, choice, faults))

    def sweep_bits(self) -> None:
        choices = {f"bit {bit}": replace(self.choice, bits=(bit,)) for bit in reversed(range(self.form.width))}
        self._sweep(choices, f"each bit of {self.choice.place}")

    def sweep_layers(self) -> None:
        if not self.choice.bits:
            raise ValueError("No bit is chosen. Click one, and then sweep the layers.")
        module = module_of(self.choice.parameter)
        names = {layer: name for (layer, other), name in self.cells.items() if other == module}
        choices = {f"layer {layer}": self.source.enter(name, self.choice) for layer, name in names.items()}
        self._sweep(choices, f"bit {'+'.join(map(str, self.choice.bits))} in each layer's {module}")

    def stop(self) -> None:
        self.sweep_over.set()
        self.worker.cancel()
        self.busy, self.stream = "Stopping…", None
        self.worker.submit(partial(self._finish, notice="Stopped."))

    def go_live(self) -> None:
        def load(closed: threading.Event) -> None:
            try:
                self.use(self.examples.load_model(), keep_choice=True)
            finally:
                with self.worker.changing(closed):
                    self.loading = False

        if not self.loading and not self.source.live:
            self.loading = True
            self.worker.submit(load, stale=self.closed)

    def use(self, model: "Model", *, keep_choice: bool = False) -> None:
        """Go live. The recorded examples stay on offer as choices if they are of this model, but never as results."""
        from agentfault.widgets.explorer.live import Live

        same = (model.name, model.storage) == (self.examples.model["model"], self.examples.storage)
        tasks = "classroom" if self._tasks is None else self._tasks
        live = Live(model, [tasks, *(self.examples.tasks if same else ())], self.settings)
        with self.worker.changing(self.closed):
            self.source, self.has_presets, self.history, self.sweep = live, same, History(), {}
            self.model_name, self.several = model.name, True
            if not same:
                middle, top = [*live.shapes][len(live.shapes) // 2], get_format(model.storage).width - 2
                self._opening = live.enter(middle, Choice("", middle, (0, 0), (top,)))
            if not same or self._tasks is not None:
                self._opening = replace(self._opening, task=live.tasks[0])
            self.choose(self.choice if keep_choice and same else self._opening)

    def _recorded(self, choice: Choice) -> Attempt | None:
        key = (choice.task, self.source.resolve(choice.faults()))
        if key not in self.history.attempts and (found := self.examples.trace(key)):
            self.history.add(Attempt(choice, found))
        return self.history.attempts.get(key)

    def _show(self, picture: Picture) -> None:
        self.picture, self.lists = picture, (picture.focus, *picture.lists(picture.focus))

    def _sweep(self, choices: dict[str, Choice], about: str) -> None:
        source, self.swept = self.source, f"{about}, on {self.choice.task}"
        if isinstance(source, Examples):
            self.sweep = {label: self._recorded(choice) for label, choice in choices.items()}
            return
        faults = [source.resolve(choice.faults()) for choice in choices.values()]
        self.worker.cancel()
        self.sweep_over.set()
        self.sweep, self.sweep_over = dict.fromkeys(choices), threading.Event()
        self.error, self.notice, self.busy = None, "", ""

        def work(stale: threading.Event) -> None:
            def keep(number: int, found: Trace) -> None:
                label, choice = [*choices.items()][number]
                with self.worker.changing(stale):
                    self.sweep[label] = attempt = Attempt(choice, found)
                    self.history.add(attempt)
                    self.stream = None

            source.run(choices[next(iter(choices))].task, faults, stale, partial(self._stream, stale), keep)
            with self.worker.changing(stale):
                stale.set()
                self.choose(self.choice)

        self.worker.submit(work, stale=self.sweep_over)

    # The rest runs on the worker.

    def _run(self, live: "Live", choice: Choice, faults: tuple[Fault, ...], stale: threading.Event) -> None:
        traces: dict[int, Trace] = {}
        live.run(choice.task, [faults], stale, partial(self._stream, stale), traces.__setitem__)
        attempt = Attempt(choice, traces[0])
        with self.worker.changing(stale):
            self.history.add(attempt)
            self.attempt, self.stream, self.busy = attempt, None, "Measuring the layers…"
            self.picture = self.lists = None
        self._measure(live, choice.task, faults, attempt, stale)

    def _measure(
        self, live: "Live", task: str, faults: tuple[Fault, ...], attempt: Attempt | None, stale: threading.Event
    ) -> None:
        if attempt:
            picture = attempt.picture = live.picture(attempt.trace)
        else:
            picture = live.preview(live.twin(task, stale, partial(self._stream, stale)), faults)
        with self.worker.changing(stale):
            self._show(picture)
            self.busy, self.stream = "", None

    def _stream(self, stale: threading.Event, side: str, turn: int, text: str) -> None:
        with self.worker.changing(stale):
            self.stream = (side, turn, text)

    def _finish(self, stale: threading.Event, notice: str) -> None:
        with self.worker.changing(stale):
            self.busy, self.notice = "", notice
