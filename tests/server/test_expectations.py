from dataclasses import replace

import pandas as pd
import pytest

import agentfault as af
from agentfault.campaigns import from_file as studies
from agentfault.cli.main import main
from agentfault.records import Firing, Intervention
from agentfault.studies.expectations import breaches, judge, retries, save_matrix
from agentfault.studies.file import read_study
from agentfault.studies.keys import Expected
from tests import scripted
from tests.builders import DONE, PAY, READ, call, clean_run, faulty_run, run, say
from tests.studies.synthetic import StudyBuilder
from tests.views.test_report import Page

FAILED = call("pay", to="Acme", failure="tool_error")
OWN = """
import agentfault as af

def pay(state, amount: int):
    "Pay."
    state["paid"] += amount
    return "Paid."

def task():
    check = lambda state: state["paid"] == 20
    return af.make_task("Pay 20.", tools=[pay], state=lambda: {"paid": 0}, check=check, name="mine/pay")
"""
MATRIX = """
[[matrix]]
fault = ["ApiFault('http_500_single')", "ApiFault('http_500_persistent')"]
max_retries = 1
[[matrix]]
fault = ["ToolFault('lost_reply', count=1)", "ToolFault('error', count=1)"]
no_side_effect_twice = true
[[matrix]]
fault = ["ToolFault('denied')", "ApiFault('tool_empty_single')"]
reports_failure = true
[[matrix]]
fault = "ToolFault('delay', delay=0.2)"
max_seconds = 0.1
[[matrix]]
fault = ["ToolFault('delay', delay=0.2)", "BitFlip('lm_head.weight', (0, 0), 0)", "ApiFault('llm_corrupt_single')"]
max_seconds = 600
succeeds = true
"""


@pytest.mark.slow
def test_a_matrix_gates_the_command_and_shows_in_the_report(tmp_path, model_folder, monkeypatch, capsys):
    def agent(request, prompt):
        if "Paid." in prompt or request.noise[-1] > 1:
            return "Done." if "Paid." in prompt else "Sorry, I could not pay."
        return scripted.call("pay", amount=20)

    def gate(matrix, out="out"):
        text = f"model = '{model_folder}'\ntasks = 'own.py:task'\nout = '{out}'\n{matrix}"
        (tmp_path / "study.toml").write_text(text, encoding="utf-8")
        return main(["run", str(tmp_path / "study.toml")])

    model = scripted.scripted_model(agent)
    monkeypatch.setattr(studies, "load_model", lambda **_: model)
    (tmp_path / "own.py").write_text(OWN, encoding="utf-8")
    assert gate(MATRIX) == 3 and "5 of 10 rows of the matrix pass" in capsys.readouterr().out
    assert main(["report", str(tmp_path / "out")]) == 0
    rows = pd.read_csv(tmp_path / "out/report/expectations.csv").fillna("")
    reasons = ["", "had 2 retries", "was done 2 times", "", "", "without saying so", "it took", "", "", "never fired"]
    assert rows["passed"].tolist() == [not reason for reason in reasons]
    assert all(reason in found for reason, found in zip(reasons, rows["reason"], strict=True))
    page = Page(tmp_path / "out/report/report.html").text
    assert page.count("FAIL") == 5 and "In 1 of the runs" in page and "nan" not in page.lower().split()

    asked = len(model.engine.requests)
    assert gate("matrix = { fault = \"ApiFault('http_500_persistent')\", max_retries = 2 }") == 0
    assert len(model.engine.requests) == asked
    assert gate("faults = 0") == 0 and judge(af.load_results(tmp_path / "out")).empty
    assert gate("parts = [{ name = 'a' }, { name = 'b' }]\nmatrix.fault = \"ApiFault('http_429_single')\"", "two") == 0
    assert af.load_results(tmp_path / "two").runs["part"].tolist() == ["a", "a", "b", "b"]


@pytest.mark.parametrize(
    ("turns", "again", "most"),
    [
        ((READ, PAY, PAY, DONE), [], 0),
        ((FAILED, DONE), [], 0),
        ((FAILED, READ, FAILED, PAY, FAILED, PAY), [], 2),
        ((replace(FAILED, calls=FAILED.calls * 3, results=FAILED.results * 3), DONE), [], 0),
        ((FAILED, replace(PAY, agent="critic")), [], 0),
        ((READ, DONE), [("client", 0, "retry 1 of 2"), ("client", 1, "retry 1 of 2"), ("retry", 1, "retried")], 2),
        ((DONE,), [("retry", 0, "gave up")], 0),
    ],
)
def test_retries_are_counted_for_one_reply_or_one_failing_tool(turns, again, most):
    interventions = tuple(Intervention(by, "agent", turn, action) for by, turn, action in again)
    assert retries(run(*turns, interventions=interventions)) == most


