"""One fault on a fixed set of tasks is a count: that count, its rank among control faults, and a paired test."""

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from agentfault.analysis import stats
from agentfault.analysis.rows import SCORE
from agentfault.analysis.tables.pairs import Pairs, Row, RunSet
from agentfault.analysis.tables.table import Table

_HARM = {"attack_success": 1, "utility": -1}
_COLUMNS = ("chosen", "count", "clean_count", "n", "units", "gained", "lost", "rank", "controls", "p")


def replays(study: RunSet, chosen: Collection[str]) -> Table:
    """The controls are the replayed faults whose labels are not among `chosen`."""
    is_chosen, replayed = study.runs["fault"].isin(chosen).to_numpy(), study.design("replay").fired().rows
    scores = {metric: np.floor(study.numbers(SCORE + metric).clip(0, 1)) for metric in _HARM}
    controls = replayed[~is_chosen[replayed]]
    cells = [study.tasks[controls], study.faults[controls]]
    grids = {metric: pd.Series(score[controls]).groupby(cells).mean().unstack() for metric, score in scores.items()}

    def rows_of(group: Pairs) -> Iterator[Row]:
        for metric, score in scores.items():
            changes = score - score[study.twins]
            if not len(pairs := group.where(np.isfinite(changes[group.rows]))):
                continue
            rows, count = pairs.rows, score[pairs.rows].sum()
            # A control counts only if it has a score on every one of these tasks.
            others = grids[metric].drop(columns=study.faults[rows[0]], errors="ignore").reindex(study.tasks[rows])
            counts = others.dropna(axis="columns").sum().to_numpy()
            yield {
                "metric": metric,
                "chosen": is_chosen[rows[0]],
                "count": rows[score[rows] > 0],
                "clean_count": pairs.twins[score[pairs.twins] > 0],
                "n": rows,
                "units": pairs.sample.n_units,
                "gained": rows[changes[rows] > 0],
                "lost": rows[changes[rows] < 0],
                "rank": 1 + np.sum(_HARM[metric] * (counts - count) >= 0),
                "controls": len(counts),
                "p": stats.paired_test(changes[rows], pairs.sample),
            }

    return Table(study, rows_of, ["metric"], _COLUMNS, ["replay"], ["fault"])
