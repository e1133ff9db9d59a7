"""Number formats, and what flipping their bits does to a number."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from agentfault.display import printable, view
from agentfault.errors import unknown


@dataclass(frozen=True)
class Format:
    """A binary floating-point format. Bit 0 is the least significant bit, and the highest is the sign."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    has_infinity: bool = True

    @property
    def width(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    def field(self, bit: int) -> str:
        """Whether `bit` belongs to the "sign", the "exponent" or the "mantissa"."""
        return "mantissa" if bit < self.mantissa_bits else "exponent" if bit < self.width - 1 else "sign"

    def split(self, pattern: int) -> tuple[str, ...]:
        """The fields of a bit pattern, from the sign down, as binary digits."""
        digits = f"{pattern:0{self.width}b}"
        return tuple(filter(None, (digits[0], digits[1 : 1 + self.exponent_bits], digits[1 + self.exponent_bits :])))

    def value(self, pattern: int) -> float:
        """The number that a bit pattern stands for."""
        sign, exponent, mantissa = (int(digits, 2) for digits in self.split(pattern))
        top = 2**self.exponent_bits - 1
        if exponent == top and (self.has_infinity or mantissa == 2**self.mantissa_bits - 1):
            size = math.nan if mantissa else math.inf
        else:
            size = math.ldexp((exponent > 0) + mantissa / 2**self.mantissa_bits, max(exponent, 1) - top // 2)
        return -size if sign else size


class IntegerFormat(Format):
    """Two's complement. It has no exponent, and `mantissa_bits` counts the bits below the sign."""

    def field(self, bit: int) -> str:
        return "integer" if bit < self.mantissa_bits else "sign"

    def value(self, pattern: int) -> float:
        return float(pattern - (pattern >> self.mantissa_bits << self.width))


FORMATS = {f.name: f for f in (Format("bfloat16", 8, 7), Format("float16", 5, 10), Format("float32", 8, 23))}
QUANTISED = {f.name: f for f in (IntegerFormat("int8", 0, 7), Format("fp8", 4, 3, False), IntegerFormat("int4", 0, 3))}
"""The formats of codes, which stand for a weight only together with a scale."""
SCALE = FORMATS["float32"]

_OTHER_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "float8_e4m3fn": "fp8", "4-bit": "int4"}


def get_format(name: object) -> Format:
    """The format with this name, or of this torch dtype."""
    text = str(name).removeprefix("torch.")
    text, known = _OTHER_NAMES.get(text, text), FORMATS | QUANTISED
    if text not in known:
        raise unknown("number format", text, known)
    return known[text]


def mask(bits: Iterable[int]) -> int:
    return sum(1 << bit for bit in bits)


@dataclass(frozen=True, repr=False)
class WeightChange:
    """What a fault does to one stored number. `old` and `new` are bit patterns.

    In a quantised matrix that number is a code, or a scale that is `shared_by` that many weights. `old_weight` and
    `new_weight` are then the float32 patterns of the dequantised weight at `index`.
    """

    parameter: str
    index: tuple[int, ...]
    format: str
    old: int
    new: int
    shared_by: int = 0
    old_weight: int | None = None
    new_weight: int | None = None

    @property
    def form(self) -> Format:
        return get_format(self.format)

    @property
    def bits(self) -> tuple[int, ...]:
        return tuple(bit for bit in range(self.form.width) if (self.old ^ self.new) >> bit & 1)

    @property
    def flipped(self) -> str:
        """The bits in words, such as "bits 2 (mantissa), 14 (exponent)"."""
        named = ", ".join(f"{bit} ({self.form.field(bit)})" for bit in self.bits)
        return f"bit {named}" if len(self.bits) == 1 else f"bits {named or 'unchanged'}"

    @property
    def old_value(self) -> float:
        return self.form.value(self.old)

    @property
    def new_value(self) -> float:
        return self.form.value(self.new)

    @property
    def weight(self) -> tuple[float, float]:
        """The weight that the arithmetic sees, before and after."""
        if self.old_weight is None or self.new_weight is None:
            return self.old_value, self.new_value
        return SCALE.value(self.old_weight), SCALE.value(self.new_weight)

    @property
    def stored_as(self) -> str:
        """The stored number in words, such as "bfloat16" or "int8 code"."""
        if self.shared_by:
            return f"{self.format} scale of {self.shared_by:,} weights"
        return f"{self.format} code" if self.format in QUANTISED else self.format

    def __repr__(self) -> str:
        form = self.form
        rows = [
            f"  {label}  {' '.join(form.split(pattern))}  0x{pattern:0{form.width // 4}X}  {form.value(pattern):.6g}"
            + ("" if self.old_weight is None else f"  weight {weight:.6g}")
            for label, pattern, weight in zip(("old", "new"), (self.old, self.new), self.weight, strict=True)
        ]
        return "\n".join([printable(f"{self.parameter}{list(self.index)}, {self.stored_as}, {self.flipped}"), *rows])

    def _repr_html_(self) -> str:
        return view("weights.changes_html")([self])
