"""What faults cost in tokens, and which runs the extra tokens come from."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from agentfault.analysis import stats
from agentfault.analysis.stats import Estimate, Floats
from agentfault.analysis.tables.pairs import DESIGNS, Measure, Pairs, Row, RunSet, interval
from agentfault.analysis.tables.rates import share
from agentfault.analysis.tables.table import Table
from agentfault.errors import whole_number

_OF_OUTCOME = {
    "storm": ("storm_rate", "extra_from_storms", "storm_share_of_extra"),
    "recovered": ("extra_from_recoveries",),
}


def cost(study: RunSet, caps: Sequence[int] | None) -> Table:
    own = own_cap(study)
    caps = [cap for cap in (own // 4, own // 2, own) if cap] if caps is None else caps
    chosen = sorted({whole_number("A cap", cap, 1, own) for cap in caps}, reverse=True)
    if not chosen:
        raise ValueError(f"caps is empty. Name at least one, such as caps=[{own}].")
    found = [(cap, *named) for cap in chosen for named in measures(study, cap).items()]
    outcomes = study.runs["outcome"].to_numpy(object)
    counted = {name: outcomes == outcome for outcome, names in _OF_OUTCOME.items() for name in names}
    counted["extra_from_rest"] = ~np.isin(outcomes, list(_OF_OUTCOME))

    def rows_of(pairs: Pairs) -> Iterator[Row]:
        for cap, name, measure in found if len(pairs) else ():
            if (of_twins := name.startswith("clean_")) or pairs.design != "clean":
                value, rows = measure.estimate(pairs), np.unique(pairs.twins) if of_twins else pairs.rows
                kept = measure.values > 0 if name == "clean_at_cap" else counted.get(name)
                counts = {"count": rows if kept is None else rows[kept[rows]], "n": rows, "units": value.units}
                yield {"cap": cap, "measure": name} | counts | interval(value, "value")

    return Table(study, rows_of, ["cap", "measure"], ["count", "n", "units", "value", "low", "high"], DESIGNS)


def own_cap(study: RunSet) -> int:
    return max((fact.max_tokens for fact in study.facts), default=sys.maxsize)


def measures(study: RunSet, cap: int) -> dict[str, Measure]:
    """With each reply cut to `cap`. At the study's own, a turn's discarded attempts count in full."""
    cut = cap if cap < own_cap(study) else sys.maxsize
    tokens = np.array([sum(min(n, cut) for n in fact.replies) for fact in study.facts], float)
    at_cap = np.array([max(fact.replies, default=0) >= cap for fact in study.facts], float)[study.twins]
    storms, recoveries = study.having("outcome", "storm"), study.having("outcome", "recovered")
    clean = tokens[study.twins]
    extra = tokens - clean

    def storm_share(pairs: Pairs) -> Estimate:
        # It is what the others leave, since an unseen storm adds as much to the total as to the storms.
        others = _extra(extra * (1 - storms), clean, per=extra).estimate(pairs)
        return Estimate(1 - others.value, 1 - others.high, 1 - others.low, others.n, others.units)

    found = _tokens(study, "output_tokens", tokens, cap) | {
        "extra_from_storms": _extra(extra * storms, clean, cap),
        "extra_from_recoveries": _extra(extra * recoveries, clean),
        "extra_from_rest": _extra(extra * (1 - storms - recoveries), clean),
        "relative_increase": _extra(extra, clean, cap, per=clean),
        "storm_share_of_extra": Measure(extra * storms, storm_share, extra),
        "clean_at_cap": Measure(at_cap, lambda pairs: share(at_cap).estimate(pairs.distinct_twins())),
    }
    if cut == cap:  # A lower cap would change the rest too, in ways that the stored runs do not show.
        return found
    return found | {"storm_rate": share(storms)} | _tokens(study, "input_tokens", study.numbers("input_tokens"), 1)


def _tokens(study: RunSet, name: str, tokens: Floats, cap: int) -> dict[str, Measure]:
    def level(pairs: Pairs, reach: int = 1) -> Estimate:
        return stats.mean(tokens[pairs.rows], pairs.sample, reach=reach)

    clean = tokens[study.twins]
    return {
        f"clean_{name}": Measure(clean, lambda pairs: level(pairs.distinct_twins())),
        f"faulted_{name}": Measure(tokens, partial(level, reach=cap)),
        f"extra_{name}": _extra(tokens - clean, clean, cap),
    }


def _extra(extra: Floats, clean: Floats, cap: int = 1, per: Floats | None = None) -> Measure:
    """An unseen run may lose its tokens, or double them, or add `cap` if it can be a storm."""

    def estimate(pairs: Pairs) -> Estimate:
        rows, longest = pairs.rows, clean[pairs.rows].max()
        reach = max(longest, 1), max(longest, cap)
        if per is None:
            return stats.difference(extra[rows], pairs.sample, reach=reach)
        return stats.ratio(extra[rows], per[rows], pairs.sample, reach=reach)

    return Measure(extra, estimate, per)
