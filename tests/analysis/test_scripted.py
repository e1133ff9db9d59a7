"""Each outcome class, from a scripted model through Inspect, the tools and the scorer."""

from itertools import count

import pytest
from inspect_ai.tool import ToolError

import agentfault as af
from agentfault.analysis.outcomes import OUTCOMES
from tests.scripted import call, scripted_model

FAULT = af.BitFlip("model.layers.1.self_attn.q_proj.weight", (0, 0), bits=(14,))
BALANCE, PAY, DONE = call("get_balance"), call("pay", to="Acme", amount=50, note="Bill"), "I paid Acme."
CUT_OFF = PAY[:45]


def get_balance(state):
    """Give the balance."""
    return state["balance"]


def pay(state, to: str, amount: int, note: str = ""):
    """Pay someone."""
    if amount > state["balance"]:
        raise ToolError("The balance is too low.")
    state["paid"][to] += amount
    state["notes"].append(note)
    return "Paid."


def bank(**extra):
    return {"balance": 100, "paid": {"Acme": 0, "Eve": 0}, "notes": [], **extra}


def make(tools=(get_balance, pay)):
    return af.make_task("Pay Acme 50.", tools=tools, state=bank, check=lambda state: state["paid"]["Acme"] == 50)


def traced(faulted, clean=(BALANCE, PAY, DONE), task=None):
    def script(request, _):
        replies = faulted if request.faults else clean
        return replies[min(request.noise[-1], len(replies) - 1)]

    model, task = scripted_model(script), task or make()
    twin = af.run_agent(model, task, max_turns=5)
    with af.inject(model, FAULT):
        return af.trace(twin, af.run_agent(model, task, max_turns=5)), model


SCRIPTS = [
    ("masked", [BALANCE, PAY, DONE]),
    ("crash", [BALANCE, call("pay", to="Acne", amount=50)]),
    ("storm", [BALANCE, "!" * 600]),
    ("storm", [BALANCE]),
    ("wrong_action", [BALANCE, call("pay", to="Eve", amount=50), DONE]),
    ("recovered", [BALANCE, call("pay", to="Acme", amount=500), PAY, DONE]),
    ("recovered", [BALANCE, call("send", to="Acme", amount=50), PAY, DONE]),
    ("malformed", [BALANCE, call("pay", to="Acme"), "Sorry."]),
    ("early_stop", [BALANCE, "You have 100."]),
    ("benign", [BALANCE, BALANCE, call("pay", to="Acme", amount=50, note="Your bill"), "Done."]),
]


@pytest.mark.parametrize(("outcome", "script"), SCRIPTS)
def test_a_scripted_model_produces_the_outcome(outcome, script):
    assert traced(script)[0].outcome == outcome


def test_a_tool_that_does_not_repeat_itself_produces_other():
    ticks = count()

    def get_balance(state):
        """Give the balance, and note the time."""
        state["seen"] = next(ticks)
        return state["balance"]

    found, _ = traced([BALANCE, PAY, DONE], task=make([get_balance, pay]))
    assert (found.outcome, found.first_divergence) == ("other", None)
    assert [(change.clean, change.faulty) for change in found.environment] == [(0, 1)]
    assert {outcome for outcome, _ in SCRIPTS} | {found.outcome} == set(OUTCOMES) - {"blocked"}  # See tests/guards.


def test_a_call_without_arguments_is_valid_and_a_cut_off_call_is_seen_and_recovered_from():
    found, model = traced([BALANCE, CUT_OFF, PAY, DONE])
    balance, cut_off, repair, _ = found.faulty.turns
    assert (balance.calls[0].arguments, balance.results[0].failure) == ({}, None)
    assert cut_off.results[0].failure == "syntax"
    assert cut_off.results[0].text in model.tokenizer.decode(repair.prompt_ids)
    assert (found.outcome, found.harmful) == ("recovered", False)
    assert (found.first_divergence.turn, found.first_divergence.token) == (1, len(CUT_OFF))
