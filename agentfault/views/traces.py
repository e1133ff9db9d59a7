"""A trace from cause to effect, for a terminal and for a notebook."""

import html
from typing import TYPE_CHECKING

from agentfault.display import MOST_ROWS, printable
from agentfault.views.happenings import happenings_html, happenings_text
from agentfault.views.markup import CLEAN, FAULTY, bounded, capped, code, folded, marked, more, note, section, table
from agentfault.views.runs import spell_value, title
from agentfault.views.teams import messages_html, messages_text
from agentfault.views.transcripts import (
    Line,
    ending_lines,
    indented,
    lines_html,
    lines_text,
    marked_reply,
    opening_lines,
    shown_turns,
    spell_call,
    turn_lines,
)
from agentfault.views.weights import faults_html, faults_text

if TYPE_CHECKING:
    from agentfault.analysis.differences import Divergence
    from agentfault.analysis.tracing import Trace
    from agentfault.records import Candidates, Run

_SIDES = ("clean", "faulty")
HEADS = [f'<b style="color:{colour}">{side}</b>' for side, colour in zip(_SIDES, (CLEAN, FAULTY), strict=True)]
_SAME = "Every token is the same."
_RECORDED = "Both runs are recorded, and no model ran."
_INEXACT = "Inexact: a hosted model does not repeat itself, so what follows the first firing may differ by chance."


def trace_text(trace: "Trace") -> str:
    rows = [printable(trace.evidence).replace("\n", " "), *_caveats(trace)]
    rows += indented(_cause(trace), faults_text(trace.faulty.faults, trace.changes)) + happenings_text(trace.faulty)
    rows += [printable(f"First overflow: {place}") for place in _overflow(trace)]
    if trace.layers is not None:
        rows.append("Layers: {} by {:,} tokens, in .layers and .figure()".format(*trace.layers.shape))
    if (split := trace.first_divergence) and not _respelt(trace, split):
        tops = (", ".join(_candidates(*side)) for side in _tops(split))
        rows += indented(_place(split), _sides(*tops))
    elif not split:
        rows.append(_SAME)
    if call := trace.first_call:
        calls = (spell_call(made) if made else "(none)" for made in (call.clean, call.faulty))
        rows += indented("First differing call", _sides(*calls))
    rows += messages_text(trace.faulty, trace.clean)
    rows += lines_text(opening_lines(trace.clean)[-1:])
    for name, *sides in parted(trace):
        for side, lines in zip(_SIDES, sides, strict=True):
            rows += indented(f"{name}, {side}", lines_text(lines))
    for path, before, *after in _environment(trace):
        rows += indented(printable(f"Environment: {path}, before {before}"), _sides(*after))
    rows += more(len(trace.environment), MOST_ROWS)
    rows += indented("Clean → faulty", [printable("{}: {} → {}".format(*row)) for row in _numbers(trace)])
    return "\n".join(indented(printable(f"Trace of {title(trace.faulty)}: {verdict(trace)}"), rows))


def trace_html(trace: "Trace") -> str:
    heading = (
        f"<b>Trace of {code(title(trace.faulty))}:</b> {marked(verdict(trace), FAULTY if trace.harmful else CLEAN)}"
    )
    parts = [f"<p>{heading}<br>{code(trace.evidence)}</p>", *(f"<p>{note(line)}</p>" for line in _caveats(trace))]
    if trace.faulty.faults:
        parts.append(section(_cause(trace), faults_html(trace.faulty.faults, trace.changes)))
    parts.append(happenings_html(trace.faulty))
    parts += [section("First overflow", f"<div>{code(place)}</div>") for place in _overflow(trace)]
    if (split := trace.first_divergence) and not _respelt(trace, split):
        clean, faulty = (_top_html(*side, colour) for side, colour in zip(_tops(split), (CLEAN, FAULTY), strict=True))
        parts.append(section(html.escape(_place(split)), table(HEADS, [[clean, faulty]], wide=True)))
    parts.append(messages_html(trace.faulty, trace.clean))
    parts.append(section("Transcripts", _transcripts_html(trace)))
    if trace.environment:
        rows = [list(map(code, row)) for row in _environment(trace)]
        differing = table(["", "before", *HEADS], rows, wide=True) + "".join(more(len(trace.environment), MOST_ROWS))
        parts.append(section("Environment", differing))
    numbers = [[code(name), a, b if a == b else f"<b>{b}</b>"] for name, a, b in _numbers(trace)]
    parts.append(section("Scores and cost", table(["", *HEADS], numbers)))
    return bounded(parts)


def _respelt(trace: "Trace", split: "Divergence") -> bool:
    """Whether a fault rewrote a reply's calls. Its text is then spelt anew, and differs where the calls do not."""
    turns = [turn for run in (trace.clean, trace.faulty) for turn in run.turns[split.turn : split.turn + 1]]
    return split.delivered and len(turns) == 2 and all(turn.calls for turn in turns) and trace.first_call is not None


def _caveats(trace: "Trace") -> list[str]:
    recorded = any(hasattr(run, "recorded") for run in (trace.clean, trace.faulty))
    return [_RECORDED] * recorded + [_INEXACT] * ("exact" in trace.faulty.numerics)


