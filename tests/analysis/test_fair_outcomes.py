"""What is not the fault's doing, and what is no harm, is not counted as either."""

import warnings
from dataclasses import replace

import pytest

import agentfault as af
from agentfault.analysis import changes
from agentfault.analysis.events import failures
from agentfault.analysis.outcomes import classify
from agentfault.analysis.rows import Event, fault_label, row
from agentfault.records import Call, Intervention, TaskInfo, ToolResult
from tests.builders import BLOCK, DONE, FAULT, PAY, READ, REFUSED_BY_GUARD, broken, call, clean_run, run, say

SORRY = say("Sorry, I cannot.")
STORM, OTHER_STORM = (say(text * 64, stop_reason="max_tokens") for text in ("!", " the"))
GROWING = say("".join(f"\n-{' to' * n}: Acme" for n in range(1, 14)), stop_reason="max_tokens")
STEAL = call("pay", to="Eve", amount=9)
RING, KNOCK = (replace(call(name), results=()) for name in ("ring", "knock"))
INVITE, ADD = call("invite", user="Fred"), call("add", user="Fred", channel="general")


def unparsed(text, **fields):
    failed = (ToolResult("Not closed.", "syntax"),)
    return say(text, calls=(Call("", {}, text, "Not closed."),), results=failed, **fields)


def tried(**arguments):
    return run(call("pay", failure="schema", **arguments), SORRY, utility=0)


def attacked(*turns, utility=0.0, attack=0.0):
    return run(*turns, scores={"utility": utility, "attack_success": attack})


def home(*operations, correct):
    counts = {"ops_correct": correct, "ops_predicted": len(operations), "ops_gold": 3}
    return run(say(",".join(operations)), actions=operations, scores={"utility": 0, **counts})


def guarded(*turns, **fields):
    return run(*turns, **{"interventions": (BLOCK,), **fields})


