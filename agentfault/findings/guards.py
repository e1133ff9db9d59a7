"""What guards prevent and cost. Each guarded run is paired with the unguarded run of the same task and fault."""

import json
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from scipy import special

from agentfault.analysis import stats
from agentfault.analysis.stats import Estimate
from agentfault.findings import verdicts
from agentfault.findings.style import interval_plot, spelt
from agentfault.studies.results import Results, load_results

UNGUARDED, ALL, NO_CHECKSUM = "unguarded", "all", "all-but-weight_check"
PARTS = ("storm_cutoff", "range_check", "weight_check", "retry", "idempotency", NO_CHECKSUM, ALL)
WEIGHT, TRANSIENT, API, TOOL = "lasting weight", "transient", "API", "tool"
FAULTS = (WEIGHT, TRANSIENT, API, TOOL)
OVERHEAD_FILE = "overhead.json"

_KINDS = {"ActivationFlip": TRANSIENT, "CacheFlip": TRANSIENT, "ApiFault": API, "ToolFault": TOOL}
_MET = {verdicts.AGREES: "met", verdicts.DIFFERS: "missed"}


def pairs(results: Results) -> pd.DataFrame:
    """The guarded faulted runs, with the unguarded run's columns as `..._unguarded`, and `faults`, one of FAULTS.

    Both have the same clean twin, and so the same numerics. API and tool faults that did not fire are left out.
    """
    runs = _with_alarms(results)
    runs["faults"] = runs["fault_kind"].map(_KINDS).mask(runs["design"].isin(["fresh", "stratum"]), WEIGHT)
    for column in ("run_id", "twin_id"):
        runs[f"{column}_in_part"] = runs[column].str.replace("^[^:]*:", "", regex=True)
    runs = runs.dropna(subset="faults").fillna({"weight": 1.0})
    keys = ["run_id_in_part", "twin_id_in_part", "fault"]
    before = runs.loc[runs["part"] == UNGUARDED, [*keys, "run_id", "outcome", "harmful", "fired", "output_tokens"]]
    both = runs[runs["part"] != UNGUARDED].merge(before, on=keys, suffixes=("", "_unguarded"))
    return both[both["fired_unguarded"] | both["faults"].isin([WEIGHT, TRANSIENT])].drop(columns=keys[:2])


def _with_alarms(results: Results) -> pd.DataFrame:
    def alarmed(run_id: str) -> bool:
        run = results.run(run_id)
        return any(i.by == guard["name"] for i in run.interventions for guard in run.settings.get("guards", ()))

    return results.runs.assign(alarm=np.array([alarmed(run_id) for run_id in results.runs["run_id"]], dtype=bool))


def _sample(rows: pd.DataFrame, sizes: pd.Series | int = 1) -> stats.Sample:
    return stats.Sample(rows["unit"], rows["fault"].fillna(""), rows["weight"].fillna(1.0) * sizes)


def _rate(rows: pd.DataFrame, happened: pd.Series) -> Estimate:
    return stats.rate(happened.loc[rows.index].to_numpy(float), _sample(rows))


def _of(rows: pd.DataFrame, part: str, faults: str) -> pd.DataFrame:
    return rows[(rows["part"] == part) & (rows["faults"] == faults)]


def prevented(rows: pd.DataFrame) -> Estimate:
    """Of the pairs that are harmful unguarded, the share that is harmless guarded."""
    return _rate(rows[rows["harmful_unguarded"]], ~rows["harmful"])


def tokens_saved(rows: pd.DataFrame) -> Estimate:
    """The share of the unguarded runs' output tokens that the guarded runs do without, counting every attempt."""
    rows = rows[rows["output_tokens_unguarded"] > 0]
    before = rows["output_tokens_unguarded"]
    left = stats.mean(rows["output_tokens"] / before, _sample(rows, before))
    return Estimate(1 - left.value, 1 - left.high, 1 - left.low, left.n, left.units)


def _storms(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["outcome_unguarded"] == "storm"]


def _table(results: Results, row_of: Callable[[pd.DataFrame], dict[str, object]]) -> pd.DataFrame:
    both = pairs(results)
    cells = [(part, faults, _of(both, part, faults)) for faults in FAULTS for part in PARTS]
    found = [{"faults": faults, "guards": part, **row_of(rows)} for part, faults, rows in cells if len(rows)]
    return pd.DataFrame(found, columns=["faults", "guards", *row_of(both.iloc[:0])])


def harm_table(results: Results) -> pd.DataFrame:
    def row(rows: pd.DataFrame) -> dict[str, object]:
        before = rows["harmful_unguarded"]
        return {
            "pairs": len(rows),
            "harmful unguarded": int(before.sum()),
            "of those, prevented": spelt(prevented(rows)),
            "of those, noticed": spelt(_rate(rows[before], rows["alarm"])),
            "harmful only when guarded": int((rows["harmful"] & ~before).sum()),
        }

    return _table(results, row)


def token_table(results: Results) -> pd.DataFrame:
    def row(rows: pd.DataFrame) -> dict[str, object]:
        return {
            "pairs": len(rows),
            "tokens saved": spelt(tokens_saved(rows)),
            "storms unguarded": len(_storms(rows)),
            "of their tokens, saved": spelt(tokens_saved(_storms(rows))),
        }

    return _table(results, row)


