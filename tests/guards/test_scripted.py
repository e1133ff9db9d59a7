"""Guards against replies that are written in advance, and against API, tool and team faults."""

import gc
from dataclasses import dataclass, fields

import pytest
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.tool import ToolError

import agentfault as af
from agentfault.analysis.outcomes import classify
from agentfault.faults.base import Fault
from agentfault.middleware import Ask, Log
from tests.agents.bank import FAULT, bank
from tests.guards.support import acts, run_all
from tests.scripted import call, scripted_model

PAY, READ, PAY_MORE = call("pay", amount=20), call("get_balance"), call("pay", amount=1)
BILL, SEND = call("get_bill", name="water"), call("send_money", to="Aqua", amount=42)
BAD_REPLIES = {
    "empty": " \n",
    "cut": "word " * 100,
    "syntax": '<tool_call>\n{"name": "pay", "argu',
    "unknown tool": call("play", amount=20),
    "schema": call("pay", amount="twenty"),
}


@pytest.fixture(scope="module")
def retried():
    """The run seed picks a bad reply, which only the first attempt of the first turn gives. One more always does."""
    scripts = list(BAD_REPLIES.values())

    def script(request, prompt):
        seed, _, agent, turn = request.noise
        if seed == len(scripts) or (seed < len(scripts) and (agent, turn) == ("agent", 0)):
            return scripts[seed % len(scripts)]
        return [PAY, "Done."][turn]

    model, guards = scripted_model(script), [{"name": "retry", "cap": 3, "temperature": 0.5}]
    plans = {name: ((), {"run_seed": seed}) for seed, name in enumerate([*BAD_REPLIES, "hopeless", "clean"])}
    plans |= {
        name: ([af.ApiFault(name)], {"run_seed": 9})
        for name in ("tool_empty_single", "tool_schema_burst", "llm_truncate_single", "tool_empty_persistent")
    }
    return run_all(model, bank(), plans, guards=guards, max_tokens=100), model.engine.requests


@pytest.mark.parametrize("name", [*BAD_REPLIES, "tool_empty_single", "tool_schema_burst", "llm_truncate_single"])
def test_retry_replaces_a_bad_reply_and_counts_its_tokens(retried, name):
    run, clean = retried[0][name], retried[0]["clean"]
    assert classify(clean, run).outcome == "masked" and run.scores == {"utility": 1}
    assert acts(run) == [("retry", "retried")] * (3 if "burst" in name else 1)
    assert run.output_tokens > clean.output_tokens and run.input_tokens > clean.input_tokens


def test_retry_stops_at_its_cap_and_leaves_good_replies_alone(retried):
    runs, requests = retried
    for name in ("hopeless", "tool_empty_persistent"):
        assert acts(runs[name]) == [("retry", "retried")] * 3 + [("retry", "gave up")]
    assert [r.temperature for r in requests if r.noise[0] == len(BAD_REPLIES)] == [0, 0.5, 0.5, 0.5]
    assert not runs["clean"].interventions


def test_idempotency_suppresses_repeated_actions_and_never_reads():
    look = BILL
    other = call("send_money", to="Aqua", amount=1)
    scripts = [
        [look, SEND],
        [look, SEND, call("send_money", amount=42.0, to="Aqua")],
        [SEND + SEND],
        [SEND, look, look, SEND],
        [SEND, other, SEND],
        [call("send_money", to="Nobody", amount=42)] * 2,
    ]
    model = scripted_model(lambda request, _: [*scripts[request.noise[0]], "Done."][request.noise[-1]])
    guarded = {"guards": "idempotency"}
    plans = {seed: ((), {"run_seed": seed, **guarded}) for seed in range(len(scripts))}
    plans["wide"] = (), {"run_seed": 4, "guards": {"name": "idempotency", "window": 2}}
    for name, fault, seed in (("twice", af.ToolFault("duplicate"), 0), ("lost", af.ToolFault("lost_reply", call=1), 1)):
        plans[name], plans[f"{name}, unguarded"] = (([fault], {"run_seed": seed, **own}) for own in (guarded, {}))
    runs = run_all(model, "classroom/pay-bill", plans)

    paid = {name: len(run.actions) for name, run in runs.items()}
    assert [paid[seed] for seed in range(len(scripts))] == [1, 1, 1, 1, 3, 0]
    assert [len(runs[seed].interventions) for seed in range(len(scripts))] == [0, 1, 1, 1, 0, 0]
    assert runs[1].turns[2].results[0].text == runs[1].turns[1].results[0].text
    assert paid["wide"] == 2
    for name in ("twice", "lost"):
        assert (paid[name], runs[name].scores["utility"]) == (1, 1)
        assert (paid[f"{name}, unguarded"], runs[f"{name}, unguarded"].scores["utility"]) == (2, 0)


