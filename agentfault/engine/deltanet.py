"""A DeltaNet layer that gives a position the same numbers whether it is prefilled, decoded or batched.

The model's own code reads a prompt in chunks of 64 positions, and decodes by a recurrence that rounds differently. Here
every position goes through the chunked form, in its own chunk of the grid, with the later positions at zero.
"""

import bisect
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from agentfault.engine.attention import BLOCK
from agentfault.engine.kernels import by_rows
from agentfault.engine.spans import Pass
from agentfault.engine.workspace import Workspace


class DeltaNet(nn.Module):
    """Stands in for the `linear_attn` of `block`, whose linear layers are the engine's already.

    A state is kept flat, followed by the convolution's last inputs. A chunk has a row for each position: the
    convolution's inputs, its outputs, and the two gates.
    """

    def __init__(self, block: Any, layer: int, now: Pass, norm_counts: tuple[int, ...]) -> None:
        super().__init__()
        own = block.linear_attn
        self.in_proj_qkv, self.in_proj_b, self.in_proj_a = own.in_proj_qkv, own.in_proj_b, own.in_proj_a
        self.in_proj_z, self.out_proj = own.in_proj_z, own.out_proj
        self.own, self.input_norm, self.layer, self.now, self.norm_counts = (
            own,
            block.input_layernorm,
            layer,
            now,
            norm_counts,
        )
        self.rule = vars(inspect.getmodule(own))["torch_chunk_gated_delta_rule"]
        self.shape = (1, own.num_v_heads, own.head_k_dim, own.head_v_dim)
        self.sizes = [math.prod(self.shape), (own.conv_kernel_size - 1) * own.conv_dim]
        self.width = 2 * own.conv_dim + 2 * own.num_v_heads

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        projected = [part(hidden_states)[0] for part in (self.in_proj_qkv, self.in_proj_b, self.in_proj_a)]
        parts = []
        for span, rows in self.now.running:
            if not any(layer == self.layer for _, layer in span.workspace.states):
                self._resume(span.workspace, span.start)
            parts.append(self._mix(span.workspace, span.start, *(values[rows] for values in projected)))
            span.workspace.settle(self.layer, span.start + len(span.tokens) - max(span.n_logits - 1, 0))
        mixed = torch.cat(parts).flatten(0, 1)
        both = torch.cat([mixed, self.in_proj_z(hidden_states).view(mixed.shape)], dim=1)
        gated = by_rows(lambda rows: self.own.norm(*rows.chunk(2, dim=1)), both, self.norm_counts)
        return self.out_proj(gated.reshape(*hidden_states.shape[:2], -1))

    def _resume(self, workspace: Workspace, start: int) -> None:
        """Take up a saved state. A layer that a late start has skipped catches up on the clean model's inputs."""
        at, state = workspace.saved(self.layer, start)
        if state is None:
            state = torch.zeros(sum(self.sizes), dtype=torch.float32, device=self.own.A_log.device)
        workspace.states[at, self.layer] = state
        if at < start:
            hidden = self.input_norm(workspace.clean_inputs(self.layer, at, start))[0]
            products = (self.in_proj_qkv, self.in_proj_b, self.in_proj_a)
            self._mix(workspace, at, *(part.product(hidden) for part in products))

    def _mix(self, workspace: Workspace, start: int, inputs: Tensor, b: Tensor, a: Tensor) -> Tensor:
        """The outputs for the positions from `start`, as [positions, heads, size]."""
        own, parts, end = self.own, [], start + len(inputs)
        decay = -own.A_log.float().exp() * functional.softplus(a.float() + own.dt_bias)
        gates, taps = torch.cat([b.sigmoid().float(), decay], dim=1), own.conv1d.weight[:, 0].float().T
        for at in range(start - start % BLOCK, end, BLOCK):
            first, last = max(start - at, 0), min(end - at, BLOCK)
            new = slice(at + first - start, at + last - start)
            state, before = workspace.states[at, self.layer].split(self.sizes)
            chunk = workspace.chunks[at, self.layer] if first else state.new_empty(BLOCK, self.width)
            workspace.chunks[at, self.layer] = chunk
            window = torch.cat([before.view(-1, own.conv_dim), chunk[:first, : own.conv_dim], inputs[new]])[first:]
            summed: Any = sum(window[tap : tap + last - first] * weights for tap, weights in enumerate(taps))
            convolved = functional.silu(summed.to(inputs.dtype))
            chunk[first:last] = torch.cat([inputs[new], convolved, gates[new]], dim=1)
            out, state = self._causal(chunk[:last, own.conv_dim :], state.view(self.shape), inputs.dtype)
            parts.append(out[first:])
            if last == BLOCK:
                tail = window[last - first :]
                workspace.states[at + BLOCK, self.layer] = torch.cat([state.flatten(), tail.flatten()])
        return torch.cat(parts)

    def _causal(self, rows: Tensor, state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The outputs of a chunk's first rows, and the state after them.

        A chunk masks by multiplying, which carries NaN back to earlier rows. So the first row that overflows is found,
        and all is NaN from there on, as the next layer of attention would make it.
        """
        own = self.own

        def up_to(n: int) -> tuple[Tensor, Tensor]:
            padded = functional.pad(rows[:n], (0, 0, 0, BLOCK - n))[None]
            *vectors, beta, decay = padded.split([own.key_dim, own.key_dim, own.value_dim, *[own.num_v_heads] * 2], -1)
            heads = (own.num_k_heads, own.num_k_heads, own.num_v_heads)
            split = (part.to(dtype).unflatten(-1, (count, -1)) for part, count in zip(vectors, heads, strict=True))
            keywords = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
            out, after = self.rule(*split, g=decay, beta=beta.to(dtype), **keywords)
            return out[0, :n], after

        wrecked = rows.new_full((len(rows), own.num_v_heads, own.head_v_dim), math.nan, dtype=dtype)
        if not state[0, 0, 0, 0].isnan():
            out, after = up_to(len(rows))
            if out.isfinite().all():
                return out, after
            sound = bisect.bisect_left(range(1, len(rows)), True, key=lambda n: not up_to(n)[0].isfinite().all())
            wrecked[:sound] = up_to(sound)[0]
        return wrecked, torch.full_like(state, math.nan)
