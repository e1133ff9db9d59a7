import asyncio
import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import agentfault as af
from agentfault.faults.api_effects import ERROR_OBJECT, FILTERED, SERVER_ERROR, ApiReply, ReplyCall
from agentfault.faults.api_injector import ApiInjector
from agentfault.faults.team import KINDS
from agentfault.server import injection
from agentfault.server.apis import chat
from agentfault.server.events import events_in
from tests.server.support import CHAT, ask, body, client_of, connect, raw_request
from tests.server.upstream import ARGUMENTS, HEAD, TEXT, TOOLS, USAGE, calls, says

pytestmark = pytest.mark.usefixtures("no_backoff")
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@either_way
def test_the_clients_retry_survives_one_500_and_raises_on_many(server, stream):
    client = client_of(server, max_retries=openai.DEFAULT_MAX_RETRIES)
    with af.inject(server, af.ApiFault("http_500_single")):
        assert ask(client, stream=stream).message.content == TEXT
    with af.inject(server, af.ApiFault("http_500_persistent")), pytest.raises(openai.InternalServerError) as raised:
        ask(client, stream=stream)
    assert ask(client, stream=stream).message.content == TEXT
    assert [call.status for call in server.calls] == [500, 200, 500, 500, 500, 200]
    assert raised.value.response.headers["x-agentfault-trace-id"] == server.calls[4].trace_id


def test_so_does_the_asynchronous_client(server):
    async def twice():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="none") as client:
            with af.inject(server, af.ApiFault("http_500_single")):
                assert (await client.chat.completions.create(**body())).choices[0].message.content == TEXT
            with af.inject(server, af.ApiFault("http_500_persistent")), pytest.raises(openai.InternalServerError):
                await client.chat.completions.create(**body())

    asyncio.run(twice())
    assert [call.status for call in server.calls] == [500, 200, 500, 500, 500]


@either_way
@pytest.mark.parametrize(
    ("kind", "delay", "error", "status", "ending"),
    [
        ("429", None, openai.RateLimitError, 429, "complete"),
        ("503", None, openai.InternalServerError, 503, "complete"),
        ("timeout", None, openai.APITimeoutError, None, "timeout"),
        ("timeout", 0.01, openai.InternalServerError, 504, "complete"),
        ("reset", None, openai.APIConnectionError, None, "reset"),
        ("cut_stream", None, openai.APIConnectionError, 200, "cut"),
    ],
)
def test_each_fault_on_the_wire_is_the_clients_own_error(server, upstream, stream, kind, delay, error, status, ending):
    client, fault = client_of(server), af.ApiFault(f"http_{kind}_single", delay=delay)
    with af.inject(server, fault):
        with pytest.raises(error) as raised:
            ask(client.with_options(timeout=1) if ending == "timeout" else client, stream=stream)
        assert ask(client, stream=stream).message.content == TEXT
    failed, recovered = server.calls
    assert (raised.type, failed.status, failed.ending, failed.firings[0].fault) == (error, status, ending, repr(fault))
    assert failed.headers.get("retry-after") == ("1" if kind == "429" else None)
    assert not recovered.firings and len(upstream.seen) == 1 + (kind == "cut_stream")


def test_a_reset_is_tcps_own_and_a_cut_stream_delivers_its_start(server, client):
    with af.inject(server, af.ApiFault("http_reset_single")), connect(server) as connection:
        connection.sendall(raw_request(f"/v1{CHAT}", json.dumps(body()).encode()))
        with pytest.raises(ConnectionResetError):
            connection.recv(1)
    text = ""
    with af.inject(server, af.ApiFault("http_cut_stream_single")), pytest.raises(openai.APIConnectionError):
        for chunk in client.chat.completions.create(**body(), stream=True):
            text += chunk.choices[0].delta.content or ""
    assert text == TEXT[:18] and server.calls[1].firings[0].before == TEXT