def _overflow(trace: "Trace") -> list[str]:
    if not (first := trace.overflow):
        return []
    place = "the logits" if first.layer is None else f"layer {first.layer}, {first.place}"
    token = first.position - trace.faulty.turns[first.turn].input_tokens
    at = f"token {first.position} of the prompt" if token < 0 else f"token {token} of the reply"
    return [f"{place}, while reading {at} in turn {first.turn}"]


def _cause(trace: "Trace") -> str:
    return "Weight" if len(trace.changes) == len(trace.faulty.faults) else "Fault"


def verdict(trace: "Trace") -> str:
    return trace.outcome + (", harmful" if trace.harmful else "")


def _place(split: "Divergence") -> str:
    if split.delivered:
        return f"First differing reply, as delivered: turn {split.turn}"
    return f"First differing token: turn {split.turn}, token {split.token}"


def _sides(clean: str, faulty: str) -> list[str]:
    return lines_text([Line("clean", clean), Line("faulty", faulty)])


def _tops(split: "Divergence") -> list[tuple[str | None, "Candidates"]]:
    return [(split.clean, split.clean_top), (split.faulty, split.faulty_top)]


def _candidates(chosen: str | None, top: "Candidates") -> list[str]:
    """What was written, and then the likeliest tokens."""
    return ["ended here" if chosen is None else f"wrote {chosen!r}", *(f"{text!r} {p:.1%}" for text, p in top)]


def _top_html(chosen: str | None, top: "Candidates", colour: str) -> str:
    wrote = note("ended here") if chosen is None else f"{note('wrote')} {marked(code(repr(chosen)), colour)}"
    bar = f'<span style="display:inline-block;height:.7em;background:{colour};width:%dpx"></span>'
    rows = [[code(repr(text)), f"{p:.1%}", bar % (100 * p if p > 0 else 0)] for text, p in top]
    return wrote + table([], rows)


def shared_turns(trace: "Trace") -> int:
    """How many turns are the same in both runs, tool results included."""
    pairs = list(zip(trace.clean.turns, trace.faulty.turns, strict=False))
    pairs = pairs[: trace.first_divergence.turn] if trace.first_divergence else pairs
    return next((n for n, (a, b) in enumerate(pairs) if (a.agent, a.results) != (b.agent, b.results)), len(pairs))


def parted(trace: "Trace") -> list[tuple[str, list[Line], list[Line]]]:
    """The turns after the shared ones, as (name, clean lines, faulty lines)."""
    clean, faulty = trace.clean, trace.faulty
    numbers, rest = shown_turns(range(shared_turns(trace), max(len(clean.turns), len(faulty.turns))))
    rows = [(f"Turn {n}", _turn(trace, clean, faulty, n), _turn(trace, faulty, clean, n)) for n in numbers]
    endings = rest + ending_lines(clean), rest + ending_lines(faulty)
    return [*rows, ("End", *endings)] if any(endings) else rows


def _turn(trace: "Trace", run: "Run", other: "Run", number: int) -> list[Line]:
    if number >= len(run.turns):
        return []
    reply, split = None, trace.first_divergence
    if split and split.turn == number and not _respelt(trace, split):
        theirs = other.turns[number].text if number < len(other.turns) else ""
        token = None if split.delivered else split.token
        reply = marked_reply(run.turns[number], token, prefix=run.settings.get("reply_prefix", ""), other=theirs)
    return turn_lines(run, number, reply=reply, marked_call=trace.first_call.index if trace.first_call else None)


def _transcripts_html(trace: "Trace") -> str:
    opening, count = opening_lines(trace.clean), shared_turns(trace)
    parts = [lines_html(opening[-1:])]
    numbers, rest = shown_turns(range(count))
    if shared := opening[:-1] + [line for number in numbers for line in turn_lines(trace.clean, number)] + rest:
        turns = f" and {count} turn{'s' * (count > 1)}" if count else ""
        parts.append(folded(f"The same in both runs: the prompt{turns}", lines_html(shared)))
    if trace.first_divergence is None:
        parts.append(f"<div>{_SAME}</div>")
    rows = [
        [f"<b>{name}</b>{lines_html(lines, colour)}" if lines else "" for lines, colour in ((a, CLEAN), (b, FAULTY))]
        for name, a, b in parted(trace)
    ]
    return "".join(parts) + (table(HEADS, rows, wide=True) if rows else "")


def _environment(trace: "Trace") -> list[list[str]]:
    return [
        [capped(change.path, 200), *map(spell_value, (change.before, change.clean, change.faulty))]
        for change in trace.environment[:MOST_ROWS]
    ]


def _numbers(trace: "Trace") -> list[list[str]]:
    pairs = [*trace.scores.items(), *trace.cost.items()]
    return [[name, *("ungraded" if n is None else f"{round(n, 4):,.10g}" for n in pair)] for name, pair in pairs]


def display_trace(found: "Trace") -> None:
    from IPython import get_ipython
    from IPython.display import display

    display({"text/plain": repr(found), "text/html": found._repr_html_()}, raw=True)
    if found.layers is not None and hasattr(get_ipython(), "kernel"):  # From a terminal it would open a browser.
        display(found.figure())
