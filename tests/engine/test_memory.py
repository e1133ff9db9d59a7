"""The engine keeps to its budget, and running out of memory costs no reply."""

from dataclasses import replace

import pytest
import torch

import agentfault as af
from agentfault.engine import weights
from agentfault.engine.requests import Request
from tests.engine.support import prompt_of, work_of, write
from tests.tiny import tiny_model


def test_the_caches_stay_within_their_budget():
    model = tiny_model(memory=0.002)
    caches = model.engine.setup.runner.prefixes
    for seed in range(30):
        for faults in ((), af.sample_faults(model, 1, seed=seed)):
            write(model, prompt_of(100, seed), faults, max_tokens=2)
    assert 0 < caches.clean.size + caches.faulted.size <= 2e6 * 0.64
    assert caches.clean.find((), prompt_of(100, 29)) and len(caches.clean.find((), prompt_of(100, 0))) == 0


@pytest.mark.slow
def test_storms_and_caches_together_stay_within_the_budget():
    model, held = tiny_model("llama", "float32", memory=0.0015), []
    runner = model.engine.setup.runner
    for seed in range(4):
        write(model, prompt_of(100, seed), max_tokens=1)

    def measure(_):
        buffers = (buffer for state in runner._states.values() for buffer in state.workspace._buffers.values())
        held.append(
            sum(buffer.nbytes for buffer in buffers) + runner.prefixes.clean.size + runner.prefixes.faulted.size
        )

    storm = af.BitFlip("model.norm.weight", 0, 30)
    replies, _ = work_of(model, *(Request(prompt_of(20, n), (storm,), 600, on_tokens=measure) for n in range(3)))
    assert {len(reply.token_ids) for reply in replies} == {600}
    assert 1e6 < max(held) <= 1.5e6


def test_running_out_of_memory_costs_a_retry_and_no_reply(monkeypatch):
    model, heard = tiny_model(), []
    strike = af.CacheFlip(1, "key", (0, 0), 13, position=3, token=1)
    requests = [Request(prompt_of(100, n), (strike,) * (n % 2), 12) for n in range(4)]
    expected, _ = work_of(tiny_model(), *requests)
    batch, passes = model.engine.setup.runner.batch, iter(range(1000))
    run = batch.run

    def tight(spans):
        if next(passes) in (4, 9):
            raise torch.OutOfMemoryError("Out of memory.")
        return run(spans)

    monkeypatch.setattr(batch, "run", tight)
    replies, _ = work_of(model, replace(requests[0], on_tokens=heard.extend), *requests[1:])
    assert replies == expected and tuple(heard) == expected[0].token_ids and next(passes) > 9

    monkeypatch.setattr(batch, "run", lambda _: (_ for _ in ()).throw(torch.OutOfMemoryError("Never enough.")))
    with pytest.raises(torch.OutOfMemoryError, match="Never enough"):
        write(model, prompt_of(9))
    monkeypatch.undo()
    assert work_of(model, Request(prompt_of(400), max_tokens=1))[1]["passes"] == 1


def test_errors_in_every_matrix_keep_no_copy_of_the_model(monkeypatch):
    errors, prompt = af.BitErrors(1e-3, bits=range(4)), prompt_of(20)
    expected = write(tiny_model(), prompt, [errors])
    monkeypatch.setattr(weights, "MAX_WORN_BYTES", 0)
    model = tiny_model()
    assert write(model, prompt, [errors]) == expected != write(tiny_model(), prompt)
    own = model.engine.setup.runner.weights
    for name in (name for name in own.products if ".layers." in name):
        assert own._parameters[name].data_ptr() == own.sources[name].data_ptr()
        assert not any(isinstance(product.worn, torch.Tensor) for product in own.products[name])
