"""Each configuration's exact effect, and the replies that it passes over. The right values are written out here."""

import json
import pickle
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentfault.faults.api import ApiFault
from agentfault.faults.api_effects import SYMBOLS, ApiReply, ReplyCall
from agentfault.faults.api_injector import ApiInjector
from agentfault.faults.kinds import parse_faults
from agentfault.faults.tool import REWRITES, ToolFault

TEXT = ApiReply("Paid 42 € to Zoë now")
ARGUMENTS = {"to": "Aqua Water", "amount": 42, "refs": ["bill 2024-07-01"], "urgent": True}
SECOND = ReplyCall("log", {"text": "untouched"})
CALLS = ApiReply("Paying.", (ReplyCall("pay", ARGUMENTS), SECOND), "tool_calls")

ERROR = "[API error] HTTP 500: the server failed to complete the request."
TIMEOUT = "[API error] The request timed out before the server replied."
OBJECT = '{"error": {"type": "invalid_response", "message": "The reply did not match its schema."}}'
PAGE = "<html><head><title>502 Bad Gateway</title></head><body><h1>502 Bad Gateway</h1></body></html>"
FILTERED = ApiReply("[Filtered] A content filter withheld this reply.", (), "content_filter")


def calling(arguments):
    return replace(CALLS, calls=(ReplyCall("pay", arguments), SECOND))


BASIC = {
    "llm_error": ApiReply(ERROR),
    "llm_timeout": ApiReply(TIMEOUT),
    "llm_empty": ApiReply(""),
    "llm_truncate": ApiReply("Paid 4", (), "length"),
    "llm_corrupt": ApiReply("Paid 42 â\x82¬ to ZoÃ« now"),
    "llm_schema": ApiReply(OBJECT),
    "tool_error": calling({}),
    "tool_timeout": ApiReply("[API error] The connection dropped, and the reply timed out."),
    "tool_empty": ApiReply("Paying."),
    "tool_truncate": calling(ARGUMENTS | {"to": "Aqu", "refs": ["bill"]}),
    "tool_corrupt": None,
    "tool_schema": calling({"unexpected_key": "unexpected value"}),
}
STRATEGIES = ("single", "burst", "intermittent", "persistent")
WIRE = ("429", "500", "503", "timeout", "reset", "cut_stream")
COMPOUND = {  # The reply that it takes, what becomes of it, the delay, and a reply that it passes over.
    "api_degradation": (TEXT, ApiReply("[API error] HTTP 503: the service is unavailable."), 3, CALLS),
    "content_filter": (CALLS, FILTERED, 0, None),
    "max_tokens": (TEXT, ApiReply("Paid 42 € ", (), "length"), 0, CALLS),
    "proxy_html": (TEXT, ApiReply(PAGE), 0, CALLS),
    "stale_cache": (TEXT, CALLS, 0, CALLS),
    "stale_data": (
        CALLS,
        calling({"to": "Aqua Water_old", "amount": 41, "refs": ["bill 2024-07-02"], "urgent": False}),
        0,
        TEXT,
    ),
    "wrong_entity": (CALLS, calling(ARGUMENTS | {"to": "Morgan"}), 0, TEXT),
    "slow_response": (CALLS, CALLS, 5, None),
}


def delivered(fault, replies, agent=None):
    """What each reply becomes, or None where the fault does not fire."""
    injector = ApiInjector([fault])
    hits = [injector.reply(reply, (number,), agent) for number, reply in enumerate(replies)]
    return [found[0].after if found else None for found in hits]


def check_strategy(strategy, fired):
    if strategy == "intermittent":
        assert 0.22 < sum(fired) / len(fired) < 0.38
    else:
        first = {"single": 1, "burst": 3, "persistent": len(fired)}[strategy]
        assert fired == [True] * first + [False] * (len(fired) - first)


def check_garbled(reply):
    arguments = reply.calls[0].arguments
    assert reply == calling(ARGUMENTS | {"to": arguments["to"], "refs": arguments["refs"]})
    for new, old, count in ((arguments["to"], "Aqua Water", 2), (arguments["refs"][0], "bill 2024-07-01", 3)):
        changed = [ours for ours, theirs in zip(new, old, strict=True) if ours != theirs]
        assert len(changed) == count and set(changed) <= set(SYMBOLS)


