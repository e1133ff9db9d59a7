"""Runs dense attention models with every shortcut. None of them changes a number.

1. A reply is checked against a draft, the clean reply first, many tokens to a pass.
2. While the tokens are the clean run's, a pass starts at the faulted layer.
3. Prefixes are shared between turns and tasks under the same faults.
4. Replies under different faults share a pass, each recomputing its own faulted features.

A request for the plain engine takes none: it runs alone on flipped weights, one token at a time.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agentfault.engine.architectures import decoder_blocks
from agentfault.engine.attention import BLOCK
from agentfault.engine.batch import Batch, Patches, Span
from agentfault.engine.cache import Path, PrefixCache, common_length, path_length
from agentfault.engine.drafts import CleanReplies, Drafter
from agentfault.engine.requests import Request
from agentfault.engine.weights import Weights, by_parameter
from agentfault.engine.workspace import Workspace
from agentfault.engine.writing import Writing
from agentfault.faults.bitflip import BitFlip
from agentfault.faults.injection import steady_weights, values_under

SHORTCUTS = ("drafts", "start at the faulted layer", "shared prefixes", "mixed batches")
PASS_TOKENS = 512
WORKING_SHARE, CLEAN_SHARE, FAULTED_SHARE = 0.36, 0.48, 0.16
"""How the memory budget is split between replies in progress and the two caches."""


@dataclass
class _State:
    """What a reply in progress holds. `worn` are its faults that need the weights to themselves."""

    workspace: Workspace
    worn: tuple[BitFlip, ...]
    patches: Patches
    drafter: Drafter | None


class ShortcutRunner:
    """`patch_width` is how many output features are recomputed around a faulted one, or None for all of them.

    `clean_capacity` is how many tokens of clean runs the cache holds.
    """

    def __init__(self, weights: Weights, attention_counts: tuple[int, ...], patch_width: int | None, memory: int):
        module: Any = weights.module
        config, blocks = module.config, decoder_blocks(module)
        self.weights = weights
        self.work: Counter[str] = Counter()
        self._layers = len(blocks)
        self._dtype = module.dtype
        self._patch_width = patch_width
        layer_by_id = {id(parameter): at for at, block in enumerate(blocks) for parameter in block.parameters()}
        self._layer_of = {name: layer_by_id.get(id(parameter)) for name, parameter in module.named_parameters()}
        self.batch = Batch(module, blocks, attention_counts)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._cache_bytes = (
            self._layers * 8 * head_size * getattr(config, "num_key_value_heads", config.num_attention_heads)
        )
        self._input_bytes = self._layers * config.hidden_size * self._dtype.itemsize
        self._working_budget = memory * WORKING_SHARE
        self.clean = PrefixCache(int(memory * CLEAN_SHARE))
        self.faulted = PrefixCache(int(memory * FAULTED_SHARE))
        self.clean_capacity = self.clean.budget // (self._cache_bytes * self._dtype.itemsize // 4 + self._input_bytes)
        self._clean_replies = CleanReplies()
        self._states: dict[Writing, _State] = {}

    def start(self, writing: Writing) -> bool:
        """Take a request on, unless it should wait for memory or for a prefix that is being computed."""
        request, faults = writing.request, writing.request.faults
        reading = [other for other in self._states if not other.written]
        if self._states and (
            sum(map(self._bytes_of, [writing, *self._states])) > self._working_budget
            or sum(other.n_pending for other in reading) >= PASS_TOKENS
            or any(_computes_for(other, request) for other in reading)
        ):
            return False
        if request.engine == "plain":
            self._states[writing] = _State(Workspace(len(request.prompt), 0, [], []), faults, {}, None)
            return True
        drafter, first_layer = self._clean_replies.drafter(request), self._first_layer(faults)
        clean = self.clean.find((), drafter.clean_tokens) if first_layer else []
        own = self._own_prefix(faults, request.prompt[:-1], path_length(clean))
        workspace = Workspace(len(request.prompt), first_layer, own, clean, keeps_inputs=not faults)
        self._states[writing] = _State(workspace, *self._split(faults), drafter)
        writing.computed = workspace.reused
        return True

    def pick(self, active: list[Writing]) -> list[Writing]:
        """The replies that can share a pass with the first."""
        first = active[0]
        if first.request.engine == "plain":
            return [first]
        worn = self._states[first].worn
        return [other for other in active if other.request.engine != "plain" and self._states[other].worn == worn]

    def step(self, writings: list[Writing]) -> list[list[int]]:
        """One pass. Replies past their prompt go first, and prompts fill the rest."""
        spans: dict[Writing, Span] = {}
        room = PASS_TOKENS
        for writing in sorted(writings, key=lambda writing: not writing.written):
            if room > 0:
                spans[writing] = self._next_span(writing, room)
                room -= len(spans[writing].tokens)
        logits = self._run(list(spans.values()), self._states[writings[0]].worn)
        new = {
            writing: self._advance(writing, span, rows)
            for (writing, span), rows in zip(spans.items(), logits, strict=True)
        }
        return [new.get(writing, []) for writing in writings]

    def finish(self, writing: Writing) -> None:
        state = self._states.pop(writing)
        if writing.stop_reason and state.drafter:
            self._keep(writing, state.workspace)
            if not writing.request.faults:
                self._clean_replies.add(writing.request, writing.written)

    def block_outputs(self, tokens: list[int], faults: tuple[BitFlip, ...]) -> list[Tensor]:
        """Each block's output for these tokens. A cached input of one block is the output of the one before."""
        first_layer = self._first_layer(faults) if faults else self._layers - 1
        workspace = Workspace(len(tokens), first_layer, [], self.clean.find((), tokens) if first_layer else [])
        shared = workspace.shared
        outputs = {at: [workspace.clean_inputs(at + 1, 0, shared)[0]] for at in range(first_layer if shared else 0)}
        worn, patches = self._split(faults)
        for low, high in ((0, shared), (shared, len(tokens))):
            for start in range(low, high, PASS_TOKENS):
                part = tokens[start : min(start + PASS_TOKENS, high)]
                self._run([Span(part, start, workspace, 0, patches, outputs)], worn)
        return [torch.cat(outputs.pop(layer)) for layer in range(self._layers)]

    def _run(self, spans: list[Span], worn: tuple[BitFlip, ...]) -> list[Tensor]:
        self.work["passes"] += 1
        self.work["block tokens"] += sum(len(span.tokens) * (self._layers - span.first_layer) for span in spans)
        with steady_weights():
            self.weights.wear(worn)
            return self.batch.run(spans)

    def _bytes_of(self, writing: Writing) -> int:
        """What a reply holds, with some room to grow. Most are short, so its whole limit is not set aside."""
        tokens, state = len(writing.tokens) + 2 * BLOCK, self._states.get(writing)
        noted = 0 if writing.request.faults else tokens - (state.workspace.reused if state else 0)
        return tokens * self._cache_bytes + noted * self._input_bytes

    def _first_layer(self, faults: tuple[BitFlip, ...]) -> int:
        return min((self._layer_of[fault.parameter] or 0 for fault in faults), default=0)

    def _own_prefix(self, faults: tuple[BitFlip, ...], tokens: tuple[int, ...], shared: int) -> Path:
        """The cached prefix under `faults`, less any part whose lower layers have left the clean cache."""
        cache = self.faulted if faults else self.clean
        path = cache.find(faults, tokens)
        for at, (segment, end) in enumerate(path):
            if segment.first_layer and end > shared:
                cache.drop(segment)
                return path[:at]
        return path

    def _split(self, faults: tuple[BitFlip, ...]) -> tuple[tuple[BitFlip, ...], Patches]:
        """Faults in the blocks' linear layers become patches. The others must be worn."""
        worn: list[BitFlip] = []
        patches: Patches = {}
        for name, here in by_parameter(faults).items():
            if self._layer_of[name] is None or name not in self.weights.products:
                worn += here
                continue
            with steady_weights():
                values = values_under(self.weights.sources[name], here)
                for product in self.weights.products[name]:
                    features = {fault.index[product.transposed] for fault in here}
                    parts = patch_slices(features, values.shape[product.transposed], self._patch_width)
                    patches[product] = [(part, product.prepare(values, part).clone()) for part in parts]
        return tuple(worn), patches

    def _next_span(self, writing: Writing, room: int) -> Span:
        state, start = self._states[writing], writing.computed
        tokens = writing.tokens[start:]
        if state.drafter:
            if start < state.workspace.shared:
                room = min(room, state.workspace.shared - start)
            if len(tokens) < room:
                tokens += state.drafter.draft(min(room - len(tokens), writing.limit - len(writing.written) - 1))
            tokens = tokens[:room]
            on_clean_path = start + common_length(tokens, state.drafter.clean_tokens[start:])
            if start < state.workspace.shared:
                tokens = tokens[: on_clean_path - start]
        return Span(tokens, start, state.workspace, max(len(tokens) - writing.n_pending + 1, 0), state.patches)

    def _advance(self, writing: Writing, span: Span, logits: Tensor) -> list[int]:
        state, was_reading = self._states[writing], not writing.written
        new = writing.advance(span.tokens, logits)
        if state.drafter and new:
            for token in new:
                state.drafter.accept(token)
            if span.start < state.workspace.shared:
                agreed = common_length(writing.tokens, state.drafter.clean_tokens)
                if agreed < len(writing.tokens):
                    state.workspace.shared = min(state.workspace.shared, agreed)
            if was_reading and not writing.stop_reason:
                self._keep(writing, state.workspace)
        return new

    def _keep(self, writing: Writing, workspace: Workspace) -> None:
        """Cache what has been computed. The part on the clean path goes without the layers that it skipped."""
        faults = writing.request.faults
        cache = self.faulted if faults else self.clean
        for first_layer, end in (
            (workspace.first_layer, min(workspace.shared, writing.computed)),
            (0, writing.computed),
        ):
            read = partial(workspace.read, first_layer, end=end, dtype=self._dtype)
            cache.add(faults, writing.tokens[:end], first_layer, read)


def patch_slices(features: set[int], n_features: int, width: int | None) -> list[slice]:
    """Equally wide runs of output features that cover `features`."""
    width = min(width or n_features, n_features)
    starts = {min(feature // width * width, n_features - width) for feature in features}
    return [slice(start, start + width) for start in sorted(starts)]


def _computes_for(other: Writing, request: Request) -> bool:
    """Whether `other` is about to compute much of this request's prompt."""
    alike = other.request.faults == request.faults and other.request.engine == request.engine == "fast"
    return alike and common_length(other.request.prompt, request.prompt) - other.computed > 32
