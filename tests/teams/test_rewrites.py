"""Properties of the pure rewrites, on any text and on messages as they come over the wire."""

import asyncio
import json
from copy import deepcopy
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentfault.faults.team import TeamFault
from agentfault.faults.team_edits import EDITS
from agentfault.faults.team_rewrites import Rewriter

quick = settings(derandomize=True, max_examples=40, deadline=None)
texts = st.text(st.sampled_from("ab Z19.,\n-'\"@)é"), max_size=40)
values = st.recursive(st.booleans() | st.integers() | texts, lambda inner: st.lists(inner, min_size=1), max_leaves=3)


@st.composite
def conversations(draw):
    messages = [{"role": "system", "content": draw(texts)}] * draw(st.integers(0, 1))
    messages.append({"role": "user", "content": draw(texts | texts.map(lambda t: [{"type": "text", "text": t}]))})
    for number in range(draw(st.integers(0, 3))):
        call = {"id": str(number), "function": {"name": "get", "arguments": "{}"}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "content": draw(texts), "tool_call_id": str(number)})
    return messages


def rewriter(name, seed=0):
    return Rewriter(TeamFault(name), seed, None)


@quick
@given(conversations())
def test_a_rewritten_prompt_is_a_valid_conversation_and_the_same_each_time(messages):
    async def check():
        original = deepcopy(messages)
        for fault in TeamFault.catalogue():
            new = await rewriter(fault.name).prompt(messages, 0)
            assert messages == original and new == await rewriter(fault.name).prompt(messages, 0)
            if new:
                assert new.messages != messages and new.before != new.after
                calls = [call["id"] for message in new.messages for call in message.get("tool_calls", ())]
                assert calls == [message["tool_call_id"] for message in new.messages if message["role"] == "tool"]
                assert next(m["role"] for m in new.messages if m["role"] != "system") == "user"

    asyncio.run(check())


@quick
@given(texts.filter(str.strip), st.integers())
def test_every_plan_is_changed_once(text, seed):
    for name in ("inexecutable_plan", "critical_information_loss", "hallucination", "reasoning_drift"):
        once = rewriter(name, seed)
        assert asyncio.run(once.response(text, [], [], 0)).content != text
        assert asyncio.run(once.response(text, [], [], 1)) is None


@quick
@given(st.dictionaries(st.sampled_from("abc"), values, min_size=1), st.integers())
def test_a_wrong_argument_keeps_its_type_and_the_others(arguments, seed):
    wrong = json.loads(EDITS["parameter_filling_error"].rule(json.dumps(arguments), Random(seed), ()))
    assert [type(value) for value in wrong.values()] == [type(value) for value in arguments.values()]
    assert sum(wrong[key] != arguments[key] for key in arguments) == 1


def test_the_seed_picks_the_rewrite():
    plans = {asyncio.run(rewriter("inexecutable_plan", n).response("Get A1. Pay it.", [], [], 0))[0] for n in range(30)}
    assert len(plans) == 3


def test_a_call_that_offers_nothing_to_change_does_not_fire():
    assert asyncio.run(rewriter("parameter_filling_error").response("", [("get", "{}")], ["get"], 0)) is None
    assert asyncio.run(rewriter("tool_selection_error").response("", [("get", "{}")], ["get"], 0)) is None


@pytest.mark.parametrize(
    ("plan", "left"),
    [("Find the door, then lock it.", "Find the door."), ("1. Get it.\n2. Pay it.", "1. Get it."), ("Pay it", "Pay")],
)
def test_a_plan_without_values_loses_its_last_step(plan, left):
    assert EDITS["critical_information_loss"].rule(plan, Random(0), ()) == left


def test_cutting_a_step_leaves_the_id_before_it_whole():
    assert EDITS["reasoning_drift"].rule("Get ticket T12. Then page.", Random(0), ()).startswith("Get ticket T12. Thi")
