"""Reads and changes a reply's values during a pass: transient faults, peaks and clipping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agentfault.bits import get_format
from agentfault.engine.cache import Slot
from agentfault.engine.history import Timeline
from agentfault.engine.requests import Hit, Strike
from agentfault.faults.storage import as_integers
from agentfault.faults.weight import layer_of


class Places:
    """The watched modules, by number. With `skips`, the `late` ones are computed only where logits are read."""

    def __init__(self, names: Sequence[str], skips: bool) -> None:
        layers = [layer_of(name) for name in names]
        self.names = names
        self.late = np.array(
            [
                skips and layer == layers[-1] and not name.endswith(("k_proj", "v_proj", "c_attn"))
                for name, layer in zip(names, layers, strict=True)
            ]
        )
        self.first_in = {layer: layers.index(layer) for layer in layers}


class Tap:
    """One reply's transient faults and bounds. If it `measures`, `peaks` is filled as [positions, places]."""

    def __init__(self, timeline: Timeline, places: Places, length: int, measures: bool = False) -> None:
        self.places = places
        self.clips = any(part.clip or part.clip_first for part in timeline.stretches)
        self.measures = measures or self.clips
        self.peaks = np.zeros((length, len(places.names)), np.float32)
        self.hits: list[Hit] = []
        self._timeline = timeline
        self._due = [(part.start, strike) for part in timeline.stretches for strike in part.strikes]

    def bounds(self, start: int, end: int) -> np.ndarray:
        """The bounds at these positions, as [positions, places]."""
        bounds = np.empty((end - start, len(self.places.names)), np.float32)
        for part in self._timeline.stretches:
            bounds[max(part.start - start, 0) :] = part.clip or math.inf
        bounds[: int(start == 0)] = self._timeline.stretches[0].clip_first or math.inf
        return bounds

    def unclipped(self, end: int) -> int:
        """For how many positions, up to `end`, clipping changes nothing that a cache holds."""
        if not self.clips:
            return end
        over = ((self.peaks[:end] > self.bounds(0, end)) & ~self.places.late).any(axis=1)
        return int(over.argmax()) if over.any() else end

    def largest(self, last: int, end: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The peaks of the positions new to the simulated cache, and apart those of position 0 if it is new.

        Logits were read from position `last` on.
        """
        kept = self._timeline.kept
        peaks = self.peaks[kept:end].copy()
        peaks[: last - kept, self.places.late] = 0
        first, later = ([], peaks) if kept else (peaks[0].tolist(), peaks[1:])
        return tuple(later.max(axis=0, initial=0).tolist()), tuple(first)

    def forget(self, position: int) -> None:
        """Drop the strikes before `position`, whose values are computed anew."""
        self._due = [(at, strike) for at, strike in self._due if at >= position]

    def flip_output(self, layer: int, start: int, outputs: Tensor) -> None:
        """Strike a block's `outputs`, which are those of the positions from `start`."""
        for at, strike in self._due:
            fault = strike.fault
            if fault.site == "activation" and fault.layer == layer and 0 <= at - start < len(outputs):
                self._flip(strike, outputs, (at - start, fault.index))

    def flip_cache(self, layer: int, start: int, keys: Tensor, values: Tensor) -> None:
        """Strike a layer's buffers with each fault that has come by position `start`, once."""
        due, self._due = self._due, []
        for at, strike in due:
            fault = strike.fault
            if fault.site == "cache" and fault.layer == layer and at <= start:
                head, feature = fault.index
                self._flip(strike, keys if fault.part == "key" else values, (head, strike.position, feature))
            else:
                self._due.append((at, strike))

    def unflip(self, tensors: dict[Slot, Tensor], start: int) -> None:
        """Give copies of the buffers from `start` their entries as computed, which earlier positions need."""
        for hit in reversed(self.hits):
            if (fault := hit.fault).site == "cache":
                tensor = tensors.get((f"{fault.part}s", fault.layer))
                if tensor is not None and 0 <= hit.position - start < tensor.shape[1]:
                    tensor[fault.index[0], hit.position - start, fault.index[1]] = hit.form.value(hit.old)

    def _flip(self, strike: Strike, tensor: Tensor, index: tuple[int, ...]) -> None:
        form, value = get_format(strike.fault.format), tensor[index].item()
        # The sign and payload of a NaN depend on the path that it took, so every NaN counts as the same.
        stored = torch.tensor(math.nan if math.isnan(value) else value, dtype=getattr(torch, form.name))
        old = int(as_integers(stored)) % 2**form.width
        hit = Hit(strike.fault, strike.position, old, strike.fault.applied(old))
        tensor[index] = form.value(hit.new)
        self.hits.append(hit)


@dataclass(frozen=True)
class Rows:
    """The `rows` of a pass that hold one reply's positions from `start`. They enter at block `first_layer`."""

    tap: Tap
    start: int
    rows: slice
    first_layer: int = 0

    @property
    def end(self) -> int:
        return self.start + self.rows.stop - self.rows.start


class Gauge:
    """Takes the peaks of one pass, and clips. `parts` are in the order of their rows."""

    def __init__(self, parts: Sequence[Rows] = ()) -> None:
        self._measured = [part for part in parts if part.tap.measures]
        self._peaks: dict[int, Tensor] = {}
        self._tightest: list[float] = []
        if any(part.tap.clips for part in parts):
            self._bounds = np.concatenate([part.tap.bounds(part.start, part.end) for part in parts])
            self._tightest = self._bounds.min(axis=0).tolist()

    def visit(self, place: int, outputs: Tensor) -> None:
        """Measure and clip, in place, the outputs for the first rows of the pass."""
        if not self._measured:
            return
        if outputs.shape[0] > (end := self._measured[-1].rows.stop):
            outputs = outputs[:end]
        sizes = outputs.abs()
        # Sizes are in the order of their bits, with NaN on top, and integers are quicker to compare.
        peaks = self._peaks[place] = as_integers(sizes).amax(dim=-1).view(sizes.dtype).float()
        if self._tightest and not all(map(self._tightest[place].__ge__, peaks.tolist())):
            bounds = torch.from_numpy(self._bounds[: len(outputs), place, None]).to(outputs.device)
            outputs.masked_fill_(~(sizes <= bounds) & bounds.isfinite(), 0)

    def close(self) -> None:
        """Hand each reply its peaks."""
        if not self._measured:
            return
        device = next(iter(self._peaks.values())).device
        seen = pad_sequence([peaks.to(device) for peaks in self._peaks.values()]).cpu().numpy()
        table = np.zeros((len(seen), len(self._measured[0].tap.places.names)), np.float32)
        table[:, list(self._peaks)] = np.where(np.isnan(seen), np.inf, seen)
        for part in self._measured:
            first = part.tap.places.first_in[part.first_layer]
            part.tap.peaks[part.start : part.end, first:] = table[part.rows, first:]
