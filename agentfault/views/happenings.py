"""What a run's faults altered and what its guards and retries did, for a terminal and for a notebook."""

from typing import TYPE_CHECKING

from agentfault.display import MOST_ROWS, shared_length
from agentfault.views.markup import capped, code, more, note, section, table
from agentfault.views.transcripts import Line, indented, lines_text

if TYPE_CHECKING:
    from agentfault.records import Firing, Run

_CONTEXT = 60
_FIRINGS, _INTERVENTIONS = "What the faults altered", "Guards, retries and team rules"
_UNFIRED = "Did not fire"


def happenings_html(run: "Run") -> str:
    parts = [f"<div>{note(_UNFIRED)} {code(fault)}</div>" for fault in _unfired(run)]
    for name, head, rows, count in (
        (_FIRINGS, ["where", "before", "after"], _firings(run), len(run.firings)),
        (_INTERVENTIONS, ["where", "what", "detail"], _interventions(run), len(run.interventions)),
    ):
        if rows:
            cells = [list(map(code, row)) for row in rows]
            parts.append(section(name, table(head, cells, wide=True) + "".join(more(count, MOST_ROWS))))
    return "".join(parts)


def happenings_text(run: "Run") -> list[str]:
    firings = [
        line
        for where, before, after in _firings(run)
        for line in (Line("in", where), Line("  before", before), Line("  after", after))
    ]
    interventions = [Line("in", ": ".join(filter(None, row))) for row in _interventions(run)]
    return [
        *lines_text(Line(_UNFIRED, fault) for fault in _unfired(run)),
        *indented(_FIRINGS, lines_text(firings) + more(len(run.firings), MOST_ROWS)),
        *indented(_INTERVENTIONS, lines_text(interventions) + more(len(run.interventions), MOST_ROWS)),
    ]


def _unfired(run: "Run") -> list[str]:
    fired = set(run.fired)
    return [capped(repr(fault), 200) for fault in run.faults if fault not in fired][:MOST_ROWS]


def _firings(run: "Run") -> list[list[str]]:
    return [[capped(f"turn {f.turn}, {f.agent}, {f.place}", 200), *_sides(f)] for f in run.firings[:MOST_ROWS]]


def _sides(firing: "Firing") -> list[str]:
    """Before and after, from shortly before their first difference, which a long text would otherwise hide."""
    start = max(shared_length(firing.before, firing.after) - _CONTEXT, 0)
    return ["…" * bool(start) + capped(text[start:], 300) or "(empty)" for text in (firing.before, firing.after)]


def _interventions(run: "Run") -> list[list[str]]:
    return [
        [capped(text, 300) for text in (f"turn {i.turn}, {i.agent}", f"{i.by}: {i.action}", i.detail)]
        for i in run.interventions[:MOST_ROWS]
    ]
