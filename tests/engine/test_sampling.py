"""Sampling settings, against stock `generate`."""

import numpy as np
import pytest
import torch
from scipy import stats

import agentfault as af
from agentfault.engine.requests import Request
from agentfault.engine.sampling import choose, overflows, penalised
from tests.engine.support import prompt_of, write
from tests.tiny import tiny_model, tiny_module, tiny_tokenizer

PROMPT = prompt_of(20)
IDS = torch.tensor([PROMPT])


@pytest.fixture(scope="module")
def model():
    return tiny_model(dtype="float32")


def generate(module, n, **options):
    return module.generate(IDS, max_new_tokens=n, output_scores=True, return_dict_in_generate=True, **options)


def stock_sample(module, logits, **options):
    """Stock sampling of one token, where the model's logits are these."""
    hook = module.register_forward_hook(lambda _, __, out: out.logits.copy_(logits) is None or None)
    try:
        return generate(module, 1, do_sample=True, **{"top_k": 0} | options).scores[0][0]
    finally:
        hook.remove()


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_a_repetition_penalty_gives_the_tokens_of_stock_generate(model, engine):
    replies = set()
    for penalty in 1.0, 1.5, 0.5:  # Each has the reply before it in the memo, and as a draft.
        stock = tuple(
            generate(model.module, 16, do_sample=False, repetition_penalty=penalty).sequences[0, 20:].tolist()
        )
        assert write(model, PROMPT, (), 16, repetition_penalty=penalty, engine=engine, reuse=True).token_ids == stock
        replies.add(stock)
    assert len(replies) == 3


def test_both_engines_sample_alike_whatever_was_asked_before(model):
    flip, replies = af.BitFlip("model.layers.1.self_attn.o_proj.weight", (1, 2), 22), set()
    for options in {}, {"top_k": 2}, {"top_p": 0.1}, {"top_k": 9, "top_p": 0.5, "repetition_penalty": 2.0}:
        for faults in (), (flip,):
            asked = {"temperature": 3.0, "noise": (0,), "reuse": True} | options
            fast = write(model, PROMPT, faults, **asked).token_ids
            assert fast == write(model, PROMPT, faults, engine="plain", **asked).token_ids
            replies.add(fast)
    assert len(replies) >= 4


@pytest.mark.parametrize(
    "options", [{"top_k": 4}, {"top_p": 0.6}, {"top_p": 0.0}, {"top_k": 6, "top_p": 0.8, "repetition_penalty": 3.0}]
)
def test_sampled_tokens_have_the_distribution_of_stock_generate(model, options):
    logits = torch.full((model.module.config.vocab_size,), -torch.inf)
    logits[[*PROMPT[:5], 1, 2, 3, 4, 5]] = torch.tensor([1.0, 0.9, 0.7, -0.2, 0.1, 0.8, 0.6, 0.5, 0.5, -0.4])
    expected = stock_sample(model.module, logits, temperature=0.7, **options).double().softmax(0).numpy()
    request = Request(PROMPT, temperature=0.7, noise=(0,), **options)
    scores = penalised(logits, request, list(PROMPT))
    counts = np.bincount([choose(scores, request, at) for at in range(600)], minlength=len(logits))
    kept = expected > 0
    assert (counts > 0).tolist() == kept.tolist()
    assert kept.sum() == 1 or stats.chisquare(counts[kept], expected[kept] * 600).pvalue > 0.001


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.5}, {"repetition_penalty": 0.4}])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3e38, 1e38, -3e38])
def test_where_stock_sampling_raises_no_token_is_rescued(model, options, value):
    logits = torch.zeros(model.module.config.vocab_size)
    logits[7], logits[PROMPT[0]] = 40, value
    request = Request(PROMPT, temperature=0.5, noise=(0,), **options)
    scores = penalised(logits, request, list(PROMPT))
    try:
        expected = int(stock_sample(model.module, logits, temperature=0.5, **options).argmax())
    except RuntimeError:
        expected = 0
    assert (choose(scores, request, 0), overflows(scores, request)) == (expected, expected == 0)


def test_logits_that_overflow_only_at_a_temperature_are_a_storm_and_are_recorded():
    module = tiny_module("llama", "float32")
    module.model.norm.weight.data *= 1e36
    model = af.load_model(module, tokenizer=tiny_tokenizer())
    with pytest.raises(RuntimeError, match="nan"):
        generate(module, 1, do_sample=True, temperature=1e-4)
    greedy, sampled = write(model, PROMPT), write(model, PROMPT, temperature=1e-4)
    assert (greedy.nonfinite_at, sampled.nonfinite_at, set(sampled.token_ids)) == (None, 0, {0})
