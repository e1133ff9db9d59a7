"""How a team's assessment and a study's results show themselves."""

from agentfault.analysis.teams import JUDGED, UNKNOWN, Assessment
from agentfault.display import printable
from agentfault.studies.results import UNFINISHED, Results
from agentfault.views import markup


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
