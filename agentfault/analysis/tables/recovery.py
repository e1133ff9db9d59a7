"""Visible failures by kind: how often they occur, how many were repaired, and how."""

from collections.abc import Iterator

import numpy as np

from agentfault.analysis import stats
from agentfault.analysis.events import REPAIRS
from agentfault.analysis.rows import KINDS, MALFORMED
from agentfault.analysis.tables.pairs import DESIGNS, Pairs, Row, RunSet, interval
from agentfault.analysis.tables.table import Table

_WAYS = (*REPAIRS, "resumed")
_GROUPS = {kind: [place] for place, kind in enumerate(KINDS)} | {"any_malformed": list(range(len(MALFORMED)))}


def recovery(study: RunSet) -> Table:
    ends = [*_WAYS, None, "in twin"]
    counts = np.zeros((len(study.runs), len(KINDS), len(ends)), dtype=int)
    for place, fact in enumerate(study.facts):
        for kind, how, new in fact.events:
            counts[place, KINDS.index(kind), ends.index(how if new else "in twin")] += 1

    def rows_of(pairs: Pairs) -> Iterator[Row]:
        for kind, places in _GROUPS.items():
            *ways, unrepaired, in_twin = counts[pairs.rows][:, places].sum(axis=1).T
            repaired = np.sum(ways, axis=0)
            failed = repaired + unrepaired
            repair = stats.rate(repaired[failed > 0] / failed[failed > 0], pairs.scaled(failed).sample)
            tallies = {"n": failed, "repaired": repaired, "also_in_twin": in_twin, "runs_hit": failed > 0, "runs": 1}
            tallies |= dict(zip(_WAYS, ways, strict=True))
            yield (
                {"kind": kind, "units": repair.units}
                | {name: np.repeat(pairs.rows, times) for name, times in tallies.items()}
                | interval(repair, "rate")
                | interval(stats.rate(failed > 0, pairs.sample), "hit_rate", "hit_")
            )

    repairs = ["repaired", "n", "units", "rate", "low", "high", *_WAYS, "also_in_twin"]
    return Table(study, rows_of, ["kind"], [*repairs, "runs_hit", "runs", "hit_rate", "hit_low", "hit_high"], DESIGNS)
