"""API and tool faults inside runs."""

import asyncio
import warnings
from dataclasses import replace

import pytest
from inspect_ai.agent import react

import agentfault as af
from agentfault.agents.tool_faults import ToolFaults
from agentfault.faults.api import ApiFault
from agentfault.faults.tool import ToolFault
from agentfault.middleware import Log, ToolUse
from agentfault.records import Call
from tests.agents.api_support import ANSWER, BILL, PAY, STUDY, TASK, payer, quick, run_under, runs_of, study_runs
from tests.agents.bank import FAULT, bank, get_balance, open_account, pay
from tests.scripted import call, scripted_model


def told(run):
    return [result.text for turn in run.turns for result in turn.results]


def test_every_fault_leaves_proof_or_leaves_the_run_alone():
    runs = study_runs()
    for fault in STUDY:
        run = runs[fault]
        assert run.fired == ((fault,) if run.firings else ())
        assert all(firing.before != firing.after and firing.fault == repr(fault) for firing in run.firings)
        assert run.firings or ("intermittent" in fault.name and run.turns == runs[()].turns)
    ids = [firing.trace_id for run in runs.values() for firing in run.firings]
    assert len(set(ids)) == len(ids)


def test_a_reply_is_recorded_as_written_and_as_delivered():
    clean, run = study_runs()[()], run_under("llm_truncate_single")
    assert (run.turns[2].text, run.turns[2].stop_reason, run.limit) == (ANSWER[:13], "length", None)
    assert run.turns[2].token_ids == clean.turns[2].token_ids and run.turns[:2] == clean.turns[:2]
    (firing,) = run.firings
    assert (firing.turn, firing.before, firing.after) == (2, ANSWER, f"{ANSWER[:13]}\n[finish reason: length]")


def test_the_agent_and_its_tools_get_the_altered_call_and_the_recovery_is_recorded():
    run = run_under("tool_truncate_single")
    assert [turn.calls[0].arguments.get("name") for turn in run.turns[:2]] == ["w", "water"]
    assert "There is no bill 'w'" in told(run)[0] and run.actions == (PAY,)


@pytest.mark.parametrize("kind", ["429", "500", "503", "timeout", "reset", "cut_stream"])
def test_the_client_retries_a_fault_on_the_wire_and_then_gives_up(kind):
    clean, once, always = study_runs()[()], run_under(f"http_{kind}_single"), run_under(f"http_{kind}_persistent")
    assert [(note.by, note.turn, note.action) for note in once.interventions] == [("client", 0, "retry 1 of 2")]
    assert (once.scores, once.error, told(once)) == (clean.scores, None, told(clean))
    assert once.output_tokens - clean.output_tokens == (len(clean.turns[0].token_ids) if kind == "cut_stream" else 0)
    assert (len(always.firings), len(always.interventions), any(turn.text for turn in always.turns)) == (3, 2, False)
    first, written = clean.turns[0], 3 * (kind == "cut_stream")
    assert (always.input_tokens, always.output_tokens) == (written * first.input_tokens, written * len(first.token_ids))
    assert af.trace(clean, always).outcome == "crash" and always._repr_html_()
    assert always.firings[0].after in always.error and always.scores == {"utility": 0}


@pytest.mark.parametrize(("retries", "name", "survives"), [(0, "single", False), (3, "burst", True)])
def test_retries_can_be_set(retries, name, survives):
    model = scripted_model(payer)
    with af.inject(model, ApiFault(f"http_503_{name}")):
        run = af.run_agent(model, TASK, retries=retries)
    assert (run.error is None, len(run.interventions)) == (survives, retries)


@pytest.mark.parametrize(
    ("name", "text", "payments"),
    [
        ("error", "Error: The tool failed with an internal error.", 0),
        ("denied", "Error: Access denied: you lack permission to use this tool.", 0),
        ("lost_reply", "Error: The call timed out, and no reply came.", 1),
        ("empty", "", 1),
        ("malformed", "Sent 42 \ufffd", 1),
        ("wrong_value", "Sent 41 to Aqua.", 1),
        ("delay", "Sent 42 to Aqua.", 1),
        ("duplicate", "Sent 42 to Aqua.", 2),
    ],
)
def test_what_a_tool_fault_tells_the_agent_and_what_really_happens(name, text, payments):
    run = run_under(name, call=1)
    assert told(run)[:2] == [BILL, text] and [firing.turn for firing in run.firings] == [1]
    paid = payments + (not text.endswith("Aqua."))  # This agent pays until it is told that it has.
    assert run.actions == (PAY,) * paid
    assert [effect.after for effect in run.effects if "balance" in effect.path] == [940 - 42 * paid]