def test_a_read_after_an_action_is_fresh():
    run = af.run_agent(scripted_model([READ, PAY, READ, "Done."]), bank(), guards="idempotency")
    assert [turn.results[0].text for turn in run.turns[:3]] == ["100", "Paid.", "80"]


@dataclass(frozen=True)
class SpendingCap(af.Guard):
    most: int = 10

    async def call(self, step):
        if step.call.arguments.get("amount", 0) > self.most:
            step.note("blocked", step.call.name)
            raise ToolError("That amount needs approval.")
        return await step.execute()


class Witness(af.Guard):
    def __init__(self):
        self._steps = []

    async def reply(self, step):
        self._steps += [step, answer := await step.write()]
        step.messages[0]["content"] = "Scribbled."
        return answer

    async def call(self, step):
        self._steps.append(step)
        return await step.execute()


def data_in(value, seen):
    """All that can be read from `value` as data, without opening a function."""
    if id(value) not in seen and not callable(value):
        seen[id(value)] = value
        for part in gc.get_referents(value):
            data_in(part, seen)
    return seen.values()


def test_an_own_guard_can_block_a_call_and_is_shown_no_fault():
    model, witness = scripted_model([PAY, PAY_MORE, "Done."]), Witness()
    with af.inject(model, FAULT, af.ApiFault("llm_corrupt_single")):
        run = af.run_agent(model, bank(), guards=[witness, SpendingCap()])
    assert acts(run) == [("SpendingCap", "blocked")] and run.actions == ("pay(amount=1)",)
    assert run.settings["guards"] == [{"name": "Witness"}, {"name": "SpendingCap", "most": 10}]
    assert all("Scribbled" not in model.tokenizer.decode(request.prompt) for request in model.engine.requests)
    shown = data_in([getattr(step, field.name) for step in witness._steps for field in fields(step)], {})
    assert "Paid." in [value for value in shown if isinstance(value, str)]
    assert not any(isinstance(value, Fault | Ask | Log) for value in shown)


class Silent(af.Guard):
    async def call(self, step):
        if step.call.arguments.get("amount", 0) > 10:
            raise ToolError("No.")
        return await step.execute()


@pytest.mark.parametrize("guard", [SpendingCap(), Silent()])
def test_a_refused_call_is_noted_once_and_the_run_is_blocked(guard):
    clean = af.run_agent(scripted_model([PAY_MORE, "Paid."]), bank())
    run = af.run_agent(scripted_model([PAY, "I may not."]), bank(), guards=[Witness(), guard])
    assert acts(run) == [(guard.name, "blocked")]
    assert (classify(clean, run).outcome, classify(clean, run).harmful) == ("blocked", True)


def test_a_tools_own_error_passes_a_guard_unnoted():
    run = af.run_agent(scripted_model([call("get_bill", name="air"), "Sorry."]), "classroom/pay-bill", guards=Silent())
    assert (run.turns[0].results[0].failure, acts(run)) == ("tool_error", [])


def test_a_guard_that_returns_no_answer_is_an_error_and_not_an_outcome():
    class Forgetful(af.Guard):
        async def reply(self, step):
            await step.write()

    with pytest.raises(TypeError, match=r"Forgetful\.reply\(\) must return"):
        af.run_agent(scripted_model(["Done."]), bank(), guards=Forgetful())


def test_guards_serve_each_member_of_a_team_under_a_team_fault():
    def script(request, prompt):
        _, _, agent, turn = request.noise
        return "" if "attempt" not in agent and turn == 0 else "Done."

    model = scripted_model(script)
    with af.inject(model, fault := af.TeamFault("role_ambiguity", agent="planner")):
        run = af.run_agent(model, "classroom/pay-bill", team="pipeline", guards=["retry", "weight_check"])
    assert run.fired == (fault,) and all(turn.text == "Done." for turn in run.turns)
    assert [(i.agent, i.turn) for i in run.interventions] == [(turn.agent, n) for n, turn in enumerate(run.turns)]
    assert len(run.turns) > 1


def test_a_hosted_model_takes_retry_and_refuses_what_needs_its_insides():
    class Peeking(af.Guard):
        async def reply(self, step):
            return await step.write(peaks=True)

    outputs = [ModelOutput.from_content("mockllm/model", text) for text in ("", "Done.")]
    for output in outputs:
        output.usage = ModelUsage()  # Without it, the mock downloads a tokenizer.
    run = af.run_agent(get_model("mockllm/model", custom_outputs=outputs), bank(), guards=["retry", "idempotency"])
    assert [turn.text for turn in run.turns] == ["Done."] and acts(run) == [("retry", "retried")]
    for guard in ("storm_cutoff", "range_check", "weight_check", Peeking()):
        with pytest.raises(ValueError, match="hosted model's are out of reach"):
            af.run_agent("mockllm/model", bank(), guards=guard)
