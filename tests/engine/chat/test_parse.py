import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.chat.samples import TOOLS, chat

GOOD = '<tool_call>\n{"name": "get_balance", "arguments": {}}\n</tool_call>'


def tagged(arguments):
    return f'<tool_call>\n{{"name": "pay", "arguments": {arguments}}}\n</tool_call>'


def xml(inside):
    return f"<tool_call>\n<function=pay>\n{inside}</function>\n</tool_call>"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def parse(name, text):
    return chat(name).parse("</think>" + text if name == "qwen3_8" else text, TOOLS)


def read(name, text):
    return [(call.name, call.arguments, call.parse_error) for call in parse(name, text).calls]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [("{}", {}), ('"{}"', {}), (r'"{\n \"to\": \"Ann\"}"', {"to": "Ann"}), (r'{"to": "\ud83d\ude00"}', {"to": "😀"})],
)
def test_arguments_may_be_empty_or_a_json_string(written, arguments):
    assert read("qwen3", tagged(written)) == [("pay", arguments, None)]


def test_text_around_several_calls_is_kept():
    parsed = parse("qwen3", f"First.\n{GOOD} Then {tagged('{}')}\nDone.")
    assert parsed.content == "First.\nThen\nDone."
    assert [call.raw for call in parsed.calls] == [GOOD, tagged("{}")]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("qwen3", tagged("{}").removesuffix("</tool_call>"), "is not closed"),
        ("qwen3", tagged("{}").removeprefix("<tool_call>"), "has no <tool_call> before it"),
        ("qwen3", tagged('{"to": "Ann",}'), "JSON is invalid"),
        ("qwen3", tagged("{'to': 'Ann'}"), "JSON is invalid"),
        ("qwen3", tagged('{"to": "Ann}'), "JSON is invalid"),
        ("qwen3", tagged("{}}"), "Extra data"),
        ("qwen3", tagged('"Ann"'), "JSON is invalid"),
        ("qwen3", tagged("[]"), "must be an object"),
        ("qwen3", tagged("null"), "must be an object"),
        ("qwen3", tagged('{}, "amount": 5'), "just the keys"),
        ("qwen3", '<tool_call>{"name": "pay"}</tool_call>', "just the keys"),
        ("qwen3", tagged('{"amount": NaN}'), "NaN is not a finite number"),
        ("qwen3", tagged('{"amount": -Infinity}'), "not a finite number"),
        ("qwen3", tagged('{"amount": 1e999}'), "not a finite number"),
        pytest.param("qwen3", tagged('{"amount": ' + "9" * 5000 + "}"), "not a finite number", id="digits"),
        ("qwen3", tagged('{"amount": 1, "amount": 2}'), "'amount' appears twice"),
        ("qwen3", tagged(r'{"to": "\ud800"}'), "surrogate"),
        ("qwen3", tagged(r'{"\ud800": 1}'), "surrogate"),
        ("qwen3", tagged('{"tags": ' + "[" * 31 + "]" * 31 + "}"), "nested more than 32"),
        pytest.param("qwen3", tagged("[" * 100_000), "nested more than 32", id="brackets"),
        ("qwen3_8", xml(parameter("to", "Ann")).removesuffix("</tool_call>"), "is not closed"),
        ("qwen3_8", xml("<parameter=to>\nAnn\n"), "missing or broken"),
        ("qwen3_8", xml("<parameter=to>\nAnn\n" + parameter("amount", 5)), "missing or broken"),
        ("qwen3_8", xml("Ann"), "text between them"),
        ("qwen3_8", xml(parameter("to", "Ann") * 2), "'to' appears twice"),
        ("qwen3_8", xml(parameter("to", "\ud800")), "surrogate"),
        ("llama_like", '{"name": "pay", "parameters": {"to": "A', "JSON is invalid"),
        ("llama_like", '{"name": "pay", "arguments": {}}', '"name" and "parameters"'),
        ("llama_like", '{"name": "pay", "parameters": {}}; {"name": "pay", "parameters": {}}', "Extra data"),
    ],
)
def test_a_broken_call_is_explained_and_never_repaired(name, text, cause):
    (call,) = parse(name, text).calls
    assert (call.name, call.arguments, call.raw) == ("pay", {}, text)
    assert cause in call.parse_error
    assert "Write it as" in call.parse_error


def test_a_name_must_be_text():
    (call,) = parse("qwen3", '<tool_call>{"name": 5, "arguments": {}}</tool_call>').calls
    assert call.name == ""
    assert "name of a tool" in call.parse_error


