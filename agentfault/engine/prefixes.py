"""What a reply may take from earlier passes, and what it leaves for later ones."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agentfault.engine.architectures import recurrent_layers
from agentfault.engine.cache import Path, PrefixCache, Slot, cut, parts, path_length
from agentfault.engine.taps import Tap
from agentfault.engine.workspace import Workspace
from agentfault.engine.writing import Writing

PEAKS = ("peaks", 0)


class Prefixes:
    """The two caches. `clean` holds only what no fault and no clipping has touched, with its inputs and peaks.

    A faulted prefix goes without what the clean cache holds for it: every layer before the first faulted position,
    and the layers below the faults for as long as the tokens are the clean run's.
    """

    def __init__(self, clean_budget: int, faulted_budget: int, module: Any) -> None:
        self.clean, self.faulted = PrefixCache(clean_budget), PrefixCache(faulted_budget)
        self._n_layers, self._dtype = module.config.num_hidden_layers, module.dtype
        self._workspace = partial(Workspace, recurrent=recurrent_layers(module))

    def give_up(self, size: float) -> None:
        """Leave so many bytes of the budgets unused. Faulted prefixes go first."""
        self.faulted.trim(self.faulted.budget - size)
        self.clean.trim(self.clean.budget + self.faulted.budget - size)

    def open(self, writing: Writing, first_layer: int, clean_tokens: Sequence[int]) -> Workspace:
        """A workspace with all that is known of a prompt, but for its last token. `clean_tokens` continue it."""
        timeline, tap, prompt = writing.timeline, writing.tap, writing.request.prompt
        if not timeline.faults:
            tap.measures = True  # So that a guarded run can use this one's prefixes.
            return self._workspace(len(prompt), 0, self._clean_prefix(tap, prompt[:-1]), [], keeps_inputs=True)
        useful = first_layer or timeline.onset
        clean = self._clean_prefix(tap, clean_tokens[: len(tap.peaks)]) if useful else []
        own = self.faulted.find(_tree(tap, first_layer), timeline.marks(prompt[:-1]))
        for at, (segment, end) in enumerate(own):
            if segment.first_layer and end > path_length(clean):  # Its other layers have left the clean cache.
                self.faulted.drop(segment)
                own = own[:at]
                break
        _load_peaks(tap, own)
        return self._workspace(len(prompt), first_layer, own, clean, onset=timeline.onset)

    def keep(self, writing: Writing, workspace: Workspace) -> None:
        """Cache what has been computed."""
        tap, computed = writing.tap, writing.computed
        if not writing.timeline.faults:
            end = tap.unclipped(computed)
            self.clean.add((), writing.tokens[:end], 0, partial(self._read, tap, workspace, 0, end))
            return
        tree, marks = _tree(tap, workspace.first_layer), writing.timeline.marks(writing.tokens[:computed])
        stages = (self._n_layers, workspace.untouched), (workspace.first_layer, workspace.shared), (0, computed)
        for first_layer, end in stages:
            read = partial(self._read, tap, workspace, first_layer, min(end, computed))
            self.faulted.add(tree, marks[:end], first_layer, read)
            if end >= computed:
                break

    def _clean_prefix(self, tap: Tap, tokens: Sequence[int]) -> Path:
        path = self.clean.find((), tokens)
        _load_peaks(tap, path)
        return cut(path, tap.unclipped(path_length(path)))

    def _read(self, tap: Tap, workspace: Workspace, first_layer: int, end: int, start: int) -> dict[Slot, Tensor]:
        tensors = workspace.read(first_layer, start, end, self._dtype)
        tap.unflip(tensors, start)
        if tap.measures:
            tensors[PEAKS] = torch.tensor(tap.peaks[None, start:end])
        return tensors


def _tree(tap: Tap, first_layer: int) -> Hashable:
    """Faulted prefixes are shared where they hold the same kinds of tensor. Their marks tell the faults apart."""
    return first_layer, tap.measures


def _load_peaks(tap: Tap, path: Path) -> None:
    if tap.measures:
        for at, peaks in parts(path, PEAKS, 0, path_length(path)):
            tap.peaks[at : at + peaks.shape[1]] = peaks[0].numpy()
