from collections import Counter

import pytest
import torch
from scipy import stats
from torch import nn

import agentfault as af
from agentfault.faults.sampling import Pool
from agentfault.faults.storage import as_integers
from tests.tiny import FAMILIES, tiny_module


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_draw_flips_two_bits_of_one_element_and_hits_follow_size(dtype):
    shapes = {"vector": (10,), "matrix": (5, 6), "experts": (3, 4, 5)}
    module = nn.ParameterDict({name: torch.randn(shape).to(dtype) for name, shape in shapes.items()})

    def bits():
        return torch.cat([as_integers(parameter).flatten() for parameter in module.parameters()])

    before, elements = bits(), Counter()
    faults = af.sample_faults(module, 1000, seed=1)
    for fault in faults:
        with af.inject(module, fault):
            changed = bits() ^ before
        (element,) = changed.nonzero().flatten().tolist()
        assert (int(changed[element]) % 2 ** (8 * dtype.itemsize)).bit_count() == 2
        elements[element] += 1
    assert torch.equal(bits(), before)
    assert stats.chisquare([elements[at] for at in range(100)]).pvalue > 0.001
    hits = Counter(bit for fault in faults for bit in fault.bits)
    assert stats.chisquare([hits[bit] for bit in range(8 * dtype.itemsize)]).pvalue > 0.001


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_pool_is_the_blocks_matrices(family):
    module = tiny_module(family)
    blocks = module.transformer.h if family == "gpt2" else module.model.layers
    weights = sum(parameter.numel() for parameter in blocks.parameters() if parameter.ndim >= 2)
    assert Pool(module).size == weights * 120


def test_filters_narrow_the_pool_and_a_longer_list_starts_with_the_shorter():
    module = tiny_module()
    narrow = {"layers": [1, 3], "modules": ["q_proj", "self_attn.k_proj"], "bits": range(3), "include_bits": 14}
    faults = af.sample_faults(module, 200, **narrow)
    assert {fault.layer for fault in faults} == {1, 3}
    assert {fault.module for fault in faults} == {"self_attn.q_proj", "self_attn.k_proj"}
    assert {fault.bits for fault in faults} == {(0, 14), (1, 14), (2, 14)}
    assert af.sample_faults(module, 5, **narrow) == faults[:5] != af.sample_faults(module, 5, seed=1, **narrow)


def test_a_tied_tensor_counts_once():
    assert Pool(tiny_module(), modules=["lm_head", "embed_tokens"]).size == 257 * 64 * 120


def test_overlap_counts_the_faults_in_both_pools():
    module = nn.Linear(2, 1, dtype=torch.bfloat16)
    first, second = Pool(module, include_bits=14), Pool(module, modules="weight", bits=range(10, 16))
    drawn = {first.draw(nth) for nth in range(2000)}
    assert (len(drawn), sum(fault in second for fault in drawn)) == (first.size, first.overlap(second)) == (45, 10)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"modules": "q_prj"}, "Did you mean 'self_attn.q_proj'"),
        ({"layers": 4}, "highest valid value is 3"),
        ({"layers": 1, "modules": "lm_head"}, "No parameter matches"),
        ({"layers": []}, "No parameter matches"),
        ({"bits": [14]}, "n_bits=1"),
        ({"include_bits": [1, 2, 3]}, "lowest valid value is 3"),
        ({"layer": 1}, "Did you mean 'layers'"),
        ({"n": 10**9}, "highest valid value"),
    ],
)
def test_a_filter_that_cannot_be_met_raises(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        af.sample_faults(tiny_module(), **{"n": 1} | keywords)
