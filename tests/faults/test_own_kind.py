"""A kind of fault that is defined outside the package, with public names alone."""

from dataclasses import dataclass

import pytest
import torch

import agentfault as af
from tests.faults.support import bits_of, changed
from tests.tiny import tiny_model

TASK = af.make_task("Say something about bits and bytes.", check=lambda answer: True)
WEIGHT, INDEX, EXPONENT = "model.layers.1.shared_mlp.output_linear.weight", (12, 7), range(7, 15)


class Cleared(af.WeightFault):
    def applied(self, pattern):
        return pattern & ~self.mask


@dataclass(frozen=True)
class Doubled(af.WeightFault):
    times: int = 1

    def applied(self, pattern):
        return pattern + (self.times << 7)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def run(model, *faults, **settings):
    with af.inject(model, faults):
        return af.run_agent(model, TASK, max_tokens=6, **settings)


def test_it_is_injected_run_and_traced_like_the_same_edit_by_hand(model):
    fault, by_hand = Doubled(WEIGHT, INDEX, EXPONENT, times=12), tiny_model()
    by_hand.module.get_parameter(WEIGHT).data[INDEX] *= 2**12
    before = bits_of(model.module)
    with af.inject(model, fault) as injection:
        assert torch.equal(model.module.get_parameter(WEIGHT), by_hand.module.get_parameter(WEIGHT))
        assert injection.changes[0].new_value == injection.changes[0].old_value * 2**12
    assert not changed(model.module, before)

    clean, faulty = run(model), run(model, fault)
    assert faulty.turns[0].token_ids == run(by_hand).turns[0].token_ids != clean.turns[0].token_ids
    assert faulty.fired == (Doubled(WEIGHT, INDEX, EXPONENT, times=12, format="bfloat16"),)
    found = af.trace(clean, faulty, model=model)
    assert "times=12" in repr(found) and "times=12" in found._repr_html_()
    distances = model.layer_distances(clean.turns[0].prompt_ids, [fault])
    assert not distances[0].any() and distances[1].all()


def test_its_class_and_its_own_fields_key_the_engines_caches(model):
    faults = [Doubled(WEIGHT, INDEX, EXPONENT, times=times) for times in (12, 0)]
    faults += [kind(WEIGHT, INDEX, EXPONENT) for kind in (af.BitFlip, Cleared)]
    faults += [Doubled(WEIGHT, INDEX, EXPONENT, times=12, start=(0, 2))]
    runs = [run(model, fault) for fault in faults]
    assert [one.turns[0].top for one in runs] == [run(model, fault, engine="plain").turns[0].top for fault in faults]
    assert [bool(one.fired) for one in runs] == [True, False, True, True, True]


def test_a_campaign_refuses_it_before_any_run(model, tmp_path):
    with pytest.raises(TypeError, match="cannot store a Cleared"):
        af.run_campaign(model, TASK, faults=[Cleared(WEIGHT, INDEX, 3)], out=tmp_path / "study")
    assert not list(tmp_path.rglob("*.jsonl"))


class Hidden(Cleared):
    def __init__(self, *arguments, times=1, **keywords):
        super().__init__(*arguments, **keywords)
        self.times = times


class Forgetful(af.WeightFault):
    def applied(self, pattern):
        pattern ^= self.mask


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: af.WeightFault(WEIGHT, INDEX, 3), "abstract method '?applied"),
        (lambda: Doubled(WEIGHT, INDEX, 3), "only in the fault's bits"),
        (lambda: Forgetful(WEIGHT, INDEX, 3), "into None"),
        (lambda: Hidden(WEIGHT, INDEX, 3), "keeps 'times' outside its fields"),
        (lambda: Doubled(WEIGHT, INDEX, (3, 3)), "repeats a bit"),
        (lambda: Cleared(WEIGHT, (64, 0), 3), "nearest valid is"),
        (lambda: Cleared(WEIGHT, INDEX, 3, begin=1), r"Cleared\(\) has no keyword 'begin'"),
    ],
)
def test_a_mistake_in_it_is_named_and_leaves_the_weights_clean(model, make, message):
    before = bits_of(model.module)
    with pytest.raises((TypeError, ValueError), match=message), af.inject(model, af.BitFlip(WEIGHT, (0, 0), 3), make()):
        pass
    assert not changed(model.module, before) and run(model).faults == ()
