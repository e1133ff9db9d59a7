import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import agentfault as af
from agentfault import BitFlip
from agentfault.bits import FORMATS
from agentfault.faults.kinds import parse_faults


@pytest.mark.parametrize("name", FORMATS)
def test_a_pattern_has_the_value_that_torch_gives_it(name):
    form = FORMATS[name]
    integers = {16: torch.int16, 32: torch.int32}[form.width]
    half = 2 ** (form.width - 1)
    drawn = torch.randint(-half, half, (5000,), generator=torch.Generator().manual_seed(0))
    patterns = torch.cat([drawn, torch.tensor([0, 1, -half, -1, half - 1])])
    ours = torch.tensor([form.value(pattern % (2 * half)) for pattern in patterns.tolist()], dtype=torch.float64)
    theirs = patterns.to(integers).view(getattr(torch, name)).double()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("old", "pattern", "shown"), [(0.5, 0x7F00, "1.70141e+38"), (1.0, 0x7F80, "inf"), (1.5, 0x7FC0, "nan")]
)
def test_the_user_can_tell_what_was_injected(old, pattern, shown):
    layer = torch.nn.Linear(3, 2, dtype=torch.bfloat16)
    layer.weight.data[1, 2] = old
    with af.inject(layer, BitFlip("weight", (1, 2), bits=(14,))) as injection:
        assert layer.weight.data.view(torch.int16)[1, 2] == pattern
        (change,) = injection.changes
    assert (change.old_value, change.new, math.isfinite(change.new_value)) == (old, pattern, old == 0.5)
    for part in ("weight[1, 2]", "14 (exponent)", f"0x{pattern:04X}", f" {old:g}", shown):
        assert part in repr(injection)
    assert "exponent" in injection._repr_html_()


@settings(derandomize=True)
@given(
    st.text(),
    st.lists(st.integers(0, 10**6), max_size=4),
    st.sets(st.integers(0, 15), min_size=1),
    st.sampled_from([None, *FORMATS]),
)
def test_a_repr_can_be_pasted_back(parameter, index, bits, form):
    fault = BitFlip(parameter, index, bits=bits, format=form)
    assert {eval(repr(fault))} == {fault}
    assert parse_faults(repr((fault, fault))) == (fault, fault)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"bits": (3, 3)}, ValueError, "repeats a bit"),
        ({"bits": ()}, ValueError, "at least one"),
        ({"bits": 32}, ValueError, "highest valid value is 31"),
        ({"bits": 16, "format": "bfloat16"}, ValueError, "highest valid value is 15"),
        ({"bits": 1.0}, TypeError, "whole number"),
        ({"bits": "14"}, TypeError, "whole number"),
        ({"bits": 1, "index": (-1, 0)}, ValueError, "lowest valid value is 0"),
        ({"bits": 1, "format": "bfloat"}, ValueError, "Did you mean 'bfloat16'"),
        ({"bit": 1}, TypeError, "Did you mean 'bits'"),
    ],
)
def test_a_bad_fault_is_refused(keywords, error, message):
    with pytest.raises(error, match=message):
        BitFlip(**{"parameter": "weight", "index": (0, 0)} | keywords)


@pytest.mark.parametrize("text", ["", "14", "print(1)", "BitFlip(print(1), 0, 1)", "BitFlip(", "(" * 5000])
def test_text_that_is_no_fault_is_refused_and_not_run(text, capsys):
    with pytest.raises(ValueError, match="Write it as"):
        parse_faults(text)
    assert not capsys.readouterr().out
