"""The messages between a team's members as a sequence diagram, with the fault's path marked."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from agentfault.display import printable
from agentfault.views.markup import FAULTY, capped, code, marked, more, note

if TYPE_CHECKING:
    from agentfault.records import Run

MOST_STEPS = 40
MESSAGE_LIMIT = 300
_USUAL = ("delivered", "approval")
_UNREAD = ("lost", "dropped")


class DiagramRow(NamedTuple):
    """A message from `member` to `receiver`, or with no receiver, what happened at `member`."""

    member: str
    receiver: str | None
    label: str
    text: str
    on_path: bool


def steps(run: "Run", clean: "Run | None" = None) -> list[DiagramRow]:
    """What happened, in order. Repeats are one step.

    The path starts at each member that a fault hit, and follows what they send and do. With the `clean` twin, it
    leaves out whatever is as it was there.
    """
    found = []
    for step, repeats in groupby(_steps(run, clean)):
        count = len(list(repeats))
        found.append(step._replace(label=step.label + f" ×{count}" * (count > 1)))
    return found


def _steps(run: "Run", clean: "Run | None") -> Iterator[DiagramRow]:
    sent = {(h.sender, h.receiver, h.text) for h in clean.handovers} if clean else set()
    done = set(clean.actions if clean else ())
    hardware = [fault for fault in run.fired if fault.level == "hardware"]
    reached: set[str] = set()
    struck: set[str] = set()
    for number in range(len(run.turns) + 1):
        for h in (h for h in run.handovers if h.turn == number):
            carried = h.sender in reached and (h.sender, h.receiver, h.text) not in sent
            on_path = carried or (h.fate not in _USUAL and bool(run.fired))
            reached |= {h.receiver} if on_path and h.fate != "dropped" else set()
            yield DiagramRow(h.sender, h.receiver, "" if h.fate == "delivered" else h.fate, h.text, on_path)
        turns = run.turns[number : number + 1]
        for member in {turn.agent for turn in turns} - struck:
            if hits := [fault for fault in hardware if fault.agent in (None, member)]:
                struck.add(member)
                reached.add(member)
                yield DiagramRow(member, None, "fault", ", ".join(dict.fromkeys(type(f).__name__ for f in hits)), True)
        for firing in (firing for firing in run.firings if firing.turn == number):
            reached |= set() if firing.place.startswith("message") else {firing.agent}
            yield DiagramRow(firing.agent, None, f"fault in {firing.place}", firing.fault, True)
        for turn in turns:
            for action in (result.action for result in turn.results if result.action):
                yield DiagramRow(turn.agent, None, "does", action, turn.agent in reached and action not in done)
        for act in (act for act in run.interventions if act.turn == number):
            yield DiagramRow(act.agent, None, act.by, f"{act.action} {act.detail}".strip(), False)


def messages_text(run: "Run", clean: "Run | None" = None) -> list[str]:
    """A line for each step, or none for a lone agent. Those on the fault's path start with "!"."""
    found = steps(run, clean) if "team" in run.settings else []
    lines = [f"{'!' if s.on_path else ' '} {_heading(s)}: {' '.join(capped(s.text, 100).split())}" for s in found]
    return [*map(printable, lines[:MOST_STEPS]), *more(len(lines), MOST_STEPS)]


def messages_html(run: "Run", clean: "Run | None" = None) -> str:
    """A column for each member and a row for each step. Empty for a lone agent."""
    if "team" not in run.settings:
        return ""
    found = steps(run, clean)
    ends = (name for step in found for name in (step.member, step.receiver) if name)
    names = list(dict.fromkeys([*run.settings["team"].get("route", ()), *ends]))
    head = "".join(f'<th colspan="2" style="text-align:center">{code(name)}</th>' for name in names)
    columns = f'<col style="width:{50 / len(names):.2f}%">' * 2 * len(names)
    rows = "".join(_row(step, names) for step in found[:MOST_STEPS])
    layout = "border-collapse:collapse;width:100%;table-layout:fixed;font-size:inherit;color:inherit"
    legend = ["● and orange mark the fault's path."] * any(step.on_path for step in found)
    return (
        f'<table style="{layout}"><colgroup>{columns}</colgroup><tr style="background:none">{head}</tr>{rows}</table>'
        f"<div>{note(' '.join([*legend, *more(len(found), MOST_STEPS)]))}</div>"
    )


def _heading(step: DiagramRow) -> str:
    if step.receiver is None:
        return step.member if step.label == step.member else f"{step.member}, {step.label}"
    return f"{step.member} → {step.receiver}" + (f" ({step.label.strip()})" if step.label else "")


def _row(step: DiagramRow, names: list[str]) -> str:
    """Each member has two half columns, so that an arrow runs from the middle of one member to that of another."""
    start, end = names.index(step.member), names.index(step.receiver or step.member)
    colour = FAULTY if step.on_path else "#888"
    heading = marked(f"● {code(_heading(step))}") if step.on_path else f"<b>{code(_heading(step))}</b>"
    inner = f"{heading}<br>{code(capped(step.text, MESSAGE_LIMIT))}"
    if start == end:
        first, span = 2 * start, 2
        inner = f'<div style="border:1px solid {colour};border-radius:6px;padding:3px 6px">{inner}</div>'
    else:
        first, span = 2 * min(start, end) + 1, 2 * abs(end - start)
        unread = step.label.startswith(_UNREAD)
        tip, side = "✕" if unread else "▶" if end > start else "◀", "right" if end > start else "left"
        inner = (
            f'<div style="padding:0 6px 3px;border-bottom:2px {"dashed" if unread else "solid"} {colour}">{inner}</div>'
            f'<div style="text-align:{side};color:{colour};line-height:0;margin:-1px -2px 8px">{tip}</div>'
        )

    def cell(at: int, span: int = 1, inner: str = "") -> str:
        ends_at_member = (at + span) % 2
        style = "background:none;text-align:left;padding:4px 0" + ";border-right:1px solid #8886" * ends_at_member
        return f'<td colspan="{span}" style="{style}">{inner}</td>'

    cells = [*map(cell, range(first)), cell(first, span, inner), *map(cell, range(first + span, 2 * len(names)))]
    return f'<tr style="background:none">{"".join(cells)}</tr>'
