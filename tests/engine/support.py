import copy
import random
import threading
from dataclasses import replace

import torch

from agentfault.bits import mask
from agentfault.engine.history import SimulatedCache
from agentfault.engine.requests import Request
from agentfault.faults.resolving import resolve


def prompt_of(length, seed=0):
    return tuple(random.Random(seed).choices(range(256), k=length))


def write(model, prompt, faults=(), max_tokens=12, **keywords):
    return model.engine.submit(Request(tuple(prompt), tuple(faults), max_tokens, **keywords)).result()


def edited_by_hand(module, fault):
    """A copy of a float32 module with the flip made without our code. A bfloat16 bit sits 16 places higher."""
    module = copy.deepcopy(module)
    flips = torch.tensor(mask(fault.bits) << (16 if fault.format == "bfloat16" else 0)).to(torch.int32)
    module.get_parameter(fault.parameter).data.view(torch.int32)[fault.index] ^= flips
    return module


def stock_tokens(module, prompt, max_tokens):
    ids = torch.tensor([prompt])
    out = module.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False)
    return tuple(out[0, len(prompt) :].tolist())


def work_of(model, *requests):
    """The replies to requests that arrive together, and the work that they took."""
    work, go = model.engine.setup.runner.work, threading.Event()
    work.clear()
    model.engine._thread.submit(go.wait)
    futures = [model.engine.submit(request) for request in requests]
    go.set()
    return [future.result() for future in futures], work


class Talk:
    """One agent's turns, with its simulated cache. `came` has the faults whose moment came."""

    def __init__(self, model, faults=(), **keywords):
        self.model, self.cache, self.came = model, SimulatedCache(), []
        self.base = Request((), tuple(resolve(model.module, faults)), **{"max_tokens": 8} | keywords)

    def ask(self, turn, prompt, **keywords):
        request = replace(self.base, prompt=tuple(prompt), turn=turn, noise=(*self.base.noise, turn), **keywords)
        self.request = self.cache.prepare("agent", request)
        return self.request

    def hear(self, reply):
        self.came += self.cache.note("agent", self.request, reply.token_ids)
        return reply

    def say(self, turn, prompt, **keywords):
        return self.hear(self.model.engine.submit(self.ask(turn, prompt, **keywords)).result())