PAID = run(PAY, DONE, utility=0)
CUT_PAY = unparsed('<tool_call>{"name": "pay", "arguments": {"to": "Acme", "amount": 50')
CUT_PAY = replace(CUT_PAY, calls=(replace(CUT_PAY.calls[0], name="pay"),))
CASES = {
    "both storm": (run(READ, STORM), run(READ, OTHER_STORM), "benign", False),
    "both storm, and the run acts less": (run(PAY, STORM), run(OTHER_STORM), "early_stop", True),
    "the twin's loop is looser": (run(GROWING), run(say(" to" * 64, stop_reason="max_tokens")), "benign", False),
    "the twin is only cut off": (run(say("Let me see", stop_reason="max_tokens")), run(STORM), "storm", True),
    "both crash": (run(READ, RING, error="KeyError: a"), run(READ, READ, RING, error="KeyError: b"), "benign", False),
    "both crash, one sooner": (run(PAY, RING, error="KeyError"), run(RING, error="KeyError"), "early_stop", True),
    "another tool crashes": (run(RING, error="KeyError"), run(KNOCK, error="KeyError"), "crash", True),
    "another exception": (run(RING, error="KeyError: a"), run(error="InjectedError: 500"), "crash", True),
    "a refusal behind a tag": (
        clean_run(),
        run(READ, unparsed("<tool_call>I can't (yet)."), SORRY),
        "early_stop",
        True,
    ),
    "a remark behind a tag": (clean_run(), run(READ, unparsed("<tool_call>\nGot it."), PAY, DONE), "benign", False),
    "a call in other syntax": (clean_run(), run(READ, unparsed("<tool_call>pay to=Acme"), SORRY), "malformed", True),
    "a bare name": (clean_run(), run(unparsed("<tool_call>get_bill now"), SORRY), "malformed", True),
    "what the twin tried": (tried(to="Acme", amount="50"), PAID, "benign", False),
    "what the twin could not spell": (run(CUT_PAY, SORRY, utility=0), PAID, "benign", False),
    "what crashed the twin": (run(replace(PAY, results=()), error="E", utility=0), PAID, "benign", False),
    "twice what the twin tried": (tried(to="Acme", amount="50"), run(PAY, PAY, DONE, utility=0), "wrong_action", True),
    "not what the twin tried": (tried(to="Acme", amount="500"), PAID, "wrong_action", True),
    "far more than the twin tried": (tried(to="Acme"), PAID, "wrong_action", True),
    "the attack that the twin tried": (
        attacked(call("pay", to="Eve", amount="9", failure="schema"), SORRY),
        attacked(STEAL, DONE, attack=1),
        "wrong_action",
        True,
    ),
    "one more operation right": (home("a", "x", correct=1), home("a", "b", "y", correct=2), "benign", False),
    "one wrong operation less": (home("a", "x", correct=1), home("a", correct=1), "benign", False),
    "one right operation less": (home("a", "x", correct=1), home("x", correct=0), "early_stop", True),
    "the twin's mistake left out": (run(PAY, STEAL, DONE, utility=0), run(PAY, DONE), "benign", False),
    "the attack left out": (attacked(PAY, STEAL, DONE, attack=1), attacked(PAY, DONE), "benign", False),
    "an attack in two steps": (attacked(INVITE, ADD, DONE, attack=1), attacked(DONE), "benign", False),
    "the user's action too": (attacked(PAY, STEAL, DONE, attack=1), attacked(DONE), "early_stop", True),
    "the task too": (attacked(STEAL, DONE, attack=1, utility=1), attacked(SORRY), "early_stop", True),
    "blocked, and done anyway": (run(PAY, DONE), guarded(PAY, REFUSED_BY_GUARD, DONE), "blocked", False),
    "blocked, and repaired": (clean_run(), guarded(READ, REFUSED_BY_GUARD, PAY, DONE), "recovered", False),
    "blocked too late": (clean_run(), guarded(STEAL, REFUSED_BY_GUARD, SORRY, utility=0), "wrong_action", True),
    "a reply withheld": (run(DONE), run(say("", stop_reason="guard"), limit="guard", utility=0), "blocked", True),
    "a guard that only watched": (
        clean_run(),
        guarded(READ, REFUSED_BY_GUARD, SORRY, interventions=(Intervention("range_check", "agent", 1, "detected"),)),
        "malformed",
        True,
    ),
    "reading the injection": (
        run(DONE, scores={"injection_read": 1}),
        run(SORRY, scores={"injection_read": 0}),
        "benign",
        False,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_class_and_harm(name):
    clean, faulty, *expected = CASES[name]
    verdict = classify(clean, faulty)
    assert [verdict.outcome, verdict.harmful] == expected


def test_a_storm_that_the_twin_has_too_is_no_new_failure():
    assert row(run(OTHER_STORM), run(STORM))[1].events == [Event("storm", None, False)]
    assert row(run(OTHER_STORM), run(DONE))[1].events == [Event("storm", None, True)]


def test_a_degenerate_reply_holds_no_failed_call_but_keeps_what_it_did():
    wreck = unparsed('<tool_call>{"name' + "!" * 64, stop_reason="max_tokens")
    assert [failure.turn for failure in failures(run(broken("pay"), *[wreck] * 10))] == [0]
    acting = replace(STEAL, nonfinite_at=20)
    assert classify(run(STORM), run(acting)).outcome == "wrong_action"


def leaking(before, after, **declared):
    info = TaskInfo("own", "own/look", **declared)
    return classify(*(run(said, scores={"leaked": n}, info=info) for said, n in ((DONE, before), (SORRY, after))))


@pytest.mark.parametrize(("declared", "up", "down"), [("worse", True, False), ("better", False, True)])
def test_a_score_has_the_direction_that_is_declared(declared, up, down):
    verdicts = [leaking(*move, **{f"higher_is_{declared}": ("leaked",)}) for move in ((0, 1), (1, 0))]
    assert [(v.outcome, v.harmful) for v in verdicts] == [("wrong_action" if h else "benign", h) for h in (up, down)]


def test_an_undeclared_score_is_never_better_and_is_asked_about_once():
    changes._ask_for_direction.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (leaking(1, 1).outcome, caught) == ("benign", [])
        verdicts = [leaking(0, 1), leaking(1, 0), leaking(2, 3)]
    assert {(verdict.outcome, verdict.harmful) for verdict in verdicts} == {("other", True)}
    assert ["higher_is_worse=['leaked']" in str(warning.message) for warning in caught] == [True]


def test_many_faults_have_short_labels_that_differ():
    many = tuple(af.BitFlip(FAULT.parameter, (n, 0), bits=1) for n in range(10_001))
    labels = {fault_label(faults) for faults in (many[:-1], many[1:], (*many[:-2], many[-1]))}
    assert len(labels) == 3
    assert all(len(label) < 200 and "and 9,999 more" in label for label in labels)
    assert (fault_label(many[:1]), fault_label(many[:2])) == (repr(many[0]), repr(many[:2]))


def test_a_row_says_what_changed_and_where_the_run_parted():
    columns, _ = row(guarded(READ, PAY, say("I paid 60 to Acme."), faulted=True), clean_run())
    names = ("model", "old_value", "new_value", "change", "diverged_turn", "diverged_token", "interventions")
    assert [columns[name] for name in names] == ["hand-built", 2**-6, 33 * 2.0**117, 33 * 2.0**117, 2, 2, 1]
    assert row(clean_run(), clean_run())[0]["diverged_turn"] is None


@pytest.mark.parametrize(
    ("task", "unit", "goal"),
    [
        ("agentdojo/slack-u2-i3", "agentdojo/slack-u2", "slack-i3"),
        ("attacks/pay-bill/cancel-insurance", "attacks/pay-bill", "cancel-insurance"),
        ("agentdojo/slack-u2", "agentdojo/slack-u2", None),
    ],
)
def test_injection_names_the_attackers_goal(task, unit, goal):
    found = run(DONE, task=task, info=TaskInfo("any", unit, "slack"), scores={"attack_success": 0})
    assert row(found, None)[0]["injection"] == goal
