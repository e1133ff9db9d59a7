"""Chooses tokens from logits."""

import hashlib
import json

import numpy as np
import torch
from torch import Tensor

from agentfault.engine.requests import Request


def choose(logits: Tensor, request: Request, position: int) -> int:
    """The token at a position of the reply. As in greedy `generate`, the first NaN wins.

    Sampling adds Gumbel noise that is fixed by the turn and the position. Twins share it, so they part only where
    a fault changes which token comes out on top.
    """
    scores = logits.numpy()
    if request.temperature:
        seed = int.from_bytes(hashlib.sha256(json.dumps([*request.noise, position]).encode()).digest())
        uniform = ((np.random.PCG64(seed).random_raw(len(scores)) >> 12) + 0.5) / 2**52
        scores = scores - request.temperature * np.log(-np.log(uniform))
    return int(scores.argmax())


def likeliest(logits: Tensor) -> tuple[tuple[int, float], ...]:
    """The five likeliest tokens, with their probabilities at temperature 1."""
    tokens = torch.topk(logits, 5).indices
    probabilities = logits.softmax(dim=0)[tokens]
    return tuple(zip(tokens.tolist(), (round(p, 4) for p in probabilities.tolist()), strict=True))
