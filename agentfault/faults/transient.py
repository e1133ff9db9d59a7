"""Faults that strike once, in a value that the model has computed."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from agentfault.bits import get_format, mask
from agentfault.errors import checks_keywords, unknown, whole_number
from agentfault.faults.base import Fault, agent_name
from agentfault.faults.filters import chance
from agentfault.faults.shapes import attention_layers, attention_shape, text_config
from agentfault.faults.weight import distinct_bits, whole_numbers

PARTS = ("key", "value")

Numbers = int | Iterable[int]
Pick = Callable[[int], int]
"""Gives a random number below the one that it is given."""


@dataclass(frozen=True, init=False, repr=False)
class Transient(Fault):
    """Flips `bits` of one number in block `layer`, once in a run, while `token` of an agent's `turn` is computed."""

    if TYPE_CHECKING:  # Fields of each kind. Only one in the cache has a `part`.
        index: Any
        part: str

    layer: int
    bits: tuple[int, ...]
    turn: int
    token: int
    format: str | None
    agent: str | None

    def _fill(self, layer: int, bits: Numbers, turn: int, token: int, format: object, agent: str | None) -> None:
        form = None if format is None else get_format(format)
        vars(self).update(layer=whole_number("layer", layer), bits=distinct_bits(bits, form), format=form and form.name)
        vars(self).update(turn=whole_number("turn", turn), token=whole_number("token", token), agent=agent_name(agent))

    @property
    def place(self) -> str:
        """Where it strikes, in words."""
        raise NotImplementedError

    def entry(self, length: int) -> int | None:
        """The position that it hits in the step that follows `length` positions, or None if there is no such one."""
        return length

    def applied(self, pattern: int) -> int:
        """The struck number's bits under this fault."""
        return pattern ^ mask(self.bits)

    def resolved(self, module: Any) -> Self:
        """This fault, checked against a transformers model, with the format of that model's arithmetic."""
        whole_number("layer", self.layer, high=text_config(module).num_hidden_layers - 1)
        self._check_place(module)
        form = get_format(module.dtype)
        if self.format not in (None, form.name):
            raise ValueError(
                f"This fault flips {self.format} bits, but the model computes in {form.name}. "
                f"Load the model with dtype={self.format!r}."
            )
        return replace(self, format=form.name)

    @classmethod
    def draw(
        cls,
        model: Any,
        *key: int | str,
        n_bits: int = 2,
        layers: Numbers | None = None,
        bits: Numbers | None = None,
        include_bits: Numbers | None = None,
        turns: int = 1,
        tokens: int = 16,
    ) -> Self:
        """One random fault of this kind, with every place and moment equally likely.

        `n_bits`, `layers`, `bits` and `include_bits` are those of `sample_faults`.

        Args:
            model: From `load_model()`.
            *key: Such as a seed. The same key gives the same fault.
            turns: It strikes within this many first turns.
            tokens: It strikes within this many first tokens of a reply.

        Example:
            ```python
            af.CacheFlip.draw(model, 0, include_bits=14)
            ```
        """
        module = getattr(model, "module", model)
        n_layers, form = text_config(module).num_hidden_layers, get_format(module.dtype)
        every = attention_layers(module) if cls.site == "cache" else range(n_layers)
        blocks = sorted(set(whole_numbers("A layer", every if layers is None else layers, n_layers - 1)))
        if not blocks:
            raise ValueError(f"layers is empty. Name at least one, from 0 to {n_layers - 1}.")
        hit = sorted(set(whole_numbers("A bit", () if include_bits is None else include_bits, form.width - 1)))
        free = sorted(
            set(whole_numbers("A bit", range(form.width) if bits is None else bits, form.width - 1)) - set(hit)
        )
        n_bits = whole_number("n_bits", n_bits, max(len(hit), 1), len(hit) + len(free))
        left = chance(cls.__name__, *key)

        def pick(n: int) -> int:
            nonlocal left
            left, picked = divmod(left, n)
            return picked

        place = {"layer": blocks[pick(len(blocks))], **cls._draw_place(module, pick)}
        place |= {"turn": pick(whole_number("turns", turns, 1)), "token": pick(whole_number("tokens", tokens, 1))}
        hit += [free.pop(pick(len(free))) for _ in range(n_bits - len(hit))]
        arguments: dict[str, Any] = {**place, "bits": hit, "format": form.name}
        return cls(**arguments)

    def _check_place(self, module: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def _draw_place(module: Any, pick: Pick) -> dict[str, Any]:
        raise NotImplementedError


@dataclass(frozen=True, init=False, repr=False)
class ActivationFlip(Transient):
    """Flips `bits` of one feature in a layer's output, in the step that gives one token.

    It strikes once in a run, if the agent gets that far, and the cache keeps what was computed from the flipped value.
    `run.firings` has the value before and after.

    Args:
        layer: The layer, from 0.
        index: The feature.
        bits: Bits of the arithmetic's format, `model.dtype`, whatever the weights are stored as.
        turn: The agent's turn, from 0.
        token: The token of that turn's reply, from 0. Token 0 is computed at the prompt's last position.
        format: A model that computes in another refuses the fault.
        agent: The one member of a team that it may strike. Without it, the first to reach its moment.

    Example:
        ```python
        af.ActivationFlip(1, 57, bits=14, turn=1, token=5)
        ```
    """

    site = "activation"
    module = "block output"

    index: int

    @checks_keywords
    def __init__(
        self,
        layer: int,
        index: int,
        bits: Numbers,
        *,
        turn: int = 0,
        token: int = 0,
        format: object = None,
        agent: str | None = None,
    ) -> None:
        self._fill(layer, bits, turn, token, format, agent)
        vars(self).update(index=whole_number("index", index))

    @property
    def place(self) -> str:
        return f"feature {self.index} of layer {self.layer}'s output"

    def _check_place(self, module: Any) -> None:
        whole_number("index", self.index, high=text_config(module).hidden_size - 1)

    @staticmethod
    def _draw_place(module: Any, pick: Pick) -> dict[str, Any]:
        return {"index": pick(text_config(module).hidden_size)}


@dataclass(frozen=True, init=False, repr=False)
class CacheFlip(Transient):
    """Flips `bits` of one number in the key-value cache, just before the step that gives one token.

    The entry stays flipped for as long as the cache keeps it. A model without shortcuts refuses this fault. The
    arguments not listed are those of `ActivationFlip`.

    Args:
        part: "key" or "value". A key is cached after its position encoding.
        index: (key head, feature).
        position: The entry, from the prompt's start, or from -1 back from the newest. A fraction is that far through
            the cache. If there is no such entry, the fault does not fire.

    Example:
        ```python
        af.CacheFlip(1, "value", (0, 7), bits=14, position=0.5, token=5)
        ```
    """

    site = "cache"

    part: str
    index: tuple[int, ...]
    position: int | float

    @checks_keywords
    def __init__(
        self,
        layer: int,
        part: str,
        index: Iterable[int],
        bits: Numbers,
        *,
        position: int | float = -1,
        turn: int = 0,
        token: int = 0,
        format: object = None,
        agent: str | None = None,
    ) -> None:
        self._fill(layer, bits, turn, token, format, agent)
        if part not in PARTS:
            raise unknown("part of the cache", part, PARTS)
        if len(numbers := whole_numbers("An index", index)) != 2:
            raise ValueError(f"index is (key head, feature), such as (2, 57), not {index!r:.200}.")
        if isinstance(position, float) and not 0 <= position < 1:
            raise ValueError(f"position is {position}. A fraction must be from 0 to below 1; the newest entry is -1.")
        position = (
            (float(position) or 0) if isinstance(position, float) else whole_number("position", position, -(2**63))
        )
        vars(self).update(part=part, index=numbers, position=position)

    @property
    def module(self) -> str:
        return f"cached {self.part}"

    @property
    def place(self) -> str:
        return f"feature {self.index[1]} of head {self.index[0]} in layer {self.layer}'s {self.module}"

    def entry(self, length: int) -> int | None:
        at = math.floor(self.position * length) if isinstance(self.position, float) else self.position
        return at % length if -length <= at < length else None

    def _check_place(self, module: Any) -> None:
        _, key_heads, head_size = attention_shape(module)
        if self.layer not in (layers := attention_layers(module)):
            raise ValueError(f"Layer {self.layer} keeps a state, and no keys or values. Those that do are {layers}.")
        whole_number("The key head in index", self.index[0], high=key_heads - 1)
        whole_number("The feature in index", self.index[1], high=head_size - 1)

    @staticmethod
    def _draw_place(module: Any, pick: Pick) -> dict[str, Any]:
        _, key_heads, head_size = attention_shape(module)
        return {"part": PARTS[pick(2)], "index": (pick(key_heads), pick(head_size)), "position": pick(10**6) / 10**6}