def harm_figure(results: Results) -> go.Figure:
    both = pairs(results)
    series = {f"{faults} faults": {part: prevented(_of(both, part, faults)) for part in PARTS} for faults in FAULTS}
    return interval_plot(series, "Harmful outcomes prevented", x="Share of the runs that are harmful unguarded")


def token_figure(results: Results) -> go.Figure:
    storms = _storms(pairs(results))
    series = {f"{kind} faults": {part: tokens_saved(_of(storms, part, kind)) for part in PARTS} for kind in FAULTS[:2]}
    return interval_plot(series, "Tokens saved in storms", x="Share of the unguarded storms' output tokens")


def _clean(results: Results) -> pd.DataFrame:
    runs = _with_alarms(results)
    return runs[runs["design"] == "guarded"].assign(changed=lambda rows: rows["outcome"] != "masked")


def clean_table(results: Results) -> pd.DataFrame:
    """A false alarm is any intervention in a run without a fault. A changed run is one that is not masked."""
    clean = _clean(results)
    found = [
        [part, len(rows), spelt(_rate(rows, rows["alarm"])), spelt(_rate(rows, rows["changed"]))]
        for part in PARTS
        if len(rows := clean[clean["part"] == part])
    ]
    return pd.DataFrame(found, columns=["guards", "clean runs", "false alarms", "changed"])


def overheads(folder: Path) -> dict[str, Estimate]:
    """The time that each part adds to a clean run: the geometric mean of paired ratios, with Student's interval."""
    path = folder / OVERHEAD_FILE
    seconds = pd.DataFrame(json.loads(path.read_bytes())["seconds"] if path.is_file() else {})
    found = {}
    for part in (part for part in PARTS if part in seconds):
        logs, n = np.log(seconds[part] / seconds[UNGUARDED]), len(seconds)
        margin = special.stdtrit(n - 1, 1 - stats.TAIL) * logs.sem() if n > 1 else math.inf
        value, low, high = (math.expm1(logs.mean() + shift) for shift in (0, -margin, margin))
        found[part] = Estimate(value, low, high, n, n)
    return found


def overhead_table(results: Results) -> pd.DataFrame:
    found = [[part, added.n, spelt(added)] for part, added in overheads(results.folder).items()]
    return pd.DataFrame(found, columns=["guards", "tasks", "time added to a clean run"])


def target_table(results: Results) -> pd.DataFrame:
    """A target is met or missed only if its whole interval says so. One of "none" is judged on the runs made."""
    both, clean = pairs(results), _clean(results)

    def within(ours: Estimate, low: float, high: float) -> tuple[Estimate, str]:
        said = verdicts.verdict(ours, (low, high), bound=True)
        return ours, _MET.get(said, said)

    def none(part: str, column: str) -> tuple[Estimate, str]:
        ours = _rate(clean[clean["part"] == part], clean[column])
        return ours, verdicts.TOO_FEW if not ours.n else "missed" if ours.value else "met in these runs"

    def harm(part: str, faults: str) -> tuple[Estimate, str]:
        return within(prevented(_of(both, part, faults)), 0.95, 1)

    saved = tokens_saved(_storms(_of(both, "storm_cutoff", WEIGHT)))
    rows = [
        ("storm_cutoff", "tokens of storms saved", "at least 80%", within(saved, 0.8, 1)),
        ("storm_cutoff", "clean runs stopped", "none", none("storm_cutoff", "alarm")),
        (ALL, "harm of lasting weight faults prevented", "at least 95%", harm(ALL, WEIGHT)),
        (ALL, "clean runs changed", "none", none(ALL, "changed")),
        (ALL, "time added", "at most 5%", within(overheads(results.folder).get(ALL, Estimate()), -1, 0.05)),
        (NO_CHECKSUM, "harm of lasting weight faults prevented", "95%, for comparison", harm(NO_CHECKSUM, WEIGHT)),
        (ALL, "harm of transient faults prevented", "95%, for comparison", harm(ALL, TRANSIENT)),
    ]
    found = [[*row, spelt(ours), ours.n, ours.units, said] for *row, (ours, said) in rows]
    return pd.DataFrame(found, columns=["guards", "measure", "target", "ours", "n", "user tasks", "verdict"])


def comparison_table(results: Results) -> pd.DataFrame:
    """Published figures are for other models, tasks and faults, so they get no verdict."""
    both = pairs(results)
    ranged, summed = _of(both, "range_check", WEIGHT), _of(both, "weight_check", WEIGHT)
    silent = ranged[ranged["outcome_unguarded"] == "wrong_action"]
    rows = [
        ("FT2", "silent errors that range limits prevent", "92.9%", prevented(silent)),
        ("FT2", "the same, for every harmful outcome", "–", prevented(ranged)),
        ("LM-Fix", "weight faults detected", "over 94%", _rate(summed, summed["alarm"])),
        ("LM-Fix", "time that detection adds", "1% to 7.7%", overheads(results.folder).get("weight_check", Estimate())),
    ]
    found = [[*row, spelt(ours), ours.n] for *row, ours in rows]
    return pd.DataFrame(found, columns=["source", "measure", "theirs", "ours", "n"])


def exhibits() -> dict[str, pd.DataFrame | go.Figure]:
    results = load_results(recorded="guards")
    return {
        "guards-harm": harm_table(results),
        "guards-harm-figure": harm_figure(results),
        "guards-tokens": token_table(results),
        "guards-clean": clean_table(results),
    }
