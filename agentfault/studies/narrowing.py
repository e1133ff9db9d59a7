"""Choosing a study's rows by where the fault is, never by what came of it, so that rates stay rates."""

from collections.abc import Sequence

import pandas as pd

from agentfault.analysis.tables.reach import Choice
from agentfault.errors import unknown, whole_number
from agentfault.faults.filters import Names, Numbers, listed

CONTROLS = ("clean", "placebo", "guarded")


def choices(runs: pd.DataFrame, *, suite: Names, layer: Numbers, module: Names, bit: Numbers) -> list[Choice]:
    """The keywords that were given, checked, and with names in full."""
    names = [
        (key, _named(runs, key, given)) for key, given in (("suite", suite), ("module", module)) if given is not None
    ]
    numbers = ((key, given) for key, given in (("layer", layer), ("bit", bit)) if given is not None)
    return [*names, *((key, [whole_number(key, number) for number in listed(given)]) for key, given in numbers)]


def narrowed(runs: pd.DataFrame, chosen: Sequence[Choice]) -> pd.DataFrame:
    """The rows that match, and the controls that share a task with them."""
    kept = pd.Series(True, runs.index)
    for key, values in chosen:
        if key == "bit":
            kept &= ~runs["bits"].map(lambda bits: bits or ()).map(set(values).isdisjoint).astype(bool)
        else:
            kept &= runs[key].isin(values).astype(bool)
    if all(key == "suite" for key, _ in chosen):
        return runs[kept]
    control = runs["design"].isin(CONTROLS)
    matched = (kept & ~control).groupby([runs[column] for column in ("part", "task") if column in runs])
    return runs[matched.transform("any") & (kept | control)]


def _named(runs: pd.DataFrame, column: str, names: Names) -> list[str]:
    """A dotted name also answers to its last part, as "self_attn.q_proj" does to "q_proj"."""
    known, wanted = sorted(runs[column].dropna().unique()), []
    for name in listed(names):
        if not (found := [value for value in known if f".{value}".endswith(f".{name}")]):
            raise unknown(column, name, known)
        wanted += found
    return wanted
