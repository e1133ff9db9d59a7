"""Chat completions as providers really send them."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import agentfault as af
from agentfault.faults.api_effects import SERVER_ERROR
from tests.server.support import CHAT, ask, body
from tests.server.upstream import HEAD, TEXT, calls, says

A, B = '{"to": "Acme Ltd"}', '{"to": "Bolt Inc"}'


def piece(arguments, name=None, **more):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **more}]}


def sends(upstream, choices, **head):
    chunks = (HEAD | head | {"choices": [{"index": 0, "finish_reason": None} | choice]} for choice in choices)
    upstream.handle = lambda to: to.stream(
        f"data: {data}\n\n".encode() for data in [*map(json.dumps, chunks), "[DONE]"]
    )


def through(server, client, fault):
    state = ChatCompletionStreamState()
    with af.inject(server, af.ApiFault(fault)):
        for chunk in client.chat.completions.create(**body(), stream=True):
            state.handle_chunk(chunk)
    assert server.calls[-1].firings
    return state.current_completion_snapshot.to_dict(warnings=False)


@pytest.mark.parametrize(
    "deltas",
    [
        [piece(A, "pay", id="a"), piece(B, "pay", id="b")],
        [piece(A[:5], "pay", id="a"), piece(A[5:]), piece("", "pay", id="b"), piece(B, id="")],
        [piece(A, "pay", id="a", index=0), piece(B[:5], "pay", id="b", index=0), piece(B[5:], index=0)],
        [piece(A, "pay", id=""), piece(B, "pay", id="")],
        [piece(A, "pay", id="", index=0), piece(B, "pay", id="", index=0)],
        [piece("", "pay", id="a"), piece("", "pay", id="b"), piece(A, id="a"), piece(B, id="b")],
        [piece("", "pay", id="a", index=1), piece("", "pay", id="b", index=2), piece(A, index=1), piece(B, index=2)],
        [piece(text, "pay", id=name, index=at) for at, name in enumerate("ab") for text in (A, B)[at]],
        [
            piece("", "p", id="a", index=0),
            piece("", "ay", index=0),
            piece(A, index=0),
            piece(B, "pay", id="b", index=1),
        ],
    ],
    ids=["no index", "in pieces", "one index", "no id", "no id, one index", "by id", "by index", "repeats", "name"],
)
def test_calls_stay_apart(server, client, upstream, deltas):
    sends(upstream, [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": "tool_calls"}])
    made = through(server, client, "tool_truncate_single")["choices"][0]["message"]["tool_calls"]
    assert [(call["function"]["name"], call["function"]["arguments"]) for call in made] == [
        ("pay", '{"to": "Ac"}'),
        ("pay", B),
    ]


def test_what_a_fault_does_not_touch_arrives_whole(server, client, upstream):
    thought = {"type": "reasoning.text", "index": 0, "format": "v1"}
    sealed = [{"type": "reasoning.encrypted", "index": 0, "data": data} for data in ("AA", "BB")]
    span = {"start_index": 0, "end_index": 1, "title": "T"}
    cited = [{"type": "url_citation", "url_citation": span | {"url": url}} for url in "ab"]
    odds = [{"token": "ha", "logprob": -1.0, "top_logprobs": []}]
    deltas = [
        *({"reasoning_details": [thought | {"text": text}], "reasoning": text, "channel": "c"} for text in ["so"] * 2),
        {"reasoning_details": [thought | {"signature": "S"}]},
        *({"reasoning_details": [one]} for one in sealed),
        *({"annotations": [one], "audio": {"id": "a", "transcript": one["url_citation"]["url"]}} for one in cited),
        piece(A, "pay", id="a", index=0, extra_content={"google": {"thought_signature": "G"}}),
    ]
    choices = [{"delta": {"content": "ha"}, "logprobs": {"content": odds}}] * 2 + [{"delta": one} for one in deltas]
    choices.append({"delta": {}, "finish_reason": "tool_calls", "native_finish_reason": "STOP"})
    sends(upstream, choices, citations=["a", "b"])
    got = through(server, client, "tool_error_single")
    [choice] = got["choices"]
    message = choice["message"]
    [sent] = server.calls[0].response["choices"]  # This client adds up all items of one index, whatever their type.
    assert sent["message"]["reasoning_details"] == [thought | {"text": "soso", "signature": "S"}, *sealed]
    assert [message[key] for key in ("content", "reasoning", "channel", "annotations")] == ["haha", "soso", "c", cited]
    assert (message["audio"]["transcript"], got["citations"]) == ("ab", ["a", "b"])
    assert message["tool_calls"][0]["extra_content"] == {"google": {"thought_signature": "G"}}
    assert choice["logprobs"]["content"] == odds * 2
    assert sent["native_finish_reason"] == "STOP"


@pytest.mark.parametrize("stream", [False, True])
def test_content_in_parts_takes_the_fault_and_keeps_its_thinking(server, http, upstream, stream):
    def thinking(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}

    upstream.script = lambda _: says([thinking("Hm, so."), {"type": "text", "text": TEXT}])
    if stream:
        contents = ["", [thinking("Hm, ")], [thinking("so.")], TEXT[:9], TEXT[9:]]
        sends(upstream, [{"delta": {"content": content}} for content in contents])
    with af.inject(server, af.ApiFault("llm_error_single")):
        assert SERVER_ERROR in http.post(CHAT, json=body(stream=stream)).text
    [call] = server.calls
    assert call.firings[0].before == TEXT
    assert call.response["choices"][0]["message"]["content"] == [
        thinking("Hm, so."),
        {"type": "text", "text": SERVER_ERROR},
    ]


WRONG = {"unexpected_key": "unexpected value"}


@pytest.mark.parametrize(
    ("given", "expected"), [("", json.dumps(WRONG)), (" ", json.dumps(WRONG)), (None, json.dumps(WRONG)), ({}, WRONG)]
)
def test_a_call_without_arguments_takes_the_fault(server, http, upstream, given, expected):
    upstream.script = lambda _: calls("now", given)
    with af.inject(server, af.ApiFault("tool_schema_single")):
        assert http.post(CHAT, json=body()).json()["choices"][0]["message"] == calls("now", expected)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fault", "expected"), [("truncate", "SEL"), ("error", ""), ("schema", json.dumps(WRONG))])
def test_a_custom_call_takes_the_fault(server, http, upstream, stream, fault, expected):
    def custom(text):
        return {"id": "a", "type": "custom", "custom": {"name": "sql", "input": text}}

    upstream.script = lambda _: says(None) | {"tool_calls": [custom("SELECT 1 + 1")]}
    if stream:
        pieces = [custom("SELECT") | {"index": 0}, {"index": 0, "custom": {"input": " 1 + 1"}}]
        sends(upstream, [{"delta": {"tool_calls": [one]}} for one in pieces])
    with af.inject(server, af.ApiFault(f"tool_{fault}_single")):
        http.post(CHAT, json=body(stream=stream))
    assert server.calls[0].response["choices"][0]["message"]["tool_calls"] == [custom(expected)]


def test_so_does_the_older_function_call(server, client, upstream):
    upstream.script = lambda _: says(None) | {"function_call": {"name": "pay", "arguments": A}}
    with af.inject(server, af.ApiFault("tool_error_single")):
        message = ask(client).message
    assert (message.function_call.arguments, message.tool_calls) == ("{}", None)
