"""The keys, values, states and layer inputs of one reply in progress."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from agentfault.engine.attention import BLOCK, block_end, masked_overflow
from agentfault.engine.cache import Path, Slot, cut, parts, path_length

SAVED_EVERY = 4 * BLOCK
"""A recurrent state is as large as the keys and values of hundreds of positions, so few are saved."""


class Workspace:
    """Buffers that are filled from cached prefixes when a layer first needs them.

    `own` was computed under this reply's faults. `clean` was computed without any: for the first `shared`
    positions it stands in for the layers below `first_layer`, which the faults cannot have touched. Before
    position `onset` it stands in for every layer.

    A state cannot be rewound. So with `recurrent` layers, a reply is `reused` only up to where theirs were saved.
    `states` and `chunks` have what those layers can go on from, by position and layer.
    """

    def __init__(
        self,
        length: int,
        first_layer: int,
        own: Path,
        clean: Path,
        *,
        onset: int = 0,
        keeps_inputs: bool = False,
        recurrent: Sequence[int] = (),
    ) -> None:
        self.first_layer, self.keeps_inputs = first_layer, keeps_inputs
        self.shared = path_length(clean)
        self._length, self._own, self._clean, self._onset = length, own, clean, onset
        self._buffers: dict[Slot, Tensor] = {}
        self._inputs: dict[int, Tensor] = {}
        self.states: dict[tuple[int, int], Tensor] = {}
        self.chunks: dict[tuple[int, int], Tensor] = {}

        def resumable(at: int) -> bool:
            needed = (layer for layer in recurrent if layer >= first_layer or at > self.shared)
            return all(self.saved(layer, at)[0] == at for layer in needed)

        known = max(path_length(own), min(self.untouched, length - 1))
        self.reused = next(filter(resumable, (known, *range(known - known % BLOCK, -1, -BLOCK))))
        self._own = cut(own, self.reused)

    @property
    def untouched(self) -> int:
        """For how many positions `clean` has every layer."""
        return min(self._onset, self.shared)

    def write(self, slot: Slot, start: int, new: Tensor) -> Tensor:
        """Put queries, keys or values at positions from `start`, and return the whole buffer, in float32."""
        end = start + new.shape[1]
        buffer = self._buffers.get(slot)
        if buffer is None or buffer.shape[1] < end:
            room = block_end(max(end, self._length) + BLOCK)
            grown = new.new_zeros((new.shape[0], room, new.shape[2]), dtype=torch.float32)
            for at, known in self._cached(slot, start) if buffer is None else [(0, buffer)]:
                grown[:, at : at + known.shape[1]] = known
            buffer = self._buffers[slot] = grown
        buffer[:, start:end] = new
        return buffer

    def saved(self, layer: int, position: int) -> tuple[int, Tensor | None]:
        """The last state of `layer` that the caches have up to this position, and where that is."""
        path = [*self._own, *cut(self._clean, self._from_clean(layer))]
        for at in range(position - position % BLOCK, 0, -BLOCK):
            for segment, end in path:
                if at <= end and (at, layer) in segment.tensors:
                    return at, segment.tensors[at, layer]
        return 0, None

    def settle(self, layer: int, position: int) -> None:
        """Forget what would let `layer` go back before `position`, but for a state now and then."""
        for at, _ in [key for key in self.chunks if key[1] == layer and key[0] + BLOCK <= position]:
            del self.chunks[at, layer]
            if at % SAVED_EVERY or not (self.keeps_inputs or at < self._length):
                del self.states[at, layer]

    def masked_overflow(self, length: int, dtype: torch.dtype) -> tuple[int, int] | None:
        """The block and position at which a masked score overflows in a prompt of this length."""
        for layer in sorted(layer for part, layer in self._buffers if part == "queries"):
            queries, keys = (self._buffers[part, layer][:, :length] for part in ("queries", "keys"))
            if (position := masked_overflow(queries, keys, dtype)) is not None:
                return layer, position
        return None

    def note_inputs(self, layer: int, start: int, new: Tensor) -> None:
        """Note what `layer` is fed from `start` on, in place of any draft that was wrong."""
        at, buffer = start - self.reused, self._inputs.get(layer, new[:, :0])
        end = at + new.shape[1]
        if buffer.shape[1] < end:
            more = max(end, self._length - self.reused) + BLOCK - buffer.shape[1]
            buffer = self._inputs[layer] = functional.pad(buffer, (0, 0, 0, more))
        buffer[:, at:end] = new

    def clean_inputs(self, layer: int, start: int, end: int) -> Tensor:
        """What the clean model fed to `layer` at these positions."""
        return torch.cat([part for _, part in parts(self._clean, ("inputs", layer), start, end)], dim=1)

    def read(self, first_layer: int, start: int, end: int, dtype: torch.dtype) -> dict[Slot, Tensor]:
        """Copies for the cache. Keys and values were `dtype` before they were widened, so nothing is lost."""
        kept = {slot: buffer for slot, buffer in self._buffers.items() if slot[1] >= first_layer}
        tensors = {slot: buffer[:, start:end].to(dtype, copy=True) for slot, buffer in kept.items()}
        tensors |= {key: state for key, state in self.states.items() if start < key[0] <= end and key[1] >= first_layer}
        for layer, inputs in self._inputs.items():
            cached = [part for _, part in parts(self._own, ("inputs", layer), start, end)]
            new = inputs[:, max(start - self.reused, 0) : end - self.reused]
            tensors["inputs", layer] = torch.cat([*cached, new], dim=1)
        return tensors

    def _from_clean(self, layer: int) -> int:
        return self.shared if layer < self.first_layer else self.untouched

    def _cached(self, slot: Slot, end: int) -> Iterator[tuple[int, Tensor]]:
        from_clean = min(self._from_clean(slot[1]), end)
        yield from parts(self._clean, slot, 0, from_clean)
        yield from parts(self._own, slot, from_clean, end)
