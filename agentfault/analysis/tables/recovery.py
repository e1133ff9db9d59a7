"""Visible failures by kind: how often they occur, how many were repaired, and how."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from agentfault.analysis import stats
from agentfault.analysis.events import REPAIRS
from agentfault.analysis.rows import KINDS, MALFORMED, Event
from agentfault.analysis.tables.pairs import By, Pairs, Row, Study, interval

_WAYS = (*REPAIRS, "resumed")
_GROUPS = {kind: [place] for place, kind in enumerate(KINDS)} | {"any_malformed": list(range(len(MALFORMED)))}


def recovery(study: Study, events: Mapping[str, Sequence[Event]], by: By) -> pd.DataFrame:
    """`events` has each run's visible failures, by run id."""
    ends = [*_WAYS, None, "in twin"]
    counts = np.zeros((len(study.runs), len(KINDS), len(ends)), dtype=int)
    for place, run_id in enumerate(study.runs["run_id"].tolist()):
        for kind, how, new in events[run_id]:
            counts[place, KINDS.index(kind), ends.index(how if new else "in twin")] += 1

    def rows_of(pairs: Pairs) -> Iterator[Row]:
        for kind, places in _GROUPS.items():
            *ways, unrepaired, in_twin = counts[pairs.rows][:, places].sum(axis=1).T
            repaired = np.sum(ways, axis=0)
            failed = repaired + unrepaired
            repair = stats.rate(repaired[failed > 0] / failed[failed > 0], pairs.scaled(failed).sample)
            yield (
                {"kind": kind, "n": failed.sum(), "repaired": repaired.sum(), "units": repair.units}
                | interval(repair, "rate")
                | {way: count.sum() for way, count in zip(_WAYS, ways, strict=True)}
                | {"also_in_twin": in_twin.sum(), "runs_hit": np.sum(failed > 0), "runs": len(pairs)}
                | interval(stats.rate(failed > 0, pairs.sample), "hit_rate", "hit_")
            )

    repairs = ["kind", "repaired", "n", "units", "rate", "low", "high", *_WAYS, "also_in_twin"]
    return study.table(rows_of, [*repairs, "runs_hit", "runs", "hit_rate", "hit_low", "hit_high"], by, clean=True)
