"""Keeps what finished passes computed, as trees of token prefixes, each with the faults that it met."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from agentfault.records import common_length

Slot = tuple[str | int, int]
"""What is kept, and of which layer. Queries, keys, values, inputs and peaks have their positions on axis 1. A number
stands for the recurrent state before that position."""


@dataclass(eq=False)
class Segment:
    """The tensors for `tokens`, at positions from `start`. Layers below `first_layer` are left out."""

    start: int
    tokens: tuple[Hashable, ...]
    first_layer: int
    tensors: dict[Slot, Tensor]
    siblings: dict[Hashable, "Segment"]
    branch: Hashable
    children: dict[Hashable, "Segment"] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


Path = list[tuple[Segment, int]]
"""Segments that follow one another from position 0, each with the position where its use ends."""


def path_length(path: Path) -> int:
    return path[-1][1] if path else 0


def cut(path: Path, length: int) -> Path:
    return [(segment, min(end, length)) for segment, end in path if segment.start < length]


def parts(path: Path, slot: Slot, start: int, end: int) -> Iterator[tuple[int, Tensor]]:
    """What a path holds of these positions, each piece with its own first position. Only some have queries."""
    for segment, used_to in path:
        low, high = max(start, segment.start), min(end, used_to)
        if low < high and (slot[0] != "queries" or slot in segment.tensors):
            yield low, segment.tensors[slot][:, low - segment.start : high - segment.start]


class PrefixCache:
    """Prefixes within `budget` bytes. The one unused for longest goes first."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.size = 0
        self._roots: dict[Hashable, Segment] = {}
        self._by_age: OrderedDict[Segment, None] = OrderedDict()

    def find(self, tree: Hashable, tokens: Sequence[Hashable]) -> Path:
        """The longest prefix of `tokens` in `tree`."""
        path: Path = []
        position, branches = 0, self._roots
        while position < len(tokens) and (segment := branches.get((tree, position, tokens[position]))):
            position += common_length(segment.tokens, tokens[position:])
            path.append((segment, position))
            branches = segment.children
        for segment, _ in reversed(path):  # A parent stays younger than its children, so leaves go first.
            self._by_age.move_to_end(segment)
        return path

    def add(
        self, tree: Hashable, tokens: Sequence[Hashable], first_layer: int, read: Callable[[int], dict[Slot, Tensor]]
    ) -> None:
        """Keep the part of `tokens` that is new. `read` gives its tensors from a position on."""
        path = self.find(tree, tokens)
        start = path_length(path)
        if start == len(tokens):
            return
        siblings, branch = path[-1][0].children if path else self._roots, (tree, start, tokens[start])
        segment = siblings[branch] = Segment(start, tuple(tokens[start:]), first_layer, read(start), siblings, branch)
        self._by_age[segment] = None
        self.size += segment.size
        self.find(tree, tokens)
        self.trim(self.budget)

    def trim(self, size: float) -> None:
        while self.size > max(size, 0):
            self.drop(next(iter(self._by_age)))

    def drop(self, segment: Segment) -> None:
        """Forget a segment and all that follow it."""
        del segment.siblings[segment.branch]
        doomed = [segment]
        while doomed:
            segment = doomed.pop()
            doomed += segment.children.values()
            segment.children.clear()
            del self._by_age[segment]
            self.size -= segment.size
