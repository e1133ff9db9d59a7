"""How a trace's layers, a team's assessment and a study's results show themselves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from agentfault.analysis.differences import Divergence
from agentfault.analysis.teams import JUDGED, UNKNOWN, Assessment
from agentfault.analysis.tracing import Trace, pictured_turn
from agentfault.display import printable
from agentfault.faults.base import Fault
from agentfault.records import Run
from agentfault.studies.results import UNFINISHED, Results
from agentfault.views import markup
from agentfault.views.heatmap import Heatmap

if TYPE_CHECKING:
    import numpy as np


def heatmap(
    clean: Run,
    number: int,
    faults: Sequence[Fault],
    split: Divergence | None,
    distances: "np.ndarray",
    tokens: Sequence[str],
) -> Heatmap:
    """The picture of what `measure` gives for turn `number`."""
    reply_at = len(tokens) - len(clean.turns[number].token_ids)
    divergence_at = reply_at + split.token if split and split.turn == number else None
    faulted = {at for fault in faults if (at := getattr(fault, "layer", None)) is not None}
    return Heatmap(distances, tokens, reply_at, divergence_at, faulted)


def trace_heatmap(found: Trace) -> Heatmap:
    if found.layers is None:
        raise ValueError("This trace has no layer distances. Make it with trace(clean, faulty, model=model).")
    faults, split = found.faulty.faults, found.first_divergence
    return heatmap(found.clean, pictured_turn(found), faults, split, found.layers.to_numpy(), found.tokens)


def display_trace(found: Trace) -> None:
    from IPython import get_ipython
    from IPython.display import display

    display({"text/plain": repr(found), "text/html": found._repr_html_()}, raw=True)
    if found.layers is not None and hasattr(get_ipython(), "kernel"):  # From a terminal it would open a browser.
        display(found.figure())


def _tiers(found: Assessment) -> list[list[str]]:
    said = {(True, True): "acted, and repaired it", (True, False): "acted", (False, False): "did not act"}
    return [
        [name, said[bool(t.acted), bool(t.repaired)] if t.source != UNKNOWN else UNKNOWN, t.evidence]
        + [t.source] * (t.source == JUDGED)
        for name, t in found.tiers.items()
    ]


def assessment_text(found: Assessment) -> str:
    lines = ("  " + " | ".join(filter(None, row)) for row in _tiers(found))
    return printable("\n".join([f"{found.outcome}: {found.evidence}", *lines]))


def assessment_html(found: Assessment) -> str:
    rows = [[name, ", ".join([said, *label]), markup.code(event)] for name, said, event, *label in _tiers(found)]
    return f"<b>{found.outcome}</b>: {markup.code(found.evidence)}" + markup.table(["tier", "", "event"], rows)


def _summary(results: Results) -> dict[str, str]:
    def counted(column: str) -> str:
        return ", ".join(f"{n:,} {name}" for name, n in results.runs[column].value_counts().items()) or "none"

    summary = {
        "state": results.unfinished and f"{results.unfinished}. {UNFINISHED}",
        "folder": str(results.folder),
        "parts": counted("part") if results._in_parts else "",
        "model": ", ".join(sorted({str(results._stored(i).numerics.get("model")) for i in results.runs["run_id"]})),
        "exact": ", ".join({results._stored(i).numerics.get("exact", "") for i in results.runs["run_id"]} - {""}),
        "tasks": f"{results.runs['task'].nunique():,}",
        "runs": counted("design"),
        "outcomes": counted("outcome"),
        "reply_prefix": ", ".join(map(repr, sorted(set(results.runs["reply_prefix"]) - {""}))),
        "tables": "outcomes(), damage(), recovery(), cost(), security(), scores(), replays()",
    }
    return {name: text for name, text in summary.items() if text}


def results_text(results: Results) -> str:
    lines = (f"  {name:<13}{text}" for name, text in _summary(results).items())
    return printable("\n".join([f"Results of {len(results.runs):,} runs", *lines]))


def results_html(results: Results) -> str:
    lines = [[name, markup.code(text)] for name, text in _summary(results).items()]
    return f"<b>Results of {len(results.runs):,} runs</b>{markup.table([], lines)}"
