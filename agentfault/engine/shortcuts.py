"""Runs a model with every shortcut. None of them changes a number.

1. A reply is checked against a draft, the clean reply first, many tokens to a pass.
2. While the tokens are the clean run's, a pass starts at the faulted layer.
3. Prefixes are shared between turns and tasks under the same faults, and with clean runs until a fault begins.
4. Replies under different faults share a pass, each recomputing its own faulted features.

A request for the plain engine takes none: it runs alone on flipped weights, one token at a time.
"""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from agentfault.engine.architectures import decoder_blocks, watched
from agentfault.engine.attention import BLOCK
from agentfault.engine.batch import Batch
from agentfault.engine.deltanet import DeltaNet
from agentfault.engine.drafts import CleanReplies, Drafter
from agentfault.engine.history import Timeline
from agentfault.engine.overflow import NonFinite, first_overflow
from agentfault.engine.patches import Patcher, Split
from agentfault.engine.prefixes import Prefixes
from agentfault.engine.spans import Span
from agentfault.engine.taps import Places, Tap
from agentfault.engine.weights import Weights
from agentfault.engine.workspace import SAVED_EVERY, Workspace
from agentfault.engine.writing import OUT_OF_MEMORY, Writing
from agentfault.faults.shapes import attention_layers, attention_shape
from agentfault.faults.showing import steady_weights
from agentfault.faults.weight import WeightFault
from agentfault.records import common_length

SHORTCUTS = ("drafts", "start at the faulted layer", "shared prefixes", "mixed batches")
PASS_TOKENS = 512
WORKING_SHARE, CLEAN_SHARE, FAULTED_SHARE = 0.36, 0.48, 0.16
"""How the memory budget is split between replies in progress and the two caches."""

SLACK = 1.25
"""Replies may outgrow their share by this factor, at the caches' cost. Past it, only the oldest goes on."""

SMALLEST_SCALE = 1 / 32


@dataclass
class _State:
    """What a reply in progress holds. `splits` has its weight faults by the start of each stretch.

    It is `wrecked` if a masked score overflows in its prompt. That makes every logit NaN, and is kept out of the
    caches, since it hangs on where the prompt ends.
    """

    workspace: Workspace
    splits: dict[int, Split]
    drafter: Drafter | None
    wrecked: bool = False


