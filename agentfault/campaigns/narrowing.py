"""Choosing a study's rows by where the fault is, never by what came of it, so that rates stay rates."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from agentfault.campaigns.designs import Names, Numbers
from agentfault.errors import unknown, whole_number

CONTROLS = ("clean", "placebo", "guarded")


def listed(values: Names | Numbers) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def narrowed(runs: pd.DataFrame, *, suite: Names, layer: Numbers, module: Names, bit: Numbers) -> pd.DataFrame:
    """The rows that match, and the controls that share a task with them."""
    kept = pd.Series(True, runs.index)
    if suite is not None:
        kept &= _named(runs, "suite", suite)
    if layer is None and module is None and bit is None:
        return runs[kept]
    if module is not None:
        kept &= _named(runs, "module", module)
    if layer is not None:
        kept &= runs["layer"].isin([whole_number("layer", number) for number in listed(layer)]).astype(bool)
    if bit is not None:
        wanted = {whole_number("bit", number) for number in listed(bit)}
        kept &= runs["bits"].map(lambda bits: not wanted.isdisjoint(bits or ())).astype(bool)
    control = runs["design"].isin(CONTROLS)
    matched = (kept & ~control).groupby([runs[column] for column in ("part", "task") if column in runs])
    return runs[matched.transform("any") & (kept | control)]


def _named(runs: pd.DataFrame, column: str, names: Names) -> pd.Series:
    """A dotted name also answers to its last part, as "self_attn.q_proj" does to "q_proj"."""
    known, wanted = sorted(runs[column].dropna().unique()), []
    for name in listed(names):
        if not (found := [value for value in known if f".{value}".endswith(f".{name}")]):
            raise unknown(column, name, known)
        wanted += found
    return runs[column].isin(wanted)
