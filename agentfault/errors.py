"""Errors that name the cause and the nearest valid choice."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import wraps
from numbers import Integral, Real
from typing import Any, ParamSpec, SupportsInt, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")


def nearest(name: object, choices: Iterable[str]) -> str:
    """A sentence that names the choice most like `name`."""
    close = difflib.get_close_matches(str(name)[:200], list(choices), n=1, cutoff=0)
    return f"Did you mean {close[0]!r}?" if close else "There are none to choose from."


def unknown(kind: str, name: object, choices: Collection[str]) -> ValueError:
    """The error for a name that is not among `choices`. A short list of them is spelt out."""
    listed = f" The choices are {', '.join(choices)}." if 1 < len(choices) <= 10 else ""
    return ValueError(f"Unknown {kind} {name!r:.200}. {nearest(name, choices)}{listed}")


def whole_number(name: str, value: object, low: int = 0, high: int | None = None) -> int:
    """`value` as an int, if it is one from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r:.200}.")
    number = int(cast(SupportsInt, value))
    if number < low:
        raise ValueError(f"{name} is {number}, and the lowest valid value is {low}.")
    if high is not None and number > high:
        raise ValueError(f"{name} is {number}, and the highest valid value is {high}.")
    return number


def finite_number(name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    """`value` as a float, if it is a finite number from `low` up to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r:.200}.")
    with suppress(OverflowError):  # An integer beyond the range of floats.
        if math.isfinite(number := float(value)) and low <= number <= high:
            return number
    span = f"from {low:g} up" if high == math.inf else f"from {low:g} to {high:g}"
    raise ValueError(f"{name} is {value!s:.60}, and must be a finite number {span}.")


def checks_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Make a misspelt keyword of `function` name the nearest one that it has."""
    parameters = inspect.signature(function).parameters.values()
    named = (p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    known = [name for name in named if name not in ("self", "cls")]

    @wraps(function)
    def checked(*args: Any, **keywords: Any) -> R:
        for keyword in keywords:
            if keyword not in known:
                name = type(args[0]).__name__ if function.__name__ == "__init__" else function.__name__
                raise TypeError(f"{name}() has no keyword {keyword!r}. {nearest(keyword, known)}")
        return function(*args, **keywords)

    return checked
