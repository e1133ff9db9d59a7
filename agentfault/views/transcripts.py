"""A run's conversation as labelled lines, for a terminal and for a notebook.

A view has at most `MOST_TURNS` turns, `MOST_CALLS` calls a turn and 12 rows a table. It leaves out the middle of a long
text, which unfolds in HTML. The run itself holds everything.
"""

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from agentfault.display import TEXT_LIMIT, printable, shared_length
from agentfault.views.markup import FAULTY, capped, code, marked, note

if TYPE_CHECKING:
    from agentfault.records import Call, Run, Turn

MOST_TURNS = 20
MOST_CALLS = 6
_STOPS = {
    "guard": "cut off by a guard after {:,} tokens",
    "length": "reported as cut off",
    "content_filter": "reported as withheld by a content filter",
}
WITHHELD = "The prompt and the gold answer are withheld: this task's data may not be stored with a run."


class Line(NamedTuple):
    """`label` is ours. The rest is outside text, of which `mark` is highlighted."""

    label: str
    text: str = ""
    mark: str = ""
    rest: str = ""


def opening_lines(run: "Run") -> list[Line]:
    if run.info.withheld and not run.opening:
        return [Line(WITHHELD)]
    roles = ("system", "user", "assistant", "tool", "gold answer")
    return [
        Line(message.role if message.role in roles else "prompt", capped(message.text.strip()))
        for message in run.opening
    ]


def spell_call(call: "Call") -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in call.arguments.items())
    return capped(call.raw if call.parse_error else f"{call.name}({arguments})", 300)


def turn_lines(run: "Run", number: int, *, reply: Line | None = None, marked_call: int | None = None) -> list[Line]:
    """A reply, its calls and their results. `marked_call` counts from the run's first call."""
    turn = run.turns[number]
    lines = [Line("agent", capped(turn.agent, 100))] if run.settings.get("team") else []
    lines.append(reply or Line("reply", capped(turn.text)))
    if turn.stop_reason != "stop":
        lines.append(Line(_STOPS.get(turn.stop_reason, "cut off after {:,} tokens").format(len(turn.token_ids))))
    if turn.nonfinite_at is not None:
        lines.append(Line(f"NaN or infinite logits at token {turn.nonfinite_at}"))
    earlier = sum(len(before.calls) for before in run.turns[:number])
    for place, call in enumerate(turn.calls[:MOST_CALLS]):
        first = earlier + place == marked_call
        lines.append(Line("first differing call", mark=spell_call(call)) if first else Line("call", spell_call(call)))
        if place < len(turn.results):
            result = turn.results[place]
            label = {None: "result", "tool_error": "failed"}.get(result.failure, "malformed")
            lines.append(Line(label, capped(result.text.strip(), 300)))
            if result.executions != 1:
                lines.append(Line(f"the tool really ran {result.executions:,} times"))
    if len(turn.calls) > MOST_CALLS:
        lines.append(Line(f"and {len(turn.calls) - MOST_CALLS:,} more calls"))
    if turn.feedback:
        lines.append(Line("feedback", capped(turn.feedback)))
    return lines


def marked_reply(turn: "Turn", token: int | None, *, prefix: str, other: str) -> Line:
    """The reply with one token marked, or without `token` the first character that differs from `other`.

    `prefix` began the reply, and `other` is the twin's text.
    """
    before, piece = "", ""
    if token is not None:
        before, piece = prefix + "".join(turn.pieces[:token]), "".join(turn.pieces[token : token + 1])
    if token is None or not turn.text.startswith(before + piece):  # Also the end token, or part of a character.
        before = turn.text[: shared_length(turn.text, other)]
        piece = turn.text[len(before) : len(before) + 1] or piece
    rest = turn.text[len(before) + len(piece) :]
    shown = piece.replace("\n", "↵\n")
    return Line("reply", capped(before, TEXT_LIMIT // 2), shown, capped(rest, TEXT_LIMIT // 2))


def ending_lines(run: "Run") -> list[Line]:
    endings = (("stopped by the limit", run.limit), ("crashed", run.error))
    return [Line(label, capped(text, 300)) for label, text in endings if text is not None]


def shown_turns(numbers: range) -> tuple[range, list[Line]]:
    """The turns that fit a view, and a line on the others."""
    left = len(numbers) - MOST_TURNS
    return numbers[:MOST_TURNS], [Line(f"and {left:,} more turns")] if left > 0 else []


def lines_html(lines: Iterable[Line], colour: str = FAULTY) -> str:
    def body(line: Line) -> str:
        mark = marked(code(line.mark), colour) if line.mark else ""
        return "".join([code(line.text) if line.text else "", mark, code(line.rest) if line.rest else ""])

    return "".join(f'<div style="margin:2px 0">{note(line.label)} {body(line)}</div>' for line in lines)


def lines_text(lines: Iterable[Line]) -> list[str]:
    """Later lines of a text hang under its first, so that it cannot pass for a label."""
    rows = []
    for line in lines:
        text = printable(line.text + (f"⟦{line.mark}⟧" if line.mark else "") + line.rest)
        rows += [f"{line.label}: {text}".replace("\n", "\n  | ") if text else f"({line.label})"]
    return rows


def indented(title: str, rows: Sequence[str]) -> list[str]:
    return [title, *(textwrap.indent(row, "  ") for row in rows)] if rows else []
