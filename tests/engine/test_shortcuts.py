"""Each shortcut saves the work that it should. Work is counted in passes and in tokens through a block."""

from dataclasses import replace

import pytest

import agentfault as af
from agentfault.engine.requests import Request, Watch
from tests.engine.support import Talk, prompt_of, work_of, write
from tests.tiny import tiny_model

PROMPT = prompt_of(100)


def faint(layer, **when):
    return af.BitFlip(f"model.layers.{layer}.self_attn.q_proj.weight", (0, 0), 0, **when)


@pytest.fixture
def model():
    return tiny_model("llama", "float32")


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


@pytest.mark.parametrize(
    "fault",
    [
        faint(2, start=(0, 5)),
        af.ActivationFlip(2, 0, 0, token=5),
        af.CacheFlip(2, "key", (0, 0), 0, position=3, token=5),
    ],
)
def test_a_fault_in_mid_run_shares_the_clean_prefix_and_its_own_later(model, fault):
    clean, talk = Talk(model, max_tokens=12).say(0, PROMPT), Talk(model, [fault], max_tokens=12)
    (reply,), work = work_of(model, talk.ask(0, PROMPT))
    assert talk.hear(reply).token_ids == clean.token_ids
    assert work["block tokens"] == 12 * 2
    assert work_of(model, talk.ask(1, PROMPT + clean.token_ids + (1, 2), max_tokens=1))[1]["block tokens"] == 3 * 4


def test_clipping_that_changes_nothing_keeps_the_shortcuts(model):
    clean, loose = write(model, PROMPT), (1e4,) * len(model.engine.setup.runner.places.names)
    watch = Watch(peaks=True, clip=loose, clip_first=loose)
    assert work_of(model, Request(PROMPT, (), 12, watch=watch))[1] == {"passes": 1, "block tokens": 12 * 4}
    assert work_of(model, Request(PROMPT, (faint(3),), 12, watch=watch))[1] == {"passes": 1, "block tokens": 111}
    write(model, prompt_of(100, 1), watch=watch)
    assert work_of(model, Request(prompt_of(100, 1), (faint(3),), 12))[1] == {"passes": 1, "block tokens": 111}
    assert write(model, PROMPT) == clean


def test_a_reply_to_another_prompt_does_not_displace_the_twins_as_a_draft(model):
    for prompt in (PROMPT, prompt_of(100, 1)):
        write(model, prompt, noise=("task", 0))
    assert work_of(model, Request(PROMPT, (faint(3),), 12, noise=("task", 0)))[1]["passes"] == 1


def test_only_a_request_that_may_and_that_nothing_touches_gets_a_remembered_reply(model):
    heard, request = [], Request(PROMPT, (), 12, 0.7, (0,), reuse=True)
    (first, *doubles), work = work_of(model, request, request, replace(request, on_tokens=heard.extend))
    assert doubles == [first, first] and tuple(heard) == first.token_ids and work["passes"] <= 12
    assert work_of(model, request, replace(request, faults=(faint(0, start=1),))) == ([first, first], {})
    others = {"reuse": False, "faults": (faint(0),), "engine": "plain", "watch": Watch(peaks=True)}
    for name, value in (others | {"max_tokens": 11, "temperature": 0.6, "noise": (1,)}).items():
        assert work_of(model, replace(request, **{name: value}))[1], name


@pytest.mark.parametrize(("family", "module"), [("qwen3_5", "in_proj_qkv"), ("qwen3_moe", "experts")])
def test_recurrent_layers_and_experts_take_every_shortcut(family, module):
    model, prompt = tiny_model(family, "float32"), prompt_of(300)
    clean, faults = write(model, prompt), af.sample_faults(model, 3, layers=2, modules=module, bits=range(2))
    _, work = work_of(model, *(Request(prompt[:100], (fault,), 1) for fault in faults))
    assert work == {"passes": 1, "block tokens": 3 * 100 * 2}
    (reply,), work = work_of(model, Request(prompt, (faults[0],), 12))
    known, again = (64, 311 - 256) if family == "qwen3_5" else (100, 0)
    assert reply.token_ids == clean.token_ids and work == {"passes": 1, "block tokens": (311 - known) * 2}
    later = Request((*prompt, *clean.token_ids, 1, 2), (), 1)
    assert work_of(model, later)[1]["block tokens"] == (again + 3) * 4


def test_the_plain_engine_takes_no_shortcut(model):
    write(model, PROMPT)
    assert work_of(model, Request(PROMPT, (faint(3),), 12, engine="plain"))[1] == {"passes": 12, "block tokens": 444}
