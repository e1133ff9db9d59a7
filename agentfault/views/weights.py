"""What faults do to their weights, bit by bit."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from agentfault.display import MOST_ROWS, printable
from agentfault.views.markup import code, marked, more, note, table

if TYPE_CHECKING:
    from agentfault.bits import WeightChange
    from agentfault.faults.base import Fault

_SHOWN = {"parameter", "index", "bits", "format", "scale"}
_MANY = "  # Only its largest changes are listed."


def changes_html(changes: Sequence["WeightChange"]) -> str:
    """For each weight: its place, its sign, exponent and mantissa with the flipped bits marked, and both values."""
    if not changes:
        return f"<p>{note('No weight is changed.')}</p>"
    return "".join([*map(_change, changes[:MOST_ROWS]), *more(len(changes), MOST_ROWS)])


def changes_text(changes: Sequence["WeightChange"]) -> list[str]:
    return [*map(repr, changes[:MOST_ROWS]), *more(len(changes), MOST_ROWS)]


def faults_html(faults: Sequence["Fault"], changes: Sequence["WeightChange"]) -> str:
    """The changed weights, and every fault that they do not describe in full."""
    others = "".join(f"<p>{code(line)}</p>" for line in _others(faults))
    return others + (changes_html(changes) if changes or not others else "")


def faults_text(faults: Sequence["Fault"], changes: Sequence["WeightChange"]) -> list[str]:
    return [*map(printable, _others(faults)), *changes_text(changes)]


def _others(faults: Sequence["Fault"]) -> list[str]:
    others = [fault for fault in faults if not {"index"} <= fault.arguments().keys() <= _SHOWN]
    lines = [repr(f) + (_MANY if "rate" in vars(f) and f.level == "hardware" else "") for f in others[:MOST_ROWS]]
    return [*lines, *more(len(others), MOST_ROWS)]


def _change(change: "WeightChange") -> str:
    form = change.form
    rows = [
        [label, *_fields(change, pattern), code(f"0x{pattern:0{form.width // 4}X}"), code(f"{form.value(pattern):.6g}")]
        for label, pattern in (("old", change.old), ("new", change.new))
    ]
    place = code(f"{change.parameter}{list(change.index)}")
    head = ["", *dict.fromkeys(map(form.field, reversed(range(form.width)))), "hex", "value"]
    if change.old_weight is not None:
        head.append("weight")
        rows = [[*row, code(f"{weight:.6g}")] for row, weight in zip(rows, change.weight, strict=True)]
    return f"<div><b>{place}</b> in {change.stored_as}, {change.flipped}{table(head, rows)}</div>"


def _fields(change: "WeightChange", pattern: int) -> list[str]:
    fields: defaultdict[str, str] = defaultdict(str)
    for bit in reversed(range(change.form.width)):
        digit = str(pattern >> bit & 1)
        fields[change.form.field(bit)] += marked(digit) if bit in change.bits else digit
    return [f'<samp style="letter-spacing:2px">{digits}</samp>' for digits in fields.values()]
