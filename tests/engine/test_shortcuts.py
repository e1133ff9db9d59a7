"""Each shortcut saves the work that it should. Work is counted in passes and in tokens through a block."""

import threading

import pytest

import agentfault as af
from agentfault.engine.requests import Request
from tests.engine.support import prompt_of, write
from tests.tiny import tiny_model

PROMPT = prompt_of(100)


def faint(layer):
    return af.BitFlip(f"model.layers.{layer}.self_attn.q_proj.weight", (0, 0), 0)


@pytest.fixture
def model():
    return tiny_model("llama", "float32")


def work_of(model, *requests):
    """The replies to requests that arrive together, and the work that they took."""
    work, go = model.engine.setup.runner.work, threading.Event()
    work.clear()
    model.engine._thread.submit(go.wait)
    futures = [model.engine.submit(request) for request in requests]
    go.set()
    return [future.result() for future in futures], work


def test_a_masked_fault_takes_one_pass_from_its_layer(model):
    clean = write(model, PROMPT)
    (reply,), work = work_of(model, Request(PROMPT, (faint(3),), 12))
    assert reply.token_ids == clean.token_ids
    assert work == {"passes": 1, "block tokens": 111}


def test_a_later_turn_and_another_task_compute_only_their_own_tokens(model):
    for faults in [(), (faint(0),)]:
        first = write(model, PROMPT, faults)
        assert work_of(model, Request(PROMPT + first.token_ids + (1, 2), faults, 1))[1]["block tokens"] == 3 * 4
    tasks = [Request((*prompt_of(200, 1), task, task), (faint(0),), 1) for task in range(5)]
    assert work_of(model, *tasks)[1]["block tokens"] == (200 + 5 * 2) * 4


def test_different_faults_share_passes(model):
    faults = af.sample_faults(model, 8, bits=range(4))
    replies, work = work_of(model, *(Request(prompt_of(20, nth), (fault,), 12) for nth, fault in enumerate(faults)))
    assert sum(len(reply.token_ids) for reply in replies) > 80
    assert work["passes"] <= 12


def test_a_storm_is_computed_to_its_end_in_few_passes(model):
    model.module.model.norm.weight.data[0] = 1.5
    model.numerics()
    (reply,), work = work_of(model, Request(PROMPT, (af.BitFlip("model.norm.weight", 0, 30),), 512))
    assert (reply.token_ids, reply.nonfinite_at, reply.stop_reason) == ((0,) * 512, 0, "max_tokens")
    assert work["passes"] < 20
    assert work["block tokens"] >= (100 + 511) * 4


def test_the_plain_engine_takes_no_shortcut(model):
    write(model, PROMPT)
    assert work_of(model, Request(PROMPT, (faint(3),), 12, engine="plain"))[1] == {"passes": 12, "block tokens": 444}


def test_the_caches_stay_within_their_budget():
    model = tiny_model(memory=0.002)
    runner = model.engine.setup.runner
    for seed in range(30):
        for faults in ((), af.sample_faults(model, 1, seed=seed)):
            write(model, prompt_of(100, seed), faults, max_tokens=2)
    assert 0 < runner.clean.size + runner.faulted.size <= 2e6 * 0.64
    assert runner.clean.find((), prompt_of(100, 29)) and len(runner.clean.find((), prompt_of(100, 0))) == 0
