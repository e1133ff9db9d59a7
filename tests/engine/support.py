import copy
import random

import torch

from agentfault.bits import mask
from agentfault.engine.requests import Request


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