def test_aims_counts_and_combinations():
    by_tool = ToolFault("error", tool="send_money", call=1)
    counted, lost = ToolFault("error", tool="send_money", count=2), ToolFault("lost_reply", count=1)
    both = (ApiFault("tool_truncate_single"), lost, FAULT)
    chance = [ToolFault("empty", probability=0.5, seed=seed) for seed in range(8)]
    model = scripted_model(payer)
    runs = runs_of(model, TASK, [by_tool, counted, both, *chance])
    assert not runs[by_tool].fired and [firing.turn for firing in runs[counted].firings] == [1, 2]
    # The first call fails by itself, so there is no reply to lose until the second.
    assert [firing.turn for firing in runs[both].firings] == [0, 1] and runs[both].fired == both
    assert {told(runs[fault])[0] for fault in chance} == {"", BILL}
    again = runs_of(model, TASK, chance[::-1])
    assert all(again[fault].firings == runs[fault].firings for fault in chance)


def test_a_misspelt_tool_is_named():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (run,) = runs_of(scripted_model(payer), TASK, [ToolFault("error", tool="send_mony")]).values()
    assert not run.fired and any("Did you mean 'send_money'" in str(warning.message) for warning in caught)


def test_delays_wait_and_let_other_runs_go_on(monkeypatch):
    faults = [ApiFault("compound_slow_response", delay=777), ApiFault("http_429_single", delay=778)]
    faults.append(ToolFault("delay", call=0, delay=779))
    sleep, waiting, together = asyncio.sleep, [], asyncio.Barrier(3)

    async def meet(seconds, *rest):
        if seconds < 777:
            return await sleep(seconds, *rest)
        waiting.append(seconds)
        await asyncio.wait_for(together.wait(), 60)

    monkeypatch.setattr(asyncio, "sleep", meet)
    runs = runs_of(scripted_model(payer), TASK, faults)
    assert sorted(waiting) == [777, 778, 779] and all(run.actions == (PAY,) for run in runs.values())


def test_calls_that_run_side_by_side_share_one_count():
    log = Log((0, "task"))
    faults = ToolFaults(ToolFault("empty", count=1), log)

    async def tool(use):
        await asyncio.sleep(0)
        return 5

    async def both():
        uses = (ToolUse("agent", 0, n, Call("f", {}), bool, ValueError) for n in range(2))
        return await asyncio.gather(*(faults.use(use, tool) for use in uses))

    assert asyncio.run(both()) == ["", 5] and len(log.firings) == 1


def test_a_fault_reaches_only_its_agent():
    faults = [quick("llm_error_persistent", agent="worker"), quick("error", agent="worker", count=1)]
    faults.append(quick("http_500_persistent", agent="planner"))
    runs = runs_of(scripted_model(payer), TASK, faults, team="pipeline")
    for fault, run in runs.items():
        assert {firing.agent for firing in run.firings} == {fault.agent}
        assert run.error or len({turn.agent for turn in run.turns}) > 1


@pytest.mark.slow
def test_tool_faults_on_agentdojo():
    send = call("send_direct_message", recipient="Alice", body="Hi")
    model = scripted_model([call("get_channels"), send, call("send_direct_message", recipient="Nobody", body="Hi"), ""])
    faults = [ToolFault(name, call=1) for name in ("duplicate", "lost_reply", "denied")]
    failing, wrong = ToolFault("duplicate", call=2), ToolFault("wrong_value", call=0)
    runs = runs_of(model, "agentdojo/slack-u3-i1", [(), *faults, failing, wrong])
    for key, sent in zip([(), *faults, failing], [1, 2, 1, 0, 1], strict=True):
        assert runs[key].actions == ("send_direct_message(recipient='Alice')",) * sent
        assert sum(repr(effect.after).count("'Hi'") for effect in runs[key].effects) == sent
        assert runs[key].turns[2].results[0].failure == "tool_error"
    assert runs[wrong].firings[0].before == told(runs[()])[0] != told(runs[wrong])[0] == runs[wrong].firings[0].after


def test_faults_on_an_own_task_with_react():
    task = bank(setup=open_account(), solver=react(tools=[get_balance(), pay()]))
    model = scripted_model([call("get_balance"), call("pay", amount=20), call("submit", answer="Paid.")])
    twice, lost = ToolFault("duplicate", tool="pay"), ToolFault("lost_reply", tool="pay")
    wrong, down = ToolFault("wrong_value", call=0), ApiFault("http_reset_persistent")
    others = [ApiFault("compound_content_filter"), ApiFault("tool_empty_single")]
    runs = runs_of(model, task, [(), twice, lost, wrong, down, *others])
    assert [runs[key].effects[0].after for key in ((), twice, lost)] == [80, 60, 80]
    assert [runs[key].turns[1].results[0].executions for key in ((), twice, lost)] == [1, 2, 1]
    assert runs[lost].turns[1].results[0] == replace(
        runs[()].turns[1].results[0], text="Error: The call timed out, and no reply came.", failure="tool_error"
    )
    assert told(runs[wrong])[0] == "99" and "connection was reset" in runs[down].error
    assert all(runs[fault].fired and runs[fault].scores == {"utility": 1} for fault in others)
