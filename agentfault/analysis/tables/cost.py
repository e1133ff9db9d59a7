"""What faults cost in tokens, and which runs the extra tokens come from."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from agentfault.analysis import stats
from agentfault.analysis.stats import Estimate, Floats
from agentfault.analysis.tables.pairs import By, Pairs, Row, Study, interval
from agentfault.errors import whole_number

Measures = dict[str, Estimate]


def cost(
    study: Study, replies: Sequence[Sequence[int]], max_tokens: int, caps: Sequence[int] | None, by: By
) -> pd.DataFrame:
    """`replies` has the length of each reply of each run, and `max_tokens` is the cap that they were made under.

    A turn's discarded attempts stand as one more reply, which may be longer than `max_tokens`.
    """
    if caps is None:
        caps = [cap for cap in (max_tokens // 4, max_tokens // 2, max_tokens) if cap]
    chosen = sorted({whole_number("A cap", cap, 1, max_tokens) for cap in caps}, reverse=True)
    if not chosen:
        raise ValueError(f"caps is empty. Name at least one, such as caps=[{max_tokens}].")
    tokens = {
        cap: np.array([sum(n if cap == max_tokens else min(n, cap) for n in lengths) for lengths in replies], float)
        for cap in chosen
    }
    longest = np.array([max(lengths, default=0) for lengths in replies])
    storms, recoveries = study.having("outcome", "storm"), study.having("outcome", "recovered")

    def rows_of(pairs: Pairs) -> Iterator[Row]:
        twins = pairs.distinct_twins()
        for cap in chosen if len(pairs) else ():
            found = _tokens("output_tokens", tokens[cap], pairs, cap)
            if pairs.design != "clean":
                found |= _sources(found, tokens[cap], pairs, cap, storms[pairs.rows], recoveries[pairs.rows])
            found["clean_at_cap"] = stats.rate(longest[twins.rows] >= cap, twins.sample)
            # A lower cap would change these too, in ways that the stored runs do not show.
            if cap == max_tokens:
                if pairs.design != "clean":
                    found["storm_rate"] = stats.rate(storms[pairs.rows], pairs.sample)
                found |= _tokens("input_tokens", study.numbers("input_tokens"), pairs, 1)
            for measure, value in found.items():
                yield {"cap": cap, "measure": measure, "n": value.n, "units": value.units} | interval(value, "value")

    return study.table(rows_of, ["cap", "measure", "n", "units", "value", "low", "high"], by, clean=True)


def _tokens(name: str, tokens: Floats, pairs: Pairs, reach: int) -> Measures:
    twins = pairs.distinct_twins()
    found = {f"clean_{name}": stats.mean(tokens[twins.rows], twins.sample)}
    if pairs.design != "clean":
        faulted = stats.mean(tokens[pairs.rows], pairs.sample, reach=reach)
        found |= {f"faulted_{name}": faulted, f"extra_{name}": _extra(tokens, pairs, 1, reach)}
    return found


def _extra(tokens: Floats, pairs: Pairs, counted: Floats | int, cap: int = 1) -> Estimate:
    """The mean over all pairs of the extra tokens of those `counted`.

    An unseen run may lose its tokens, or double them, or add `cap` if it can be a storm.
    """
    clean = tokens[pairs.twins]
    reach = max(clean.max(), 1), max(clean.max(), cap)
    return stats.difference((tokens[pairs.rows] - clean) * counted, pairs.sample, reach=reach)


def _sources(found: Measures, tokens: Floats, pairs: Pairs, cap: int, storms: Floats, recoveries: Floats) -> Measures:
    extra = found["extra_output_tokens"]
    # The storms' share is what the others leave: their own tokens and the total are too alike to divide as independent.
    others = stats.divide(_extra(tokens, pairs, 1 - storms), extra)
    return {
        "extra_from_storms": _extra(tokens, pairs, storms, cap),
        "extra_from_recoveries": _extra(tokens, pairs, recoveries),
        "extra_from_rest": _extra(tokens, pairs, 1 - storms - recoveries),
        "relative_increase": stats.divide(extra, found["clean_output_tokens"]),
        "storm_share_of_extra": Estimate(1 - others.value, 1 - others.high, 1 - others.low, others.n, others.units),
    }
