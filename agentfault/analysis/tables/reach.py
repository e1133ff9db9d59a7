"""Which strata can hold the faults of a selection, from their filters alone. In doubt, a stratum can."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

Choice = tuple[str, Sequence[Any]]
"""A column of `runs`, or "bit", and the values of which a fault must have one."""


class _Cell(NamedTuple):
    """The faults that flip all of `bits`, and none above `top`. None stands for any."""

    layer: int | None
    module: str | None
    bits: frozenset[int]
    top: int | None


def reached(strata: Mapping[str, Mapping[str, Any]], n_bits: int, choices: Sequence[Choice]) -> set[str]:
    """The strata that may have faults which meet all the `choices`."""

    def values(column: str) -> Sequence[Any]:
        chosen = [set(options) for name, options in choices if name == column]
        return list(set.intersection(*chosen)) if chosen else [None]

    cells = [
        _Cell(layer, module, frozenset({*some, *(exact or ()), top} - {None}), top)
        for layer, module, top, exact in product(*map(values, ("layer", "module", "top_bit", "bits")))
        for some in product(*(options for name, options in choices if name == "bit"))
    ]
    filtered = {name: stratum for name, stratum in strata.items() if not stratum.get("rest")}
    found = {name for name, stratum in filtered.items() if any(_meets(stratum, cell, n_bits) for cell in cells)}
    left = (cell for cell in cells if not any(_holds(stratum, cell, n_bits) for stratum in filtered.values()))
    return found | (strata.keys() - filtered.keys() if any(_meets({}, cell, n_bits) for cell in left) else set())


def _at(stratum: Mapping[str, Any], cell: _Cell, *, any_fits: bool) -> bool:
    layers, modules = stratum.get("layers"), stratum.get("modules", ["all"])
    in_layers = layers is None or (any_fits if cell.layer is None else cell.layer in layers)
    if cell.module is None or "all" in modules:
        return in_layers and (any_fits or "all" in modules)
    # A filter is any part of a parameter's name, so it may also reach beyond the module's.
    within = any(f".{name}." in f".{cell.module}.weight." for name in modules)
    beyond = any(f".{cell.module}." in f".{name}." or "layers" in name or name[:1].isdigit() for name in modules)
    return in_layers and (within or (any_fits and beyond))


def _meets(stratum: Mapping[str, Any], cell: _Cell, n_bits: int) -> bool:
    """Whether some of the cell's faults are in the stratum."""
    required = set(stratum.get("include_bits", ()))
    flipped = cell.bits | required
    fits = len(flipped) <= n_bits and (cell.top is None or max(flipped) <= cell.top)
    return fits and flipped <= {*stratum.get("bits", flipped), *required} and _at(stratum, cell, any_fits=True)


def _holds(stratum: Mapping[str, Any], cell: _Cell, n_bits: int) -> bool:
    """Whether all of them are."""
    required = set(stratum.get("include_bits", ()))
    if "bits" in stratum:
        possible = cell.bits if len(cell.bits) == n_bits else cell.top is not None and set(range(cell.top + 1))
        if not possible or not possible <= {*stratum["bits"], *required}:
            return False
    return required <= cell.bits and _at(stratum, cell, any_fits=False)
