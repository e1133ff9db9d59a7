"""What faults do to their weights, bit by bit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from agentfault.views.markup import code, marked, note, table

if TYPE_CHECKING:
    from agentfault.bits import WeightChange

MOST_SHOWN = 8


def changes_html(changes: Sequence["WeightChange"]) -> str:
    """For each weight: its place, its sign, exponent and mantissa with the flipped bits marked, and both values."""
    if not changes:
        return f"<p>{note('No weight is changed.')}</p>"
    rest = f"<p>{note(f'and {len(changes) - MOST_SHOWN:,} more')}</p>" if len(changes) > MOST_SHOWN else ""
    return "".join(map(_change, changes[:MOST_SHOWN])) + rest


def changes_text(changes: Sequence["WeightChange"]) -> list[str]:
    rest = [f"and {len(changes) - MOST_SHOWN:,} more"] if len(changes) > MOST_SHOWN else []
    return [line for change in changes[:MOST_SHOWN] for line in repr(change).splitlines()] + rest


def _change(change: "WeightChange") -> str:
    form = change.form
    rows = [
        [label, *_fields(change, pattern), code(f"0x{pattern:0{form.width // 4}X}"), code(f"{form.value(pattern):.6g}")]
        for label, pattern in (("old", change.old), ("new", change.new))
    ]
    place = code(f"{change.parameter}{list(change.index)}")
    head = ["", "sign", "exponent", "mantissa", "hex", "value"]
    return f"<div><b>{place}</b> in {form.name}, {change.flipped}{table(head, rows)}</div>"


def _fields(change: "WeightChange", pattern: int) -> list[str]:
    fields = dict.fromkeys(("sign", "exponent", "mantissa"), "")
    for bit in reversed(range(change.form.width)):
        digit = str(pattern >> bit & 1)
        fields[change.form.field(bit)] += marked(digit) if bit in change.bits else digit
    return [f'<samp style="letter-spacing:2px">{digits}</samp>' for digits in fields.values()]
