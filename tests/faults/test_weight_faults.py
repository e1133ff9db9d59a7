"""Stuck bits, bit error rates, and faults that start or stop."""

import json
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import agentfault as af
from agentfault import BitErrors, BitFlip, StuckAt
from agentfault.faults.inject import injected
from agentfault.faults.kinds import parse_faults
from agentfault.faults.showing import alters, values_under
from agentfault.faults.storage import as_integers
from tests.faults.support import bits_of, changed
from tests.tiny import tiny_module

MODULE = tiny_module()
BITS = st.sets(st.integers(0, 15), min_size=1)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(-(2**15), 2**15 - 1), BITS, BITS, BITS, st.randoms(use_true_random=False))
def test_stuck_bits_hold_whatever_else_hits_the_weight_and_in_whatever_order(start, flipped, low, high, random):
    module = nn.Linear(1, 1, dtype=torch.bfloat16)
    as_integers(module.bias)[0] = start
    faults = [BitFlip("bias", 0, flipped), StuckAt("bias", 0, low, 0), StuckAt("bias", 0, high, 1)]
    random.shuffle(faults)
    expected = [1 if bit in high else 0 if bit in low else (start >> bit & 1) ^ (bit in flipped) for bit in range(16)]
    with af.inject(module, faults) as injection:
        now = int(as_integers(module.bias)) % 2**16
        assert [now >> bit & 1 for bit in range(16)] == expected
        assert injection.changes[-1].new == now
    assert int(as_integers(module.bias)) == start


def test_only_a_fault_that_changes_a_bit_alters():
    module = nn.ParameterDict({"one": torch.ones(1)})
    faults = [StuckAt("one", 0, 31, 0), StuckAt("one", 0, 31, 1), StuckAt("one", 0, (29, 31), 0)]
    faults += [BitFlip("one", 0, 0), BitErrors(0), BitErrors(1)]
    assert [alters(module, fault) for fault in faults] == [False, True, True, True, False, True]


def test_a_fault_is_active_from_its_start_until_its_stop():
    moments = [(turn, token) for turn in range(3) for token in range(3)]
    fault = BitFlip("bias", 0, 1, start=(0, 2), stop=2)
    assert [moment for moment in moments if fault.active(*moment)] == [(0, 2), (1, 0), (1, 1), (1, 2)]
    assert BitFlip("bias", 0, 1, start=0) == BitFlip("bias", 0, 1)


def test_the_module_shows_only_lasting_faults_of_every_agent():
    lasting = BitFlip("model.norm.weight", 0, 15, format="bf16")
    others = [
        BitFlip("model.norm.weight", 1, 15, format="bf16", start=1),
        StuckAt("model.norm.weight", 2, 15, 1, format="bf16", stop=(0, 4)),
        BitErrors(1e-3, format="bf16", agent="planner"),
    ]
    before = bits_of(MODULE)
    with af.inject(MODULE, lasting, others):
        assert changed(MODULE, before) == {("model.norm.weight", (0,))}
        assert injected(MODULE) == (lasting, *others)


@pytest.mark.parametrize(
    "fault",
    [
        BitFlip("w", (1, 2), (30, 3), format="int4", scale=True, start=1, stop=(1, 5), agent="critic"),
        StuckAt("w", 4, 14, 0, start=(0, 3)),
        BitErrors(1e-8, seed=7, layers=range(2), modules="q_proj", bits=14, stop=1),
    ],
)
def test_a_fault_comes_back_from_its_repr_and_from_json(fault):
    assert {*parse_faults(repr(fault)), type(fault)(**json.loads(json.dumps(fault.arguments())))} == {fault}


def test_each_bit_flips_independently_at_the_rate():
    module = nn.ParameterDict({"a": torch.ones(2).bfloat16(), "b": torch.ones(1, 1)})
    draws = [BitErrors(0.05, seed=seed).flips(module) for seed in range(600)]
    hits = [[(flip.parameter, flip.index, bit) for flip in flips for bit in flip.bits] for flips in draws]
    by_bit = Counter(hit for draw in hits for hit in draw)
    assert len(by_bit) == 64 and stats.chisquare(list(by_bit.values())).pvalue > 0.001
    assert stats.binomtest(by_bit.total(), 600 * 64, 0.05).pvalue > 0.001
    assert stats.binomtest(hits.count([]), 600, 0.95**64).pvalue > 0.001
    assert sum(len(flip.bits) for flip in BitErrors(1).flips(module)) == 64


def test_bit_errors_are_one_value_that_shows_its_flips_and_restores_them():
    fault, before = BitErrors(2e-4, seed=1, format="bfloat16"), bits_of(MODULE)
    flips = fault.flips(MODULE)
    with af.inject(MODULE, fault) as injection:
        assert changed(MODULE, before) == {(flip.parameter, flip.index) for flip in flips}
        assert injected(MODULE) == (fault,)
        assert torch.equal(as_integers(values_under(MODULE.lm_head.weight)), before["model.embed_tokens.weight"])
    assert not changed(MODULE, before)
    assert len(flips) > 300 and "model.embed_tokens.weight" in {flip.parameter for flip in flips}
    large = {change for change in af.inject(MODULE, flips).changes if abs(change.new_value) > 1e36}
    assert len(injection.changes) == 12 and set(injection.changes) <= large
    assert "Only its largest changes" in repr(injection)


def test_filters_narrow_bit_errors_and_their_flips_keep_the_moments():
    flips = BitErrors(0.01, layers=2, modules="k_proj", bits=(3, 14), start=1, agent="critic").flips(MODULE)
    assert {(f.layer, f.module, f.start, f.agent) for f in flips} == {(2, "self_attn.k_proj", (1, 0), "critic")}
    assert {bit for flip in flips for bit in flip.bits} == {3, 14}


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: StuckAt("w", 0, 1, 2), "highest valid value is 1"),
        (lambda: BitFlip("w", 0, 1, start=2, stop=(2, 0)), r"never be in force.*stop=\(2, 1\)"),
        (lambda: BitFlip("w", 0, 1, stop=0), "never be in force"),
        (lambda: BitFlip("w", 0, 1, start=(1, 2, 3)), r"a turn or \(turn, token\)"),
        (lambda: BitFlip("w", 0, 1, start="1"), "whole number"),
        (lambda: BitFlip("w", 0, 1, scale="no"), "True or False"),
        (lambda: BitErrors("1e-8"), "must be a number"),
        (lambda: BitErrors(float("nan")), "from 0 to 1"),
        (lambda: BitErrors(1e-8, sed=1), "Did you mean 'seed'"),
        (lambda: af.inject(MODULE, BitErrors(0.5)), "limit is 100,000. Use a rate below"),
        (lambda: af.inject(MODULE, BitErrors(1e-8, bits=16)), "highest bit is 15"),
        (lambda: af.inject(MODULE, BitErrors(1e-8, modules="qproj")), "q_proj"),
    ],
)
def test_a_bad_fault_is_refused(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()
