"""Templates that refuse or drop some shape of conversation."""

import pytest

from agentfault.engine.chat import ChatFormat
from tests.engine.chat.samples import TOOLS, USER, byte_tokenizer, calling, chat, result, tokenizer

LOOP = "{% for m in messages %}CHECK[{{ m.role }}]BODY|{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
CALLS = (
    "{{ m.content }}{% for c in (m.tool_calls or [])[:MOST] %}"
    "<tool_call>{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}</tool_call>{% endfor %}"
)


def template(refuses="false", body="{{ m.content }}", head=""):
    check = "{% if " + refuses + " %}{{ raise_exception('Not that.') }}{% endif %}"
    return head + LOOP.replace("CHECK", check).replace("BODY", body)


def native(refuses="false", most=9, head="{{ tools | tojson if tools }}"):
    return template(refuses, CALLS.replace("MOST", str(most)), head)


def say(*roles):
    return [{"role": role, "content": f"<{at}>"} for at, role in enumerate(roles)]


def prompt(source, messages, tools=()):
    own = byte_tokenizer(source)
    return own.decode(ChatFormat(own).render(messages, tools))


ALTERNATING = "m.role == 'system' or (m.role == 'user') != (loop.index0 is even)"
PARTS = "{% for part in m.content %}{{ part.text }}{% endfor %}"


@pytest.mark.parametrize("make", [template, native])
@pytest.mark.parametrize(
    ("refuses", "messages", "expected"),
    [
        ("m.role == 'system'", say("system", "user"), "[user]<0>\n\n<1>|"),
        (
            "m.role == 'system' and not loop.first",
            say("system", "system", "user", "assistant", "system"),
            "[system]<0>\n\n<1>|[user]<2>|[assistant]<3>|[user]<4>|",
        ),
        ("loop.index0 and m.role == loop.previtem.role == 'user'", say("user", "user"), "[user]<0>\n\n<1>|"),
        (
            "m.role == 'assistant' and (loop.first or loop.previtem.role == 'system')",
            say("assistant", "user"),
            "[user]|[assistant]<0>|[user]<1>|",
        ),
        ("loop.last and m.role == 'system'", say("system"), "[system]<0>|[user]|"),
        (
            "m.role == 'assistant' and not (m.content or m.tool_calls)",
            [USER, {"role": "assistant", "content": ""}, USER],
            "[user]Pay Ann.|[assistant] |[user]Pay Ann.|",
        ),
    ],
)
def test_a_shape_that_the_template_refuses_is_rewritten(make, refuses, messages, expected):
    assert prompt(make(refuses), messages) == expected + "[assistant]"


@pytest.mark.parametrize(
    "source",
    [
        template(body=PARTS),
        template(body="{{ m.content[0]['text'] + '' }}"),
        template(ALTERNATING),
        template(body="{{ m.content if m.role != 'system' or loop.first }}"),
        template(body="{{ m.content if m.role != 'system' }}"),
        native(head="{% for tool in tools or [] %}{{ tool.parameter_definitions.items() }}{% endfor %}"),
        native(head="{{ 1 // 0 if tools }}"),
        native(most=1),
        native("m.role == 'user' and loop.index0 and loop.previtem.role == 'tool'"),
        {"default": template(), "tool_use": template("true")},
        tokenizer("qwen3_5_think").chat_template,
    ],
    ids=range(11),
)
def test_every_message_and_tool_reaches_the_prompt(source):
    messages = say("system", "system", "assistant", "user", "user", "assistant", "system", "user")
    messages += [calling(("pay", {"to": "Bo"}), ("pay", {"to": "Cy"})), result("first"), result("second"), USER]
    shown = prompt(source, messages, TOOLS)
    assert all(text in shown for text in [*(m["content"] for m in messages), "Bo", "Cy", "Send money."])


@pytest.mark.parametrize("source", [native("(m.tool_calls or []) | length > 1"), native(most=1)])
@pytest.mark.parametrize("ids", [("call0", "call1"), ("call1", "call0"), (None, None)])
def test_a_template_for_one_call_a_message_gets_each_call_before_its_result(source, ids):
    both = calling(("pay", {"to": "Bo"}), ("get_balance", {}), content="On it.")
    results = [result(f"of {named or f'call{at}'}") | {"tool_call_id": named} for at, named in enumerate(ids)]
    shown = prompt(source, [USER, both, *results, USER], TOOLS)
    assert '[assistant]On it.<tool_call>{"name": "pay", "arguments": {"to": "Bo"}}</tool_call>|[tool]of call0|' in shown
    assert '[assistant]<tool_call>{"name": "get_balance", "arguments": {}}</tool_call>|[tool]of call1|' in shown
    assert prompt(source, [USER, both, USER], TOOLS).count("<tool_call>") == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (template(body=""), "a question. It leaves text out"),
        ("{{ messages[-1].content }}", "a second turn. It leaves text out"),
        (template("m.role == 'assistant'"), "a second turn. It says: Not that."),
        (template("'<final>' in m.content", "{{ '<final>' if m.role == 'assistant' }}{{ m.content }}"), "own reply"),
        ("{% if", "a question. It says"),
    ],
)
def test_a_template_that_cannot_carry_a_run_is_refused_at_once(source, message):
    with pytest.raises(ValueError, match=f"cannot run as an agent.*{message}"):
        ChatFormat(byte_tokenizer(source))


CHOICE = {"$ref": "#/$defs/Choice"}
DEFINED = {
    "Choice": {"enum": ["7", "1.10", "true", "null"], "type": "string"},
    "Alias": CHOICE,
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, CHOICE]},
    "Count": {"type": "integer"},
}


def read(text, parameters):
    tools = [{"type": "function", "function": {"name": "set", "parameters": parameters | {"$defs": DEFINED}}}]
    reply = f"</think><tool_call><function=set><parameter=key>\n{text}\n</parameter></function></tool_call>"
    return chat("qwen3_8").parse(reply, tools).calls[0].arguments["key"]


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"key": CHOICE}},
        {"properties": {"key": {"$ref": "#/$defs/Alias"}}},
        {"properties": {"key": {"$ref": "#/$defs/Loop"}}},
        {"properties": {"key": {"allOf": [{"type": ["string", "number", "boolean"]}, CHOICE]}}},
        {"properties": {"key": {"anyOf": [CHOICE, {"type": "null"}]}}},
        {"properties": {"key": {"oneOf": [{"const": "7"}, {"const": "1.10"}, {"const": "true"}, {"const": 1}]}}},
        {"properties": {"key": {"$ref": "#/properties/other/anyOf/0"}, "other": {"anyOf": [CHOICE]}}},
        {"allOf": [{"properties": {"key": CHOICE}}]},
        {"additionalProperties": CHOICE},
    ],
)
def test_an_xml_value_follows_the_whole_schema(parameters):
    assert [read(text, parameters) for text in ("7", "1.10", "true")] == ["7", "1.10", "true"]


@pytest.mark.parametrize(
    "schema",
    [{"$ref": "#/$defs/Count"}, {"$ref": "#/nowhere"}, {"$ref": "other.json"}, {"enum": ["8", 7]}, {"type": 3}],
)
def test_an_xml_number_stays_a_number_where_no_string_is_asked_for(schema):
    assert repr(read("7", {"properties": {"key": schema}})) == "7"
