"""The fault that flips bits of one weight."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from agentfault.bits import FORMATS, get_format
from agentfault.errors import checks_keywords, whole_number

MAX_REPR_LENGTH = 1_000_000


def _numbers(name: str, values: int | Iterable[int], high: int | None = None) -> tuple[int, ...]:
    listed = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return tuple(whole_number(name, value, high=high) for value in listed)


@dataclass(frozen=True, init=False, repr=False)
class BitFlip:
    """Flips `bits` of the element at `index` of a parameter, for as long as it is injected.

        BitFlip("model.layers.10.shared_mlp.input_linear.weight", (12, 57), bits=(2, 14))

    Bit 0 is the least significant bit of the stored value. With a `format`, a model stored in another refuses it.
    """

    parameter: str
    index: tuple[int, ...]
    bits: tuple[int, ...]
    format: str | None

    @checks_keywords
    def __init__(
        self, parameter: str, index: int | Iterable[int], bits: int | Iterable[int], *, format: object = None
    ) -> None:
        if not isinstance(parameter, str):
            raise TypeError(f"parameter must be a name from named_parameters(), not a {type(parameter).__name__}.")
        form = None if format is None else get_format(format)
        flipped = sorted(_numbers("A bit", bits, high=(form or FORMATS["float32"]).width - 1))
        if not flipped:
            raise ValueError("bits is empty. Name at least one, such as bits=(14,).")
        if len(set(flipped)) < len(flipped):
            raise ValueError(f"bits={tuple(flipped)} repeats a bit, which would flip it back. Name each bit once.")
        object.__setattr__(self, "parameter", parameter)
        object.__setattr__(self, "index", _numbers("An index", index))
        object.__setattr__(self, "bits", tuple(flipped))
        object.__setattr__(self, "format", form and form.name)

    @property
    def layer(self) -> int | None:
        """The first number in the parameter's name, which is its block's."""
        return layer_of(self.parameter)

    @property
    def module(self) -> str:
        """The parameter's place in its block, such as "self_attn.q_proj"."""
        return module_of(self.parameter)

    def __repr__(self) -> str:
        form = f", format={self.format!r}" if self.format else ""
        return f"BitFlip({self.parameter!r}, {self.index}, bits={self.bits}{form})"


def layer_of(parameter: str) -> int | None:
    return next((int(part) for part in parameter.split(".") if part.isdecimal()), None)


def module_of(parameter: str) -> str:
    inside = f".{parameter}".split(f".{layer_of(parameter)}.", 1)[-1]
    return inside.removeprefix(".").removesuffix(".weight")


def parse_faults(text: str) -> tuple[BitFlip, ...]:
    """Read the repr of a fault, or of a tuple or list of faults, without running it as code."""
    example = "BitFlip('model.layers.0.self_attn.q_proj.weight', (18, 780), bits=(10, 14))"
    problem = ValueError(f"Cannot read {text!r:.200} as a fault. Write it as {example}.")
    if len(text) > MAX_REPR_LENGTH:
        raise ValueError(f"A written fault may have at most {MAX_REPR_LENGTH:,} characters, not {len(text):,}.")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise problem from None
    faults = []
    for call in tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree]:
        if not isinstance(call, ast.Call) or ast.unparse(call.func).split(".")[-1] != "BitFlip":
            raise problem
        try:
            arguments = [ast.literal_eval(node) for node in call.args]
            keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        except ValueError:
            raise problem from None
        faults.append(BitFlip(*arguments, **keywords))
    return tuple(faults)
