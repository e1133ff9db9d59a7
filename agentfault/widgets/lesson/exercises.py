"""The lesson's exercises. Each right answer is computed, from arithmetic or from the recordings."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import combinations
from numbers import Real
from typing import Any

from agentfault.bits import FORMATS
from agentfault.display import capped, printable
from agentfault.errors import unknown
from agentfault.views.markup import CLEAN, FAULTY, code, marked
from agentfault.widgets.lesson.cases import example, flip, grid_runs
from agentfault.widgets.lesson.numbers import nearest_pattern


@dataclass(frozen=True, repr=False)
class Mark:
    """`right` is None until there is an answer."""

    right: bool | None
    remark: str

    @property
    def _word(self) -> str:
        return {None: "No answer yet.", True: "✓ Right.", False: "✗ Not yet."}[self.right]

    def __repr__(self) -> str:
        return printable(f"{self._word} {self.remark}").strip()

    def _repr_html_(self) -> str:
        word = self._word if self.right is None else marked(self._word, CLEAN if self.right else FAULTY)
        return f"{word} {code(capped(self.remark))}"


_NO_ANSWER = Mark(None, "Replace the three dots, and run the cell again.")


def check(exercise: str, answer: Any) -> Mark:
    """Say whether `answer` is right, and give a hint if it is not. `...` stands for no answer."""
    if exercise not in _EXERCISES:
        raise unknown("exercise", exercise, _EXERCISES)
    return _NO_ANSWER if answer is ... else _EXERCISES[exercise](answer)


def _number(right: Callable[[], float], hint: str, within: float = 0) -> Callable[[Any], Mark]:
    def mark(answer: Any) -> Mark:
        if not isinstance(answer, Real):
            return Mark(False, f"Give one number, not {answer!r:.60}.")
        return Mark(True, "") if math.isclose(answer, right(), abs_tol=within) else Mark(False, hint)

    return mark


def _flip_bit(answer: Any) -> Mark:
    if not callable(answer):
        return Mark(False, "Give the function itself, without calling it.")
    for pattern, bit in ((pattern, bit) for pattern in (0x0000, 0x3F00, 0xFFFF) for bit in range(16)):
        try:
            given = answer(pattern, bit)
        except Exception as error:
            return Mark(False, f"For {pattern:#06x} and bit {bit} it raises {error!r}.")
        if given is ...:
            return _NO_ANSWER
        if not isinstance(given, Real) or given != pattern ^ 1 << bit:
            return Mark(False, f"For {pattern:#06x} and bit {bit} it gives {given!r}, not {pattern ^ 1 << bit}.")
    return Mark(True, "")


def _harmful_bits(answer: Any) -> Mark:
    bits = list(answer) if isinstance(answer, Iterable) else [answer]
    if not all(isinstance(bit, Real) for bit in bits):
        return Mark(False, "Give a list of bits, such as [0, 1].")
    right = set(grid_runs().query("harmful")["bit"])
    hint = "Each bar is one bit. The outcomes masked, benign and recovered do no harm."
    return Mark(True, "") if set(bits) == right else Mark(False, hint)


def _half_in_float16() -> float:
    form = FORMATS["float16"]
    return form.value(nearest_pattern(form, 0.5) ^ 1 << 14)


def _share_of_pairs() -> float:
    pairs = list(combinations(range(16), 2))
    return sum(14 in pair for pair in pairs) / len(pairs)


def _untouched_layers() -> float:
    return (flip(27, "input_linear", 14).layers == 0).all(axis=1).sum()  # type: ignore[union-attr]


def _extra_tokens() -> float:
    found = example("storm")
    return found.faulty.output_tokens / found.clean.output_tokens


_EXERCISES: dict[str, Callable[[Any], Mark]] = {
    "decode": _number(lambda: FORMATS["bfloat16"].value(0b1_10000000_1000000), "Mind the sign, and the implied 1."),
    "flip_bit": _flip_bit,
    "float16": _number(_half_in_float16, "Bit 14 is the highest of five exponent bits, so it is worth 16."),
    "harmful_bits": _harmful_bits,
    "pairs": _number(_share_of_pairs, "Count the pairs that hold bit 14, and all pairs. Give a fraction of 1.", 0.0051),
    "layers": _number(_untouched_layers, "Layers count from 0, and the faulted layer's own output changes."),
    "storm": _number(_extra_tokens, "Divide the faulty run's output_tokens by the clean run's.", 0.051),
}
