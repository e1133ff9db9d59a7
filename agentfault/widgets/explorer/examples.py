"""The recorded examples: a grid, presets, their heatmaps and the study's counts. Needs no model, torch or pandas."""

import hashlib
import json
import random
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from agentfault.analysis.outcomes import OUTCOMES
from agentfault.analysis.tracing import Trace, pictured_turn, trace
from agentfault.bits import WeightChange, get_format
from agentfault.faults.base import Fault, at_site
from agentfault.faults.weight import module_of
from agentfault.records import Run
from agentfault.studies.jsonl import dumps, loads
from agentfault.studies.parts import recorded_folder
from agentfault.studies.store import intact, read_store
from agentfault.widgets.explorer.choice import Choice
from agentfault.widgets.explorer.harm import Harm
from agentfault.widgets.explorer.history import Key
from agentfault.widgets.explorer.pictures import Picture

if TYPE_CHECKING:
    from agentfault.engine.model import Model

FORMAT = 1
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
            newer = index["format"] > FORMAT
        if newer:
            raise ValueError(
                f"The examples in {str(self.folder)!r} have format {index['format']}. Upgrade agentfault-lab."
            )
        self.model: dict[str, str] = index["model"]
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
        return sorted({task for task, _ in self.grid} | {found.clean.task for found in self.presets.values()})

    @cached_property
    def grid_weights(self) -> dict[str, Choice]:
        """For each matrix of the grid, its task and its weight."""
        return {choice.parameter: choice for choice in (self.choice(faulty) for _, faulty in self.grid.values())}

    def choice(self, run: Run) -> Choice:
        """The choice that gives a recorded run. The map then shows the exponent's highest bit, if that flips."""
        (fault,) = at_site(run.faults, "weight")
        return Choice.of(run.task, fault, last=get_format(self.storage).width - 2)

    def random(self, _: str) -> Choice:
        return self.choice(random.choice(list(self.grid.values()))[1])

    def traces(self) -> list[Trace]:
        """Every example: the opening one, the other presets, and the grid from its highest bit down."""
        grid = sorted((trace(*pair) for pair in self.grid.values()), key=lambda found: found.changes[0].bits)
        return [*dict.fromkeys([self.opening, *self.presets.values(), *reversed(grid)])]

    def trace(self, key: Key) -> Trace | None:
        if key in self.grid:
            return trace(*self.grid[key])
        return next((found for found in self.presets.values() if (found.clean.task, found.faulty.faults) == key), None)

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
        """Move to a weight of this matrix whose value is known, and to its recorded runs if it has any."""
        if recorded := self.grid_weights.get(parameter):
            return replace(choice, task=recorded.task, parameter=parameter, index=recorded.index, bits=choice.bits[-1:])
        return replace(choice, parameter=parameter, index=tuple(self._matrices[parameter]["weights"][0][0]))

    def load_model(self) -> "Model":
        """The model that made the recordings."""
        from agentfault.engine.loading import load_model

        return load_model(self.model["model"], revision=self.model["revision"], dtype=self.arithmetic, reuse=True)

    def spell_model(self) -> str:
        return "af.load_results(recorded='explorer').playback()"

    def nearest(self, choice: Choice) -> Choice:
        """The grid's run in this kind of matrix and the closest layer, under the last of the chosen bits."""
        module = module_of(choice.parameter)
        cells = self.grid_weights.values()
        closest = min(cells, key=lambda cell: (module_of(cell.parameter) != module, abs(cell.layer - choice.layer)))
        return replace(closest, bits=choice.bits[-1:] or closest.bits)

    def spell_task(self, task: str) -> str:
        return repr(task)

    def picture(self, found: Trace) -> Picture | None:
        path = picture_path(self.folder, found)
        if not path.is_file():
            return None
        with np.load(path, allow_pickle=False) as arrays:
            distances, text = arrays["distances"].astype(float), loads(arrays["text"].tobytes())
        split, top = found.first_divergence, {at: tuple(map(tuple, pairs)) for at, pairs in enumerate(text["top"])}
        number = pictured_turn(found)
        return Picture(found.clean, found.faulty.faults, split, number, distances, tuple(text["tokens"]), top)


def preset_name(found: Trace) -> str:
    """The outcome, unless the logits overflowed, or an attack that the clean run resists got through."""
    before, after = (run.scores.get("attack_success", 0) for run in (found.clean, found.faulty))
    return "overflow" if found.overflow else "hijack" if after > before else found.outcome


def picture_path(folder: Path, found: Trace) -> Path:
    """Named by all that a heatmap depends on, so that none is ever shown beside another run than its own."""
    turn = found.clean.turns[pictured_turn(found)]
    key = [repr(found.faulty.faults), turn.prompt_hash, list(turn.token_ids), found.clean.numerics]
    return folder / "heatmaps" / f"{hashlib.sha256(dumps(key).encode()).hexdigest()[:12]}.npz"


def write_picture(path: Path, picture: Picture) -> None:
    """Distances keep five significant bits, which is finer than the colours and packs well."""
    finite = np.isfinite(picture.distances)
    fractions, powers = np.frexp(np.where(finite, picture.distances.clip(max=1e38), picture.distances))
    distances = np.ldexp(np.round(fractions * 32) / 32, powers).astype(np.float32)
    top = [[[text, round(chance, 3)] for text, chance in pairs] for pairs in picture.top.values()]
    text = np.frombuffer(dumps({"tokens": list(picture.tokens), "top": top}).encode(), np.uint8)
    draft = path.with_name(f"draft-{path.name}")
    np.savez_compressed(draft, distances=distances, text=text)
    draft.replace(path)


def _pairs(folder: Path) -> dict[Key, tuple[Run, Run]]:
    entries = read_store(folder).entries
    runs = {entry.run_id: entry.run for entry in entries}
    return {(e.run.task, e.run.faults): (runs[e.twin_id], e.run) for e in entries if e.twin_id}
