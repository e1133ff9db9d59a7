"""The usual method, for comparison: flip the weight in place, then stock `generate` for every turn."""

import resource
import sys
import time
from collections import Counter
from concurrent.futures import Future

import torch
from transformers import AutoModelForCausalLM, StoppingCriteria

import agentfault as af
from agentfault.engine.requests import Reply


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


class Clock(StoppingCriteria):
    """Notes when each token comes."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def __call__(self, input_ids, scores, **_):
        self.times.append(time.perf_counter())
        return torch.zeros(1, dtype=torch.bool)


def generate(module, prompt, max_tokens):
    """The reply, and the seconds to its first token and from there to its last."""
    ids, clock = torch.tensor([prompt]), Clock()
    out = module.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False, stopping_criteria=[clock]
    )
    return out[0, len(prompt) :].tolist(), clock.times[1] - clock.times[0], clock.times[-1] - clock.times[1]


class UsualEngine:
    """Stands in for a model's engine, so that both methods run the same agent loop."""

    def __init__(self, model):
        self.real, self.spent = model.engine, Counter()
        seconds = {}
        for dtype in ("bfloat16", "float32"):
            module = AutoModelForCausalLM.from_pretrained(model.name, dtype=dtype)
            generate(module, [1, 2], 2)
            # A Slack turn reads about 40 tokens for each one that it writes.
            seconds[sum(generate(module, list(range(100, 260)), 4)[1:]), dtype] = module
        (_, self.dtype), self.module = min(seconds.items())

    def __getattr__(self, name):
        return getattr(self.real, name)

    def submit(self, request):
        shift = 16 if self.dtype == "float32" else 0
        flips = [af.BitFlip(f.parameter, f.index, [bit + shift for bit in f.bits]) for f in request.faults]
        with af.inject(self.module, flips):
            tokens, reading, writing = generate(self.module, request.prompt, request.max_tokens)
        self.spent.update(reading=reading, writing=writing, read=len(request.prompt), written=len(tokens) - 1)
        future = Future()
        future.set_result(Reply(tuple(tokens), "max_tokens" if len(tokens) == request.max_tokens else "stop"))
        return future

    def seconds_for(self, run):
        """What a run's tokens would take at the rates measured so far."""
        spent = self.spent
        written = run.output_tokens - len(run.turns)
        return run.input_tokens * spent["reading"] / spent["read"] + written * spent["writing"] / spent["written"]
