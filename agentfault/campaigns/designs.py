"""Ways to choose a campaign's faults, besides a count of fresh ones and a list to replay."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from agentfault.errors import checks_keywords, whole_number

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None


def _filters(**given: Numbers | Names) -> dict[str, list[Any]]:
    """The filters that were given, in one spelling."""
    filters: dict[str, list[Any]] = {}
    for name, value in given.items():
        if value is None:
            continue
        items: list[Any] = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        if name != "modules":
            items = [whole_number(f"Each of {name}", item) for item in items]
        elif not all(isinstance(item, str) for item in items):
            raise TypeError(f'modules must be names such as "q_proj", not {value!r:.200}.')
        filters[name] = sorted(set(items))
    return filters


def _spelt(filters: dict[str, Any]) -> str:
    return "".join(f", {name}={value!r}" for name, value in filters.items())


@dataclass(frozen=True, init=False, repr=False)
class Stratum:
    """A part of the pool with its own `n` draws a task, which the tables weight back to the uniform rate.

        faults=[Stratum("query", 10, modules="q_proj", include_bits=14), Stratum("others", 5, rest=True)]

    The filters are those of `sample_faults`. Strata may not overlap. `rest=True` stands for every fault that is in no
    other stratum.
    """

    name: str
    n: int
    filters: dict[str, list[Any]]
    rest: bool

    @checks_keywords
    def __init__(
        self,
        name: str,
        n: int,
        *,
        layers: Numbers = None,
        modules: Names = None,
        bits: Numbers = None,
        include_bits: Numbers = None,
        rest: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise TypeError(f'A stratum starts with its name, as in Stratum("query", 10, ...), not {name!r:.200}.')
        filters = _filters(layers=layers, modules=modules, bits=bits, include_bits=include_bits)
        if rest and filters:
            raise ValueError(f"Stratum {name!r} is the rest of the pool, so it takes no {next(iter(filters))}.")
        vars(self).update(name=name, n=whole_number("n", n, low=1), filters=filters, rest=bool(rest))

    def __repr__(self) -> str:
        return f"Stratum({self.name!r}, {self.n}{_spelt({'rest': True} if self.rest else self.filters)})"


@dataclass(frozen=True, repr=False)
class Sweep:
    n: int
    filters: dict[str, list[Any]]

    def __repr__(self) -> str:
        return f"sweep(n={self.n}{_spelt(self.filters)})"


@dataclass(frozen=True, repr=False)
class Placebo:
    n: int

    def __repr__(self) -> str:
        return f"placebo({self.n})"


@checks_keywords
def sweep(*, layers: Numbers = None, modules: Names = None, bits: Numbers = None, n: int = 1) -> Sweep:
    """One-bit flips for each combination of layer, module and bit. One that is left out stands for all.

        faults=sweep(layers=[0, 14, 27], modules="q_proj", bits=range(7, 16))

    Each task draws `n` weights in each matrix, and flips each of the bits of those same weights in turn.
    """
    return Sweep(whole_number("n", n, low=1), _filters(layers=layers, modules=modules, bits=bits))


@checks_keywords
def placebo(n: int) -> Placebo:
    """`n` fresh faults a task in the lowest mantissa bits: the control against which an effect is tested.

    faults=[20, placebo(5)]
    """
    return Placebo(whole_number("n", n, low=1))


Design = Stratum | Sweep | Placebo
