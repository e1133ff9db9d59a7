import subprocess
import sys
from dataclasses import replace

import pytest

import agentfault as af
from tests.builders import CHANGE, DONE, FAULT, NUMERICS, READ, SETTINGS, clean_run, faulty_run, run, say
from tests.scripted import scripted_model
from tests.studies.synthetic import StudyBuilder

OTHER = af.BitFlip(FAULT.parameter, (9, 9), bits=14, format="bfloat16")
API = (af.ApiFault("llm_error_single"), af.ToolFault("empty"))


def played(model, faults, task="bank/pay", **settings):
    with af.inject(model, faults):
        return af.run_agent(model, task, **settings)


@pytest.fixture
def results(tmp_path):
    study = StudyBuilder(tmp_path)
    twin = study.clean(clean_run())
    study.faulted(twin, faulty_run("storm"), faults=(FAULT,))
    study.faulted(twin, faulty_run("benign"), faults=(FAULT, OTHER))
    study.faulted(twin, faulty_run("crash"), "replay", faults=API)
    elsewhere = {"numerics": NUMERICS | {"probe": "1"}}
    second = study.clean(run(READ, say("Paid."), DONE, **elsewhere))
    study.faulted(second, run(READ, say("Paid."), DONE, **elsewhere), faults=(OTHER,))
    study.clean(clean_run(task="bank/read"))
    return study.load()


def test_the_three_primitives_give_the_stored_runs_and_say_so(results):
    model = results.playback()
    clean = af.run_agent(model, "bank/pay")
    with af.inject(model, af.BitFlip(FAULT.parameter, FAULT.index, FAULT.bits)) as block:
        faulty = af.run_agent(model, "bank/pay", max_tokens=512, top_k=0)
    assert (clean, faulty, block.changes) == (results.run("run-0"), results.run("run-1"), (CHANGE,))
    found = af.trace(clean, faulty, model=model)
    assert found.outcome == "storm" and af.run_agent(model, "bank/pay") == clean
    for shown in (clean, faulty, found):
        assert "recorded" in repr(shown) and "recorded" in shown._repr_html_()


def test_a_run_is_traced_beside_its_own_twin_where_a_task_has_several(results):
    model = results.playback()
    found = af.trace(af.run_agent(model, "bank/pay"), played(model, OTHER))
    assert (found.outcome, found.clean) == ("masked", results.run("run-4"))
    with pytest.raises(ValueError, match="not twins"):
        af.trace(af.run_agent(model, "bank/read"), played(model, OTHER))


def test_flips_commute_and_other_faults_do_not(results):
    model = results.playback()
    with af.inject(model, OTHER):
        assert played(model, FAULT) == results.run("run-2")
    assert played(model, API) == results.run("run-3")
    with pytest.raises(ValueError, match="not recorded"):
        played(model, API[::-1])


@pytest.mark.parametrize(
    ("faults", "task", "settings", "named"),
    [
        (af.BitFlip(FAULT.parameter, (3, 6), FAULT.bits), "bank/pay", {}, repr(FAULT)),
        (af.BitFlip(FAULT.parameter, FAULT.index, FAULT.bits, format="float16"), "bank/pay", {}, repr(FAULT)),
        (af.BitFlip(FAULT.parameter, FAULT.index, FAULT.bits, start=1), "bank/pay", {}, repr(FAULT)),
        (FAULT, "bank/read", {}, "these faults on 'bank/pay'"),
        (FAULT, "bank/pay", {"max_tokens": 64}, "max_tokens=512"),
        ((), "bank/pay", {"feedback": "reminder"}, "feedback='tool'"),
        ((), "bank/pai", {}, "'bank/pay'"),
    ],
)
def test_a_case_that_was_not_recorded_names_the_nearest(results, faults, task, settings, named):
    with pytest.raises(ValueError, match="not recorded") as refusal:
        played(results.playback(), faults, task, **settings)
    assert named in str(refusal.value).partition("nearest")[2]


def test_a_selection_plays_only_its_own_runs(results):
    with pytest.raises(ValueError, match="not recorded"):
        af.run_agent(results.hold_out("bank/read").playback(), "bank/read")


def test_a_live_run_is_never_paired_with_a_recorded_one(results):
    model = results.playback()
    clean, faulty = af.run_agent(model, "bank/pay"), played(model, FAULT)
    for pair in ((clean_run(), faulty), (clean, faulty_run("storm"))):
        with pytest.raises(ValueError, match="live"):
            af.trace(*pair)
    with pytest.raises(ValueError, match="playback"):
        af.trace(clean_run(), faulty_run("storm"), model=model)
    assert af.trace(results.run("run-0"), faulty).outcome == "storm"


def test_settings_choose_among_parts_and_a_guarded_run_has_the_unguarded_twin(tmp_path):
    guards = {"guards": [{"name": "retry", "cap": 2, "temperature": None}]}
    for part, settings, outcome in (("guarded", guards, "recovered"), ("plain", {}, "malformed")):
        study = StudyBuilder(tmp_path / part)
        twin = study.clean(clean_run())
        faulty = faulty_run(outcome, settings=SETTINGS | settings)
        study.added.append(("faulted", faulty, {"design": "fresh", "twin": twin}))
        study.added += [("idle", replace(twin[1], settings=faulty.settings), {"design": "guarded", "twin": twin})]
        study.write()
    results = af.load_results(tmp_path)
    for model, settings, outcome in (
        (results.playback(), {}, "malformed"),
        (results.playback(), {"guards": "retry"}, "recovered"),
        (results.parts["guarded"].playback(), {}, "recovered"),
    ):
        assert af.trace(af.run_agent(model, "bank/pay"), played(model, FAULT, **settings)).outcome == outcome


@pytest.mark.slow
def test_recorded_teams_guards_and_api_faults_play_without_torch_or_inspect():
    script = """
import sys, agentfault as af
for group, part, settings in ("teams", "manager", {"team": "manager"}), ("guards", "retry", {"guards": "retry"}):
    results = af.load_results(recorded=group)
    model = results.playback()
    for run_id in results.runs.query("part == @part and fault != '' and fault == fault").run_id[::5]:
        case = results.run(run_id)
        clean = af.run_agent(model, case.task, team=settings.get("team"))
        with af.inject(model, case.faults):
            found = af.trace(clean, af.run_agent(model, case.task, **settings))
        assert found.faulty == case and found.clean == results.trace(run_id).clean and repr(found)
print("loaded:", [name for name in ("torch", "transformers", "inspect_ai") if name in sys.modules])
"""
    assert "loaded: []" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.slow
def test_an_own_task_plays_back_until_it_is_edited_and_a_rescored_study_is_not_extended(tmp_path):
    task, model = af.make_task("Say yes.", check=lambda state: True, name="yes"), scripted_model(["Yes."])
    results = af.run_campaign(model, task, faults=1, out=tmp_path / "study", progress=False)
    assert af.run_agent(results.playback(), task) == af.run_agent(model, task)
    with pytest.raises(ValueError, match="edited"):
        af.run_agent(results.playback(), af.make_task("Say no.", check=lambda state: True, name="yes"))
    assert not results.rescore(lambda run: 0, out=tmp_path / "new").unfinished
    with pytest.raises(ValueError, match="grader"):
        af.run_campaign(model, task, faults=2, out=tmp_path / "new", progress=False)
