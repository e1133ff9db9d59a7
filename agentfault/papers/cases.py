"""Which stored runs can be relied on, and one to read."""

import re
import warnings

import pandas as pd

from agentfault.faults.base import at_site
from agentfault.records import Run
from agentfault.studies.results import Results


def doubtful(results: Results) -> pd.Series:
    """Which rows of `results.runs` predate the overflow fix, under a fault whose run it may change.

    A run whose numerics name no `arithmetic` comes from an engine whose attention overflowed later than the model's
    own. Where a huge value reached queries or keys, as under bit 14 of their weights, many such runs stayed fluent
    that should have stormed. `results.discard()` lets a campaign record them anew.

    Args:
        results: A study, or a selection of one.

    Example:
        ```python
        results.runs[af.doubtful(results)]
        ```
    """

    def predates(run: Run) -> bool:
        reaching = (c for c in run.changes if not any(name in c.parameter for name in ("mlp", "v_proj", "o_proj")))
        huge = any(not abs(change.weight[1]) < 100 for change in reaching)
        keys = any(getattr(fault, "part", None) == "key" for fault in at_site(run.faults, "cache"))
        return "arithmetic" not in run.numerics and (huge or keys)

    runs = results.runs
    large = runs.loc[runs["fault"].notna() & ~(runs["new_value"].abs() < 100), "run_id"]
    return runs["run_id"].isin([run_id for run_id in large if predates(results.run(run_id))]).rename("doubtful")


def pick_run(results: Results, *rules: str) -> Run:
    """The faulted run with the fewest tokens that fits a rule: an example that anyone can choose again.

    A `doubtful()` run is taken only if no other fits.

    Args:
        results: A study, or a selection of one.
        rules: Pandas queries on the columns of `results.runs`, on the twin's, which end in "_twin", and on `doubtful`.
            The first that a run fits is used. If there is none, a warning says so, and any faulted run is taken.

    Example:
        ```python
        af.pick_run(results, "outcome == 'storm' and success_twin", "outcome == 'storm'")
        ```
    """
    runs = results.runs.assign(doubtful=doubtful(results))
    pairs = runs.dropna(subset="fault").merge(runs, left_on="twin_id", right_on="run_id", suffixes=("", "_twin"))
    if pairs.empty:
        raise ValueError("This study has no faulted run yet.")
    # A study that lacks a score has no run that fits a rule about it.
    pairs = pairs.reindex(columns=pairs.columns.union(set(re.findall(r"\bscore_\w+", " ".join(rules)))))
    fitting = next((found for rule in rules if len(found := pairs.query(rule, engine="python"))), pairs)
    if rules and fitting is pairs:
        warnings.warn(f"This study has no run with {rules[-1]}. This is another of its runs.", stacklevel=2)
    sized = fitting.assign(tokens=fitting["input_tokens"] + fitting["output_tokens"])
    return results.run(sized.sort_values(["doubtful", "tokens"])["run_id"].iloc[0])
