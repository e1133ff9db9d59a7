"""From a table's definition to its DataFrame, and from a number in that back to the runs that it counts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from agentfault.analysis.tables.pairs import DESIGNS, By, Pairs, Row, RunSet
from agentfault.errors import unknown

_USUAL = {"reply_prefix": "", "feedback": "tool", "not_fired": 0}


@dataclass(frozen=True)
class Table:
    """`rows_of` gives the rows of one group of runs, which differ in their `labels`.

    A count of runs is given as the array of their places in the study, so it cannot differ from what `behind` lists.
    `apart` may ask to keep each "suite" or replayed "fault" apart.
    """

    study: RunSet
    rows_of: Callable[[Pairs], Iterable[Row]]
    labels: Sequence[str]
    columns: Sequence[str]
    designs: Sequence[str] = DESIGNS[1:]
    apart: Sequence[str] = ()

    def _rows(self, pairs: Pairs) -> Iterator[Row]:
        fired = pairs.fired()
        for row in list(self.rows_of(fired)) or ([] if len(fired) else [{"n": fired.rows, "units": 0}]):
            yield row | {"not_fired": np.setdiff1d(pairs.rows, fired.rows)}

    def frame(self, by: By) -> pd.DataFrame:
        study, columns = self.study, [*self.labels, *self.columns]
        keys = study.keys(by, columns, self.apart)
        found = [
            key | {name: len(value) if isinstance(value, np.ndarray) else value for name, value in row.items()}
            for key, pairs in study.groups(keys, by, self.designs)
            for row in self._rows(pairs)
        ]
        frame = pd.DataFrame(found, columns=[*keys, *columns, *["not_fired"] * bool(study.if_fired.any())])
        counts = [column for column in ("clean_count", "faulted_count", "seeds") if column in columns]
        return frame.astype(
            dict.fromkeys([*counts, *(key for key in keys if study.runs[key].dtype == "Int64")], "Int64")
        )

    def behind(self, row: Row, column: str | None) -> pd.DataFrame:
        """The runs that `column` counts in a row of this table."""
        runs, design = self.study.runs, row["design"]
        pairs = self.study.weighted() if design == "weighted" else self.study.design(design)
        pooled = {"design", *self.labels, *self.columns}
        pooled |= {key for key in ("stratum", "fault", "suite") if key not in row or pd.isna(row[key])}
        keys = [key for key in row if key in runs and key not in pooled]
        groups = (group for key, group in pairs.split(keys) if _same(key, row, keys))
        found = next((r for group in groups for r in self._rows(group) if _same(r, row, self.labels)), {})
        counts = {name: value for name, value in found.items() if name in row and isinstance(value, np.ndarray)}
        if not counts or any(len(places) != row[name] for name, places in counts.items()):
            raise ValueError(
                "This row is not from a table of these results. Ask the selection that made the table, and keep the "
                "columns that label the row."
            )
        default = next((name for name in ("count", "repaired", "faulted_count", "clean_count") if name in counts), "n")
        if (column := column or default) not in counts:
            raise unknown("count of runs", column, counts)
        places, times = np.unique(counts[column], return_counts=True)
        return runs.iloc[places].assign(counted=times)


def _same(first: Row, second: Row, keys: Iterable[str]) -> bool:
    values = ((first.get(key), second.get(key)) for key in keys)
    return all(pd.isna(a) is pd.isna(b) and (pd.isna(a) or a == b) for a, b in values)


def stack(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The same table of several parts as one. A part may lack columns that another has."""
    columns = ["part"]
    for table in tables.values():
        for before, column in pairwise(["part", *table]):
            if column not in columns:
                columns.insert(columns.index(before) + 1, column)
    filled = [table.assign(part=part) for part, table in tables.items() if len(table)]
    stacked = pd.concat(filled, ignore_index=True).reindex(columns=columns) if filled else pd.DataFrame(columns=columns)
    usual = {name: value for name, value in _USUAL.items() if name in columns}
    return stacked.astype(dict.fromkeys(usual, object)).fillna(usual).astype({k: type(v) for k, v in usual.items()})
