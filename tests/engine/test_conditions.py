"""Faults that strike, start or stop in mid-run, and guards' watches: equal on every path, and to a real cache."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import agentfault as af
from agentfault.engine import patches, shortcuts
from agentfault.engine.architectures import watched
from agentfault.engine.requests import Watch
from agentfault.records import Turn
from agentfault.settings import ENGINES
from tests.engine.hardware import Hardware
from tests.engine.support import Talk, prompt_of
from tests.tiny import tiny_model


def timed(fault, rng):
    start = rng.randrange(2), rng.choice([0, 1, 4])
    return replace(fault, start=start, stop=rng.choice([None, (start[0], start[1] + 2), start[0] + 1]))


def draw_conditions(model, rng, bits):
    """Each kind of fault alone, and then all at once."""
    seed, where = rng.randrange(10**6), {"bits": bits, "turns": 2, "tokens": 5}
    linear, lasting = af.sample_faults(model, 2, seed=seed, bits=bits)
    norms = [name for name, parameter in model.module.named_parameters() if parameter.ndim == 1]
    faults = [
        af.ActivationFlip.draw(model, seed, **where),
        af.CacheFlip.draw(model, seed, **where),
        replace(af.CacheFlip.draw(model, seed, 1, **where), position=-1),
        timed(linear, rng),
        timed(af.BitFlip(rng.choice(norms), rng.randrange(16), rng.choice(bits)), rng),
    ]
    return [*([fault] for fault in faults), [*faults, lasting]]


def next_prompt(prompt, reply, rng):
    """History that is rendered again may keep all of a reply, some of it, or not even the whole prompt."""
    return (prompt + reply.token_ids)[: len(prompt) + rng.choice([99, 99, 3, 0, -4])] + prompt_of(rng.choice([1, 9]), 7)


def bounds_from(model, prompt, margin):
    reply = Talk(model, engine="plain", watch=Watch(peaks=True)).say(0, prompt)
    return tuple(margin * peak for peak in reply.peaks), tuple(margin * peak for peak in reply.first_peaks)


@pytest.mark.parametrize(
    ("seed", "family"), [*enumerate(["granite", "gpt2", "qwen3", "qwen2", "qwen3_5", "qwen3_5_moe"])]
)
@pytest.mark.slow
def test_the_fast_engine_equals_the_plain_one(seed, family, logits_seen, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(shortcuts, "PASS_TOKENS", [7, 64, 512][seed % 3])
    monkeypatch.setattr(patches, "MAX_PATCHED", [128, 4][seed % 2])
    dtype, memory = ["bfloat16", "float32", "bfloat16", "float16"][seed % 4], [1, 1, 0, 1.5e-3][seed % 4]
    model, top = tiny_model(family, dtype, seed, memory=memory), 30 if dtype == "float32" else 14
    first = prompt_of(rng.choice([5, 60, 70]), seed)
    watches = [Watch(), Watch(peaks=True), Watch(lambda written: len(written) == 5)]
    watches += [Watch(None, True, *bounds_from(model, first, margin)) for margin in (0.9, 1.05, 4)]
    errors = af.BitErrors(1e-5, seed=seed)
    stuck = af.StuckAt(**af.sample_faults(model, 1, seed=seed, include_bits=top)[0].arguments(), value=1)
    conditions = [*draw_conditions(model, rng, [top, top - 2, top + 1, 1]), [timed(errors, rng)], [timed(stuck, rng)]]
    settings, done = {"temperature": rng.choice([0, 0.7]), "noise": (seed,), "max_tokens": 6}, []
    logits_seen.clear()
    for wave in ([[]], [[], *conditions, conditions[-3]]):
        talks = [Talk(model, faults, watch=rng.choice(watches), **settings) for faults in wave]
        prompts = [first] * len(talks)
        for step, turn in enumerate((0, 1, 1 + seed % 2)):
            requests = [talk.ask(turn, prompt) for talk, prompt in zip(talks, prompts, strict=True)]
            futures = [model.engine.submit(request) for request in requests]
            replies = [talk.hear(future.result()) for talk, future in zip(talks, futures, strict=True)]
            done += zip(requests, replies, strict=True)
            if step == 0 or seed % 2:  # Or else turn 1 is asked again.
                prompts = [
                    next_prompt(*pair, random.Random(seed + step)) for pair in zip(prompts, replies, strict=True)
                ]
    fast = dict(logits_seen)
    logits_seen.clear()
    for request, reply in done:
        plain = model.engine.submit(replace(request, engine="plain")).result()
        assert replace(plain, top=()) == replace(reply, top=()), request
    assert {(replace(request, engine="fast"), at): row for (request, at), row in logits_seen.items()} == fast
    assert sum(len(reply.hits) for _, reply in done) >= 5


@pytest.mark.parametrize(("family", "memory"), [("granite", 1), ("gpt2", 0)])
@pytest.mark.slow
def test_tokens_and_layers_equal_those_of_a_real_cache(family, memory):
    model, rng, changed = tiny_model(family, "float32", memory=memory), random.Random(family), 0
    for faults in draw_conditions(model, rng, [25, 26, 31]):
        prompt, turns, talk = prompt_of(9), [], Talk(model, faults)
        hardware, clean = Hardware(model.module, faults), Hardware(model.module)
        for turn in range(3):
            twin, reply = Talk(model).say(turn, prompt), talk.say(turn, prompt)
            assert reply.token_ids == hardware.reply(turn, prompt, 8), (faults, turn)
            changed += reply.token_ids != twin.token_ids
            turns.append(Turn("agent", reply.token_ids, "", prompt=prompt))
            prompt = next_prompt(prompt, reply, rng)
        clean.reply(0, hardware.tokens, 1)
        before, after = (torch.stack([torch.stack(row) for row in each.outputs], 1) for each in (clean, hardware))
        distances = model.layer_distances(turns[-1].prompt + reply.token_ids, faults, turns=turns)[:, :-1]
        np.testing.assert_allclose(distances, (after - before).norm(dim=-1) / before.norm(dim=-1), rtol=0.01, atol=1e-4)
    assert changed >= 3


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_peaks_and_clipping_equal_those_of_hooks(family):
    model, prompt = tiny_model(family, "float32"), prompt_of(9)
    fault, late = af.ActivationFlip(1, 3, (25, 26, 27), token=2), model.engine.setup.runner.places.late
    clean = Talk(model).say(0, prompt)
    for faults, bounds in (([], (None, None)), ([fault], (None, None)), ([fault], bounds_from(model, prompt, 0.9))):
        talk, hardware = Talk(model, faults, watch=Watch(None, True, *bounds)), Hardware(model.module, faults, *bounds)
        reply = talk.say(0, prompt)
        assert reply.token_ids == hardware.reply(0, prompt, 8)
        peaks = np.array([[row.get(at, 0) for at in range(len(late))] for row in hardware.peaks])
        peaks[:8, late] = 0
        np.testing.assert_allclose([reply.first_peaks, reply.peaks], [peaks[0], peaks[1:].max(axis=0)], rtol=1e-3)
        later = (*prompt, *reply.token_ids, 1)
        second = talk.say(1, later)
        assert (second.token_ids, second.first_peaks) == (hardware.reply(1, later, 8), ())
        expected = np.array([[row.get(at, 0) for at in range(len(late))] for row in hardware.peaks])
        expected[:1, late] = 0
        np.testing.assert_allclose(second.peaks, expected.max(axis=0), rtol=1e-3)
    assert Talk(model).say(0, prompt) == clean


@pytest.mark.parametrize("guarded_first", [True, False])
def test_clipping_a_clean_run_neither_reads_nor_leaves_the_wrong_prefix(guarded_first):
    model, prompt = tiny_model(), prompt_of(40)
    watches = [Watch(), Watch(None, True, bounds_from(model, prompt, 0.9)[0])][:: -1 if guarded_first else 1]
    fast, plain = ([Talk(model, watch=watch, engine=engine).say(0, prompt) for watch in watches] for engine in ENGINES)
    assert fast == plain and fast[0].top != fast[1].top


def test_nan_is_an_infinite_peak_and_is_clipped_to_zero():
    model, prompt = tiny_model("llama", "float32"), prompt_of(9)
    name = "model.layers.1.mlp.down_proj"
    model.module.get_parameter(f"{name}.weight").data[0, 0] = 1.5
    model.numerics()
    nan, place = af.BitFlip(f"{name}.weight", (0, 0), 30), watched(model.module).index(name)
    seen = Talk(model, [nan], watch=Watch(peaks=True)).say(0, prompt)
    assert seen.nonfinite_at == 0 and seen.peaks.index(math.inf) == seen.first_peaks.index(math.inf) == place
    loose = (1e6,) * len(seen.peaks)
    clipped = Talk(model, [nan], watch=Watch(None, True, loose, loose)).say(0, prompt)
    assert clipped.nonfinite_at is None and [at for at, peak in enumerate(clipped.peaks) if peak > 1e6] == [place]
    model.module.get_parameter(f"{name}.weight").data[0] = 0
    assert clipped.token_ids == Hardware(model.module).reply(0, prompt, 8)
    with pytest.raises(ValueError, match="each of this model's 32 watched places"):
        Talk(model, watch=Watch(clip=(1.0,))).say(0, prompt)


def test_a_repeated_turn_is_not_struck_again_and_only_afresh_clears_the_cache():
    model, prompt = tiny_model("llama", "float32"), prompt_of(9)
    fault = af.CacheFlip(0, "value", (0, 0), 30, position=2, token=1)
    clean, talk = Talk(model).say(0, prompt), Talk(model, [fault])
    first, again, fresh = talk.say(0, prompt), talk.say(0, prompt), talk.say(0, prompt, watch=Watch(afresh=True))
    assert [len(reply.hits) for reply in (first, again, fresh)] == [1, 0, 0] and len(talk.came) == 1
    assert first.token_ids[0] == clean.token_ids[0] and clean.token_ids not in (first.token_ids, again.token_ids)
    assert fresh == clean == talk.say(0, prompt)


def test_a_repeated_turn_does_not_take_time_back():
    model, prompt = tiny_model("llama", "float32"), prompt_of(9)
    fault, fresh = af.BitFlip("model.layers.0.mlp.down_proj.weight", (0, 0), 30), Watch(afresh=True)
    clean, wrecked = (Talk(model, faults).say(0, prompt).token_ids for faults in ([], [fault]))
    assert clean != wrecked
    for when, expected in (({"start": (0, 3)}, wrecked), ({"stop": (0, 3)}, clean)):
        talk = Talk(model, [replace(fault, **when)])
        talk.say(0, prompt)
        assert talk.say(0, prompt, watch=fresh).token_ids == expected


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_a_guard_stops_a_reply_unless_it_ends_anyway_and_its_error_spares_the_others(family):
    model, prompt = tiny_model(family), prompt_of(9)
    clean = Talk(model).say(0, prompt)
    for at, reason in ((3, "guard"), (8, "max_tokens")):
        reply = Talk(model, watch=Watch(lambda written, at=at: len(written) == at)).say(0, prompt)
        assert (reply.token_ids, reply.stop_reason) == (clean.token_ids[:at], reason)
    watches = Watch(), Watch(lambda _: 1 / 0), Watch()
    one, broken, other = [model.engine.submit(Talk(model, watch=watch).ask(0, prompt)) for watch in watches]
    assert one.result() == other.result() == clean and isinstance(broken.exception(), ZeroDivisionError)


def test_a_model_without_shortcuts_refuses_what_it_cannot_do_exactly():
    model = tiny_model("mamba")
    for fault in (af.CacheFlip(3, "key", (0, 0), 1, turn=5), af.BitFlip("model.norm.weight", 0, 1, start=5)):
        with pytest.raises(ValueError, match=r"recurrent or sliding-window.*Use an ActivationFlip"):
            Talk(model, [fault]).say(0, prompt_of(9))
    distances = model.layer_distances(prompt_of(9), [af.ActivationFlip(2, 0, 15), af.ApiFault("http_500_single")])
    assert np.argwhere(distances).tolist() == [[2, 8], [3, 8]]
