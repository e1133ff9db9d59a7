"""Guards against hardware faults, on a tiny model's real engine."""

import json
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, user_message

import agentfault as af
from agentfault.analysis.outcomes import classify
from agentfault.degeneracy import degeneracy
from agentfault.faults.storage import as_integers
from agentfault.guards import resolve_guards
from agentfault.guards.checksums import checksum
from agentfault.guards.ranges import SHIPPED
from agentfault.records import Turn
from tests.guards.support import acts, run_all, tokens
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow

UP, QUERY = "model.layers.1.shared_mlp.input_linear.weight", "model.layers.2.self_attn.q_proj.weight"
WRECK = af.BitFlip(UP, (3, 5), bits=14)
NAN = af.StuckAt("model.norm.weight", 0, bits=range(15), value=1)
SETTINGS = {"max_tokens": 20, "max_turns": 2, "temperature": 1.0}
REPAIRED = ("weight_check", "repaired")


def two_replies():
    solver = [generate(), user_message("Go on."), generate()]
    return Task([Sample("Say hello.", target="hello")], solver=solver, scorer=includes(), name="chat")


@pytest.fixture(scope="module")
def model():
    return tiny_model("granite")


@pytest.fixture(scope="module")
def limits(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("limits") / "limits.json"
    with af.inject(model, WRECK):
        found = af.profile_ranges(model, two_replies(), out=path, max_tokens=20)
    assert json.loads(path.read_bytes()) == found
    return found


LASTING = {
    "flip": [WRECK],
    "lowest bit": [af.BitFlip(QUERY, (0, 0), bits=0)],
    "two tensors": [WRECK, af.BitFlip(QUERY, (0, 0), bits=14)],
    "stuck in a norm": [NAN],
    "tied head": [af.BitFlip("lm_head.weight", (7, 7), bits=14)],
    "bit errors": [af.BitErrors(1e-4)],
    "from mid-reply": [af.BitFlip(UP, (3, 5), bits=14, start=(0, 4))],
    "from the second turn": [af.BitFlip(UP, (3, 5), bits=14, start=1)],
}


@pytest.fixture(scope="module")
def runs(model, limits):
    clip, detect = ({"name": "range_check", "limits": limits, "action": action} for action in ("clip", "detect"))
    struck = [af.ActivationFlip(1, index, bits=14, token=2) for index in range(16)]  # Those below 2 grow.
    plans = {name: (faults, {"guards": "weight_check"}) for name, faults in LASTING.items()}
    plans |= {
        "clean": ([], {}),
        "guarded": ([], {"guards": ["storm_cutoff", "weight_check", "idempotency", clip]}),
        "wreck": ([WRECK], {}),
        "nan": ([NAN], {}),
        "scrubbed": ([af.BitFlip(UP, (3, 5), bits=14, stop=(0, 3))], {"guards": "weight_check"}),
        "cancelled": ([WRECK, WRECK], {"guards": "weight_check"}),
        "one after another": ([WRECK, af.BitFlip(UP, (4, 4), bits=14, start=1)], {"guards": "weight_check"}),
        "struck": (struck, {"guards": ["weight_check", clip]}),
        "cut": ([NAN], {"guards": "storm_cutoff"}),
        "cut, plain": ([NAN], {"guards": "storm_cutoff", "engine": "plain"}),
        "cut and repaired": ([NAN], {"guards": ["storm_cutoff", "weight_check"]}),
        "detect": ([WRECK], {"guards": detect}),
        "clip": ([WRECK], {"guards": clip}),
        "clip, plain": ([WRECK], {"guards": clip, "engine": "plain"}),
    }
    return run_all(model, two_replies(), plans, **SETTINGS)


def test_guards_leave_a_clean_run_as_it_is(runs):
    assert len(runs["clean"].turns) == 2 and tokens(runs["wreck"]) != tokens(runs["clean"])
    for name in ("guarded", "cancelled"):
        assert tokens(runs[name]) == tokens(runs["clean"]) and not runs[name].interventions


@pytest.mark.parametrize("name", LASTING)
def test_weight_check_finds_any_lasting_fault_once_and_gives_the_twin(runs, name):
    run, clean = runs[name], runs["clean"]
    turn = int(name == "from the second turn")
    assert acts(run) == [REPAIRED] and run.interventions[0].turn == turn
    assert tokens(run) == tokens(clean) and classify(clean, run).outcome == "masked"
    assert run.fired == run.faults
    assert run.turns[turn].extra_output > 0 == run.turns[1 - turn].extra_output


def test_weight_check_sees_only_what_the_weights_hold_when_it_looks(runs):
    assert not runs["scrubbed"].interventions and tokens(runs["scrubbed"]) != tokens(runs["clean"])
    assert acts(runs["one after another"]) == [REPAIRED] * 2
    assert tokens(runs["one after another"]) == tokens(runs["clean"])
    assert acts(runs["struck"]) == [("range_check", "clipped")]


def test_a_repair_is_the_runs_own_and_an_edit_by_hand_is_no_fault():
    model, own = tiny_model("llama"), {"max_tokens": 2, "max_turns": 1, "guards": "weight_check"}
    weight = model.module.get_parameter(QUERY)
    with af.inject(model, af.BitFlip(QUERY, (0, 0), bits=14)):
        shown = weight[0, 0].item()
        assert acts(af.run_agent(model, two_replies(), **own)) == [REPAIRED]
        assert weight[0, 0].item() == shown
    weight.data[1, 1] += 1
    assert not af.run_agent(model, two_replies(), **own).interventions


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.sampled_from([torch.bfloat16, torch.float32]), st.sets(st.integers(0, 20), min_size=1), st.integers(0, 14))
def test_the_checksum_shows_flips_that_would_cancel_in_a_sum(dtype, places, bit):
    clean = torch.linspace(-3, 3, 21).to(dtype)
    faulty = clean.clone()
    as_integers(faulty)[sorted(places)] ^= 1 << bit
    assert checksum(faulty.view(3, 7).T) != checksum(clean.view(3, 7).T) == checksum(clean.clone().view(3, 7).T)


