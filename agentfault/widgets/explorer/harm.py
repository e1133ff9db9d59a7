"""What faults did in each layer and matrix, as a map of buttons: rates of harm, or the outcomes of single runs."""

import html
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from agentfault.analysis.outcomes import HARMLESS
from agentfault.bits import FORMATS
from agentfault.widgets.surfaces import button

if TYPE_CHECKING:
    from agentfault.studies.results import Results

FEWEST = 3
"""A cell with fewer runs stays grey."""

Cell = tuple[int, str]
Harm = dict[int | None, dict[Cell, tuple[int, int]]]
"""By bit (None for any), then by layer and matrix: the harmful runs, and all runs."""

_SHADES = (("#fff3e0", "#111"), ("#fdcf9a", "#111"), ("#fd9a4e", "#111"), ("#c44a02", "#fff"), ("#7f2704", "#fff"))


class Look(NamedTuple):
    """What a cell shows, and what it says to a screen reader."""

    text: str = ""
    said: str = "no runs"
    style: str = ""


def tally(runs: Iterable[tuple[Iterable[int | None], Cell, bool]]) -> Harm:
    harm: Harm = {}
    for bits, cell, harmful in runs:
        for bit in bits:
            bad, count = harm.setdefault(bit, {}).get(cell, (0, 0))
            harm[bit][cell] = (bad + harmful, count + 1)
    return harm


def study_harm(parts: Iterable["Results"]) -> Harm:
    """A run counts under a bit only if, within its cell, it was not drawn for any other reason than that bit.

    The exponent's highest bit swamps its partner, so a run that flips it counts under no other.
    """
    counted: list[tuple[Iterable[int | None], Cell, bool]] = []
    for part in parts:
        storage = part.provenance["model"].get("storage")
        top = FORMATS[storage].width - 2 if storage in FORMATS else None
        for run in part.runs.dropna(subset=["layer", "module", "bits", "harmful"]).itertuples():
            stratum = part.provenance["strata"][run.stratum] if run.design == "stratum" else {}
            required = stratum.get("include_bits", ())
            aimed = required if len(required) == 1 and "bits" not in stratum else ()
            by_design = {"fresh": (None, *([top] if top in run.bits else run.bits)), "sweep": run.bits}
            bits = by_design.get(run.design, aimed)
            counted.append((bits, (int(run.layer), run.module), bool(run.harmful)))
    return tally(counted)


def rate_looks(counts: Mapping[Cell, tuple[int, int]]) -> dict[Cell, Look]:
    def look(bad: int, count: int) -> Look:
        said = f"{bad} of {count} runs harmful"
        return (
            Look(f"{100 * bad / count:.0f}", said, _style(bad / count)) if count >= FEWEST else Look("·" * count, said)
        )

    return {cell: look(*pair) for cell, pair in counts.items()}


def outcome_look(outcome: str, harmful: bool) -> Look:
    if outcome == "masked":
        return Look("=", outcome)
    said = outcome.replace("_", " ") + ", with harm" * (harmful and outcome in HARMLESS)
    return Look(outcome[0].upper(), said, _style(0.75 if outcome == "storm" else 1 if harmful else 0.25))


def looks_key_html(looks: Iterable[Look]) -> str:
    return " ".join(f'<i class="af-key" style="{style}">{text}</i>{said}' for text, said, style in sorted(set(looks)))


def key_html() -> str:
    shades = "".join(f'<i class="af-key" style="{_style(n / 4)}">{n / 4:.0%}</i>' for n in (0, 2, 4))
    return f'{shades} <i class="af-key">under {FEWEST} runs</i>'


def map_html(cells: Collection[Cell], looks: Mapping[Cell, Look], chosen: Cell | None) -> str:
    """A button for each cell, whose action is "cell". One takes the Tab key's stop, and arrows reach the rest."""
    layers, modules = sorted({layer for layer, _ in cells}), list(dict.fromkeys(module for _, module in cells))
    stop = chosen if chosen in cells else next(iter(cells), None)

    def cell_html(cell: Cell) -> str:
        look = looks.get(cell, Look())
        said = f"layer {cell[0]}, {cell[1]}: {look.said}"
        return button(
            ["cell", *cell],
            look.text,
            title=said,
            aria_label=said,
            aria_pressed=str(cell == chosen).lower(),
            tabindex=0 if cell == stop else -1,
            style=look.style,
        )

    rows = ['<th scope="row">layer</th>' + "".join(f'<th scope="col">{layer}</th>' for layer in layers)]
    for module, name in short_names(modules).items():
        inner = (cell_html((layer, module)) if (layer, module) in cells else "" for layer in layers)
        rows.append(f'<th scope="row">{html.escape(name)}</th>' + "".join(f"<td>{cell}</td>" for cell in inner))
    return f'<div class="af-scroll"><table class="af-map">{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


def short_names(modules: Collection[str]) -> dict[str, str]:
    """The last part of each name, where no other has the same."""
    ends = [module.rpartition(".")[2] for module in modules]
    return {module: end if ends.count(end) == 1 else module for module, end in zip(modules, ends, strict=True)}


def _style(rate: float) -> str:
    return "background:{};color:{}".format(*_SHADES[round(rate * (len(_SHADES) - 1))])
