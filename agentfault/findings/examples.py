"""Runs to read. They are drawn by seed, never picked."""

import hashlib

import pandas as pd

from agentfault.analysis.tracing import Trace
from agentfault.findings.style import Shown
from agentfault.studies.results import Results


def drawn(runs: pd.DataFrame, n: int, seed: int = 0) -> pd.DataFrame:
    """`n` of these rows, or all. Each run has its own lot, so a study that grows keeps most of its draw."""
    lots = [hashlib.sha256(ascii((seed, run_id)).encode()).hexdigest() for run_id in runs["run_id"]]
    return runs.iloc[sorted(range(len(runs)), key=lots.__getitem__)[:n]]


def example(results: Results, among: str | pd.DataFrame, seed: int = 0) -> Trace | Shown:
    """A random faulted run beside its twin. `among` is some rows of `results.runs`, or a query that selects them."""
    runs = results.runs.query(among, engine="python") if isinstance(among, str) else among
    found = drawn(runs.dropna(subset="twin_id"), 1, seed)
    return results.trace(found["run_id"].iloc[0]) if len(found) else Shown(found)