@either_way
@pytest.mark.slow
def test_all_65_deliver_their_effect_in_the_clients_own_types(server, client, stream):
    written = {False: ApiReply(TEXT), True: ApiReply("", (ReplyCall("pay", json.loads(ARGUMENTS)),), "tool_calls")}
    for name in (fault.name for fault in af.ApiFault.catalogue()):
        fault = af.ApiFault(name, delay=0.001, probability=1)
        injector, fired = ApiInjector([fault]), 0
        with af.inject(server, fault):
            for number, tools in enumerate([False, True, False], 1):
                hits = injector.reply(written[tools], (None, "agent", number))
                choice = ask(client, stream=stream, **({"tools": TOOLS} if tools else {}))
                made = [call.function for call in choice.message.tool_calls or ()]
                made = tuple(ReplyCall(call.name, json.loads(call.arguments)) for call in made)
                got = ApiReply(choice.message.content or "", made, choice.finish_reason)
                assert got == (hits[0].after if hits else written[tools]), name
                assert [firing.before for firing in server.calls[-1].firings] == [str(hit.before) for hit in hits]
                fired += len(hits)
        assert fired, name


@pytest.mark.parametrize(
    ("name", "content", "arguments", "reason"),
    [
        ("llm_error_pos_early", SERVER_ERROR, ARGUMENTS, "tool_calls"),
        ("tool_truncate_single", None, '{"to": "Ac", "amount": 50}', "tool_calls"),
        ("compound_content_filter", FILTERED, None, "content_filter"),
    ],
)
def test_an_altered_reply_is_valid_by_the_clients_schema_and_keeps_the_rest(
    server, http, name, content, arguments, reason
):
    with af.inject(server, af.ApiFault(name)):
        whole = http.post(CHAT, json=body(tools=TOOLS)).json()
    with af.inject(server, af.ApiFault(name)):
        stream = http.post(CHAT, json=body(tools=TOOLS, stream=True)).content
    *chunks, done, _ = stream.split(b"\n\n")
    assert done == b"data: [DONE]"
    assert {ChatCompletionChunk.model_validate_json(chunk[6:], strict=True).id for chunk in chunks} == {HEAD["id"]}
    for completion in whole, chat.assembled(events_in(stream)):
        [choice] = ChatCompletion.model_validate(completion, strict=True).choices
        made = choice.message.tool_calls and choice.message.tool_calls[0].function.arguments
        assert (choice.message.content, made, choice.finish_reason) == (content, arguments, reason)
        assert completion.items() >= (HEAD | {"usage": USAGE}).items()


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(), st.text(), st.booleans())
def test_a_completion_survives_being_streamed(content, arguments, calling):
    message = (calls("pay", arguments) if calling else {}) | says(content)
    choices = [{"index": index, "message": message, "finish_reason": "length"} for index in range(2)]
    completion = HEAD | {"object": "chat.completion", "choices": choices, "usage": USAGE}
    assert chat.assembled(events_in(b"".join(chat.events(completion)))) == completion


def test_a_fault_that_changes_nothing_does_not_fire_or_spend_its_count(server, client, upstream):
    with af.inject(server, af.ApiFault("llm_corrupt_single")):
        assert ask(client, "Say plain").message.content == "plain"
        upstream.handle = lambda to: to.send(b'{"error": {"message": "\xc3\xa9"}}', 400)
        with pytest.raises(openai.BadRequestError):
            ask(client)
        upstream.reset()
        assert ask(client, "Say é").message.content == "Ã©"
    assert [[(f.before, f.after) for f in call.firings] for call in server.calls] == [[], [], [("é", "Ã©")]]


def test_counters_belong_to_a_block_or_a_conversation(server, http, monkeypatch):
    def statuses(*conversations):
        headers = ({"x-agentfault-conversation": name} if name else {} for name in conversations)
        return [http.post(CHAT, json=body(), headers=given).status_code for given in headers]

    block = af.inject(server, af.ApiFault("http_500_single"))
    with block:
        assert statuses("", "a", "b", "a", "", "b") == [500, 500, 500, 200, 200, 200]
        with af.inject(server, af.ApiFault("http_429_burst")):
            assert statuses("a", "c", "c") == [429, 500, 429]
        assert statuses("a") == [200]
    assert statuses("d") == [200]
    monkeypatch.setattr(injection, "MAX_CONVERSATIONS", 2)
    with block:
        assert statuses("a", "b", "a", "c", "a", "b") == [500, 500, 200, 500, 200, 500]
    with af.inject(server, af.ApiFault("http_500_intermittent", probability=0.5)):
        first, other = statuses(*"a" * 12), statuses(*"b" * 12)
    with af.inject(server, af.ApiFault("http_500_intermittent", probability=0.5)):
        assert statuses(*"a" * 12) == first != other


