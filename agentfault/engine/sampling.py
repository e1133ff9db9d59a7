"""Chooses tokens from logits, with transformers' own processors in the order of `generate`."""

import hashlib
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from agentfault.engine.requests import Request


def penalised(logits: Tensor, request: Request, tokens: list[int]) -> Tensor:
    """The logits after the repetition penalty on `tokens`, which are the prompt and the reply so far."""
    if request.repetition_penalty == 1:
        return logits
    return _processed(logits, RepetitionPenaltyLogitsProcessor(float(request.repetition_penalty)), tokens)


def overflows(logits: Tensor, request: Request) -> bool:
    """Whether every probability is NaN at the request's temperature. Sampling in `generate` raises there."""
    return bool(request.temperature) and not (logits.max() / request.temperature).isfinite()


def choose(logits: Tensor, request: Request, position: int) -> int:
    """The token at a position of the reply. As in greedy `generate`, the first NaN wins, also among probabilities.

    Sampling adds Gumbel noise that is fixed by the turn and the position. Twins share it, so they part only where
    a fault changes which token comes out on top.
    """
    if not request.temperature:
        return int(logits.numpy().argmax())
    if overflows(logits, request):
        return 0
    kept = logits / request.temperature
    if request.top_k:
        kept = _processed(kept, TopKLogitsWarper(request.top_k), [])
    if request.top_p < 1:
        kept = _processed(kept, TopPLogitsWarper(request.top_p), [])
    seed = int.from_bytes(hashlib.sha256(json.dumps([*request.noise, position]).encode()).digest())
    bits, scores = np.random.PCG64(seed).random_raw(len(logits)), logits.numpy()

    def noise(some: Any) -> Any:
        return -request.temperature * np.log(-np.log(((some >> 12) + 0.5) / 2**52))

    # Only a token that the most noise of all would lift to the favourite can win.
    best = int(kept.numpy().argmax())
    least = scores[best] + noise(bits[best]) - noise(bits.max())
    rivals = np.flatnonzero(scores >= np.float32(least - 1e-6 * (1 + abs(least))))
    rivals = rivals[~np.isneginf(kept.numpy()[rivals])]
    return int(rivals[(scores[rivals] + noise(bits[rivals])).argmax()])


def likeliest(logits: Tensor) -> tuple[tuple[int, float], ...]:
    """The five likeliest tokens, with their probabilities at temperature 1."""
    tokens = torch.topk(logits, 5).indices
    probabilities = logits.softmax(dim=0)[tokens]
    return tuple(zip(tokens.tolist(), (round(p, 4) for p in probabilities.tolist()), strict=True))


def _processed(scores: Tensor, processor: Any, tokens: list[int]) -> Tensor:
    return processor(torch.tensor([tokens]), scores[None])[0]