def test_the_deepest_nesting_allowed_is_read():
    assert read("qwen3", tagged('{"tags": ' + "[" * 30 + "]" * 30 + "}"))[0][2] is None


@pytest.mark.parametrize(
    ("name", "good"), [("qwen3", tagged('{"to": "Ann"}')), ("qwen3_8", xml(parameter("to", "Ann")))]
)
def test_a_call_cut_off_anywhere_does_not_spoil_the_next(name, good):
    for length in range(len("<tool_call>"), len(good)):
        first, second = parse(name, good[:length] + good).calls
        assert first.parse_error
        assert (second.arguments, second.raw) == ({"to": "Ann"}, good)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8"])
@pytest.mark.parametrize(
    "unit",
    [
        "<tool_call>",
        "</tool_call>",
        "<tool_call></tool_call>",
        '<tool_call>"',
        '<tool_call>\\"',
        "<tool_call><function=pay><parameter=to>",
        "<tool_call><function=",
    ],
)
def test_a_storm_of_tags_is_one_malformed_call(name, unit):
    (call,) = parse(name, unit * 10_000).calls
    assert call.raw == unit * 10_000
    assert len(call.parse_error) < 300


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("to", "007", "007"),
        ("to", "true", "true"),
        ("to", " two\nlines\n", " two\nlines\n"),
        ("amount", "2.5", 2.5),
        ("amount", "$5", "$5"),
        ("amount", '"5"', '"5"'),
        ("amount", "NaN", "NaN"),
        ("urgent", "False", False),
        ("urgent", "true", True),
        ("tags", '["a"]', ["a"]),
        ("note", "None", None),
        ("note", "5", "5"),
        ("level", "1", "1"),
        ("count", "3", 3),
        ("count", "3.5", "3.5"),
        ("unheard_of", "3", 3),
    ],
)
def test_xml_values_take_the_type_in_the_schema(key, text, value):
    assert repr(read("qwen3_8", xml(parameter(key, text)))) == repr([("pay", {key: value}, None)])


@pytest.mark.parametrize(("name", "opening", "call"), [("qwen3", "<think>\n", GOOD), ("qwen3_8", "", xml(""))])
def test_a_call_inside_thinking_is_no_call(name, opening, call):
    closed = chat(name).parse(f"{opening}Maybe {call}\n</think>\n\nNo need.", TOOLS)
    assert (closed.content, closed.calls, closed.reasoning) == ("No need.", (), f"Maybe {call}")
    cut_off = chat(name).parse(f"{opening}Maybe {call}", TOOLS)
    assert (cut_off.content, cut_off.calls, cut_off.reasoning) == ("", (), f"Maybe {call}")


def test_think_tags_are_text_where_the_template_has_none():
    parsed = parse("plain", f"<think>{GOOD}")
    assert (parsed.content, parsed.reasoning, len(parsed.calls)) == ("<think>", "", 1)


@pytest.mark.parametrize("start", ["{", "<|python_tag|>{", '\n{"type": "function", '])
def test_llama_calls(start):
    assert read("llama_like", start + '"name": "pay", "parameters": {"amount": 5}}') == [("pay", {"amount": 5}, None)]


@pytest.mark.parametrize("text", ['{"name": "Ann"}', "{light.on()}", 'Say {"name": "pay", "parameters": {}}', " Hi "])
def test_other_llama_replies_are_answers(text):
    parsed = parse("llama_like", text)
    assert (parsed.content, parsed.calls) == (text, ())


def test_without_tools_nothing_is_a_call():
    parsed = chat("qwen3").parse(GOOD, [])
    assert (parsed.content, parsed.calls) == (GOOD, ())


FRAGMENTS = [
    *(GOOD, xml(parameter("to", "Ann")), "<tool_call>", "</tool_call>", "<function=pay>", "</function>", "<think>"),
    *("<parameter=amount>", "</parameter>", "</think>", '{"name": "pay", "arguments": ', '"parameters"', "1e999"),
    *'{}[]"\\\n:,\ud800\x00',
]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "llama_like"])
@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_wrecked_text_gives_calls_that_can_be_stored(name, text):
    for call in parse(name, text).calls:
        assert call.raw in text
        assert call.parse_error or call.name
        json.dumps([call.name, call.arguments, call.parse_error], allow_nan=False, ensure_ascii=False).encode()