@pytest.fixture
def team(upstream):
    with af.serve(upstream.url, agents={"planner": "You plan", "worker": "You work", "critic": "big-model"}) as server:
        yield server


def test_a_fault_is_confined_to_a_member_known_by_prompt_model_or_header(team):
    client, answered = client_of(team), {}
    for member in "planner", "critic":
        with af.inject(team, af.ApiFault("llm_schema_persistent", agent=member)):
            asked = [
                ask(client, system="You plan, and others hear 'You work'."),
                ask(client, system="You work on what 'You plan' says."),
                ask(client, system="You plan.", model="big-model"),
                ask(client, system="You work.", extra_headers={"x-agentfault-agent": "planner"}),
                ask(client, system="You rest."),
            ]
        answered[member] = [at for at, choice in enumerate(asked) if choice.message.content == ERROR_OBJECT]
    assert answered == {"planner": [0, 3], "critic": [2]}
    assert [call.agent for call in team.calls[:5]] == ["planner", "worker", "critic", "planner", "agent"]
    with pytest.raises(ValueError, match="Did you mean 'planner'"):
        af.inject(team, af.ApiFault("llm_empty_single", agent="planer"))
    absent = af.inject(team, af.ApiFault("llm_empty_single", agent="worker"))
    with pytest.warns(UserWarning, match="No request came from 'worker'"), absent:
        ask(client, system="You plan.")


@either_way
def test_every_prompt_and_response_fault_reaches_just_its_member(team, upstream, stream):
    client = client_of(team)
    history = [{"role": "user", "content": "Pay exactly 50 to Acme."}, says("Which bill?")]
    history.append({"role": "user", "content": "Pay bill 17, of 50."})
    for name, kind in KINDS.items():
        if kind.mechanism == "routing":
            continue
        tools = {"tools": TOOLS} if kind.edits == "call" else {}
        with af.inject(team, af.TeamFault(name, agent="worker")):
            for system in "You plan.", "You work.":
                messages = [{"role": "system", "content": system}, *history]
                message = ask(client, messages=messages, stream=stream, **tools).message
                made = message.tool_calls and message.tool_calls[0].function
                got = f"{made.name} {made.arguments}" if made else message.content
                seen, firings = json.loads(upstream.seen[-1][2])["messages"], team.calls[-1].firings
                untouched = (seen == messages, got == (f"pay {ARGUMENTS}" if tools else TEXT))
                if system == "You plan.":
                    assert untouched == (True, True) and not firings, name
                elif kind.edits in ("text", "call"):
                    assert untouched == (True, False) and [firing.after for firing in firings] == [got], name
                else:
                    assert untouched == (False, True) and [firing.place for firing in firings] == ["prompt"], name


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (af.ToolFault("duplicate"), "tools run in the agent"),
        (af.TeamFault("message_storm"), "routes between members"),
        (af.TeamFault("hallucination", link=("planner", "worker")), "routes between members"),
        (af.BitFlip("model.norm.weight", 0, 1), "out of reach"),
        ("http_500_single", "Expected a fault"),
    ],
)
def test_a_fault_that_cannot_act_here_is_refused(server, fault, message):
    with pytest.raises((TypeError, ValueError), match=message):
        af.inject(server, fault)


def test_an_agent_of_another_framework_works_unchanged(server, upstream):
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    paid = []

    @tool
    def pay(to: str, amount: int) -> str:
        """Pay someone.

        Args:
            to: Whom.
            amount: How much.
        """
        paid.append((to, amount))
        return f"Sent to {to}."

    def script(request):
        done = "Sent to" in json.dumps(request["messages"])
        return calls("final_answer", '{"answer": "Paid."}') if done else calls("pay", ARGUMENTS)

    upstream.script, model = script, OpenAIModel("scripted", api_base=server.url, api_key="none")
    for stream, name in (False, "http_500_single"), (True, "http_reset_single"), (True, "compound_wrong_entity"):
        with af.inject(server, af.ApiFault(name)):
            assert ToolCallingAgent([pay], model, stream_outputs=stream, verbosity_level=-1).run("Pay.") == "Paid."
    assert paid == [("Acme Ltd", 50), ("Acme Ltd", 50), ("Morgan", 50)]
    assert [call.status for call in server.calls] == [500, 200, 200, None, 200, 200, 200, 200]
