"""A request gets exactly its own faults, and stock transformers' tokens, on every architecture."""

import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch
from scipy import stats

import agentfault as af
from agentfault.engine.requests import ContextError, Request
from agentfault.engine.sampling import choose
from tests.engine.support import edited_by_hand, prompt_of, stock_tokens, write
from tests.tiny import FAMILIES, tiny_model, tiny_module, tiny_tokenizer

PROMPT = prompt_of(70)


def strong_fault(model, name):
    """Makes the largest weight below 2 about 250 times larger, and keeps every number finite."""
    weights = model.module.get_parameter(name).detach()
    index = np.unravel_index(int((weights.abs() * (weights.abs() < 2)).argmax()), weights.shape)
    exponent = int(weights.view(torch.int32)[index]) >> 23 & 255
    return af.BitFlip(name, index, [23 + bit for bit in range(8) if (exponent ^ exponent + 8) >> bit & 1])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_tokens_equal_stock_transformers_with_the_weight_edited_by_hand(family):
    model = tiny_model(family, "float32")
    assert bool(model.shortcuts) == (family != "mamba")
    clean = write(model, PROMPT, max_tokens=6).token_ids
    assert clean == stock_tokens(model.module, PROMPT, 6)
    names = [name for name, _ in model.module.named_parameters() if af.BitFlip(name, 0, 0).layer in (None, 2)]
    changed = 0
    for fault in (strong_fault(model, name) for name in names):
        faulty = write(model, PROMPT, [fault], max_tokens=6).token_ids
        assert faulty == stock_tokens(edited_by_hand(model.module, fault), PROMPT, 6), fault
        changed += faulty != clean
    assert changed >= 3
    assert write(model, PROMPT, max_tokens=6).token_ids == clean


@pytest.mark.parametrize("family", ["granite", "qwen3_5", "mamba"])
def test_going_back_in_a_cache_gives_the_logits_of_an_uncached_pass(family, logits_seen):
    used, fresh = tiny_model(family), tiny_model(family)
    write(used, PROMPT[:12], max_tokens=1)
    seen = []
    for model in (used, fresh):
        logits_seen.clear()
        write(model, PROMPT[:8] + PROMPT[20:25])
        seen.append(dict(logits_seen))
    assert seen[0] == seen[1]


@pytest.mark.parametrize("family", ["granite", "mamba"])
@pytest.mark.parametrize(
    ("onednn", "modules"), [(True, "embed_tokens"), (True, "input_layernorm"), (True, "v_proj"), (False, "v_proj")]
)
def test_what_the_module_shows_does_not_reach_a_request(family, onednn, modules, logits_seen, monkeypatch):
    if not onednn:
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    model = tiny_model(family, "float32")
    own, shown = af.sample_faults(model, 2, modules=modules, include_bits=30)

    def logits(faults):
        logits_seen.clear()
        write(model, tuple(range(256)), faults, max_tokens=1, engine="plain")
        return list(logits_seen.values())

    expected, numerics = [logits([]), logits([own])], model.numerics()
    with af.inject(model, shown):
        assert [logits([]), logits([own])] == expected
        assert model.numerics() == numerics
        assert logits([shown]) != expected[0]
    assert logits([]) == expected[0]


def test_a_weight_edited_by_hand_is_noticed():
    model = tiny_model("llama", "float32")
    before, clean = model.numerics(), write(model, PROMPT).token_ids
    model.module.model.layers[0].mlp.down_proj.weight.data[3, 4] = 1e6
    assert model.numerics()["weights"] != before["weights"]
    assert clean != write(model, PROMPT).token_ids == stock_tokens(model.module, PROMPT, 12)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_nan_logits_are_recorded_and_the_next_run_is_as_before(temperature):
    module = tiny_module()
    module.model.norm.weight.data[0] = 1.5
    model = af.load_model(module, tokenizer=tiny_tokenizer())
    before = write(model, PROMPT, temperature=temperature)
    wrecked = write(model, PROMPT, [af.BitFlip("model.norm.weight", 0, 14)], temperature=temperature)
    assert (before.nonfinite_at, wrecked.nonfinite_at) == (None, 0)
    assert write(model, PROMPT, temperature=temperature) == before


def test_sampling_follows_the_softmax_and_depends_only_on_turn_and_position():
    logits, request = torch.tensor([0.0, 1.0, -1.0, 0.5]), Request((1,), temperature=0.7, noise=(0, "task", "agent", 0))
    tokens = [choose(logits, request, position) for position in range(3000)]
    assert stats.chisquare(np.bincount(tokens), (logits.double() / 0.7).softmax(0).numpy() * 3000).pvalue > 0.001
    twin, other = Request((2, 3), temperature=0.7, noise=request.noise), Request((1,), temperature=0.7, noise=(1,))
    assert (
        [choose(logits, twin, at) for at in range(50)] == tokens[:50] != [choose(logits, other, at) for at in range(50)]
    )


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5", "mamba"])
@pytest.mark.parametrize("cached", [False, True])
def test_layer_distances_match_stock_hidden_states(family, cached):
    model = tiny_model(family, "float32")
    (fault,) = af.sample_faults(
        model, 1, layers=2, modules="shared_mlp" if family == "mamba" else "mlp", bits=[31], n_bits=1, seed=3
    )
    if cached:
        write(model, PROMPT[:50])
    distances = model.layer_distances(PROMPT, [fault])
    modules = model.module, edited_by_hand(model.module, af.BitFlip(fault.parameter, fault.index, 31))
    with torch.no_grad():
        clean, faulty = (m(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[3][0] for m in modules)
    assert distances.shape == (4, 70) and not distances[:2].any() and distances[2:].max(axis=1).all()
    np.testing.assert_allclose(distances[2], (faulty - clean).norm(dim=-1) / clean.norm(dim=-1), rtol=0.01, atol=1e-5)
    assert not model.layer_distances(PROMPT, []).any()


def test_the_context_limits_prompt_and_reply():
    model = af.load_model(tiny_module("gpt2", max_position_embeddings=64), tokenizer=tiny_tokenizer())
    reply = write(model, PROMPT[:60])
    assert (len(reply.token_ids), reply.stop_reason) == (4, "context")
    with pytest.raises(ContextError, match="at most 63"):
        write(model, PROMPT[:64])


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_a_cancelled_or_failing_request_spares_the_others(family):
    model, started, cancelled, heard = tiny_model(family), threading.Event(), threading.Event(), []
    expected = write(model, PROMPT)

    def listen(tokens):
        heard.append(tokens)
        started.set()
        cancelled.wait()

    endless = model.engine.submit(Request(prompt_of(9, 5), max_tokens=10_000, on_tokens=listen))
    started.wait()
    endless.cancel()
    cancelled.set()
    failing = model.engine.submit(Request(PROMPT, on_tokens=lambda _: 1 / 0))
    assert write(model, PROMPT) == expected
    assert isinstance(failing.exception(), ZeroDivisionError) and len(heard) == 1
    with pytest.raises(CancelledError):
        endless.result()
