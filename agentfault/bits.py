"""Floating-point formats, and what flipping their bits does to a number."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from agentfault.errors import unknown
from agentfault.views.markup import printable
from agentfault.views.weights import changes_html


@dataclass(frozen=True)
class Format:
    """A binary floating-point format. Bit 0 is the least significant bit, and the highest is the sign."""

    name: str
    exponent_bits: int
    mantissa_bits: int

    @property
    def width(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    def field(self, bit: int) -> str:
        """Whether `bit` belongs to the "sign", the "exponent" or the "mantissa"."""
        return "mantissa" if bit < self.mantissa_bits else "exponent" if bit < self.width - 1 else "sign"

    def split(self, pattern: int) -> tuple[str, str, str]:
        """The sign, exponent and mantissa of a bit pattern, as binary digits."""
        digits = f"{pattern:0{self.width}b}"
        return digits[0], digits[1 : 1 + self.exponent_bits], digits[1 + self.exponent_bits :]

    def value(self, pattern: int) -> float:
        """The number that a bit pattern stands for."""
        sign, exponent, mantissa = (int(digits, 2) for digits in self.split(pattern))
        top = 2**self.exponent_bits - 1
        if exponent == top:
            size = math.nan if mantissa else math.inf
        else:
            size = math.ldexp((exponent > 0) + mantissa / 2**self.mantissa_bits, max(exponent, 1) - top // 2)
        return -size if sign else size


FORMATS = {f.name: f for f in (Format("bfloat16", 8, 7), Format("float16", 5, 10), Format("float32", 8, 23))}
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def get_format(name: object) -> Format:
    """The format with this name, or of this torch dtype."""
    text = str(name).removeprefix("torch.")
    text = _SHORT_NAMES.get(text, text)
    if text not in FORMATS:
        raise unknown("number format", text, FORMATS)
    return FORMATS[text]


def mask(bits: Iterable[int]) -> int:
    return sum(1 << bit for bit in bits)


@dataclass(frozen=True, repr=False)
class WeightChange:
    """What a fault does to one stored number. `old` and `new` are bit patterns."""

    parameter: str
    index: tuple[int, ...]
    format: str
    old: int
    new: int

    @property
    def form(self) -> Format:
        return FORMATS[self.format]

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

    def __repr__(self) -> str:
        form = self.form
        rows = [
            f"  {label}  {' '.join(form.split(pattern))}  0x{pattern:0{form.width // 4}X}  {form.value(pattern):.6g}"
            for label, pattern in (("old", self.old), ("new", self.new))
        ]
        return "\n".join([printable(f"{self.parameter}{list(self.index)}, {self.format}, {self.flipped}"), *rows])

    def _repr_html_(self) -> str:
        return changes_html([self])
