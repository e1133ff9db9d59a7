import json
from concurrent.futures import Future

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import agentfault as af
from agentfault.engine.requests import Request
from tests.scripted import call, scripted_model
from tests.server.support import CHAT, ask, body, client_of, connect, eventually, raw_request
from tests.server.upstream import TOOLS
from tests.tiny import tiny_model

either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def tiny():
    return tiny_model()


@pytest.fixture(scope="module")
def scripted():
    model = scripted_model([""], context=2000)
    with af.serve(model) as server:
        yield model.engine, server, client_of(server)


@either_way
@pytest.mark.slow
def test_a_bit_flip_gives_the_engines_own_reply_to_just_its_member(tiny, stream):
    flip = af.BitFlip("model.layers.0.input_layernorm.weight", 3, bits=(10,), agent="worker")
    prompt = tiny.chat.render(body()["messages"], [])
    clean, flipped = (
        tiny.chat.decode(tiny.engine.submit(Request(prompt, faults, 40)).result().token_ids) for faults in ((), (flip,))
    )
    assert clean != flipped
    with af.serve(tiny, agents={"worker": "small"}) as server:
        client = client_of(server)
        with af.inject(server, flip):
            texts = [ask(client, model=name, max_tokens=40, stream=stream).message.content for name in ("small", "big")]
        assert [*texts, ask(client, model="small", max_tokens=40).message.content] == [flipped, clean, clean]
        stop = clean[20:22]
        stopped = ask(client, max_tokens=40, stop=[stop], stream=stream)
        assert (stopped.message.content, stopped.finish_reason) == (clean[: clean.index(stop)], "stop")
        with pytest.raises(ValueError, match="Unknown parameter"):
            af.inject(server, af.BitFlip("model.nrom.weight", 0, 1))
    [firing], *others = (call.firings for call in server.calls)
    assert (firing.before, firing.after) == tuple(f"{flip.parameter}[3] = {value}" for value in (1.0, 2.0**-8))
    assert not any(others)


def test_a_block_on_a_server_shows_its_flip_as_one_on_the_model_does(tiny):
    flip = af.BitFlip("model.norm.weight", 3, bits=10)
    with af.serve(tiny) as server:
        served, direct = af.inject(server, flip), af.inject(tiny, flip)
        assert "model.norm.weight[3]" in repr(served)
        assert (repr(served), served._repr_html_()) == (repr(direct), direct._repr_html_())


def test_a_fault_with_a_start_fires_from_the_turn_that_the_messages_show(tiny):
    later = [*body()["messages"], {"role": "assistant", "content": "Which?"}, {"role": "user", "content": "All."}]
    with af.serve(tiny) as server, af.inject(server, af.BitFlip("model.norm.weight", 3, bits=10, start=1)):
        ask(client_of(server), max_tokens=2)
        ask(client_of(server), messages=later, max_tokens=2)
    assert [[firing.turn for firing in call.firings] for call in server.calls] == [[], [1]]


def test_a_model_inside_inject_is_refused_since_its_fault_would_be_lost(tiny):
    with af.inject(tiny, af.BitFlip("model.norm.weight", 0, 1)), pytest.raises(ValueError, match=r"inject\(server"):
        af.serve(tiny)


@either_way
def test_tools_go_there_and_back(scripted, stream):
    engine, _, client = scripted
    engine.script = [f"On it.\n{call('pay', to='Zoë')}\n{call('pay_later')}", '<tool_call>{"name": "pay", "argum']
    first = ask(client, tools=TOOLS, stream=stream)
    made = first.message.tool_calls
    assert (first.message.content, first.finish_reason, len({one.id for one in made})) == ("On it.", "tool_calls", 2)
    assert [(c.function.name, c.function.arguments) for c in made] == [("pay", '{"to": "Zoë"}'), ("pay_later", "{}")]
    results = [{"role": "tool", "tool_call_id": one.id, "content": [{"type": "text", "text": "Sent."}]} for one in made]
    second = ask(client, messages=[*body()["messages"], first.message, *results], tools=TOOLS, stream=stream)
    assert (second.message.content, second.message.tool_calls) == (engine.script[1], None)
    prompt = engine.tokenizer.decode(engine.requests[-1].prompt)
    assert prompt.count("Sent.") == 2 and '{"to": "Zoë"}' in prompt


