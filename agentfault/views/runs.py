"""One run, for a terminal and for a notebook."""

from typing import TYPE_CHECKING

from agentfault.display import MOST_ROWS, printable
from agentfault.views.happenings import happenings_html, happenings_text
from agentfault.views.markup import bounded, capped, code, folded, more, table
from agentfault.views.teams import messages_html, messages_text
from agentfault.views.transcripts import (
    Line,
    ending_lines,
    indented,
    lines_html,
    lines_text,
    opening_lines,
    shown_turns,
    turn_lines,
)
from agentfault.views.weights import faults_html, faults_text

if TYPE_CHECKING:
    from agentfault.records import Run


def spell_value(value: object) -> str:
    return "(absent)" if value is None else capped(repr(value), 200)


def title(run: "Run") -> str:
    prefix = run.settings.get("reply_prefix")
    begun = f", each reply begun with {prefix!r}" if prefix else ""
    return run.task + begun + (f" (recorded as {run_id})" if (run_id := getattr(run, "recorded", "")) else "")


def run_text(run: "Run") -> str:
    rows = [
        *faults_text(run.faults, run.changes),
        *happenings_text(run),
        *messages_text(run),
        *lines_text(opening_lines(run)),
    ]
    for name, lines in _turns(run):
        rows += indented(name, lines_text(lines))
    effects = [printable(f"{path}: {before} → {after}") for path, before, after in _effects(run)]
    rows += indented("Effects", effects + more(len(run.effects), MOST_ROWS))
    return "\n".join(indented(printable(f"Run of {title(run)}: {summary(run)}"), rows or ["(no turns)"]))


def run_html(run: "Run") -> str:
    parts = [f"<p><b>Run of {code(title(run))}</b><br>{code(summary(run))}</p>"]
    if run.faults:
        parts.append(faults_html(run.faults, run.changes))
    parts += [happenings_html(run), messages_html(run)]
    opening = opening_lines(run)
    parts += [folded("Earlier messages", lines_html(opening[:-1]))] if opening[:-1] else []
    parts += [lines_html(opening[-1:]), table([], [[name, lines_html(lines)] for name, lines in _turns(run)])]
    if run.effects:
        effects = table(["", "before", "after"], [list(map(code, row)) for row in _effects(run)])
        rest = "".join(more(len(run.effects), MOST_ROWS))
        parts.append(folded(f"Effects on the environment ({len(run.effects):,})", effects + rest))
    return bounded(parts)


def summary(run: "Run") -> str:
    scores = ", ".join(f"{name} {value:g}" for name, value in run.scores.items()) or "no scores"
    cost = f"{run.input_tokens:,} tokens in, {run.output_tokens:,} out"
    return f"{'faulted' if run.faults else 'clean'}; {scores}; {cost}"


def _turns(run: "Run") -> list[tuple[str, list[Line]]]:
    numbers, rest = shown_turns(range(len(run.turns)))
    ending = rest + ending_lines(run)
    return [(f"Turn\xa0{number}", turn_lines(run, number)) for number in numbers] + (
        [("End", ending)] if ending else []
    )


def _effects(run: "Run") -> list[tuple[str, str, str]]:
    return [(capped(e.path, 200), spell_value(e.before), spell_value(e.after)) for e in run.effects[:MOST_ROWS]]
