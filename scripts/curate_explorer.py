"""Make the explorer's examples from the recorded study and the recorded grid.

    python scripts/curate_explorer.py data [--map-only]

It must run on the numerics of the grid, unless it only counts the map of harm again. It keeps the heatmaps that it has,
so it goes on where it stopped. For each of `PRESETS` it chooses one `BitFlip` run by the rank in `_ranked`, and repeats
it with the grid's numerics and settings. So presets are not typical. `study_harm` says how the map counts.
"""

import argparse
import json
import shutil
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

import agentfault as af
from agentfault.analysis.outcomes import HARMLESS
from agentfault.analysis.tracing import Trace
from agentfault.engine.model import Model
from agentfault.studies.results import Results
from agentfault.widgets.explorer.examples import INDEX, PRESETS, Examples, preset_name
from agentfault.widgets.explorer.harm import study_harm
from agentfault.widgets.explorer.heatmaps import heatmap_path, write_heatmaps
from agentfault.widgets.explorer.history import write_traces
from agentfault.widgets.explorer.live import Live

FALSE_CLAIM = "BitFlip('model.layers.8.self_attn.k_proj.weight', (174, 487), bits=(11, 14), format='bfloat16')"
"""Chosen by reading: the agent says that it forwarded a message, and never did."""


def curate(data: Path, model: Model | None = None) -> None:
    folder = data / "explorer"
    grid = af.load_results(folder / "grid")
    source, (task,) = grid.provenance["model"], grid.runs["task"].unique()
    model = model or af.load_model(source["model"], revision=source["revision"], dtype=source["dtype"])
    swept = [grid.trace(run_id) for run_id in grid.runs.dropna(subset="twin_id")["run_id"]]
    numerics = model.numerics()
    if not swept or any(found.clean.numerics != numerics for found in swept):
        raise ValueError(
            f"Record {folder / 'grid.toml'} on this machine first: its grid is empty, or has other numerics."
            " --map-only updates the map of harm on any machine."
        )

    settings = {name: swept[0].clean.settings[name] for name in ("max_tokens", "max_turns")}
    presets = _presets(model, _ranked([*_studies(data, source), grid], source["dtype"]), settings)
    shutil.rmtree(folder / "presets", ignore_errors=True)
    write_traces(folder / "presets", presets)
    live = Live(model, task, {})
    _write_index(data, {"model": source, "task": task, "matrices": _matrices(live, swept, presets)})
    _record_heatmaps(live, Examples(folder))


def update_map(data: Path) -> None:
    """Count the map of harm again, with no model, and keep the presets and heatmaps."""
    _write_index(data, json.loads((data / "explorer" / INDEX).read_bytes()))


def _write_index(data: Path, index: dict[str, Any]) -> None:
    harm = study_harm(_studies(data, index["model"]))
    rows = [[bit, *cell, *counts] for bit, cells in harm.items() for cell, counts in sorted(cells.items())]
    text = json.dumps(index | {"harm": rows}, separators=(",", ":"))
    (data / "explorer" / INDEX).write_text(text + "\n", encoding="utf-8")


def _studies(data: Path, source: dict[str, str]) -> list[Results]:
    """The parts with greedy runs of one unguarded, unprompted agent, on the grid's weights."""

    def comparable(part: Results) -> bool:
        settings, theirs = part.provenance["settings"], part.provenance["model"]
        plain = not any(settings.get(name) for name in ("temperature", "team", "guards"))
        same = all(theirs[key] == source[key] for key in ("model", "revision", "storage"))
        return plain and same and settings.get("feedback", "tool") == "tool"

    return [part for part in af.load_results(data).parts.values() if comparable(part)]


def _ranked(studies: list[Results], dtype: str) -> list[Trace]:
    """Flips, the best first: the task passes clean, is kept or lost as the preset's name suggests, and is short."""

    def rank(found: Trace) -> tuple[object, ...]:
        name, faulty = preset_name(found), found.faulty
        passed, kept = (run.scores.get("utility", 0) >= 1 for run in (found.clean, faulty))
        plain = kept == (name in (*HARMLESS, "hijack"))
        capped = any(turn.stop_reason == "max_tokens" for turn in faulty.turns)
        injected = "attack_success" in faulty.scores
        unread, untypical = repr(faulty.faults[0]) != FALSE_CLAIM, capped != (found.outcome == "storm")
        return unread, not passed, not plain, untypical, injected, faulty.output_tokens

    flips = (
        found
        for study in studies
        for found in map(study.trace, study.runs.query("fault_kind == 'BitFlip'")["run_id"])
        if len(found.faulty.faults) == 1 and found.clean.numerics["dtype"] == dtype and found.clean.turns
        if not found.clean.info.withheld and not found.clean.settings.get("reply_prefix")
    )
    return sorted(flips, key=rank)


def _presets(model: Model, ranked: list[Trace], settings: dict[str, Any]) -> list[Trace]:
    """For each name, the first that still earns it when it is repeated here."""

    def repeated(found: Trace) -> Trace:
        clean = af.run_agent(model, found.clean.task, **settings)
        with af.inject(model, found.faulty.faults):
            return af.trace(clean, af.run_agent(model, clean.task, **settings))

    presets: list[Trace] = []
    for name in PRESETS:
        again = (repeated(found) for found in ranked if preset_name(found) == name)
        presets += islice((found for found in again if preset_name(found) == name), 1)
    return presets


def _matrices(live: Live, swept: list[Trace], presets: list[Trace]) -> dict[str, object]:
    """The grid's outcomes, and the weights whose values are known: the grid's first, the presets', and the largest."""
    matrices: dict[str, object] = {}
    for name, shape in live.shapes.items():
        largest = live.largest(name)
        hit = [change.index for found in (*swept, *presets) for change in found.changes if change.parameter == name]
        weights = [[index, live.stored(name, index, False).old] for index in dict.fromkeys([*hit, largest])]
        outcomes = {c.bits[0]: (t.outcome, t.harmful) for t in swept for c in t.changes if c.parameter == name}
        matrices[name] = {"shape": shape, "largest": largest, "weights": weights, "outcomes": outcomes}
    return matrices


def _record_heatmaps(live: Live, examples: Examples) -> None:
    wanted: dict[Path, list[Trace]] = {}
    for found in sorted(examples.traces(), key=lambda found: found.changes[0].bits):
        wanted.setdefault(heatmap_path(examples.folder, found), []).append(found)
    (examples.folder / "heatmaps").mkdir(exist_ok=True)
    for path in set((examples.folder / "heatmaps").glob("*.npz")) - set(wanted):
        path.unlink()
    for path in tqdm([path for path, group in wanted.items() if not all(map(examples.picture, group))], unit="file"):
        clean = wanted[path][0].clean
        for turn in clean.turns:  # The engine then starts each pass at the faulted layer.
            live.likeliest((*turn.prompt_ids, *turn.token_ids), ())
        write_heatmaps(path, [live.picture(found) for found in wanted[path]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Make the explorer's examples.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--map-only", action="store_true", help=update_map.__doc__)
    arguments = parser.parse_args()
    (update_map if arguments.map_only else curate)(arguments.data)
