"""Stored studies and users' scripts depend on these reprs, fields and draws, which are the first release's."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import LlamaConfig

import agentfault as af
from agentfault.faults.kinds import parse_faults

WRITTEN = [
    "BitFlip('w', (1, 2), bits=(3, 14), format='bfloat16', start=(1, 0), stop=(2, 5), agent='a')",
    "BitFlip('w', (0,), bits=(30,), format='int8', scale=True)",
    "StuckAt('w', (4,), bits=(14,), value=0, stop=(1, 0))",
    "BitErrors(1e-08, seed=7, layers=(0, 1), modules=('q_proj',), bits=(14,))",
    "ActivationFlip(1, index=57, bits=(14,), turn=1, token=5)",
    "CacheFlip(1, part='key', index=(2, 57), bits=(14,), position=0.5)",
    "ApiFault('llm_error_single', probability=0.5, count=2, delay=1.0, seed=1)",
    "ToolFault('denied', tool='pay', call=1)",
    "TeamFault('message_storm', link=('a', 'b'), copies=3)",
]
FIRST_FIELDS = ["parameter"] * 3 + ["rate"] + ["layer"] * 2 + ["name"] * 3
SITES = ["weight"] * 4 + ["activation", "cache", "api", "tool", "team"]


@pytest.mark.parametrize(("text", "first_field", "site"), list(zip(WRITTEN, FIRST_FIELDS, SITES, strict=True)))
def test_each_kind_keeps_its_repr_and_fields(text, first_field, site):
    (fault,) = parse_faults(text)
    assert (repr(fault), next(iter(fault.arguments())), fault.site) == (text, first_field, site)
    assert {type(fault)(**fault.arguments())} == {fault}


def test_the_same_seeds_draw_the_same_faults():
    module = nn.ModuleDict({"layers": nn.ModuleList([nn.Linear(64, 80, dtype=torch.bfloat16) for _ in range(3)])})
    drawn = af.sample_faults(module, 2, seed=7) + af.sample_faults(module, 1, n_bits=3, include_bits=14, layers=1)
    drawn += af.BitErrors(1e-5, seed=3).flips(module)
    llama = SimpleNamespace(generation_config=None, config=LlamaConfig(), dtype=torch.bfloat16)
    drawn += [af.ActivationFlip.draw(llama, 5), af.CacheFlip.draw(llama, 5, "task", turns=3)]
    assert list(map(repr, drawn)) == [
        "BitFlip('layers.0.weight', (45, 28), bits=(2, 6), format='bfloat16')",
        "BitFlip('layers.0.weight', (75, 26), bits=(4, 8), format='bfloat16')",
        "BitFlip('layers.1.weight', (12, 22), bits=(2, 9, 14), format='bfloat16')",
        "BitFlip('layers.0.weight', (18, 20), bits=(13,), format='bfloat16')",
        "BitFlip('layers.0.weight', (33, 42), bits=(4,), format='bfloat16')",
        "ActivationFlip(10, index=3301, bits=(7, 13), token=14, format='bfloat16')",
        "CacheFlip(13, part='value', index=(29, 58), bits=(2, 8), position=0.082362, turn=1, token=2, "
        "format='bfloat16')",
    ]
    assert af.ApiFault("http_429_intermittent", seed=2).random(("task", 1)).random() == 0.4191136392429089
