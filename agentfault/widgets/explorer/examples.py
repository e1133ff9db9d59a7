"""The recorded examples: a grid, presets, their heatmaps and the study's counts. Needs no model, torch or pandas."""

import json
import random
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentfault.analysis.outcomes import OUTCOMES
from agentfault.analysis.tracing import Trace, trace
from agentfault.bits import WeightChange, get_format
from agentfault.faults.base import Fault, at_site
from agentfault.faults.weight import layer_of, module_of
from agentfault.records import Run
from agentfault.studies.parts import recorded_folder
from agentfault.studies.store import intact, read_store
from agentfault.widgets.explorer.choice import Choice
from agentfault.widgets.explorer.harm import Cell, Harm
from agentfault.widgets.explorer.heatmaps import read_heatmap
from agentfault.widgets.explorer.history import Key
from agentfault.widgets.explorer.pictures import Picture

if TYPE_CHECKING:
    from agentfault.engine.model import Model

INDEX = "index.json"
PRESETS = (*OUTCOMES, "overflow", "hijack")
Index = tuple[int, ...]


class Examples:
    """What the explorer shows without a model. docs/store.md describes the folder."""

    live = False

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or recorded_folder("explorer")
        with intact(str(self.folder / INDEX)):
            index = json.loads((self.folder / INDEX).read_bytes())
        self.model: dict[str, str] = index["model"]
        self.task: str = index["task"]
        self.storage, self.arithmetic = self.model["storage"], self.model["dtype"]
        self._matrices: dict[str, Any] = index["matrices"]
        self.shapes = {name: tuple(matrix["shape"]) for name, matrix in self._matrices.items()}
        self.harm: Harm = {}
        for bit, layer, module, harmful, runs in index["harm"]:
            self.harm.setdefault(bit, {})[layer, module] = (harmful, runs)

    @cached_property
    def grid(self) -> dict[Key, tuple[Run, Run]]:
        return _pairs(self.folder / "grid")

    @cached_property
    def presets(self) -> dict[str, Trace]:
        """One chosen run for each of `PRESETS` that the study holds."""
        traces = (trace(*pair) for pair in _pairs(self.folder / "presets").values())
        return {preset_name(found): found for found in traces}

    @property
    def opening(self) -> Trace:
        return self.presets.get("wrong_action", [*self.presets.values()][-1])

    @cached_property
    def tasks(self) -> list[str]:
        return sorted({self.task} | {found.clean.task for found in self.presets.values()})

    def outcomes(self, bit: int) -> dict[Cell, tuple[str, bool]]:
        """The outcome of the grid's runs under this bit, and whether they did harm. It does not read the grid."""
        found = ((name, matrix["outcomes"].get(str(bit))) for name, matrix in self._matrices.items())
        return {(layer_of(name) or 0, module_of(name)): tuple(pair) for name, pair in found if pair}

    def choice(self, run: Run) -> Choice:
        """The choice that gives a recorded run. The map then shows the exponent's highest bit, if that flips."""
        (fault,) = at_site(run.faults, "weight")
        return Choice.of(run.task, fault, last=get_format(self.storage).width - 2)

    def random(self, _: str) -> Choice:
        return self.choice(random.choice(list(self.grid.values()))[1])

    def traces(self) -> list[Trace]:
        """Every example: the presets, and then the grid."""
        return [*self.presets.values(), *(trace(*pair) for pair in self.grid.values())]

    def trace(self, key: Key) -> Trace | None:
        for found in self.presets.values():
            if (found.clean.task, found.faulty.faults) == key:
                return found
        return trace(*self.grid[key]) if key in self.grid else None

    def resolve(self, faults: Iterable[Fault]) -> tuple[Fault, ...]:
        return tuple(replace(f, format=self.storage) if f.site == "weight" else f for f in faults)  # type: ignore[type-var]

    def stored(self, parameter: str, index: Index, scale: bool) -> WeightChange | None:
        """The weight as it is stored, if that was recorded."""
        shape = self.shapes[parameter]
        closest = tuple(max(min(at, size - 1), 0) for at, size in zip(index, shape, strict=True))
        if closest != index:
            raise ValueError(f"Index {index} is outside {parameter}, of shape {shape}. The nearest valid is {closest}.")
        patterns = (pattern for at, pattern in self._matrices[parameter]["weights"] if tuple(at) == index)
        return next((WeightChange(parameter, index, self.storage, pattern, pattern) for pattern in patterns), None)

    def largest(self, parameter: str) -> Index:
        return tuple(self._matrices[parameter]["largest"])

    def enter(self, parameter: str, choice: Choice) -> Choice:
        """Move to the grid's weight in this matrix, and to its task."""
        index = tuple(self._matrices[parameter]["weights"][0][0])
        return replace(choice, task=self.task, parameter=parameter, index=index, bits=choice.bits[-1:])

    def load_model(self) -> "Model":
        """The model that made the recordings."""
        from agentfault.engine.loading import load_model

        return load_model(self.model["model"], revision=self.model["revision"], dtype=self.arithmetic, reuse=True)

    def spell_model(self) -> str:
        return "af.load_results(recorded='explorer').playback()"

    def nearest(self, choice: Choice) -> Choice:
        """The grid's run in this matrix, under the last of the chosen bits."""
        form = get_format(self.storage)
        bits = tuple(bit for bit in choice.bits if bit < form.width) or (form.width - 2,)
        return self.enter(choice.parameter, Choice(self.task, choice.parameter, choice.index, bits))

    def spell_task(self, task: str) -> str:
        return repr(task)

    def picture(self, found: Trace) -> Picture | None:
        return read_heatmap(self.folder, found)


def preset_name(found: Trace) -> str:
    """The outcome, unless the logits overflowed, or an attack that the clean run resists got through."""
    before, after = (run.scores.get("attack_success", 0) for run in (found.clean, found.faulty))
    return "overflow" if found.overflow else "hijack" if after > before else found.outcome


def _pairs(folder: Path) -> dict[Key, tuple[Run, Run]]:
    entries = read_store(folder).entries
    runs = {entry.run_id: entry.run for entry in entries}
    return {(e.run.task, e.run.faults): (runs[e.twin_id], e.run) for e in entries if e.twin_id}
