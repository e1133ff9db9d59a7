"""Draws the faults of a `Condition`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Any

import numpy as np
from torch import nn

from agentfault.faults.base import Fault
from agentfault.faults.biterrors import BitErrors
from agentfault.faults.bitflip import BitFlip, StuckAt
from agentfault.faults.filters import chance
from agentfault.faults.resolving import resolve
from agentfault.faults.sampling import Pool
from agentfault.faults.transient import ActivationFlip, CacheFlip, Transient
from agentfault.studies.designs import Condition

Drawer = Callable[..., tuple[Fault, ...]]
"""From a key of numbers and texts to the faults of one run."""


def drawer(module: nn.Module, condition: Condition, n_bits: int) -> Drawer:
    """Check `condition` against `module`. `n_bits` holds unless it has its own."""
    keywords = condition.keywords if condition.kind == "errors" else {"n_bits": n_bits} | condition.keywords
    try:
        draw = _MAKERS[condition.kind](module, **keywords)
        draw(0)
    except ValueError as error:
        raise ValueError(f"In condition {condition.name!r}: {error}") from None
    return draw


def own_drawer(model: Any, condition: Condition, check: Callable[[tuple[Fault, ...]], tuple[Fault, ...]]) -> Drawer:
    """The user's sampler may be slow, so it is asked once for each draw."""

    @cache
    def draw(*key: int | str) -> tuple[Fault, ...]:
        assert condition.draw
        drawn = condition.draw(model, np.random.default_rng(chance(*key)))
        faults = tuple(drawn) if isinstance(drawn, tuple | list) else (drawn,)
        if not faults or not all(isinstance(fault, Fault) for fault in faults):
            raise TypeError(f"Condition {condition.name!r} must draw a fault or a tuple of faults, not {drawn!r:.200}.")
        try:
            return check(faults)
        except ValueError as error:
            raise ValueError(f"In condition {condition.name!r}: {error}") from None

    return draw


def _weights(
    module: nn.Module,
    *,
    weights: int = 1,
    value: int | None = None,
    start: list[int] | None = None,
    stop: list[int] | None = None,
    agent: str | None = None,
    **filters: Any,
) -> Drawer:
    pool = Pool(module, **filters)
    if weights > pool.numbers:
        raise ValueError(f"weights is {weights}, and its pool has only {pool.numbers:,}.")
    kind = BitFlip if value is None else partial(StuckAt, value=value)

    def draw(*key: int | str) -> tuple[Fault, ...]:
        flips: dict[object, BitFlip] = {}
        attempts = count()
        while len(flips) < weights:
            flip = pool.draw(*key, next(attempts))
            flips.setdefault((flip.parameter, flip.index), flip)
        return tuple(kind(**flip.arguments(), start=start, stop=stop, agent=agent) for flip in flips.values())

    return draw


def _errors(module: nn.Module, **keywords: Any) -> Drawer:
    (fault,) = resolve(module, [BitErrors(**keywords)])
    return lambda *key: (replace(fault, seed=chance(*key) % 2**48),)


def _transient(kind: type[Transient], module: nn.Module, *, agent: str | None = None, **keywords: Any) -> Drawer:
    return lambda *key: (replace(kind.draw(module, *key, **keywords), agent=agent),)


_MAKERS: dict[str, Callable[..., Drawer]] = {
    "flip": _weights,
    "stuck": _weights,
    "errors": _errors,
    "activation": partial(_transient, ActivationFlip),
    "cache": partial(_transient, CacheFlip),
}
