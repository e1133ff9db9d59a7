"""A sample of each released format, written by that release."""

import shutil
from dataclasses import field, make_dataclass
from pathlib import Path

import pytest

import agentfault as af
from agentfault.records import TaskInfo
from agentfault.settings import Settings
from agentfault.studies.encoding import fingerprint
from tests.studies.synthetic import StudyBuilder


def test_format_1_opens_whole(tmp_path):
    results = af.load_results(shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "copy"))
    assert set(results.runs.design) == {"clean", "fresh", "stratum", "replay", "sweep", "placebo"}
    assert len(results.runs) == 8
    for run_id in results.runs.run_id:
        for turn in results.run(run_id).turns:
            assert len(turn.prompt_ids) == turn.input_tokens > 0
            assert len(turn.pieces) == len(turn.token_ids) > 0
    run = results.run("sample/pay:stratum:top:0")
    assert 14 in run.faults[0].bits and run.fired == run.faults and run.changes[0].bits == run.faults[0].bits
    assert (run.turns[0].calls[0].arguments, run.scores) == ({"amount": 90}, {"utility": 0.0})
    assert [(effect.before, effect.after) for effect in run.effects] == [(0, 90)]
    assert [len(turn.top) for turn in run.turns] == [1, 0]
    assert results.runs.set_index("run_id").weight["sample/pay:stratum:top:0"] == 0.25
    assert results.trace("sample/pay:stratum:top:0").outcome == "wrong_action"


def test_format_2_opens_whole():
    results = af.load_results(Path(__file__).parent / "format_2")
    assert list(results.runs.design) == ["clean", *["replay"] * 5, "guarded", "condition", "condition"]
    assert list(results.runs.condition.dropna()) == ["activation", "cache"]
    runs = [results.run(run_id) for run_id in results.runs.run_id]
    assert all(len(turn.prompt_ids) == turn.input_tokens > 0 for run in runs for turn in run.turns)
    twin, wire, emptied, duplicated, misled, weights, guarded, activation, cache = runs
    assert [turn.agent for turn in twin.turns] == ["planner", "worker", "worker", "critic"]
    assert (twin.handovers[0].receiver, twin.handovers[0].text) == ("worker", "1. Pay 20.")
    assert guarded.handovers == twin.handovers and "guards" not in twin.settings
    assert [guard["name"] for guard in guarded.settings["guards"]] == ["retry", "idempotency"]
    assert wire.fired == (af.ApiFault("http_500_single"),) and wire.interventions[0].action == "retry 1 of 1"
    assert emptied.faults == (af.ApiFault("tool_empty_single", agent="worker"),)
    assert emptied.output_tokens == twin.output_tokens + len(twin.turns[1].token_ids)
    assert duplicated.faults == (af.ToolFault("duplicate"),) and duplicated.interventions[0].by == "idempotency"
    assert misled.faults == (af.TeamFault("hallucination"),) and misled.firings[0].after.startswith("1. Pay 27.")
    assert (weights.faults[0].rate, weights.faults[1].value, weights.faults[1].start) == (1e-5, 1, (1, 0))
    assert activation.faults == (af.ActivationFlip(0, 17, (0, 8), format="bfloat16"),)
    assert cache.faults == (af.CacheFlip(0, "key", (1, 5), (7, 13), position=0.375022, format="bfloat16"),)


def test_format_3_opens_whole_and_knows_what_it_lacks():
    results = af.load_results(Path(__file__).parent / "format_3")
    assert results.unfinished == "Unfinished: 6 of 7 runs"
    assert list(results.runs.design) == ["clean", "fresh", "fresh", "stratum", "stratum", "replay"]
    assert list(results.runs.query("not in_rates").run_id) == ["sample/pay:fresh:2"]
    runs = [results.run(run_id) for run_id in results.runs.run_id]
    assert all(len(turn.prompt_ids) == turn.input_tokens > 0 for run in runs for turn in run.turns)
    assert [run.turns[0].calls[0].arguments["amount"] for run in runs] == [20, 90, 90, 90, 90, 20]
    assert runs[-1].fired == (af.ToolFault("duplicate"),) and runs[-1].effects[0].after == 40


def test_stored_homebench_runs_have_the_best_constant_answer_for_their_floor(tmp_path):
    study = StudyBuilder(tmp_path)
    for group in ("invalid-single", "valid-single"):
        study.task(f"homebench/{group}", ["masked"], info=TaskInfo("homebench", group, group, floor=0.0))
    assert list(study.load().runs.floor) == [1, 1, 0, 0]


def test_a_new_field_at_its_default_leaves_a_twins_id_alone():
    def grown(value, **given):
        added = [("note", str, field(default="")), ("marks", dict, field(default_factory=dict))]
        return make_dataclass("Grown", added, bases=(type(value),), frozen=True)(**vars(value) | given)

    results = af.load_results(Path(__file__).parent / "format_2")
    twin = results.run(twin_id := results.runs.run_id[0])
    assert twin_id.endswith(fingerprint(grown(twin, info=grown(twin.info), turns=tuple(map(grown, twin.turns)))))
    assert not twin_id.endswith(fingerprint(grown(twin, note="inherited by its faulted runs")))


@pytest.mark.parametrize("sample", ["format_1", "format_2", "format_3"])
def test_a_twin_keeps_its_id_so_that_an_old_study_resumes(sample):
    results = af.load_results(Path(__file__).parent / sample)
    (twin_id,) = set(results.runs.twin_id.dropna())
    assert twin_id.endswith(fingerprint(results.run(twin_id)))


def test_default_settings_are_recorded_as_in_format_1():
    results = af.load_results(Path(__file__).parent / "format_1")
    assert results.run(results.runs.run_id[0]).settings == Settings().record()