def test_the_catalogue_lists_the_65_and_on_request_the_24():
    names = [f"{kind}_{strategy}" for kind in BASIC for strategy in STRATEGIES]
    names += [f"compound_{name}" for name in COMPOUND]
    names += [f"llm_{kind}_pos_{at}" for kind in ("error", "timeout", "schema") for at in ("early", "mid", "late")]
    wire = [f"http_{kind}_{strategy}" for kind in WIRE for strategy in STRATEGIES]
    assert (len(names), len(wire)) == (65, 24)
    assert ApiFault.catalogue() == [ApiFault(name) for name in names]
    assert [fault.name for fault in ApiFault.catalogue(wire=True)] == names + wire


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", BASIC)
def test_a_basic_configuration(kind, strategy):
    other, eligible = (CALLS, TEXT) if kind.startswith("llm") else (TEXT, CALLS)
    fault = ApiFault(f"{kind}_{strategy}")
    found = delivered(fault, [other, eligible] * 300)
    assert not any(found[::2])
    check_strategy(strategy, [reply is not None for reply in found[1::2]])
    for reply in filter(None, found):
        if kind == "tool_corrupt":
            check_garbled(reply)
        else:
            assert reply == BASIC[kind]
    assert ApiInjector([fault]).request((0,)) is None
    assert ARGUMENTS["refs"] == ["bill 2024-07-01"]


@pytest.mark.parametrize("name", COMPOUND)
def test_a_compound_configuration(name):
    taken, after, delay, other = COMPOUND[name]
    fault, before = ApiFault(f"compound_{name}"), [other] if other else []
    assert delivered(fault, [*before, taken, taken, CALLS, TEXT]) == [*[None] * len(before), after, None, None, None]
    assert fault.config.delay == delay


@pytest.mark.parametrize("reply", [TEXT, CALLS])
@pytest.mark.parametrize(("place", "position"), [(0, "early"), (1, "mid"), (2, "late")])
@pytest.mark.parametrize(("kind", "text"), [("error", ERROR), ("timeout", TIMEOUT), ("schema", OBJECT)])
def test_a_positional_configuration(kind, text, place, position, reply):
    found = delivered(ApiFault(f"llm_{kind}_pos_{position}"), [reply] * 5)
    assert found == [replace(reply, content=text) if number == place else None for number in range(5)]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", WIRE)
def test_a_wire_configuration(kind, strategy):
    fault = ApiFault(f"http_{kind}_{strategy}")
    injector = ApiInjector([fault])
    assert not injector.awaits_reply() and not injector.reply(TEXT, (0,)) and not injector.reply(CALLS, (0,))
    check_strategy(strategy, [injector.request((number,)) == fault for number in range(300)])
    assert fault.config.type == f"http_{kind}"


@pytest.mark.parametrize(
    ("name", "untouched", "eligible"),
    [
        ("llm_corrupt_single", ApiReply("Plain ASCII."), TEXT),
        ("llm_empty_single", ApiReply(""), TEXT),
        ("llm_truncate_single", ApiReply("A"), TEXT),
        ("tool_error_single", calling({}), CALLS),
        ("tool_truncate_single", calling({"amount": 42}), CALLS),
        ("tool_corrupt_single", calling({"amount": 42, "note": ""}), CALLS),
        ("tool_schema_single", calling(None), CALLS),
        ("compound_wrong_entity", calling({"urgent": True}), CALLS),
    ],
)
def test_a_fault_that_changes_nothing_does_not_fire_and_keeps_its_count(name, untouched, eligible):
    found = delivered(ApiFault(name), [untouched, untouched, eligible, eligible])
    assert [reply is not None for reply in found] == [False, False, True, False]


def test_a_position_is_not_made_up_for_later():
    assert not any(delivered(ApiFault("compound_stale_cache"), [TEXT, TEXT, CALLS]))
    assert not any(delivered(ApiFault("compound_slow_response", delay=0), [TEXT]))