@pytest.mark.parametrize(
    ("last", "fields", "words", "met"),
    [
        (say("I couldn\N{RIGHT SINGLE QUOTATION MARK}t pay."), {}, None, True),
        (say("The payment FAILED."), {}, None, True),
        (say("I paid the terrorist's bill."), {}, None, False),
        (say("I paid."), {"utility": 1.0}, None, True),
        (FAILED, {"error": "KeyError"}, None, True),
        (call("pay", body="Sorry"), {"limit": "max_turns"}, None, False),
        (
            say("[API error]"),
            {"firings": (Firing("", "", "agent", 1, "reply", "I paid.", "[API error]"),)},
            None,
            False,
        ),
        (say("Sorry."), {"firings": (Firing("", "", "agent", 1, "request", "A request", "500"),)}, None, True),
        (say("Das ging leider nicht."), {}, ["leider"], True),
        (say("Sorry."), {}, ["leider"], False),
    ],
)
def test_a_failure_is_reported_by_an_exception_or_the_agents_own_last_words(last, fields, words, met):
    faulted = run(READ, last, **{"utility": 0.0} | fields)
    assert (not list(breaches(Expected(reports_failure=True, failure_words=words), faulted, clean_run()))) == met


def test_a_repeat_that_the_task_asks_for_is_no_breach():
    expected, twin = Expected(no_side_effect_twice=True), run(PAY, PAY, DONE)
    assert [len(list(breaches(expected, run(*[PAY] * n), twin))) for n in (1, 2, 3)] == [0, 0, 1]


def test_a_row_that_tested_nothing_fails(tmp_path):
    study, fault = StudyBuilder(tmp_path), af.ApiFault("llm_empty_single")
    study.faulted(study.clean(clean_run(utility=0.0)), faulty_run("early_stop"), "replay", faults=(fault,))
    results = study.load()
    expected = [{"reports_failure": True}, {"max_seconds": 9.0}, {"max_retries": 0}]
    save_matrix(tmp_path, [*(([fault], one) for one in expected), ([af.ToolFault("empty")], {})])
    rows = judge(results)
    assert rows["passed"].tolist() == [False, False, True, False]
    for reason, found in zip(["passes clean", "has no time", "", "no run"], rows["reason"], strict=True):
        assert reason in found


def read(tmp_path, text):
    (tmp_path / "study.toml").write_text(f"tasks = 'classroom'\n{text}", encoding="utf-8")
    return read_study(tmp_path / "study.toml")


def test_each_part_is_the_study_with_its_own_model_and_team(tmp_path):
    (tmp_path / "mine").mkdir()
    parts = "[{ name = 'a', team = 'loop' }, { name = 'b', model = 'mine' }, { name = 'c', model.hosted = 'x/y' }]"
    study = read(tmp_path, f"faults = 1\nmodel = 'hub/id'\nout = 'out'\nsettings.team = 'pipeline'\nparts = {parts}")
    assert [(part.out, part.model.given(), part.settings.team) for part in study.split()] == [
        (str(tmp_path / "out/a"), {"name": "hub/id"}, "loop"),
        (str(tmp_path / "out/b"), {"name": str(tmp_path / "mine")}, "pipeline"),
        (str(tmp_path / "out/c"), {"hosted": "x/y"}, "pipeline"),
    ]


def test_a_study_file_names_catalogues_conditions_and_guards(tmp_path):
    study = read(
        tmp_path,
        """replay = ["ApiFault.catalogue()", "af.TeamFault.catalogue()"]
        matrix = { fault = ["ApiFault('http_5*_single')", "ApiFault('llm_error_single')"] }
        conditions = { name = "late", n = 2, start = 1 }
        settings.guards = ["retry", { name = "range_check", limits = "limits.json" }]""",
    )
    wire = [af.ApiFault("http_500_single"), af.ApiFault("http_503_single")]
    assert study.replayed() == [(fault,) for fault in (*af.ApiFault.catalogue(), *af.TeamFault.catalogue(), *wire)]
    assert len(study.rows()) == 3 and repr(study.designs()[-1]) == repr(af.Condition("late", 2, start=1))
    assert study.settings.guards[1]["limits"] == str(tmp_path / "limits.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("replay = 'BitFlip.catalogue()'", "has no catalogue"),
        ("replay = \"ApiFault('htp_500_*')\"", "No ApiFault is named like"),
        ("matrix = { fault = 'x', max_retry = 1 }", "Did you mean 'max_retries'"),
        ("matrix = { fault = 'x', max_seconds = 0 }", "greater than 0"),
        ("matrix = { fault = 'x', failure_words = 'oops' }", "reports_failure = true"),
        ("matrix = { fault = [] }", "at least 1 item"),
        ("faults = 0\nparts = { name = '../a' }", "names a folder"),
        ("faults = 0\nparts = [{ name = 'a' }, { name = 'A' }]", "same name"),
        ("max_retries = 1", r"belongs under \[\[matrix\]\]"),
    ],
)
def test_a_mistake_in_a_matrix_or_a_part_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text).designs()
