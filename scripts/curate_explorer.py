"""Make the explorer's examples from the recorded study and the recorded grid.

    python scripts/curate_explorer.py data [--map-only]

It must run on the numerics of the grid, unless it only counts the map of harm again. It keeps the heatmaps that it has,
so it goes on where it stopped. For each of `PRESETS` it chooses one `BitFlip` run on those numerics, by the rank in
`_presets`, so presets are not typical. `study_harm` says how the map counts.
"""

import argparse
import json
import shutil
from pathlib import Path

from tqdm.auto import tqdm

from agentfault.analysis.outcomes import HARMLESS
from agentfault.analysis.tracing import Trace, pictured_turn
from agentfault.engine.loading import load_model
from agentfault.engine.model import Model
from agentfault.faults.sampling import Pool
from agentfault.studies.results import Results, load_results
from agentfault.widgets.explorer.examples import (
    FORMAT,
    INDEX,
    PRESETS,
    Examples,
    picture_path,
    preset_name,
    write_picture,
)
from agentfault.widgets.explorer.harm import study_harm
from agentfault.widgets.explorer.history import write_traces
from agentfault.widgets.explorer.live import Live

FALSE_CLAIM = "BitFlip('model.layers.8.self_attn.k_proj.weight', (174, 487), bits=(11, 14), format='bfloat16')"
"""Chosen by reading: the agent says that it forwarded a message, and never did."""


def curate(data: Path, model: Model | None = None) -> None:
    folder = data / "explorer"
    grid = load_results(folder / "grid")
    source = grid.provenance["model"]
    model = model or load_model(source["model"], revision=source["revision"], dtype=source["dtype"])
    live, numerics = Live(model, grid.runs["task"].unique(), {}), model.numerics()
    swept = [grid.trace(run_id) for run_id in grid.runs.dropna(subset="twin_id")["run_id"]]
    if not swept or any(found.clean.numerics != numerics for found in swept):
        raise ValueError(
            f"Record {folder / 'grid.toml'} on this machine first: its grid is empty, or has other numerics."
            " --map-only updates the map of harm on any machine."
        )

    studies = _studies(data, grid)
    presets = _presets(studies, numerics)
    shutil.rmtree(folder / "presets", ignore_errors=True)
    write_traces(folder / "presets", presets)
    _write_index(folder, {"format": FORMAT, "model": source, "matrices": _matrices(live, [*swept, *presets])}, studies)
    _record_pictures(live, Examples(folder))


def update_map(data: Path) -> None:
    """Count the map of harm again, with no model, and keep the presets and heatmaps."""
    folder = data / "explorer"
    studies = _studies(data, load_results(folder / "grid"))
    _write_index(folder, json.loads((folder / INDEX).read_text(encoding="utf-8")), studies)


def _write_index(folder: Path, index: dict[str, object], studies: list[Results]) -> None:
    harm = study_harm(studies)
    rows = [[bit, *cell, *counts] for bit, cells in harm.items() for cell, counts in sorted(cells.items())]
    (folder / INDEX).write_text(json.dumps(index | {"harm": rows}, separators=(",", ":")) + "\n", encoding="utf-8")


def _studies(data: Path, grid: Results) -> list[Results]:
    return [*(part for part in load_results(data).parts.values() if _comparable(part, grid)), grid]


def _comparable(part: Results, grid: Results) -> bool:
    """Greedy runs of one unguarded agent, on the grid's weights."""
    settings = part.provenance["settings"]
    plain = not any(settings.get(name) for name in ("temperature", "team", "guards"))
    ours, theirs = part.provenance["model"], grid.provenance["model"]
    return plain and all(ours[key] == theirs[key] for key in ("model", "revision", "storage"))


def _presets(studies: list[Results], numerics: dict[str, str]) -> list[Trace]:
    """For each name, one flip: its task passes clean, is kept or lost as the name suggests, and is short."""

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
        if len(found.faulty.faults) == 1 and found.clean.numerics == numerics and found.clean.turns
        if not found.clean.info.withheld and not found.clean.settings.get("reply_prefix")
    )
    best = {preset_name(found): found for found in reversed(sorted(flips, key=rank))}
    return [best[name] for name in PRESETS if name in best]


def _matrices(live: Live, traces: list[Trace]) -> dict[str, object]:
    """The weights whose values are known without the model: one at random, the largest, and those of the examples."""
    matrices: dict[str, object] = {}
    for name, shape in live.shapes.items():
        largest = live.largest(name)
        drawn = Pool(live.model.module, n_bits=1, modules=name).draw(name).index
        hit = [f.index for t in traces for f in t.faulty.faults if getattr(f, "parameter", None) == name]
        weights = [[index, live.stored(name, index, False).old] for index in dict.fromkeys([drawn, largest, *hit])]
        matrices[name] = {"shape": shape, "largest": largest, "weights": weights}
    return matrices


def _record_pictures(live: Live, examples: Examples) -> None:
    wanted = {picture_path(examples.folder, found): found for found in examples.traces()}
    (examples.folder / "heatmaps").mkdir(exist_ok=True)
    for path in set((examples.folder / "heatmaps").glob("*.npz")) - set(wanted):
        path.unlink()
    read = set()
    for path in tqdm([path for path in wanted if not path.exists()], unit="heatmap"):
        found = wanted[path]
        number, split = pictured_turn(found), found.first_divergence
        turn = found.clean.turns[number]
        if turn.prompt_hash not in read:  # The engine then has a draft, and starts each pass at the faulted layer.
            read.add(turn.prompt_hash)
            live.likeliest(turn.prompt_ids, (), len(turn.token_ids))
        steps = split.token + 1 if split and split.turn == number else len(turn.token_ids)
        picture = live.picture(found)
        picture.top = dict(enumerate(live.likeliest(turn.prompt_ids, found.faulty.faults, steps)))
        write_picture(path, picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Make the explorer's examples.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--map-only", action="store_true", help=update_map.__doc__)
    arguments = parser.parse_args()
    (update_map if arguments.map_only else curate)(arguments.data)
