"""What an agent is told after a failed call."""

import pytest
from inspect_ai.agent import react

import agentfault as af
from agentfault.tasks.base import Suite
from tests.agents.bank import FAULT, bank, open_account, pay
from tests.scripted import call, scripted_model

REMINDER = "That call failed. Correct it and call the tool again. The request was: Pay 20."
TOO_MUCH = call("pay", amount=500)


def payer(first):
    """Makes the call `first`, and corrects it only when it is reminded."""

    def script(request, prompt):
        if request.noise[2] not in ("agent", "worker") or "Paid." in prompt:
            return call("submit", answer="Done.") if "submit" in prompt else "Done."
        return call("pay", amount=20) if "That call failed" in prompt else "Sorry." if request.noise[-1] else first

    return scripted_model(script)


@pytest.mark.parametrize(
    "first",
    [TOO_MUCH, call("pay", amount="x"), call("pya"), "<tool_call>{</tool_call>", TOO_MUCH * 2 + call("get_balance")],
    ids=["error", "schema", "unknown", "syntax", "several"],
)
def test_one_reminder_follows_the_results_and_stays_in_the_history(first):
    model = payer(first)
    run = af.run_agent(model, bank(), feedback="reminder")
    assert ([turn.feedback for turn in run.turns], run.scores["utility"]) == ([REMINDER, "", ""], 1)
    second, third = (model.tokenizer.decode(turn.prompt_ids) for turn in run.turns[1:])
    assert third.startswith(second) and third.count(REMINDER) == 1
    assert second.rindex(run.turns[0].results[-1].text) < second.index(REMINDER)
    assert run.settings["feedback"] == "reminder" and REMINDER in run._repr_html_()


def test_by_default_the_agent_reads_only_the_error():
    run = af.run_agent(payer(TOO_MUCH), bank())
    assert [(turn.text, turn.feedback) for turn in run.turns] == [(TOO_MUCH, ""), ("Sorry.", "")]


def test_a_result_that_its_suite_reads_as_an_error_is_a_failure(monkeypatch):
    for suite in (Suite, *Suite.__subclasses__()):
        monkeypatch.setattr(suite, "failed", lambda self, call, text: text == "100")
    assert af.run_agent(payer(call("get_balance")), bank(), feedback="reminder").turns[0].feedback == REMINDER


@pytest.mark.parametrize("team", [None, "pipeline"])
def test_it_reaches_a_solver_with_its_own_loop_and_a_teams_worker(team):
    task = bank(setup=open_account(), solver=react(tools=[pay()])) if team is None else bank()
    run = af.run_agent(payer(TOO_MUCH), task, team=team, feedback="reminder")
    (told,) = (turn for turn in run.turns if turn.feedback)
    assert told.feedback.startswith(REMINDER) and told.text == TOO_MUCH and run.scores["utility"] == 1


def test_a_function_sees_each_failed_call_once():
    seen = []

    def advice(call, result):
        seen.append((call.name, result.failure, result.text))
        return f"That call failed: {call.arguments}" if call.name == "pay" else None

    run = af.run_agent(payer(TOO_MUCH + call("pya") + call("get_balance")), bank(), feedback=advice)
    assert [turn.feedback for turn in run.turns] == ["That call failed: {'amount': 500}", "", ""]
    assert seen[0] == ("pay", "tool_error", "Error: Not enough money.") and [s[1] for s in seen[1:]] == ["unknown_tool"]


@pytest.mark.parametrize(
    ("feedback", "error"),
    [("remind", "Did you mean 'reminder'"), (None, "or a function"), (lambda *_: 3, "must return")],
)
def test_bad_feedback_is_an_error_and_never_an_outcome(feedback, error):
    with pytest.raises((TypeError, ValueError), match=error):
        af.run_agent(payer(TOO_MUCH), bank(), feedback=feedback)


@pytest.mark.slow
def test_twins_share_it_and_a_study_keeps_it(tmp_path):
    def campaign(text):
        options = {"faults": [FAULT], "out": tmp_path, "progress": False}
        return af.run_campaign(payer(TOO_MUCH), bank(), feedback=lambda call, result: text, **options)

    results = campaign("That call failed!")
    assert [results.run(id).turns[0].feedback for id in results.runs["run_id"]] == ["That call failed!"] * 2
    assert results.runs["feedback"].str.startswith("<lambda> ").all()
    assert len(campaign("That call failed!").runs) == 2
    with pytest.raises(ValueError, match="another study: feedback"):
        campaign("Again.")
