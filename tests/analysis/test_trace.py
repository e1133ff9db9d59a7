from dataclasses import replace

import numpy as np
import pytest
import torch

import agentfault as af
from agentfault.degeneracy import degeneracy
from agentfault.records import Effect
from tests.builders import CHANGE, DONE, NUMERICS, PAY, READ, SETTINGS, clean_run, faulty_run, run, say
from tests.tiny import tiny_model

TASK = af.make_task("Say hello.", check=lambda answer: "hello" in answer)
FAULT = af.BitFlip("model.layers.2.shared_mlp.output_linear.weight", (3, 5), bits=(11, 14))


def test_a_trace_follows_the_whole_chain():
    found = af.trace(clean_run(), faulty_run("wrong_action"))
    split = found.first_divergence
    assert (found.outcome, found.harmful, found.changes, found.layers) == ("wrong_action", True, (CHANGE,), None)
    assert (split.turn, split.token, split.clean, split.faulty) == (1, PAY.pieces.index(" 50"), " 50", " 500")
    assert (split.clean_top[0], split.faulty_top[0], len(split.faulty_top)) == ((" 50", 0.9), (" 500", 0.9), 5)
    assert (found.first_call.index, found.first_call.faulty.arguments["amount"]) == (1, 500)
    assert [(d.before, d.clean["amount"], d.faulty["amount"]) for d in found.environment] == [(None, 50, 500)]
    assert found.scores == {"utility": (1, 0)}
    assert found.cost["input_tokens"] == (300, 300)
    with pytest.raises(ValueError, match="model=model"):
        found.figure()


def test_equal_runs_differ_nowhere_whichever_engine_made_them():
    found = af.trace(clean_run(), clean_run(settings=SETTINGS | {"engine": "plain"}))
    assert (found.outcome, found.first_divergence, found.first_call, found.environment) == ("masked", None, None, ())


def test_a_run_that_ends_sooner_diverges_where_it_ends():
    found = af.trace(clean_run(), run(READ))
    split = found.first_divergence
    assert (split.turn, split.token, split.faulty, found.first_call.faulty) == (1, 0, None, None)


def test_a_value_that_one_run_left_alone_is_shown_as_it_was():
    (difference,) = af.trace(run(DONE), run(DONE, effects=(Effect("door", "shut", "open"),))).environment
    assert (difference.clean, difference.faulty) == ("shut", "open")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"task": "bank/other"}, "task is 'bank/pay' in the clean run and 'bank/other'"),
        ({"settings": SETTINGS | {"run_seed": 1}}, "run_seed is 0 in the clean run and 1"),
        ({"settings": SETTINGS | {"max_tokens": 9}}, "max_tokens is 512"),
        ({"settings": SETTINGS | {"reply_prefix": "{"}}, "reply_prefix is None"),
        ({"numerics": NUMERICS | {"probe": "1"}}, r"numerics\['probe'\] is '0'"),
        ({"turns": (say("Hi", prompt_hash="other"),)}, "prompts differ"),
    ],
)
def test_runs_that_are_not_twins_are_refused(fields, named):
    with pytest.raises(ValueError, match=named):
        af.trace(run(say("Hi", prompt_hash="own")), replace(faulty_run("masked"), **fields))


def test_wrong_arguments_are_named():
    clean, faulty = clean_run(), faulty_run("storm")
    with pytest.raises(ValueError, match="Swap them"):
        af.trace(faulty, clean)
    with pytest.raises(ValueError, match="outside inject"):
        af.trace(faulty, faulty)
    with pytest.raises(TypeError, match="faulty must be a Run"):
        af.trace(clean, "run")
    with pytest.raises(TypeError, match="load_model"):
        af.trace(clean, faulty, model="granite")
    with pytest.raises(TypeError, match="Did you mean 'model'"):
        af.trace(clean, faulty, modle=None)


@pytest.fixture(scope="module")
def live():
    model = tiny_model(dtype="bfloat16")
    clean = af.run_agent(model, TASK, max_tokens=12)
    with af.inject(model, FAULT):
        return model, clean, af.run_agent(model, TASK, max_tokens=12)


def test_layers_differ_from_the_faulted_layer_up(live):
    model, clean, faulty = live
    found = af.trace(clean, faulty, model=model)
    (turn,) = clean.turns
    assert found.layers.shape == (4, len(turn.prompt_ids) + len(turn.token_ids)) == (4, len(found.tokens))
    assert (found.layers.loc[:1] == 0).all(axis=None)
    assert (found.layers.loc[2:] != 0).all(axis=None)
    assert {"reply starts", "first differing token"} == {label.text for label in found.figure().layout.annotations}


def test_clean_against_clean_has_no_distance_even_inside_inject(live):
    model, clean, faulty = live
    outside = af.trace(clean, faulty, model=model).layers
    with af.inject(model, af.BitFlip("model.layers.0.self_attn.v_proj.weight", (0, 0), bits=(14,))):
        assert not af.trace(clean, clean, model=model).layers.to_numpy().any()
        np.testing.assert_array_equal(af.trace(clean, faulty, model=model).layers, outside)


def test_a_model_on_other_numerics_is_refused(live):
    _, clean, faulty = live
    edited = tiny_model(dtype="bfloat16")
    with torch.no_grad():
        edited.module.model.norm.weight[0] += 1
    with pytest.raises(ValueError, match=r"other numerics.*weights is"):
        af.trace(clean, faulty, model=edited)


def test_a_model_whose_logits_are_flat_is_recorded_as_guessing():
    model = tiny_model()
    with torch.no_grad():
        model.module.model.norm.weight.zero_()[0] = 2**-6
    flat = af.run_agent(model, TASK, max_tokens=4)
    assert flat.turns[0].guesses == len(flat.turns[0].token_ids) == 4
    assert degeneracy(flat)
