"""Faults in mid-run as a user meets them: values, errors, `fired`, campaigns and traces."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, user_message
from scipy import stats

import agentfault as af
from agentfault.engine.history import SimulatedCache, timeline_of
from agentfault.engine.requests import Request
from agentfault.faults.kinds import parse_faults
from tests.tiny import tiny_model

WEIGHT = "model.layers.1.shared_mlp.output_linear.weight"


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.mark.parametrize("kind", [af.ActivationFlip, af.CacheFlip])
def test_draws_cover_every_place_evenly_and_survive_repr_and_json(model, kind):
    faults = [kind.draw(model, 0, nth, include_bits=14, turns=2, tokens=3) for nth in range(600)]
    counts = Counter((fault.layer, fault.turn, fault.token) for fault in faults)
    assert len(counts) == 4 * 2 * 3 and stats.chisquare(list(counts.values())).pvalue > 0.001
    assert {fault.bits for fault in faults} == {tuple(sorted((bit, 14))) for bit in range(16) if bit != 14}
    assert faults[0] == kind.draw(model.module, 0, 0, include_bits=14, turns=2, tokens=3) != faults[1]
    for fault in faults:
        assert fault.resolved(model.module) == fault == kind(**json.loads(json.dumps(fault.arguments())))
        assert parse_faults(repr(fault)) == (fault,)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: af.ActivationFlip(4, 0, 1), "layer is 4, and the highest valid value is 3"),
        (lambda: af.ActivationFlip(0, 64, 1), "highest valid value is 63"),
        (lambda: af.ActivationFlip(0, 0, 16), "highest valid value is 15"),
        (lambda: af.ActivationFlip(0, 0, (3, 3)), "repeats a bit"),
        (lambda: af.ActivationFlip(0, 0, 1, format="fp32"), "computes in bfloat16.*dtype='float32'"),
        (lambda: af.ActivationFlip(0, 0, 1, tokn=1), "Did you mean 'token'"),
        (lambda: af.ActivationFlip(0, 0, 1, turn=-1), "lowest valid value is 0"),
        (lambda: af.CacheFlip(0, "keys", (0, 0), 1), "Did you mean 'key'"),
        (lambda: af.CacheFlip(0, "key", 3, 1), "key head, feature"),
        (lambda: af.CacheFlip(0, "key", (2, 0), 1), "key head in index is 2, and the highest valid value is 1"),
        (lambda: af.CacheFlip(0, "key", (0, 16), 1), "highest valid value is 15"),
        (lambda: af.CacheFlip(0, "key", (0, 0), 1, position=1.0), "newest entry is -1"),
    ],
)
def test_a_bad_fault_is_refused_before_any_run(model, make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        af.inject(model, make())


def test_a_module_that_writes_no_tokens_is_refused():
    with pytest.raises(TypeError, match="load_model"):
        af.inject(torch.nn.Linear(1, 1), af.ActivationFlip(0, 0, 1))


def test_each_agent_has_its_own_cache_and_a_transient_fault_strikes_one_of_them():
    cache, fault = SimulatedCache(), af.ActivationFlip(0, 0, 1, token=1)

    def speak(agent, turn, prompt, reply):
        request = cache.prepare(agent, Request(prompt, (fault,), turn=turn))
        timeline = timeline_of(request)
        return cache.note(agent, request, reply), timeline.kept, timeline.faults

    assert speak("brief", 0, (1, 2), (3,)) == ([], 0, (fault,))
    assert speak("planner", 0, (1, 2), (3, 4)) == ([fault], 0, (fault,))
    assert speak("worker", 0, (1, 2), (3, 4)) == ([], 0, ())
    assert speak("planner", 1, (1, 2, 3, 4, 5), (6,)) == ([], 3, (fault,))
    assert speak("planner", 2, (1, 2, 9, 9), (6,)) == ([], 2, ())


@pytest.mark.filterwarnings("ignore:The clean run")
@pytest.mark.slow
def test_a_campaign_records_what_fired_and_traces_it(model):
    task = Task(
        [Sample("Hello", target="x")], solver=[generate(), user_message("Go on"), generate()], scorer=includes()
    )
    sign = int(model.module.get_parameter(WEIGHT)[0, 0] < 0)
    fire = [
        af.ActivationFlip(1, 3, 15, turn=1, token=2),
        af.CacheFlip(2, "value", (1, 5), 15, position=4, token=3),
        af.BitFlip(WEIGHT, (0, 0), 14, start=(1, 2)),
        af.BitFlip(WEIGHT, (0, 0), 14, stop=(0, 1)),
        af.StuckAt(WEIGHT, (0, 0), 15, 1 - sign),
        af.BitErrors(1e-4, start=1),
    ]
    idle = [
        af.ActivationFlip(1, 3, 15, turn=2),
        af.ActivationFlip(1, 3, 15, token=6),
        af.CacheFlip(2, "key", (0, 0), 15, position=9999),
        af.BitFlip(WEIGHT, (0, 0), 14, start=(1, 6)),
        af.StuckAt(WEIGHT, (0, 0), 15, sign),
        af.BitErrors(1e-15),
    ]
    results = af.run_campaign(model, task, faults=fire + idle, max_tokens=6, progress=False)
    clean, *runs = map(results.run, results.runs.sort_values("fault", na_position="first").run_id)
    by_fault = {replace(run.faults[0], format=None): run for run in runs}
    assert {fault for fault, run in by_fault.items() if run.fired} == set(fire)
    for fault in idle:
        found = af.trace(clean, by_fault[fault], model=model)
        assert found.outcome == "masked" and not found.layers.to_numpy().any()
    assert {fault for fault, run in by_fault.items() if run.firings} == set(fire[:2])
    for fault, position in zip(fire, (clean.turns[1].input_tokens + 1, 4), strict=False):
        (firing,) = by_fault[fault].firings
        assert float(firing.before.split()[0]) == -float(firing.after.split()[0]) != 0
        assert firing.turn == fault.turn and f"at position {position}," in firing.place
    for fault in fire:
        assert af.trace(clean, by_fault[fault], model=model).layers.to_numpy().any()
    layers = af.trace(clean, by_fault[fire[0]], model=model).layers.to_numpy()
    assert [axis.min() for axis in layers.nonzero()] == [1, clean.turns[1].input_tokens + 1]
