"""The lower half of the screen as HTML: both transcripts in brief, the verdict, and the code that repeats it."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentfault.analysis.tracing import Trace
from agentfault.display import capped
from agentfault.faults.base import Fault
from agentfault.settings import SETTINGS
from agentfault.views.happenings import happenings_html
from agentfault.views.markup import CLEAN, FAULTY, code, folded, marked, table
from agentfault.views.traces import HEADS, parted, shared_turns, verdict
from agentfault.views.transcripts import Line, lines_html, opening_lines, shown_turns, turn_lines

_BRIEF = 64


def agent_html(trace: Trace) -> str:
    """Each step has a line or two, and expands to its whole reply, calls and results."""
    opening = opening_lines(trace.clean)
    numbers, rest = shown_turns(range(shared_turns(trace)))
    shared = "".join(_step(f"Turn {n}", turn_lines(trace.clean, n), CLEAN) for n in numbers) + lines_html(rest)
    parts = [_step("Task", opening[::-1], CLEAN, [_cut(line, 3 * _BRIEF) for line in opening[-1:]])]
    rows = [[_step(name, clean, CLEAN), _step(name, faulty, FAULTY)] for name, clean, faulty in parted(trace)]
    if not rows:
        parts += ["<b>Both runs are the same, token for token.</b>", shared]
    else:
        parts += [folded(f"The same in both: {len(numbers)} turn{'s' * (len(numbers) > 1)}", shared) if shared else ""]
        parts.append(table(HEADS, rows, wide=True))
    return "".join(parts) + happenings_html(trace.faulty)


def _step(name: str, lines: list[Line], colour: str, brief: list[Line] | None = None) -> str:
    if not lines:
        return ""
    if brief is None:
        calls = any(line.label.endswith("call") for line in lines)
        hidden = ("result", "reply") if calls else ()
        brief = [_cut(line, _BRIEF) for line in lines if line.mark or line.label not in hidden][:3]
    inline = lines_html(brief, colour).replace("<div ", '<div class="af-first" ', 1)
    return folded(f"<b>{name}</b> {inline}", lines_html(lines, colour))


def _cut(line: Line, room: int) -> Line:
    def start(text: str, length: int) -> str:
        return text[:length].replace("\n", " ") + "…" * (len(text) > length)

    if not line.mark:
        return Line(line.label, start(line.text, room))
    before = start(line.text[::-1], room // 3)[::-1]
    return Line(line.label, before, start(line.mark, room), start(line.rest, room // 3))


def stream_html(side: str, turn: int, text: str) -> str:
    tail = "…" * (len(text) > 700) + text[-700:].replace("\n", " ")
    return f'<div data-stream="{side}"><b class="af-{side}">{side}</b> run, turn {turn}<br>{code(tail)} ▌</div>'


def verdict_html(live: bool, trace: Trace | None, otherwise: str) -> str:
    badge = '<span class="af-badge af-live">live</span>' if live else '<span class="af-badge">recorded</span>'
    if trace is None:
        return f"<b>5 Verdict</b> {badge} {otherwise}"
    named = marked(verdict(trace), FAULTY if trace.harmful else CLEAN)
    return f"<b>5 Verdict</b> {badge} <span data-outcome>{named}</span> {code(capped(trace.evidence, 200))}"


def reproduction(model: str, task: str, faults: Sequence[Fault], settings: Mapping[str, Any]) -> str:
    """`model` and `task` are expressions. The code assigns to neither `model` nor `task`, which may be the user's."""
    plain = {name: value for name, value in settings.items() if name in SETTINGS and not isinstance(value, dict | list)}
    stated = (name for name in plain if name in ("max_tokens", "max_turns") or plain[name] != SETTINGS[name].default)
    run = f"af.run_agent(explored, {', '.join([task, *(f'{name}={plain[name]!r}' for name in stated)])})"
    inject = ", ".join(f"af.{fault!r}" for fault in faults)
    lines = ["import agentfault as af", f"explored = {model}", f"with af.inject(explored, {inject}):"]
    return "\n".join([*lines, f"    faulty = {run}", f"af.trace({run}, faulty)"])
