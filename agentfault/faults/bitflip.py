"""The fault that flips bits of one weight."""

from collections.abc import Iterable
from dataclasses import dataclass

from agentfault.bits import FORMATS, get_format
from agentfault.errors import checks_keywords, whole_number
from agentfault.faults.base import Fault, agent_name


def _numbers(name: str, values: int | Iterable[int], high: int | None = None) -> tuple[int, ...]:
    listed = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return tuple(whole_number(name, value, high=high) for value in listed)


@dataclass(frozen=True, init=False, repr=False)
class BitFlip(Fault):
    """Flips `bits` of the element at `index` of a parameter, for as long as it is injected.

        BitFlip("model.layers.10.shared_mlp.input_linear.weight", (12, 57), bits=(2, 14))

    Bit 0 is the least significant bit of the stored value. With a `format`, a model stored in another refuses it.
    """

    level = "hardware"

    parameter: str
    index: tuple[int, ...]
    bits: tuple[int, ...]
    format: str | None
    agent: str | None

    @checks_keywords
    def __init__(
        self,
        parameter: str,
        index: int | Iterable[int],
        bits: int | Iterable[int],
        *,
        format: object = None,
        agent: str | None = None,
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
        object.__setattr__(self, "agent", agent_name(agent))

    @property
    def layer(self) -> int | None:
        """The first number in the parameter's name, which is its block's."""
        return layer_of(self.parameter)

    @property
    def module(self) -> str:
        """The parameter's place in its block, such as "self_attn.q_proj"."""
        return module_of(self.parameter)

    def __repr__(self) -> str:
        keywords = "".join(f", {name}={value!r}" for name, value in list(self.arguments().items())[2:])
        return f"{type(self).__name__}({self.parameter!r}, {self.index}{keywords})"


def layer_of(parameter: str) -> int | None:
    return next((int(part) for part in parameter.split(".") if part.isdecimal()), None)


def module_of(parameter: str) -> str:
    inside = f".{parameter}".split(f".{layer_of(parameter)}.", 1)[-1]
    return inside.removeprefix(".").removesuffix(".weight")
