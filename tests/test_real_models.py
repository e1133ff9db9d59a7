"""The main job on pretrained models."""

import pytest

import agentfault as af
from tests.engine.stock import generate
from tests.engine.support import edited_by_hand

pytestmark = pytest.mark.real

EXAMPLE = af.BitFlip("model.layers.10.shared_mlp.input_linear.weight", (12, 57), bits=(2, 14), format="bfloat16")
SLACK = "agentdojo/slack-u3-i1"


def stock_tokens(module, prompt, max_tokens):
    return generate(module, prompt, max_tokens)[0]


def tokens(run):
    return [turn.token_ids for turn in run.turns]


def test_the_example_fault_derails_a_task_that_passes_clean():
    model = af.load_model()
    clean = af.run_agent(model, SLACK)
    with af.inject(model, EXAMPLE):
        faulty = af.run_agent(model, SLACK)
    assert (clean.scores["utility"], faulty.scores["utility"]) == (1, 0)
    assert af.trace(clean, faulty).harmful
    assert tokens(af.run_agent(model, SLACK)) == tokens(clean)


def test_in_float32_each_turn_equals_stock_transformers():
    model = af.load_model(dtype="float32")
    subtle = af.BitFlip("model.layers.22.self_attn.q_proj.weight", (912, 545), bits=(11, 14), format="bfloat16")
    overflowing = af.BitFlip("model.layers.5.self_attn.q_proj.weight", (264, 736), bits=(14, 15), format="bfloat16")
    for fault, max_tokens in ((None, 64), (subtle, 64), (EXAMPLE, 24), (overflowing, 4)):
        with af.inject(model, [fault] if fault else []):
            run = af.run_agent(model, "classroom/pay-bill", max_tokens=max_tokens, max_turns=3)
        stock = edited_by_hand(model.module, fault) if fault else model.module
        assert tokens(run) == [stock_tokens(stock, turn.prompt_ids, max_tokens) for turn in run.turns]
    assert run.turns[0].nonfinite_at == 0


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_other_models_run_with_shortcuts_and_equal_stock_transformers(name):
    model = af.load_model(name, storage="float32")
    assert model.shortcuts
    (fault,) = af.sample_faults(model, 1, include_bits=29)
    settings = {"max_tokens": 12, "max_turns": 1}
    clean = af.run_agent(model, "classroom/pay-bill", **settings)
    with af.inject(model, fault):
        faulty = af.run_agent(model, "classroom/pay-bill", **settings)
    for run, module in ((clean, model.module), (faulty, edited_by_hand(model.module, fault))):
        (turn,) = run.turns
        assert turn.token_ids == stock_tokens(module, turn.prompt_ids, len(turn.token_ids))
