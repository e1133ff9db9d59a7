"""Floating-point formats, by hand."""

import math
from bisect import bisect_left

import pandas as pd

from agentfault.bits import FORMATS, Format, WeightChange, mask
from agentfault.errors import unknown
from agentfault.widgets.explorer.bit_row import values_html, word_html
from agentfault.widgets.surfaces import Panel


def formats() -> pd.DataFrame:
    """Each format's fields, its largest number, and the gap between 1 and the next number."""
    columns = ["format", "exponent bits", "mantissa bits", "largest number", "step above 1"]
    rows = [
        (f.name, f.exponent_bits, f.mantissa_bits, f"{f.value(_infinity(f) - 1):.5g}", f"{2.0**-f.mantissa_bits:.3g}")
        for f in FORMATS.values()
    ]
    return pd.DataFrame(rows, columns=columns).set_index("format")


def bits(number: float, format: str = "bfloat16") -> Panel:
    """The stored form of the number nearest to `number`, with a button to flip each bit."""
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    form, chosen = FORMATS[format], set[int]()
    old = nearest_pattern(form, number)

    def toggle(_: str, bit: int | None) -> None:
        chosen.symmetric_difference_update(() if bit is None else {bit})
        values = values_html(WeightChange("", (), format, old, old), old ^ mask(chosen))
        panel.value = f'<div class="af-bits">{word_html(form, old, chosen)}<div class="af-values">{values}</div></div>'

    panel = Panel(toggle, layout={"padding": "0 0 24px"}, _dom_classes=["af"])
    toggle("", None)
    return panel


def nearest_pattern(form: Format, number: float) -> int:
    """Positive patterns are in the order of their values. A tie goes to the even one, as in hardware."""
    size, infinity = abs(number), _infinity(form)
    if not size <= form.value(infinity - 1):
        raise ValueError(f"Give a number that {form.name} can hold: at most {form.value(infinity - 1):.5g} in size.")
    above = bisect_left(range(infinity), size, key=form.value)
    pattern = min({max(above - 1, 0), above}, key=lambda pattern: (abs(form.value(pattern) - size), pattern % 2))
    return pattern | (math.copysign(1, number) < 0) << form.width - 1


def _infinity(form: Format) -> int:
    return 2**form.exponent_bits - 1 << form.mantissa_bits
