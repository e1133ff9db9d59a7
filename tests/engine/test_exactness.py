"""The fast engine gives the plain engine's logits, bit for bit, however requests meet."""

import random
from dataclasses import replace

import pytest
import torch

import agentfault as af
from agentfault.engine import kernels, probe, shortcuts
from agentfault.engine.attention import attend, quarantine
from agentfault.engine.kernels import ROW_COUNTS, Kernel
from agentfault.engine.requests import Request
from tests.engine.support import prompt_of, write
from tests.tiny import DENSE, tiny_model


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
def test_any_batch_order_and_budget(seed, logits_seen, monkeypatch):
    monkeypatch.setattr(shortcuts, "PASS_TOKENS", [512, 64, 64, 512, 7, 7][seed])
    family, dtype = list(DENSE)[seed], ["bfloat16", "float32", "float16"][seed % 3]
    model = tiny_model(family, dtype, seed, memory=[1, 5e-4, 0, 3e-3, 1e-3, 1][seed])
    assert model.shortcuts
    check_scenario(model, seed, logits_seen)


@pytest.mark.slow
def test_without_onednn_and_with_the_slowest_fallbacks(logits_seen, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(probe, "candidate_counts", lambda *_: [(16,)])
    monkeypatch.setattr(probe, "_patches_agree", lambda *_: False)
    model = tiny_model()
    assert model.numerics()["kernels"] == "torch float32, tiles of 16 rows; attention in tiles of 16 rows"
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