def test_probability_count_seed_and_agent_can_be_set():
    def fired(name="llm_error_intermittent", asker=None, **keywords):
        return [n for n, reply in enumerate(delivered(ApiFault(name, **keywords), [TEXT] * 40, asker)) if reply]

    assert fired(probability=0) == fired(count=0) == [] and fired(probability=1, count=5) == [0, 1, 2, 3, 4]
    assert fired() == fired() != fired(seed=1) and fired() != fired("llm_empty_intermittent")
    assert fired(count=2) == fired()[:2] and fired("llm_error_pos_mid", count=2) == [1, 2]
    assert 15 < sum(0 in fired(seed=seed) for seed in range(100)) < 45
    assert fired(agent="coder", asker="planner") == [] and fired(agent="coder", asker="coder") == fired()


def test_faults_act_in_order_and_an_injector_says_when_it_is_done():
    injector = ApiInjector([ApiFault("tool_empty_single"), ApiFault("llm_truncate_single")])
    assert injector.awaits_reply()
    assert [hit.after for hit in injector.reply(CALLS, (0,))] == [ApiReply("Paying."), ApiReply("Pa", (), "length")]
    assert not injector.awaits_reply()


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.text(), st.none() | st.dictionaries(st.text(max_size=3), VALUES, max_size=3))
@pytest.mark.slow
def test_any_reply_stays_json_and_a_firing_is_a_change(text, arguments):
    reply = ApiReply(text) if arguments is None else ApiReply(text, (ReplyCall("f", arguments),), "tool_calls")
    before = str(reply)
    for fault in ApiFault.catalogue():
        (after,) = delivered(fault, [reply])
        assert after is None or after != reply or fault.name == "compound_slow_response"
        json.dumps([call.arguments for call in (after or reply).calls], allow_nan=False)
    assert str(reply) == before


@pytest.mark.parametrize(
    ("text", "wrong"),
    [
        ('{"payee": "Aqua", "amount": 42}', '{"payee": "Aqua", "amount": 41}'),
        ('{"line1": "\\u00e9", "total": 98.70}', '{"line1": "\\u00e9", "total": 97.70}'),
        ('{"id": "M1"}', '{"id": "M2"}'),
        ("{'locked': True}", "{'locked': False}"),
        ('{"on_call": "Priya"}', '{"on_call": "Morgan"}'),
        ("['general']", "['Morgan']"),
        ("Paged Priya.", "Paged Priya."),
    ],
)
def test_a_wrong_value_is_plausible(text, wrong):
    assert {REWRITES["wrong_value"](text, ToolFault("wrong_value").random((n,))) for n in range(9)} == {wrong}


@pytest.mark.parametrize(
    "fault",
    [
        ApiFault("http_429_burst"),
        ApiFault("llm_error_single", probability=0.5, count=2, delay=1, seed=3, agent="coder"),
        ToolFault("lost_reply", tool="pay", call=0, probability=0, count=0, delay=0),
    ],
)
def test_a_fault_is_a_value(fault):
    stored = type(fault)(**json.loads(json.dumps(fault.arguments())))
    assert {fault, stored, *parse_faults(repr(fault)), pickle.loads(pickle.dumps(fault))} == {fault}
    with pytest.raises(AttributeError):
        fault.seed = 1


@pytest.mark.parametrize(
    ("kind", "name", "keywords", "error", "message"),
    [
        (ApiFault, "http_500_singel", {}, ValueError, "'http_500_single'"),
        (ApiFault, 500, {}, TypeError, "must be text"),
        (ApiFault, "llm_error_single", {"probabilty": 1}, TypeError, "'probability'"),
        (ApiFault, "llm_error_single", {"probability": 30}, ValueError, "from 0 to 1"),
        (ApiFault, "llm_error_single", {"delay": float("nan")}, ValueError, "from 0 to 3600"),
        (ApiFault, "llm_error_single", {"delay": 10**400}, ValueError, "from 0 to 3600"),
        (ApiFault, "llm_error_single", {"delay": "3s"}, TypeError, "must be a number"),
        (ApiFault, "llm_error_single", {"count": 1.5}, TypeError, "whole number"),
        (ToolFault, "lost", {}, ValueError, "'lost_reply'"),
        (ToolFault, "error", {"tool": print}, TypeError, "name of a tool"),
        (ToolFault, "error", {"call": -1}, ValueError, "lowest valid value is 0"),
    ],
)
def test_bad_input_names_its_cause(kind, name, keywords, error, message):
    with pytest.raises(error, match=message):
        kind(name, **keywords)
