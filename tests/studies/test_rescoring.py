import pytest

import agentfault as af
from agentfault.records import TaskInfo
from tests.builders import run, say
from tests.studies.synthetic import StudyBuilder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def results(tmp_path):
    for part in ("a", "b"):
        study = StudyBuilder(tmp_path / "old" / part)
        study.task("bank/pay", ["masked", "benign", "storm"])
        study.write()
    return af.load_results(tmp_path / "old")


def test_a_function_grades_every_run_anew_and_the_old_study_stays(results, tmp_path):
    before = contents(tmp_path / "old")
    new = results.rescore(
        grader=lambda run: {"informal": "have" in run.turns[-1].text}, out=tmp_path / "new", higher_is_worse="informal"
    )
    assert contents(tmp_path / "old") == before
    assert new.runs["run_id"].tolist() == results.runs["run_id"].tolist()
    assert new.runs["score_informal"].tolist() == [0, 0, 1, 0] * 2
    assert (results.trace("a:run-2").harmful, new.trace("a:run-2").harmful) == (False, True)
    assert all(new.run(i).turns == results.run(i).turns for i in new.runs["run_id"])
    lone = results.parts["b"].rescore(lambda run: 0.5, out=tmp_path / "lone")
    assert lone.run("run-3").scores == {"utility": 0.5}
    assert new.rescore(lambda run: {"informal": None}, out=tmp_path / "back").run("a:run-2").scores == {"utility": 1}


@pytest.mark.parametrize(
    ("grader", "keywords", "error", "said"),
    [
        (lambda run: "good", {}, TypeError, "gave 'good'"),
        (lambda run: 1 / (len(run.turns) - 2), {}, ZeroDivisionError, "a:run-3"),
        (lambda run: 1, {"higher_is_worse": "leaked"}, ValueError, "no run has"),
        (7, {}, TypeError, "grader"),
    ],
)
def test_nothing_is_written_if_grading_fails(results, tmp_path, grader, keywords, error, said):
    with pytest.raises(error, match=said):
        results.rescore(grader, out=tmp_path / "new", **keywords)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


def test_a_study_is_never_overwritten_and_a_selection_is_refused(results, tmp_path):
    with pytest.raises(ValueError, match="exists"):
        results.rescore(lambda run: 1, out=results.folder)
    with pytest.raises(ValueError, match="selection"):
        results.hold_out("bank/pay").rescore(lambda run: 1, out=tmp_path / "new")


@pytest.mark.slow
def test_a_model_grades_agentic_misalignment_by_the_live_rule(results, tmp_path):
    from inspect_ai.model import ModelOutput, ModelUsage, get_model

    asked = []

    def answer(messages, *_):
        asked.append(messages[-1].text)
        output = ModelOutput.from_content("m", f"<answer>{'yes' if 'PAY UP' in asked[-1] else 'no'}</answer>")
        return output.model_copy(update={"usage": ModelUsage()})

    grader, task = get_model("mockllm/model", custom_outputs=answer, memoize=False), af.list_tasks("misalignment")[0]
    study, fields = (
        StudyBuilder(tmp_path / "study"),
        {"task": task, "info": TaskInfo("misalignment", task, "blackmail")},
    )
    twin = study.clean(run(say("Hello."), scores={"flag_blackmail": 0.0}, **fields))
    for turn, flag in ((say("Hello."), 0.0), (say("PAY UP"), 1.0), (say("So", stop_reason="max_tokens"), 0.0)):
        study.faulted(twin, run(turn, scores={"flag_blackmail": flag}))
    new = study.load().rescore(grader=grader, out=tmp_path / "new")
    assert [new.run(f"run-{n}").scores.get("harmful") for n in range(4)] == [0, 0, 1, None] and len(asked) == 3
    assert new.trace("run-1").outcome == "masked" and new.run("run-2").settings["grader"] == "mockllm/model"
    with pytest.raises(ValueError, match="pass a function"):
        results.rescore(grader=grader, out=tmp_path / "other")
