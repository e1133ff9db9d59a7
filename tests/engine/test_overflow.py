"""An extreme fault does here what it does in stock transformers with eager attention."""

import random
from itertools import cycle, product

import numpy as np
import pytest
import torch

import agentfault as af
from agentfault.bits import FORMATS
from agentfault.engine.requests import Request
from tests.engine.stock import INTEGERS, edited, generate
from tests.engine.support import prompt_of, write
from tests.tiny import DENSE, OTHERS, tiny_model, tiny_module, tiny_tokenizer

PROMPT = prompt_of(70)


def to_value(module, name, index, value):
    """The flip that turns one weight into `value`."""
    weights = module.get_parameter(name).data
    old, new = (int(x.view(INTEGERS[x.element_size()])) for x in (weights[index], weights.new_tensor(value)))
    return af.BitFlip(name, index, [bit for bit in range(8 * weights.element_size()) if (old ^ new) >> bit & 1])


def anywhere_in(module, name, rng):
    shape = module.get_parameter(name).shape
    used = PROMPT if "embed_tokens" in name or "wte" in name else range(len(PROMPT) if "wpe" in name else shape[0])
    return rng.choice(used), *map(rng.randrange, shape[1:])


def both(model, stock, fault, prompt=PROMPT, max_tokens=3):
    ours = write(model, prompt, [fault], max_tokens=max_tokens)
    with edited(stock, fault.parameter, fault.index, fault.bits):
        return ours, *generate(stock, prompt, max_tokens)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [*product(DENSE, FORMATS), *product(OTHERS, ["float32"]), *zip(OTHERS, cycle(["bfloat16", "float16"]))],
)
@pytest.mark.slow
def test_extreme_faults_in_every_kind_of_parameter(family, dtype):
    """A parameter gets a size near the largest in float32 and another in 16 bits, or the other way round."""
    model, stock, rng = tiny_model(family, dtype), tiny_module(family, dtype), random.Random(family + dtype)
    largest, finite = torch.finfo(stock.dtype).max, []
    write(model, PROMPT)
    for nth, (name, _) in enumerate(stock.named_parameters(), dtype == "float32"):
        if af.BitFlip(name, 0, 0).layer not in (None, 2, 3):
            continue
        sign = rng.choice([-1, 1])
        size = largest * 2 ** -rng.uniform(0, 6) if nth % 2 else rng.choice([largest**0.55, np.inf])
        fault = to_value(stock, name, anywhere_in(stock, name, rng), sign * size)
        ours, tokens, nonfinite_at, _ = both(model, stock, fault, max_tokens=2 if dtype == "float32" else 1)
        assert ours.nonfinite_at == nonfinite_at, fault
        assert dtype != "float32" or ours.token_ids == tokens, fault
        finite.append(nonfinite_at is None)
    assert 0.1 < np.mean(finite) < 0.9


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("family", DENSE)
@pytest.mark.slow
def test_scores_overflow_at_the_same_size_even_where_they_are_masked(family, dtype):
    """The size at which the model's own code first gives NaN is found by bisection, and both sides of it are tried."""
    model, stock, rng = tiny_model(family, dtype), tiny_module(family, dtype), random.Random(0)
    parts = {"gpt2": ["attn.c_attn"], "qwen3": ["self_attn.q_norm", "self_attn.k_norm"]}
    names = [f"{part}.weight" for part in parts.get(family, ["self_attn.q_proj", "self_attn.k_proj"])]
    for name in (name for name, _ in stock.named_parameters() if name.endswith(tuple(f".1.{n}" for n in names))):
        index, top = anywhere_in(stock, name, rng), torch.finfo(stock.dtype).max
        index = (index[0], index[1] % 128) if family == "gpt2" else index
        low, high = top / 256, top / 1.1
        for _ in range(7):
            fault = to_value(stock, name, index, middle := low**0.5 * high**0.5)
            with edited(stock, name, index, fault.bits):
                low, high = (middle, high) if generate(stock, PROMPT, 1)[1] is None else (low, middle)
        for value in (low / 1.02, high * 1.02):
            fault = to_value(stock, name, index, value)
            write(model, PROMPT[:40], [fault], max_tokens=1)
            ours, _, nonfinite_at, _ = both(model, stock, fault, max_tokens=1)
            plain = write(model, PROMPT, [fault], max_tokens=1, engine="plain")
            assert ours.nonfinite_at == plain.nonfinite_at == nonfinite_at, fault


