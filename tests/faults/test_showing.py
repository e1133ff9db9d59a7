import itertools
import linecache
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import agentfault as af
from agentfault import BitFlip
from agentfault.bits import FORMATS, mask
from agentfault.faults.inject import injected
from agentfault.faults.storage import as_integers
from tests.tiny import tiny_model, tiny_module, tiny_tokenizer


def bits_of(module):
    return {name: as_integers(parameter).tolist() for name, parameter in module.named_parameters()}


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(list(FORMATS)), st.data())
def test_nested_flips_compose_and_undo_whatever_the_bits_were(name, data):
    width = FORMATS[name].width
    module = nn.Linear(2, 1, dtype=getattr(torch, name))
    start = data.draw(st.integers(-(2 ** (width - 1)), 2 ** (width - 1) - 1) | st.sampled_from([-1, -2, 0x7F81]))
    as_integers(module.weight)[0, 1] = start
    outer, inner = (data.draw(st.sets(st.integers(0, width - 1), min_size=1)) for _ in range(2))
    before = bits_of(module)

    def now():
        return (int(as_integers(module.weight)[0, 1]) ^ start) % 2**width

    with af.inject(module, BitFlip("weight", (0, 1), outer)):
        assert now() == mask(outer)
        with pytest.raises(KeyError), af.inject(module, BitFlip("weight", (0, 1), inner)):
            assert now() == mask(outer ^ inner)
            raise KeyError
        assert now() == mask(outer)
    assert bits_of(module) == before


def test_an_interrupt_at_any_line_leaves_the_weights_as_they_were():
    module = nn.Linear(2, 2)
    before = bits_of(module)
    faults = [BitFlip("weight", (0, 1), 30), BitFlip("weight", (0, 1), 3), BitFlip("bias", 1, 31)]
    guarded = {"__enter__", "_undo", "refresh", "_held", "held", "_clean", "read", "write"}
    for nth in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, _, nth=nth, lines=lines):
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            # Python delivers no interrupt as a lock's `with` ends, or on the way from __enter__ into the block.
            possible = event == "line" and not text.startswith(("with ", "return self"))
            if possible and frame.f_code.co_name in guarded and next(lines) == nth:
                raise KeyboardInterrupt
            return interrupt

        block = af.inject(module, faults)
        sys.settrace(interrupt)
        try:
            with block:
                pass
        except KeyboardInterrupt:
            assert (bits_of(module), injected(module)) == (before, ())
        else:
            break
        finally:
            sys.settrace(None)
    assert nth > 50


def test_blocks_may_end_in_any_order():
    module = nn.Linear(1, 1)
    before = bits_of(module)
    first, second = (af.inject(module, BitFlip("bias", 0, bit)).__enter__() for bit in (3, 30))
    first.__exit__()
    assert bits_of(module)["bias"][0] ^ before["bias"][0] == 1 << 30
    second.__exit__()
    assert bits_of(module) == before


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (BitFlip("wieght", (0, 0), 1), ValueError, "Did you mean 'weight'"),
        (BitFlip("weight", (2, 1), 1), ValueError, r"nearest valid is \(1, 1\)"),
        (BitFlip("weight", 0, 1), ValueError, "needs 2 numbers"),
        (BitFlip("weight", (0, 0), 16), ValueError, "highest bit is 15"),
        (BitFlip("weight", (0, 0), 1, format="float16"), ValueError, "storage='float16'"),
        ("weight", TypeError, "Expected a fault"),
    ],
)
def test_a_bad_fault_after_a_good_one_changes_nothing(fault, error, message):
    module = nn.Linear(3, 2, dtype=torch.bfloat16)
    before = bits_of(module)
    with pytest.raises(error, match=message), af.inject(module, BitFlip("bias", 0, 14), fault):
        pass
    assert bits_of(module) == before


def test_scalar_and_transposed_parameters_take_flips():
    module = nn.ParameterDict({"scale": torch.tensor(2.0), "turned": torch.ones(2, 3).T})
    with af.inject(module, BitFlip("scale", (), 31), BitFlip("turned", (2, 0), 31)):
        assert (module.scale.item(), module.turned.tolist()) == (-2, [[1, 1], [1, 1], [-1, 1]])


def test_a_tied_head_answers_to_both_names():
    module = tiny_module()
    old = module.lm_head.weight[5, 6].item()
    with af.inject(module, BitFlip("lm_head.weight", (5, 6), 15)):
        assert module.lm_head.weight[5, 6] == module.model.embed_tokens.weight[5, 6] == -old
        assert [fault.parameter for fault in injected(module)] == ["model.embed_tokens.weight"]


def test_faults_are_found_from_any_handle():
    model = tiny_model()
    fault = BitFlip("model.layers.1.self_attn.q_proj.weight", (0, 0), 3, format="bfloat16")
    inner = BitFlip("q_proj.weight", (0, 0), 3)
    for block in ((model, fault), (model.module, fault), (model.module.model.layers[1].self_attn, inner)):
        with af.inject(*block):
            assert injected(model.module) == (fault,)


@pytest.mark.parametrize("storage", ["bfloat16", "float16"])
def test_wider_arithmetic_flips_the_stored_bits(storage):
    stored = tiny_module(dtype=storage)
    model = af.load_model(stored, tokenizer=tiny_tokenizer(), dtype="float32")
    for fault in af.sample_faults(model, 50):
        with af.inject(model, fault), af.inject(stored, fault):
            wide, narrow = (module.get_parameter(fault.parameter) for module in (model.module, stored))
            torch.testing.assert_close(wide, narrow.float(), rtol=0, atol=0, equal_nan=True)


def test_packed_weights_are_refused_by_name():
    module = nn.Module()
    module.weight = nn.Parameter(torch.zeros(4, 1, dtype=torch.uint8), requires_grad=False)
    with pytest.raises(ValueError, match="stored as uint8"):
        af.inject(module, BitFlip("weight", (0, 0), 1))
