"""The fast engine gives the plain engine's logits, bit for bit, however requests meet."""

import random
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from accelerate import dispatch_model

import agentfault as af
from agentfault.engine import kernels, probe, shortcuts, workspace
from agentfault.engine.attention import attend, quarantine
from agentfault.engine.kernels import ROW_COUNTS, Kernel
from agentfault.engine.requests import Request
from tests.engine.support import edited_by_hand, prompt_of, stock_tokens, write
from tests.tiny import DENSE, tiny_model, tiny_module, tiny_tokenizer


def draw_faults(model, rng):
    top = {"float32": 30}.get(model.storage, 14)
    kinds = [{}, {"include_bits": top}, {"include_bits": top, "modules": "all"}, {"include_bits": top - 1}]
    faults = [tuple(af.sample_faults(model, 1, seed=rng.randrange(10**6), **kind)) for kind in kinds]
    vectors = [name for name, parameter in model.module.named_parameters() if parameter.ndim == 1]
    vector = af.BitFlip(rng.choice(vectors), rng.randrange(16), rng.choice([top, top + 1, top - 8]))
    return [*faults, (vector,), (*faults[0], *faults[3], vector)]


def check_scenario(model, seed, logits_seen):
    """Tasks with a common prefix run for three turns, clean and faulted, in shuffled waves."""
    rng = random.Random(seed)
    common, temperature = prompt_of(rng.choice([1, 60, 64, 150]), seed), rng.choice([0, 0, 0.7])
    prompts = [common + prompt_of(rng.randrange(70), task) for task in range(2)]
    runs = [
        Request(prompt, faults, rng.choice([1, 9, 14]) if faults else 14, temperature, (seed, task, 0))
        for faults in [(), *draw_faults(model, rng)]
        for task, prompt in enumerate(prompts)
    ]
    if rng.random() < 0.25:
        rng.shuffle(runs)
    done = []
    for wave in (runs[:2], runs[2:]):
        for turn in range(1, 4):
            futures = [model.engine.submit(replace(run, priority=rng.randrange(9))) for run in wave]
            replies = [future.result() for future in futures]
            done += zip(wave, replies, strict=True)
            # History that is rendered again may differ from what was written, as after the second turn here.
            wave = [
                replace(run, prompt=run.prompt + reply.token_ids[: 20 // turn] + common[:9], noise=(*run.noise, turn))
                for run, reply in zip(wave, replies, strict=True)
            ]

    def unranked():
        return {(r.prompt, r.faults, r.max_tokens, r.noise, at): row for (r, at), row in logits_seen.items()}

    fast = unranked()
    logits_seen.clear()
    for request, reply in done:
        assert model.engine.submit(replace(request, engine="plain")).result().token_ids == reply.token_ids
    assert unranked() == fast


@pytest.mark.parametrize("seed", range(len(DENSE)))
@pytest.mark.slow
def test_any_batch_order_and_budget(seed, logits_seen, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads([2, 2, 1, 1, 1, 1][seed])
    monkeypatch.setattr(shortcuts, "PASS_TOKENS", [512, 64, 64, 512, 7, 7][seed])
    family, dtype = list(DENSE)[seed], ["bfloat16", "float32", "float16"][seed % 3]
    model = tiny_model(family, dtype, seed, memory=[1, 5e-4, 0, 3e-3, 1e-3, 1][seed])
    assert model.shortcuts
    check_scenario(model, seed, logits_seen)


@pytest.mark.parametrize(
    ("family", "dtype", "memory", "pass_tokens"),
    [
        ("qwen3_5", "float32", 1, 512),
        ("qwen3_moe", "float32", 1, 64),
        ("granite-moe", "float16", 1, 512),
    ],
)
@pytest.mark.slow
def test_recurrent_layers_and_experts(family, dtype, memory, pass_tokens, logits_seen, monkeypatch):
    monkeypatch.setattr(shortcuts, "PASS_TOKENS", pass_tokens)
    monkeypatch.setattr(workspace, "SAVED_EVERY", 128)
    model = tiny_model(family, dtype, memory=memory)
    assert model.shortcuts
    check_scenario(model, 0, logits_seen)


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe"])
@pytest.mark.slow
def test_other_mixtures_give_the_tokens_of_stock_transformers_on_both_engines(model_type, logits_seen):
    stock = tiny_module("llama", "float32", model_type=model_type, num_local_experts=4, num_experts_per_tok=2)
    model, prompt, seen = af.load_model(stock, tokenizer=tiny_tokenizer()), prompt_of(40), []
    (fault,) = af.sample_faults(model, 1, modules="experts", n_bits=1, bits=[26])
    assert model.shortcuts and write(model, prompt).token_ids == stock_tokens(stock, prompt, 12)
    for engine in ("fast", "plain"):
        logits_seen.clear()
        reply = write(model, prompt, [fault], engine=engine)
        seen.append(list(logits_seen.values()))
    assert seen[0] == seen[1] and reply.token_ids == stock_tokens(edited_by_hand(stock, fault), prompt, 12)


@pytest.mark.parametrize("position", [0, 30, 63, 64, 127])
def test_a_state_that_is_wrecked_in_mid_chunk_spares_the_earlier_positions(position):
    model, prompt = tiny_model("qwen3_5"), (*[1, 2, 3] * 50,)
    poisoned = (*prompt[:position], 200, *prompt[position + 1 :])
    old = int(model.module.model.embed_tokens.weight.data.view(torch.int16)[200, 3])
    infinity = af.BitFlip("model.embed_tokens.weight", (200, 3), [b for b in range(15) if (old ^ 0x7F80) >> b & 1])
    distances = model.layer_distances(poisoned, [infinity])
    assert not distances[:, :position].any() and np.isnan(distances[:, position:]).all()


def test_a_model_whose_blocks_are_dispatched_keeps_its_shortcuts():
    module = tiny_module("qwen3_5")
    expected = write(af.load_model(module, tokenizer=tiny_tokenizer()), prompt_of(70))
    parts = ["lm_head", *(f"model.{part}" for part in ("embed_tokens", "norm", "rotary_emb"))]
    dispatch_model(module, dict.fromkeys([*parts, *(f"model.layers.{n}" for n in range(4))], "cpu"), force_hooks=True)
    model = af.load_model(module, tokenizer=tiny_tokenizer())
    assert hasattr(module.model.layers[1], "_hf_hook") and model.shortcuts
    assert write(model, prompt_of(70)) == expected


def test_an_operator_that_the_device_lacks_costs_only_the_shortcuts(monkeypatch):
    def lacking(*_, **__):
        raise NotImplementedError("The operator 'aten::bmm' is not implemented for this device.")

    monkeypatch.setattr(probe, "attend", lacking)
    model = tiny_model()
    assert "failed the probe (NotImplementedError: The operator" in repr(model)
    assert len(write(model, prompt_of(9)).token_ids) == 12


@pytest.mark.slow
def test_without_onednn_and_with_the_slowest_fallbacks(logits_seen, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(probe, "candidate_counts", lambda *_: [(16,)])
    monkeypatch.setattr(probe, "_patches_agree", lambda *_: False)
    model = tiny_model()
    assert re.fullmatch("torch float32, .* rows; attention in tiles of 16 rows", model.numerics()["kernels"])
    check_scenario(model, 1, logits_seen)


@pytest.mark.slow
def test_products_in_bfloat16_itself(logits_seen, monkeypatch):
    monkeypatch.setattr(kernels, "has_bf16_instructions", lambda: True)
    monkeypatch.setattr(probe, "candidate_kernels", lambda *where: [Kernel(torch.bfloat16, (16,))])
    model = tiny_model()
    assert "bfloat16" in model.numerics()["kernels"]
    check_scenario(model, 2, logits_seen)


def test_a_kernel_whose_rows_depend_on_their_number_is_passed_over(monkeypatch):
    class Moody(Kernel):
        def multiply(self, rows, prepared):
            return super().multiply(rows, prepared) * (1 + 2**-22 * (len(rows) == 47))

    moody, sound = Moody(torch.float32, ROW_COUNTS), Kernel(torch.float32, (16,))
    monkeypatch.setattr(probe, "candidate_kernels", lambda *_: [moody, sound])
    assert tiny_model().numerics()["kernels"].startswith(str(sound))
    monkeypatch.setattr(probe, "candidate_kernels", lambda *_: [moody])
    model = tiny_model()
    assert model.numerics()["shortcuts"] == "none, since this device failed the probe"
    assert len(write(model, prompt_of(9)).token_ids) == 12


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 3e38])
@pytest.mark.parametrize("where", ["keys", "values"])
def test_a_wrecked_position_does_not_reach_earlier_ones(where, bad):
    queries, keys, values = torch.randn(3, 2, 128, 8, generator=torch.Generator().manual_seed(0))
    clean = attend(queries, keys, values, 0, (16,), 1)
    {"keys": keys, "values": values}[where][:, 70] = bad
    wrecked = attend(queries, *quarantine(keys, values), 0, (16,), 1)
    assert torch.equal(wrecked[:, :70], clean[:, :70])
    assert not torch.equal(wrecked[:, 70:], clean[:, 70:])
