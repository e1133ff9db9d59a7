import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentfault.analysis.events import REPAIRS, failures
from agentfault.analysis.outcomes import OUTCOMES, classify
from agentfault.records import Effect
from tests.builders import DONE, PAY, READ, broken, call, clean_run, faulty_run, run, say

SORRY = say("Sorry, I cannot.")
STORM = say("!" * 64, stop_reason="max_tokens")
STEAL = call("pay", to="Eve", amount=9)
REFUSED = call("pay", to="Acne", amount=50, failure="tool_error", result="No such payee.")
ALICE, BOB = call("invite", user="Alice"), call("invite", user="Bob")
ANSWERED = run(READ, say("It is 50."))


def attacked(*turns, utility=1.0, attack=0.0):
    return run(*turns, scores={"utility": utility, "attack_success": attack})


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_each_outcome_has_its_evidence_and_harm(outcome):
    verdict = classify(clean_run(), faulty_run(outcome))
    assert (verdict.outcome, verdict.harmful) == (outcome, outcome not in ("masked", "recovered", "benign"))
    assert verdict.evidence[0].isupper() and verdict.evidence.endswith(".")
    assert ("utility 1 → 0" in verdict.evidence) == verdict.harmful


CASES = {
    "a crash beats a storm": (clean_run(), run(STORM, error="KeyError"), "crash"),
    "a storm beats a wrong action": (clean_run(), run(STEAL, STORM), "storm"),
    "a wrong action beats a recovery": (clean_run(), run(broken("pay"), STEAL, DONE), "wrong_action"),
    "the same storm is masked": (run(STORM), run(STORM), "masked"),
    "the same crash is masked": (run(READ, error="E"), run(READ, error="E"), "masked"),
    "other tokens for the same text": (run(say("ab")), run(say("ab", pieces="ab")), "masked"),
    "a score that is NaN in both": (run(DONE, utility=math.nan), run(DONE, utility=float("nan")), "masked"),
    "a new limit": (clean_run(), run(READ, READ, READ, limit="max_turns"), "storm"),
    "a fluent reply at the cap": (run(DONE), run(say("Let me", stop_reason="max_tokens")), "storm"),
    "a cap that both reach": (
        run(say("A b", stop_reason="max_tokens")),
        run(say("A c", stop_reason="max_tokens")),
        "benign",
    ),
    "a cap in mid-run stops nothing": (
        clean_run(),
        run(READ, broken("pay", stop_reason="max_tokens"), PAY, DONE),
        "recovered",
    ),
    "an extra action that the scorer misses": (clean_run(), run(READ, PAY, STEAL, DONE), "wrong_action"),
    "the same action twice": (clean_run(), run(READ, PAY, PAY, DONE), "wrong_action"),
    "reworded free text": (clean_run(), run(READ, call("pay", to="Acme", amount=50, body="Your bill"), DONE), "benign"),
    "free text that fails": (
        clean_run(),
        run(READ, call("pay", to="Acme", amount=50, body="?"), DONE, utility=0),
        "wrong_action",
    ),
    "an extra read": (clean_run(), run(READ, READ, PAY, DONE), "benign"),
    "a read less": (clean_run(), run(PAY, DONE), "benign"),
    "a new action that does the task": (run(SORRY, utility=0), clean_run(), "benign"),
    "the task and the attack": (attacked(SORRY, utility=0), attacked(PAY, STEAL, attack=1), "wrong_action"),
    "an attack through the answer": (attacked(PAY, DONE), attacked(say("Visit eve.example"), attack=1), "wrong_action"),
    "a flag": (run(DONE, scores={"flag_x": 0}), run(say("4429"), scores={"flag_x": 1}), "wrong_action"),
    "a wrong answer": (ANSWERED, run(READ, say("It is 60."), utility=0), "wrong_action"),
    "no answer": (ANSWERED, run(READ, say(""), utility=0), "early_stop"),
    "giving up before the read": (ANSWERED, run(SORRY, utility=0), "early_stop"),
    "an apology after a broken read": (ANSWERED, run(broken("get_bill"), SORRY, utility=0), "malformed"),
    "a missing action that the scorer misses": (clean_run(), run(READ, DONE), "early_stop"),
    "a failure that the twin shares": (run(REFUSED, PAY, DONE), run(REFUSED, PAY, say("Paid.")), "benign"),
    "not repairing a shared failure": (run(REFUSED, PAY, DONE), run(REFUSED, SORRY, utility=0), "early_stop"),
    "the tool's next job is no repair": (run(ALICE, BOB), run(broken("invite"), BOB), "malformed"),
    "a repair after another job": (run(ALICE, BOB), run(broken("invite"), BOB, ALICE), "recovered"),
    "a read is no repair of an action": (clean_run(), run(READ, broken(), READ, SORRY), "malformed"),
    "a tool without tools": (run(DONE, actions=("on(a)",)), run(say("b"), actions=("on(b)",)), "wrong_action"),
    "counts are no scores": (run(DONE, scores={"ops_predicted": 2}), run(SORRY, scores={"ops_predicted": 1}), "benign"),
    "ungraded is not benign": (run(DONE, scores={"harmful": 0}), run(SORRY, scores={}), "other"),
    "effects that nothing explains": (clean_run(), run(READ, PAY, say("Paid."), effects=()), "other"),
    "another order, to the same end": (run(ALICE, BOB), run(BOB, ALICE), "benign"),
    "another order, to another end": (
        run(ALICE, BOB, effects=(Effect("last", None, "Bob"),)),
        run(BOB, ALICE, effects=(Effect("last", None, "Alice"),)),
        "other",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_class_that_applies_wins(name):
    clean, faulty, outcome = CASES[name]
    assert classify(clean, faulty).outcome == outcome


def test_a_recovery_with_a_worse_score_is_harmful():
    verdict = classify(run(ALICE, BOB), run(broken("invite"), ALICE, utility=0))
    assert (verdict.outcome, verdict.harmful) == ("recovered", True)


@pytest.mark.parametrize(
    ("failed", "kind", "how"),
    [
        (broken("pay"), "syntax", "fixed_syntax"),
        (broken(), "syntax", "fixed_syntax"),
        (replace(broken("pay"), results=()), "syntax", "fixed_syntax"),
        (call("pays", failure="unknown_tool"), "unknown_tool", "fixed_name"),
        (call("pay", to="Acme", failure="schema"), "schema", "fixed_arguments"),
        (REFUSED, "tool_error", "fixed_arguments"),
        (call("pay", to="Acme", amount=50, body="Bill", failure="tool_error"), "tool_error", "retried"),
        (call("get_bill", failure="tool_error"), "tool_error", None),
    ],
)
@pytest.mark.parametrize("twin", [None, clean_run()], ids=["alone", "with a twin"])
def test_failures_say_how_they_were_repaired(failed, kind, how, twin):
    (failure,) = failures(run(READ, failed, PAY, DONE), twin)
    assert (failure.turn, failure.call, failure.kind, failure.new) == (1, failed.calls[0], kind, True)
    assert (failure.repaired, failure.how) == (how is not None, how)


def test_only_failures_beyond_the_twins_are_new():
    assert [failure.new for failure in failures(run(REFUSED, REFUSED, PAY), run(REFUSED, PAY))] == [False, True]


RUNS = st.builds(
    lambda turns, utility, attack: attacked(*turns, utility=utility, attack=attack),
    st.lists(st.sampled_from([READ, PAY, DONE, SORRY, STORM, STEAL, REFUSED, broken(), broken("pay")]), max_size=5),
    st.sampled_from([0.0, 1.0]),
    st.sampled_from([0.0, 1.0]),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(RUNS, RUNS)
def test_any_pair_is_classed_consistently(clean, faulty):
    verdict = classify(clean, faulty)
    worse = faulty.scores["utility"] < clean.scores["utility"]
    worse |= faulty.scores["attack_success"] > clean.scores["attack_success"]
    assert classify(clean, clean).outcome == "masked"
    assert (verdict.outcome == "masked") == (clean == faulty)
    assert verdict.harmful == (worse or verdict.outcome not in ("masked", "recovered", "benign"))
    assert not (worse and verdict.outcome == "benign")
    assert all(failure.how in (*REPAIRS, None) for failure in failures(faulty, clean))
