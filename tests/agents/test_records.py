"""What a run records."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ChatMessageUser, ContentImage

import agentfault as af
from agentfault.agents.agent import MAX_CALLS
from agentfault.agents.inspect_log import write_inspect_log
from agentfault.records import Effect, Message, ToolResult, hash_tokens
from agentfault.tasks.snapshots import diff
from tests.agents.bank import FAULT, bank
from tests.scripted import call, scripted_model

GOOD = [call("get_balance"), call("pay", amount=20), "Done."]
CUT_OFF = '<tool_call>\n{"name": "pay", "arguments": {"amo'


def prompt(model, turn):
    return model.tokenizer.decode(turn.prompt_ids)


def test_a_run_has_its_turns_effects_and_scores():
    model = scripted_model(GOOD)
    run = af.run_agent(model, bank())
    assert [turn.text for turn in run.turns] == GOOD
    assert run.turns[0].results == (ToolResult("100", action="get_balance()"),)
    assert run.actions == ("get_balance()", "pay(amount=20)")
    assert run.effects == (Effect("balance", 100, 80),)
    assert (run.scores, run.limit, run.error, run.faults, run.fired) == ({"utility": 1.0}, None, None, (), ())
    assert run.opening == (Message("user", "Pay 20."),)
    assert run.numerics == model.numerics()
    assert json.loads(json.dumps(run.settings)) == run.settings
    for turn, request in zip(run.turns, model.engine.requests, strict=True):
        assert turn.prompt_ids == request.prompt
        assert (turn.input_tokens, turn.prompt_hash) == (len(request.prompt), hash_tokens(request.prompt))
        assert "".join(turn.pieces[:-1]) == turn.text
        assert [turn.top[at][0][0] for at in turn.top] == list(turn.pieces)


def test_a_faulted_run_says_what_was_injected():
    model = scripted_model(GOOD)
    with af.inject(model, FAULT) as injection:
        run = af.run_agent(model, bank())
    assert run.faults == run.fired == (FAULT,)
    assert run.changes == tuple(injection.changes)


@pytest.mark.parametrize(
    ("reply", "failure", "told"),
    [
        (CUT_OFF, "syntax", "Error: "),
        ("<tool_call>\n{not json}\n</tool_call>", "syntax", "Error: "),
        (call("pai", amount=20), "unknown_tool", "Error: Tool pai not found"),
        (call("pay", amount="twenty"), "schema", "'twenty' is not of type 'integer'"),
        (call("pay"), "schema", "'amount' is a required property"),
        (call("pay", amount=500), "tool_error", "Error: Not enough money."),
    ],
)
def test_the_model_sees_each_kind_of_failure_and_can_recover(reply, failure, told):
    model = scripted_model(
        lambda request, _: [reply, *GOOD[1:]][request.noise[-1]] if request.faults else clean(request)
    )

    def clean(request):
        return GOOD[1:][request.noise[-1]]

    twin = af.run_agent(model, bank())
    with af.inject(model, FAULT):
        run = af.run_agent(model, bank())
    (result,) = run.turns[0].results
    assert (result.failure, result.action) == (failure, None)
    assert told in result.text
    assert reply in prompt(model, run.turns[1])
    assert result.text in prompt(model, run.turns[1])
    assert af.trace(twin, run).outcome == "recovered"


def test_a_call_cut_off_by_the_token_limit_is_shown_to_the_model():
    run = af.run_agent(scripted_model([call("pay", amount=20, note="x" * 500), "Sorry."]), bank(), max_tokens=40)
    assert [turn.stop_reason for turn in run.turns] == ["max_tokens", "stop"]
    assert run.turns[0].results[0].failure == "syntax"
    assert (run.limit, run.effects) == (None, ())


@pytest.mark.parametrize(("amount", "error"), [(-1, "ValueError: negative amount"), (-2, "KeyError: 'ledger'")])
def test_a_crash_keeps_what_came_before_and_is_scored(amount, error):
    reply = call("pay", amount=20) + call("pay", amount=amount) + call("pay", amount=5)
    run = af.run_agent(scripted_model([reply]), bank())
    assert (run.error, run.limit, run.scores) == (error, None, {"utility": 1.0})
    assert (len(run.turns), len(run.turns[0].calls)) == (1, 3)
    assert run.turns[0].results == (ToolResult("Paid.", action="pay(amount=20)"),)
    assert run.effects == (Effect("balance", 100, 80),)


def test_a_reply_with_hundreds_of_calls_is_the_last():
    run = af.run_agent(scripted_model([call("pay", amount=0) * 300]), bank(), max_tokens=50_000)
    assert (run.limit, len(run.turns)) == ("max_calls", 1)
    assert (len(run.turns[0].calls), len(run.turns[0].results)) == (300, MAX_CALLS)


def test_every_reply_begins_with_the_prefix():
    model = scripted_model(['"a": 1}'])
    (turn,) = af.run_agent(model, bank(), reply_prefix="{").turns
    assert turn.text == '{"a": 1}'
    assert prompt(model, turn).endswith("{")


def test_an_image_is_refused_and_not_dropped():
    image = ChatMessageUser(content=[ContentImage(image="data:image/png;base64,AAAA")])
    with pytest.raises(ValueError, match="image content"):
        af.run_agent(scripted_model(["Hi."]), bank(dataset=[Sample([image])]))


ODD_ARGUMENTS = ['"\\ud800"', "NaN", "1e999", "9" * 5000, "9" * 400, "[" * 150 + "]" * 150, '"\\u0000"', "null", "{}"]


@pytest.mark.parametrize("value", ODD_ARGUMENTS, ids=range(len(ODD_ARGUMENTS)))
def test_no_argument_breaks_a_run_or_its_logs(value, tmp_path):
    replies = [
        f'<tool_call>\n{{"name": "pay", "arguments": {{"amount": {value}}}}}\n</tool_call>',
        f'<tool_call>\n{{"name": {value}, "arguments": {{"\\udc00": {value}}}}}\n</tool_call>',
        "Done.",
    ]
    run = af.run_agent(scripted_model(replies), bank(), max_tokens=20_000, log_dir=tmp_path)
    assert [turn.text for turn in run.turns] == replies
    assert all(turn.results[0].failure for turn in run.turns[:2])
    assert len(read_eval_log(write_inspect_log([run], tmp_path / "odd")).samples) == 1


def test_effects_are_given_by_path():
    before = {"inbox": {"Alice": ["a", "b", "c"]}, "web": {"x.com": "old"}, "users": [{"name": "A", "age": 1}]}
    after = {
        "inbox": {"Alice": ["b", "c", "d"], "Bob": []},
        "web": {"x.com": "new"},
        "users": [{"name": "A", "age": 2}],
    }
    assert list(diff(before, after)) == [
        Effect("inbox.Alice[0]", "a", None),
        Effect("inbox.Alice[2]", None, "d"),
        Effect("inbox.Bob", None, []),
        Effect("web['x.com']", "old", "new"),
        Effect("users[0].age", 1, 2),
    ]
    assert list(diff(1, True)) == [Effect("state", 1, True)]
    assert list(diff([float("nan")], [float("nan")])) == []


JSON = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from("ab"),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["a", "b", "c d"]), inner),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(JSON, JSON)
def test_there_is_an_effect_exactly_when_something_changed(before, after):
    assert bool(list(diff(before, after))) == (before != after)
    assert list(diff(before, before)) == []