def test_replies_are_valid_by_the_clients_schema(scripted):
    engine, server, client = scripted
    engine.script = ["A reply that is long enough to be sent in pieces."]
    whole = httpx.post(server.url + CHAT, json=body(max_completion_tokens=30)).content
    completion = ChatCompletion.model_validate_json(whole, strict=True)
    assert (completion.choices[0].finish_reason, completion.usage.completion_tokens) == ("length", 30)
    for usage in False, True:
        data = httpx.post(server.url + CHAT, json=body(stream=True, stream_options={"include_usage": usage})).content
        chunks = [ChatCompletionChunk.model_validate_json(line[6:], strict=True) for line in data.split(b"\n\n")[:-2]]
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == engine.script[0]
        assert bool(chunks[-1].usage) == usage
    assert [model.owned_by for model in client.models.list()] == ["agentfault"]


@either_way
@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (body("a" * 3000), "context_length_exceeded"),
        (body("a" * 3_000_000), "context_length_exceeded"),
        (body([{"type": "image_url", "image_url": {"url": "data:,"}}]), "reads only text"),
        (body([{"text": "a"}]), "In messages.0.content.0.type"),
        (body(max_tokens=0), "In max_tokens"),
        (body(tools=[{"type": "function"}]), "In tools.0.function"),
        (body(n=2), "n=1"),
        (body(logit_bias={"5": 9}), "honour logit_bias"),
        (body(response_format={"type": "json_object"}), "honour response_format"),
        (body(tool_choice="required"), "none of the tools on offer"),
        (
            body(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "pya"}}),
            "none of the tools on offer",
        ),
        (body(extra_body={"mirostat": 2}), "honour mirostat"),
        (body(top_p=7), "top_p is 7"),
        (body(top_p="high"), "top_p must be a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_model_cannot_take_is_a_bad_request(scripted, stream, request_, message):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(scripted[2], stream=stream, **request_)
    assert message in f"{raised.value.code} {raised.value}"


@either_way
def test_a_client_that_hangs_up_stops_the_model(scripted, stream):
    engine, server, _ = scripted
    writing, started = Future(), []

    def script(request, prompt):
        started.append(request.on_tokens(engine.tokenizer.encode("The start of a long reply, which")))
        return writing

    engine.script = script
    with connect(server) as connection:
        connection.sendall(raw_request(f"/v1{CHAT}", json.dumps(body(stream=stream)).encode()))
        eventually(lambda: b"The start" in connection.recv(10_000) if stream else started)
    eventually(writing.cancelled)


def test_sampling_options_reach_the_engine_and_idle_ones_pass(scripted):
    engine, _, client = scripted
    engine.script = ["Hi."]
    idle = {"n": 1, "presence_penalty": 0, "logit_bias": {}, "response_format": {"type": "text"}, "user": "me"}
    ask(client, temperature=0.5, top_p=0.9, seed=4, extra_body={"top_k": 3, "repetition_penalty": 1.1}, **idle)
    assert (engine.requests[-1].decoding, engine.requests[-1].noise[0]) == ((0.5, 3, 0.9, 1.1), 4)
    ask(client, tools=TOOLS, tool_choice="none")
    assert engine.requests[-1].prompt == engine.requests[-2].prompt


@either_way
def test_a_begun_message_is_continued(scripted, stream):
    engine, _, client = scripted
    engine.script = [" blue, since that is the colour of the sky."]
    messages = [*body()["messages"], {"role": "assistant", "content": "My pick is"}]
    assert ask(client, messages=messages, stream=stream).message.content == engine.script[0]
    assert engine.tokenizer.decode(engine.requests[-1].prompt).endswith("My pick is")


@pytest.mark.parametrize(
    ("choice", "rest"),
    [("required", 'pay", "arguments": {}}'), ({"type": "function", "function": {"name": "pay"}}, " {}}")],
)
def test_a_call_can_be_forced(scripted, choice, rest):
    engine, _, client = scripted
    engine.script = [rest + "\n</tool_call>"]
    assert [c.function.name for c in ask(client, tools=TOOLS, tool_choice=choice).message.tool_calls] == ["pay"]
