"""A stored number as a button for each bit, and what the chosen bits do to it."""

import math
from collections.abc import Callable, Collection
from itertools import groupby

from agentfault.bits import Format, WeightChange, mask
from agentfault.widgets.surfaces import button

Apply = Callable[[int, int], int]
"""From a bit pattern and a mask of bits, the pattern under the fault."""

APPLY: dict[str, Apply] = {
    "stuck 0": lambda pattern, bits: pattern & ~bits,
    "stuck 1": lambda pattern, bits: pattern | bits,
    "flip": lambda pattern, bits: pattern ^ bits,
}


def word_html(form: Format, old: int | None, chosen: Collection[int], apply: Apply = APPLY["flip"]) -> str:
    """The buttons, whose action is "toggle". Without an `old` pattern, they have no digits."""
    heights = {} if old is None else _bar_heights(form, old)

    def bit_html(bit: int) -> str:
        said, digit, peek = f"bit {bit}, {form.field(bit)}", "?", ""
        if old is not None:
            digit = str(apply(old, mask(chosen)) >> bit & 1)
            peek = f"A click gives {form.value(apply(old, mask(chosen) ^ 1 << bit)):.4g}"
        bar = f'<i style="height:{heights[bit]:.0%}"></i>' if heights else ""
        inner = f'<span class="af-digit">{digit}</span><span class="af-bar">{bit}{bar}</span>'
        inner += f'<span class="af-peek">{peek or said}</span>'
        return button(["toggle", bit], inner, aria_label=f"{said}. {peek}", aria_pressed=str(bit in chosen).lower())

    fields = [(name, list(bits)) for name, bits in groupby(reversed(range(form.width)), form.field)]
    parts = (
        f'<div class="af-field" style="flex:{len(bits)}">{name}<div>{"".join(map(bit_html, bits))}</div></div>'
        for name, bits in fields
    )
    return f'<div class="af-word">{"".join(parts)}</div>'


def values_html(stored: WeightChange, new: int) -> str:
    """The number before and after, and their ratio."""
    before, after = stored.old_value, stored.form.value(new)
    if new == stored.old:
        ratio = "unchanged"
    elif before and math.isfinite(after / before):
        ratio = f"× {after / before:.4g}"
    else:
        ratio = "no finite ratio"
    return (
        f'<big><span class="af-clean">{before:.4g}</span> → <b class="af-faulty" data-new>{after:.4g}</b></big>'
        f"old → new {stored.stored_as}: <b>{ratio}</b><br>"
        '<span class="af-soft">Bars: how far one flip moves it, on a log scale.</span>'
    )


def _bar_heights(form: Format, old: int) -> dict[int, float]:
    """From the smallest move to the largest. A move to infinity or NaN has the full height."""
    moves = {bit: abs(form.value(old ^ 1 << bit) - form.value(old)) for bit in range(form.width)}
    logs = {bit: math.log2(move) for bit, move in moves.items() if 0 < move < math.inf}
    low, high = min(logs.values(), default=0) - 1, max(logs.values(), default=0)
    return {bit: (logs[bit] - low) / (high - low) if bit in logs else float(move != 0) for bit, move in moves.items()}
