"""Whatever changes a model's numbers reaches its runs, and shows in their numerics."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import agentfault as af
from tests.engine.stock import generate
from tests.tiny import tiny_model, tiny_module, tiny_tokenizer

TASK = af.make_task("Say something.", check=lambda answer: True)


def run(model):
    return af.run_agent(model, TASK, max_tokens=8)


class Louder:
    def __init__(self):
        self.calls = 0

    def hook(self, module, inputs, output):
        self.calls += 1
        return output * -50


EDITS = {
    "hook on a linear layer": lambda layer: layer.mlp.down_proj.register_forward_hook(Louder().hook),
    "hook before a block": lambda layer: layer.register_forward_pre_hook(lambda _, inputs: (-inputs[0],)),
    "another activation": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
    "another scale": lambda layer: setattr(layer.self_attn, "scaling", 5.0),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_after_loading_reaches_the_run(edit):
    model = tiny_model("llama", "float32")
    before = run(model)
    edit(model.module.model.layers[0])
    after = run(model)
    (turn,) = after.turns
    assert before.turns[0].token_ids != turn.token_ids == generate(model.module, turn.prompt_ids, 8)[0]
    assert before.numerics != after.numerics


def test_a_hook_keeps_its_own_state_and_leaves_nothing_behind():
    model, louder = tiny_model("llama", "float32"), Louder()
    before = run(model)
    with model.module.model.layers[0].mlp.register_forward_hook(louder.hook):
        assert run(model).numerics["hooks"] == "hook on model.layers.0.mlp"
    assert louder.calls >= 8
    model.module(torch.tensor([[1]]), output_hidden_states=True)
    assert run(model) == before


def test_a_replaced_forward_method_is_refused():
    model = tiny_model("llama")
    mlp = model.module.model.layers[1].mlp
    mlp.forward = lambda hidden: hidden
    with pytest.raises(ValueError, match=r"forward method of model\.layers\.1\.mlp was replaced"):
        run(model)


def test_the_precision_of_products_is_part_of_the_numerics():
    model = tiny_model("llama", "float32")
    before = model.numerics()
    torch.set_float32_matmul_precision("medium")
    try:
        assert model.numerics()["precision"] != before.get("precision")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert model.numerics() == before


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_the_checksum_covers_offloaded_weights_wherever_they_are(family, tmp_path):
    def load(name, offloaded):
        places = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
        places += [f"model.layers.{layer}" for layer in range(4)]
        device_map = {place: "disk" if place in offloaded else "cpu" for place in places}
        module = AutoModelForCausalLM.from_pretrained(tmp_path / name, device_map=device_map, offload_folder=tmp_path)
        return af.load_model(module, tokenizer=tiny_tokenizer())

    module = tiny_module(family)
    module.save_pretrained(tmp_path / "one")
    module.model.layers[2].self_attn.v_proj.weight.data[1, 2] += 1
    module.save_pretrained(tmp_path / "other")
    spread = load("one", ["model.layers.2"])
    alike = [spread, load("one", []), load("one", ["model.layers.1", "model.embed_tokens", "lm_head"])]
    assert len({model.numerics()["weights"] for model in alike}) == 1
    assert len({model.numerics().get("device_map") for model in alike}) == 3
    assert load("other", ["model.layers.2"]).numerics()["weights"] != spread.numerics()["weights"]

    engine = spread.engine
    run(spread)
    theirs, ours = (
        m.model.layers[2].self_attn.v_proj._hf_hook for m in (spread.module, engine.setup.runner.weights.module)
    )
    assert ours.weights_map is theirs.weights_map and spread.engine is engine
    with pytest.raises(ValueError, match=r"layers\.2\.\S+ is offloaded.*layers="):
        af.sample_faults(spread, 1)
    assert af.sample_faults(spread, 1, layers=[0, 1, 3])