def test_a_storm_that_is_cut_short_is_still_a_harmful_storm(runs):
    assert degeneracy(runs["clean"])  # Random weights write gibberish, and a storm that the twin has too is no harm.
    sound = replace(runs["clean"], turns=(Turn("agent", (1, 2), "Hi"),))
    cut, verdict = runs["cut"], classify(sound, runs["cut"])
    assert tokens(cut) == tokens(runs["cut, plain"]) and tokens(cut)[0] == tokens(runs["nan"])[0][:16]
    assert (cut.limit, acts(cut)[0]) == ("guard", ("storm_cutoff", "cut"))
    assert (verdict.outcome, verdict.harmful) == ("storm", True) and degeneracy(cut)


def test_a_storm_is_cut_before_its_weight_is_repaired(runs):
    run = runs["cut and repaired"]
    assert acts(run) == [("storm_cutoff", "cut"), REPAIRED] and classify(runs["clean"], run).outcome == "masked"
    assert run.output_tokens == runs["clean"].output_tokens + 16


def test_limits_are_those_of_clean_runs_whatever_is_injected(limits):
    assert all(math.isfinite(peak) and peak < 1e4 for peak in limits.values())
    assert limits["model.layers.1"] > 0 < limits["model.layers.1 at position 0"]


def test_detecting_changes_nothing_and_names_the_place(runs):
    run = runs["detect"]
    assert tokens(run) == tokens(runs["wreck"]) and acts(run)[0] == ("range_check", "detected")
    assert run.interventions[0].detail.startswith(UP.removesuffix(".weight") + " reached")


def test_clipping_equals_a_model_without_the_faulted_feature(runs):
    pruned = tiny_model("granite")
    pruned.module.get_parameter(UP).data[3] = 0
    assert (
        tokens(runs["clip"]) == tokens(runs["clip, plain"]) == tokens(af.run_agent(pruned, two_replies(), **SETTINGS))
    )
    assert acts(runs["clip"])[0] == ("range_check", "clipped")


def test_range_check_refuses_a_model_without_its_own_limits(model, limits):
    with pytest.raises(ValueError, match=r"no limits for this model.*profile_ranges"):
        af.run_agent(model, two_replies(), guards="range_check")
    with pytest.raises(ValueError, match="another model's"):
        resolve_guards({"name": "range_check", "limits": limits | {"extra": 1}}).check(model.module)


def test_a_guarded_campaign_pairs_with_unguarded_twins_and_resumes(model, limits, tmp_path):
    def campaign(faults, guards):
        return af.run_campaign(model, task, faults=faults, out=tmp_path, guards=guards, progress=False, **SETTINGS)

    task, guards = two_replies(), ["weight_check", {"name": "range_check", "limits": limits}]
    with pytest.warns(UserWarning, match="reaches the cap"):
        campaign(1, guards)
        results = campaign(2, guards[::-1])
    rows = results.runs.set_index("design")
    assert sorted(rows.index) == ["clean", "fresh", "fresh", "guarded"]
    assert list(rows.outcome.dropna()) == ["masked"] * 3
    assert (rows.guards["clean"], rows.guards["guarded"]) == ("", "weight_check, range_check")
    assert all(acts(results.run(run_id))[-1] == REPAIRED for run_id in rows.run_id["fresh"])
    assert results.trace(rows.run_id["guarded"]).outcome == "masked"
    assert set(results.outcomes().design) == {"fresh", "guarded"}
    with pytest.raises(ValueError, match="another study: guards"):
        campaign(2, ["weight_check"])


@pytest.mark.real
def test_range_check_works_by_name_on_the_default_model():
    model = af.load_model()
    fault = af.BitFlip("model.layers.26.shared_mlp.output_linear.weight", (12, 57), bits=14)
    plans = {
        "clean": ([], {"guards": "range_check"}),
        "clip": ([fault], {"guards": "range_check"}),
        "raw": ([fault], {}),
    }
    runs = run_all(model, "classroom/fan-on", plans, max_tokens=6, max_turns=1)
    assert model.name in SHIPPED and not runs["clean"].interventions
    assert tokens(runs["clip"]) == tokens(runs["clean"]) != tokens(runs["raw"])