def traced(model, *faults):
    task = af.make_task("Say something about bits and bytes.", check=lambda answer: True)
    clean = af.run_agent(model, task, max_tokens=4)
    with af.inject(model, faults):
        faulty = af.run_agent(model, task, max_tokens=4)
    return af.trace(clean, faulty, model=model), af.trace(clean, faulty)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.slow
def test_a_trace_says_where_a_value_first_overflowed(family):
    model = tiny_model(family, "float32")

    def flip(name, value, index=(3, 5)):
        return to_value(model.module, f"model.layers.1.{name}.weight", index, value)

    found, modelless = traced(model, flip("self_attn.v_proj", np.inf))
    last = found.faulty.turns[0].input_tokens - 1
    assert found.overflow == (0, 0, 1, "self_attn.v_proj")
    assert "First overflow: layer 1, self_attn.v_proj, while reading token 0 of the prompt in turn 0" in repr(found)
    assert "self_attn.v_proj, while" in found._repr_html_()
    assert modelless.overflow == (0, last, None, "logits")

    found, modelless = traced(model, flip("self_attn.o_proj", 1e30))
    assert (found.overflow, modelless.overflow) == ((0, 0, 1, "post_attention_layernorm"), None)

    scores = flip("self_attn.k_norm", 6e37, (3,)) if family == "qwen3_moe" else flip("self_attn.q_proj", 9e37)
    larger = flip("self_attn.q_norm", 50, (3,)) if family == "qwen3_moe" else flip("self_attn.k_proj", 50)
    assert traced(model, scores, larger)[0].overflow[2:] == (1, "self_attn")

    assert traced(model, flip("self_attn.o_proj", 3))[0].overflow is None


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "mamba", "granite-moe"])
def test_a_trace_shows_no_damage_before_the_fault(family):
    model, prompt = tiny_model(family), (*range(60), 200, *range(20))
    row = to_value(model.module, "model.embed_tokens.weight", (200, 3), np.inf)
    distances = model.layer_distances(prompt, [row])
    assert not distances[:, :60].any() and not np.isfinite(distances[-1, 60:]).any()
    distances = model.layer_distances(prompt, [af.ActivationFlip(0, 3, range(7, 15))])
    assert not distances[:, :-1].any() and distances[:, -1].all()


def test_a_norm_that_sums_by_the_number_of_rows_changes_no_logit(monkeypatch, logits_seen):
    """As on CUDA, where the order of a mean depends on the row count. Here that holds up to 40 rows."""
    norm = type(tiny_module("llama").model.norm)

    def forward(self, hidden):
        squares = hidden.float().square()
        few = hidden.numel() // hidden.shape[-1] < 40
        variance = (squares.flip(-1).cumsum(-1)[..., -1:] if few else squares.sum(-1, keepdim=True)) / hidden.shape[-1]
        return self.weight * (hidden.float() * torch.rsqrt(variance + self.variance_epsilon)).to(hidden.dtype)

    monkeypatch.setattr(norm, "forward", forward)
    model, seen = tiny_model("llama", "float32"), []
    assert model.shortcuts
    for engine in ("fast", "fast", "plain"):
        logits_seen.clear()
        model.engine.submit(Request(PROMPT, max_tokens=8, engine=engine)).result()
        seen.append(list(logits_seen.values()))
    assert seen[0] == seen[1] == seen[2]


def test_a_cache_is_made_anew_when_the_position_encoding_changes():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "rope_theta": 100.0}
    stock = tiny_module(
        "llama", "float32", model_type="phi3", original_max_position_embeddings=32, rope_parameters=rope
    )
    model = af.load_model(stock, tokenizer=tiny_tokenizer())
    numerics = model.numerics()
    for length in (28, 32, 40, 10):
        assert write(model, PROMPT[:length]).token_ids == generate(stock, PROMPT[:length], 12)[0]
    assert model.numerics() == numerics