class ShortcutRunner:
    """`patch_width` is that of `Patcher`. `clean_capacity` is how many tokens of clean runs the cache holds."""

    def __init__(
        self,
        weights: Weights,
        attention_counts: tuple[int, ...],
        norm_counts: tuple[int, ...],
        patch_width: int | None,
        memory: int,
    ) -> None:
        module: Any = weights.module
        blocks, (_, key_heads, head_size) = decoder_blocks(module), attention_shape(module)
        self.weights = weights
        self.places = Places(watched(weights.source), skips=True)
        self.work: Counter[str] = Counter()
        self._blocks, self._layers, self._dtype = list(blocks), len(blocks), module.dtype
        self._patcher = Patcher(weights, patch_width)
        self.batch = Batch(weights, attention_counts, norm_counts, self.places)
        recurrent = [part for part in module.modules() if isinstance(part, DeltaNet)]
        states, size = sum(4 * sum(part.sizes) for part in recurrent), module.dtype.itemsize
        entries = len(attention_layers(module)) * 2 * head_size * key_heads
        self._chunk_bytes = 2 * (states + sum(4 * BLOCK * part.width for part in recurrent))
        self._cache_bytes = 4 * entries + states // SAVED_EVERY
        self._noted_bytes = self._layers * module.config.hidden_size * size + 4 * len(self.places.names)
        self._memory, self._scale = memory, 1.0
        self.prefixes = Prefixes(int(memory * CLEAN_SHARE), int(memory * FAULTED_SHARE), module)
        clean_bytes = size * entries + 2 * states // SAVED_EVERY + self._noted_bytes
        self.clean_capacity = self.prefixes.clean.budget // clean_bytes
        self._clean_replies = CleanReplies()
        self._states: dict[Writing, _State] = {}

    def start(self, writing: Writing) -> bool:
        """Take a request on, unless it should wait for memory or for a prefix that is being computed."""
        request, timeline = writing.request, writing.timeline
        reading = [other for other in self._states if not other.written]
        if self._states and (
            sum(map(self._bytes_of, [writing, *self._states])) > self._memory * self._scale * WORKING_SHARE
            or sum(other.n_pending for other in reading) >= PASS_TOKENS
            or any(_computes_for(other, writing) for other in reading)
        ):
            return False
        if request.engine == "plain":
            splits = self._splits(timeline, patch=False)
            self._states[writing] = _State(Workspace(len(request.prompt), 0, [], []), splits, None)
            return True
        drafter = self._clean_replies.drafter(request)
        workspace = self.prefixes.open(writing, self._patcher.first_layer(timeline.faults), drafter.clean_tokens)
        self._states[writing] = _State(workspace, self._splits(timeline), drafter)
        writing.computed = workspace.reused
        return True

    def pick(self, active: list[Writing]) -> list[Writing]:
        """The replies that can share a pass with the first."""
        first, held, share = active[0], sum(map(self._bytes_of, active)), self._memory * WORKING_SHARE
        self.prefixes.give_up(max(held - share, 0) + (1 - self._scale) * (self._memory - share))
        if first.request.engine == "plain" or held > SLACK * share * self._scale:
            return [first]
        worn = self._split_of(first).worn
        return [other for other in active if other.request.engine != "plain" and self._split_of(other).worn == worn]

    def step(self, writings: list[Writing]) -> None:
        """One pass. Replies past their prompt go first, and prompts fill the rest."""
        spans: dict[Writing, Span] = {}
        room = math.ceil(PASS_TOKENS * self._scale)
        for writing in sorted(writings, key=lambda writing: not writing.written):
            if room > 0:
                spans[writing] = self._next_span(writing, room)
                room -= len(spans[writing].tokens)
        logits = self._run(list(spans.values()), self._split_of(writings[0]).worn)
        for (writing, span), rows in zip(spans.items(), logits, strict=True):
            self._advance(writing, span, rows)

    def finish(self, writing: Writing) -> None:
        state = self._states.pop(writing)
        if writing.stop_reason and state.drafter:
            with suppress(*OUT_OF_MEMORY):
                self.prefixes.keep(writing, state.workspace)
            whole = writing.stop_reason != "guard" and writing.tap.unclipped(writing.computed) == writing.computed
            if whole and not writing.timeline.faults:
                self._clean_replies.add(writing.request, writing.written)

    def shrink(self) -> bool:
        """After memory ran out: empty the caches, and use half as much from now on. False if that has not helped."""
        self.prefixes.give_up(math.inf)
        self._scale = self._scale / 2 if self._scale > SMALLEST_SCALE else 1
        return self._scale < 1

    def block_outputs(self, tokens: list[int], timeline: Timeline) -> list[Tensor]:
        """Each block's output for these tokens."""
        outputs, _ = self._read(tokens, timeline)
        return [torch.cat(outputs.pop(layer)) for layer in range(self._layers)]

    def first_overflow(self, tokens: list[int], n_prompt: int, timeline: Timeline) -> NonFinite | None:
        def read() -> NonFinite | None:
            _, workspace = self._read(tokens, timeline)
            masked = len(timeline.stretches) == 1 and workspace.masked_overflow(n_prompt, self._dtype)
            return NonFinite(masked[0], "masked attention scores", masked[1]) if masked else None

        return first_overflow(self.weights.source, self._blocks, read)

    def _read(self, tokens: list[int], timeline: Timeline) -> tuple[dict[int, list[Tensor]], Workspace]:
        """A cached input of one block is the output of the one before."""
        first_layer = self._patcher.first_layer(timeline.faults)
        workspace = Workspace(len(tokens), first_layer, [], self.prefixes.clean.find((), tokens) if first_layer else [])
        shared, tap, splits = workspace.shared, Tap(timeline, self.places, 0), self._splits(timeline)
        outputs = {at: [workspace.clean_inputs(at + 1, 0, shared)[0]] for at in range(first_layer if shared else 0)}
        start = 0
        while start < len(tokens):
            room = timeline.room(start, min(PASS_TOKENS, (shared if start < shared else len(tokens)) - start))
            split = splits[timeline.at(start).start]
            self._run([Span(tokens[start : start + room], start, workspace, tap, 0, split, outputs)], split.worn)
            start += room
        return outputs, workspace

    def _run(self, spans: list[Span], worn: tuple[WeightFault, ...]) -> list[Tensor]:
        self.work["passes"] += 1
        self.work["block tokens"] += sum(len(span.tokens) * (self._layers - span.first_layer) for span in spans)
        with steady_weights():
            self.weights.wear(worn)
            return self.batch.run(spans)

    def _bytes_of(self, writing: Writing) -> int:
        """What a reply holds, with some room to grow. Most are short, so its whole limit is not set aside."""
        tokens, state = len(writing.tokens) + 2 * BLOCK, self._states.get(writing)
        noted = 0 if writing.timeline.faults else tokens - (state.workspace.reused if state else 0)
        return self._chunk_bytes + tokens * self._cache_bytes + noted * self._noted_bytes

    def _splits(self, timeline: Timeline, patch: bool = True) -> dict[int, Split]:
        split = cache(partial(self._patcher.split, patch=patch))
        return {part.start: split(part.weights) for part in timeline.stretches}

    def _split_of(self, writing: Writing) -> Split:
        return self._states[writing].splits[writing.timeline.at(writing.computed).start]

    def _next_span(self, writing: Writing, room: int) -> Span:
        """A span stays within one stretch. So a strike comes at its first token, which is never a guess."""
        state, start = self._states[writing], writing.computed
        tokens = writing.tokens[start:]
        room = writing.timeline.room(start, room if state.drafter else len(tokens))
        if start < state.workspace.shared:
            room = min(room, state.workspace.shared - start)
        if state.drafter and len(tokens) < room:
            tokens += state.drafter.draft(min(room - len(tokens), writing.limit - len(writing.written) - 1))
        tokens = tokens[:room]
        if state.drafter and start < state.workspace.shared:
            tokens = tokens[: common_length(tokens, state.drafter.clean_tokens[start:])]
        n_logits = max(len(tokens) - writing.n_pending + 1, 0)
        return Span(tokens, start, state.workspace, writing.tap, n_logits, self._split_of(writing))

    def _advance(self, writing: Writing, span: Span, logits: Tensor) -> None:
        state, was_reading = self._states[writing], not writing.written
        if was_reading and len(logits) and len(writing.timeline.stretches) == 1:
            state.wrecked = bool(state.workspace.masked_overflow(len(writing.tokens), self._dtype))
        new = writing.advance(span.tokens, logits * math.nan if state.wrecked else logits)
        if state.drafter and new:
            for token in new:
                state.drafter.accept(token)
            if span.start < state.workspace.shared:
                agreed = common_length(writing.tokens, state.drafter.clean_tokens)
                if agreed < len(writing.tokens):
                    state.workspace.shared = min(state.workspace.shared, agreed)
            if was_reading and not writing.stop_reason:
                self.prefixes.keep(writing, state.workspace)


def _computes_for(other: Writing, writing: Writing) -> bool:
    """Whether `other` is about to compute much of this prompt."""
    alike = (
        other.timeline.faults == writing.timeline.faults and other.request.engine == writing.request.engine == "fast"
    )
    return alike and common_length(other.request.prompt, writing.request.prompt) - other.computed > 32
