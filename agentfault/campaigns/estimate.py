"""What a study will cost, roughly, without loading weights or executing tools.

The first prompt is measured on evenly spaced tasks, with an agent that says nothing; their set-up, solver and check
do run. Replies, tool results and storms are taken to be typical. Time is the number of multiplications, over the speed
of a matrix product here. It ignores graders, and a busy machine inflates it.
"""

import math
import timeit
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from agentfault.agents.prompts import first_prompt
from agentfault.campaigns.local import distinct_tokens
from agentfault.campaigns.outline import Outline
from agentfault.campaigns.progress import Progress
from agentfault.engine.architectures import experts, why_no_shortcuts
from agentfault.engine.kernels import candidate_kernels
from agentfault.engine.loading import CPU_MEMORY_GB
from agentfault.faults.sampling import Pool
from agentfault.faults.shapes import attention_layers, attention_shape

MEASURED_PROMPTS = 24
REPLY_TOKENS = 150
THINKING_TOKENS = 1_500
"""A run of a model that thinks first. The paper's clean runs on HomeBench have 1,656."""

RESULT_TOKENS = 150
TURNS = 3
PROCESS_BYTES = 1e9
STORM_SHARE = 0.15
READ_ROWS, WRITE_ROWS = 256, 8
ATTENTION_SHARE, OVERHEAD = 0.5, 1.15
"""Attention multiplies in float32 at this share of a large product's speed. The rest of a pass is the overhead."""


@dataclass(frozen=True)
class Forecast:
    """The cost of the runs that are left, on one machine like this one."""

    prompt_tokens: float
    read_tokens: float
    written_tokens: float
    seconds: float
    memory: float
    device: str
    caveat: str


def estimate(progress: Progress, model: Outline, source: dict[str, Any]) -> Forecast:
    plan, settings = progress.plan, progress.plan.settings
    cases = list(plan.cases.values())
    spread = cases[:: math.ceil(len(cases) / MEASURED_PROMPTS)]
    prompts = [tuple(first_prompt(case, model.chat, settings.reply_prefix, settings.thinking)) for case in spread]
    prompt, unshared = fmean(map(len, prompts)), distinct_tokens(prompts) / len(prompts)

    runs: Counter[str] = Counter()
    for work in progress.pending(plan.size):
        runs.update(["clean", *(draw.design for draw in work.draws)])
    reply = min(
        THINKING_TOKENS if model.chat.thinks(settings.thinking) else REPLY_TOKENS,
        settings.max_tokens * settings.max_turns,
    )
    clean, faulted = runs["clean"], runs.total() - runs["clean"]
    storms = STORM_SHARE * (faulted - runs["placebo"]) * settings.max_tokens
    why_none = why_no_shortcuts(model.module)
    if settings.engine == "fast" and not why_none:
        # A faulted run checks its twin's tokens in one pass, from its own layer, which on average is halfway up.
        # Runs under the same faults read a prefix once.
        prompted = faulted * prompt - runs["replay"] * (prompt - unshared)
        read = clean * (unshared + RESULT_TOKENS) + (prompted + faulted * (RESULT_TOKENS + reply)) / 2
        written, rows = clean * reply + storms, WRITE_ROWS
    else:
        read, written, rows = (
            runs.total() * (prompt + RESULT_TOKENS) * min(TURNS, settings.max_turns),
            runs.total() * reply + storms,
            1,
        )

    device = source.get("device") or ("cuda" if torch.cuda.is_available() else "cpu")
    seconds = _seconds(model, device, read, written, rows, prompt + RESULT_TOKENS + reply)
    budget = 0 if why_none else source.get("memory", CPU_MEMORY_GB if device == "cpu" else None)
    caveat = ", and half of what is then free" * (budget is None) + f". No shortcuts, since {why_none}" * bool(why_none)
    return Forecast(prompt, read, written, seconds, _bytes(model, device) + (budget or 0) * 1e9, device, caveat)


def _seconds(model: Outline, device: str, read: float, written: float, rows: int, length: float) -> float:
    """The time to read and to write so many tokens, `rows` at once, of conversations that end at `length`."""
    module: Any = model.module
    stacks = (stack for part in experts(module).values() for stack in part.parameters())
    idle = sum(stack.numel() * (1 - module.config.num_experts_per_tok / len(stack)) for stack in stacks)
    in_blocks = sum(map(math.prod, Pool(module).shapes.values()))
    seconds = read * (in_blocks - idle) / _rate(READ_ROWS, model.dtype, device)
    seconds += written * (module.num_parameters() - idle) / _rate(rows, model.dtype, device)
    if layers := len(attention_layers(module)):  # On average a token meets half of the keys, and of the values.
        heads, _, size = attention_shape(module)
        rate = ATTENTION_SHARE * _rate(READ_ROWS, "float32", device)
        seconds += (read + written) * layers * heads * size * length / rate
    return OVERHEAD * seconds


def _bytes(model: Outline, device: str) -> float:
    """The memory beside the caches. A CPU keeps a packed copy of the matrices."""
    module: Any = model.module
    form = getattr(torch, model.dtype)
    packed = candidate_kernels(torch.device(device), form)[0].dtype.itemsize if device == "cpu" else 0
    return module.num_parameters() * (form.itemsize + packed) + PROCESS_BYTES


def _rate(rows: int, dtype: str, device: str) -> float:
    """Weights times tokens a second, in the faster of this format and float32, as the engine chooses."""
    size = 4096

    def seconds(form: torch.dtype) -> float:
        inputs, weight = (torch.ones(n, size, dtype=form, device=device) for n in (rows, size))
        return min(timeit.repeat(lambda: torch.nn.functional.linear(inputs, weight)[0, 0].item(), number=1, repeat=3))

    return rows * size * size / min(map(seconds, {getattr(torch, dtype), torch.float32}))
