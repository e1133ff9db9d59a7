"""The Responses and Messages APIs, as their makers' clients see them."""

import asyncio
import json
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
from pydantic import TypeAdapter

import agentfault as af
from agentfault.faults.api_effects import ApiReply, ReplyCall
from agentfault.faults.api_injector import ApiInjector
from tests.scripted import call, scripted_model
from tests.server.support import CHAT, body, client_of
from tests.server.upstream import ARGUMENTS, TEXT, TOOLS
from tests.tiny import tiny_model

SAMPLE = Path(__file__).with_name("format_2.jsonl")
SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}}
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def thirds(text):
    return [text[at : at + 3] for at in range(0, len(text), 3)]


class Responses:
    maker, path = openai, "/responses"
    event = TypeAdapter(openai.types.responses.ResponseStreamEvent)
    tools = ({"type": "function", "name": "pay", "parameters": SCHEMA, "strict": False},)
    thought = {"type": "reasoning", "id": "rs_1", "encrypted_content": "SEALED"} | {
        "summary": [{"type": "summary_text", "text": "Let me see."}]
    }

    def __init__(self, server, **keywords):
        self.client = client_of(server, **keywords)

    @classmethod
    def written(cls, calling):
        """A whole reply, and the same as events."""
        part = {"type": "output_text", "text": TEXT, "annotations": []}
        said = {"type": "message", "id": "msg_1", "role": "assistant", "content": [part]}
        made = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "pay", "arguments": ARGUMENTS}
        item = (made if calling else said) | {"status": "completed"}
        whole = {"id": "resp_1", "object": "response", "created_at": 1.0, "model": "m", "status": "completed"}
        whole |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "output": [cls.thought, item]}
        whole["usage"] = {"input_tokens": 3, "output_tokens": 4, "total_tokens": 7}
        whole["usage"]["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        whole["usage"]["output_tokens_details"] = {"reasoning_tokens": 1}
        at, empty = {"output_index": 1, "item_id": item["id"]}, {"arguments": ""} if calling else {"content": []}
        deltas = [("function_call_arguments.delta", at | {"delta": piece}) for piece in thirds(ARGUMENTS)]
        if not calling:
            at["content_index"] = 0
            deltas = [("content_part.added", at | {"part": part | {"text": ""}})]
            deltas += [("output_text.delta", at | {"delta": piece, "logprobs": []}) for piece in thirds(TEXT)]
        events = [
            ("created", {"response": whole | {"status": "in_progress", "output": [], "usage": None}}),
            *((f"output_item.{step}", {"output_index": 0, "item": cls.thought}) for step in ("added", "done")),
            ("output_item.added", {"output_index": 1, "item": item | empty | {"status": "in_progress"}}),
            *deltas,
            ("output_item.done", {"output_index": 1, "item": item}),
            ("completed", {"response": whole}),
        ]
        return whole, [{"type": f"response.{kind}", "sequence_number": n} | e for n, (kind, e) in enumerate(events)]

    def create(self, stream, said="Pay my bill.", **more):
        if not stream:
            return self.client.responses.create(model="m", input=said, **more)
        with self.client.responses.stream(model="m", input=said, **more) as events:
            *earlier, last = events
        spelt = "".join(event.delta for event in earlier if event.type == "response.output_text.delta")
        assert spelt == last.response.output_text
        return last.response

    def ask(self, stream, tools=False, **more):
        self.last = response = self.create(stream, **more, **({"tools": self.tools} if tools else {}))
        made = [item for item in response.output if item.type == "function_call"]
        why = response.incomplete_details and response.incomplete_details.reason.replace("max_output_tokens", "length")
        assert response.status == ("incomplete" if why else "completed")
        calls = tuple(ReplyCall(item.name, json.loads(item.arguments)) for item in made)
        self.rest = response.output[0].to_dict(), response.usage.output_tokens
        return ApiReply(response.output_text, calls, why or ("tool_calls" if calls else "stop"))

    def answering(self, result):
        made = self.last.output[-1]
        done = {"type": "function_call_output", "call_id": made.call_id, "output": result}
        return [{"role": "user", "content": "Pay my bill."}, *(item.to_dict() for item in self.last.output), done]


class Messages:
    maker, path = anthropic, "/messages"
    event = TypeAdapter(anthropic.types.RawMessageStreamEvent)
    tools = ({"name": "pay", "input_schema": SCHEMA},)
    thought = {"type": "thinking", "thinking": "Let me see."} | {"signature": "SEALED"}

    def __init__(self, server, **keywords):
        self.client = anthropic.Anthropic(**{"base_url": server.url, "api_key": "none", "max_retries": 0} | keywords)

    @classmethod
    def written(cls, calling):
        made = {"type": "tool_use", "id": "toolu_1", "name": "pay", "input": json.loads(ARGUMENTS)}
        block, reason = (made, "tool_use") if calling else ({"type": "text", "text": TEXT}, "end_turn")
        whole = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": [cls.thought, block]}
        whole |= {"stop_reason": reason, "stop_sequence": None, "usage": {"input_tokens": 3, "output_tokens": 4}}
        thinking = [{"type": "thinking_delta", "thinking": piece} for piece in thirds("Let me see.")]
        thinking.append({"type": "signature_delta", "signature": "SEALED"})
        kind, key, text = ("input_json", "partial_json", ARGUMENTS) if calling else ("text", "text", TEXT)
        deltas = [{"type": f"{kind}_delta", key: piece} for piece in ["", *thirds(text)]]
        opening = whole | {"content": [], "stop_reason": None, "usage": {"input_tokens": 3, "output_tokens": 1}}
        events = [{"type": "message_start", "message": opening}, {"type": "ping"}]
        starts = cls.thought | {"thinking": "", "signature": ""}, block | ({"input": {}} if calling else {"text": ""})
        for index, (start, pieces) in enumerate(zip(starts, (thinking, deltas), strict=True)):
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            events += [{"type": "content_block_delta", "index": index, "delta": piece} for piece in pieces]
            events.append({"type": "content_block_stop", "index": index})
        ending = {"delta": {"stop_reason": reason, "stop_sequence": None}, "usage": {"output_tokens": 4}}
        return whole, [*events, {"type": "message_delta"} | ending, {"type": "message_stop"}]

    def create(self, stream, said="Pay my bill.", **more):
        messages = [{"role": "user", "content": said}] if isinstance(said, str) else said
        request = {"model": "m", "max_tokens": 200, "messages": messages, **more}
        if not stream:
            return self.client.messages.create(**request)
        with self.client.messages.stream(**request) as events:
            return events.get_final_message()

    def ask(self, stream, tools=False, **more):
        self.last = message = self.create(stream, **more, **({"tools": self.tools} if tools else {}))
        calls = tuple(ReplyCall(block.name, block.input) for block in message.content if block.type == "tool_use")
        reasons = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length", "refusal": "content_filter"}
        self.rest = message.content[0].to_dict(), message.usage.output_tokens
        text = "".join(block.text for block in message.content if block.type == "text")
        return ApiReply(text, calls, reasons[message.stop_reason])

    def answering(self, result):
        done = {"type": "tool_result", "tool_use_id": self.last.content[-1].id, "content": result}
        turns = ("user", "Pay my bill."), ("assistant", self.last.content), ("user", [done])
        return [{"role": role, "content": content} for role, content in turns]


each_api = pytest.mark.parametrize("api", [Responses, Messages])
WRITTEN = {False: ApiReply(TEXT), True: ApiReply("", (ReplyCall("pay", json.loads(ARGUMENTS)),), "tool_calls")}


def spelt(events):
    return [f"event: {event['type']}\r\ndata: {json.dumps(event)}\r\n\r\n".encode() for event in events]


@pytest.fixture(autouse=True)
def all_apis(upstream):
    def handle(to):
        request = json.loads(to.body)
        if to.path == f"/v1{CHAT}":
            return to.complete()
        api = {"/v1/responses": Responses, "/v1/messages": Messages}[to.path]
        whole, events = api.written(bool(request.get("tools")) and b"Sent to" not in to.body)
        to.stream(spelt(events)) if request.get("stream") else to.send(json.dumps(whole, indent=3).encode())

    upstream.handle = handle


@each_api
@either_way
@pytest.mark.slow
def test_all_65_deliver_their_effect_and_leave_the_rest(server, api, stream):
    client = api(server)
    for name in (fault.name for fault in af.ApiFault.catalogue()):
        fault = af.ApiFault(name, delay=0.001, probability=1)
        injector, fired = ApiInjector([fault]), 0
        with af.inject(server, fault):
            for number, tools in enumerate([False, True, False], 1):
                hits = injector.reply(WRITTEN[tools], (None, "agent", number))
                assert client.ask(stream, tools) == (hits[0].after if hits else WRITTEN[tools]), name
                assert client.rest == (api.thought, 4), name
                if fired := fired + len(hits):
                    break
        assert fired, name


@each_api
@pytest.mark.parametrize("fault", ["llm_error_pos_early", "tool_error_single", "compound_content_filter"])
def test_an_altered_stream_is_valid_by_the_clients_schema_and_any_other_keeps_its_bytes(server, http, api, fault):
    request = {"model": "m", "input": "Hi", "messages": [], "tools": api.tools, "stream": True}
    with af.inject(server, af.ApiFault(fault)):
        altered, untouched = (http.post(api.path, json=request).content for _ in range(2))
    assert untouched == b"".join(spelt(api.written(True)[1])) != altered
    for event in altered.decode().split("\n\n")[:-1]:
        name, data = event.split("\n")
        assert name == f"event: {api.event.validate_json(data[6:], strict=True).type}"
    assert server.calls[1].response == api.written(True)[0]


def session(api, server, stream):
    """What a client meets under each of the `WIRE` faults in turn, and then under one on a call."""
    client, seen = api(server), []
    for kind in (*WIRE, "call"):
        try:
            seen.append(client.ask(stream, kind == "call", timeout=1 if kind == "timeout" else 60))
        except api.maker.APIStatusError as error:
            seen.append((type(error).__name__, error.body.get("error", error.body)["type"]))
        except Exception as error:  # Anthropic's client hands on its transport's error from within a stream.
            seen.append(type(error).__name__.replace("RemoteProtocolError", "APIConnectionError"))
    return seen


WIRE = ("429", "500", "503", "timeout", "reset", "cut_stream")
FAULTS = [*(af.ApiFault(f"http_{kind}_single") for kind in WIRE), af.ApiFault("tool_error_single")]


def expected(api):
    failed = [("InternalServerError", "server_error")] * 2
    if api is Messages:
        failed = [("InternalServerError", "api_error"), ("ServiceUnavailableError", "api_error")]
    broken = ["APITimeoutError", "APIConnectionError", "APIConnectionError"]
    return [
        ("RateLimitError", "rate_limit_error"),
        *failed,
        *broken,
        ApiReply("", (ReplyCall("pay", {}),), "tool_calls"),
    ]


@each_api
@either_way
def test_faults_on_the_wire_are_the_clients_own_errors_and_replay(server, api, stream):
    with af.inject(server, FAULTS):
        assert session(api, server, stream) == expected(api)
    assert [call.ending for call in server.calls[-4:]] == ["timeout", "reset", "cut", "complete"]
    assert [call.usage["output_tokens"] for call in server.calls[-2:]] == [4, 4]
    with af.serve(replay=server.calls) as again:
        assert session(api, again, stream) == expected(api)


@each_api
def test_format_2_replays_for_ever(api):
    with af.serve(replay=SAMPLE) as server:
        assert session(api, server, True) == expected(api)
        assert api(server, api_key="a-key-of-today").ask(False, said="Which key?").content == "a-key-of-today"


def test_a_stale_cache_crosses_from_one_api_to_another(server):
    with af.inject(server, af.ApiFault("compound_stale_cache", count=2)):
        assert Messages(server).ask(False, tools=True) == WRITTEN[True] == Responses(server).ask(True)
        [made] = client_of(server).chat.completions.create(**body()).choices[0].message.tool_calls
    assert (made.id, json.loads(made.function.arguments)) == ("toolu_1", json.loads(ARGUMENTS))


def test_members_are_known_by_their_instructions_and_a_key_is_asked_of_both(upstream):
    with af.serve(upstream.url, agents={"planner": "You plan"}, api_key="own") as server:
        with af.inject(server, af.ApiFault("llm_empty_persistent", agent="planner")):
            for api, field in (Responses, "instructions"), (Messages, "system"):
                client = api(server, api_key="own")
                assert [client.ask(False, **{field: f"You {job}."}).content for job in ("plan", "work")] == ["", TEXT]
        with pytest.raises(anthropic.AuthenticationError) as raised:
            Messages(server).ask(False)
        assert raised.value.body["error"]["type"] == "authentication_error"
        assert Messages(server, api_key="own", base_url=server.url.removesuffix("/v1")).ask(False).content == TEXT


@pytest.mark.parametrize(
    ("path", "more", "fault"),
    [
        ("/completions", {}, af.ApiFault("llm_error_single")),
        ("/messages/batches", {}, af.ApiFault("http_500_single")),
        ("/models/m:streamGenerateContent", {}, af.ApiFault("llm_error_single")),
        ("/responses", {"background": True}, af.ApiFault("llm_error_single")),
        ("/messages", {}, af.TeamFault("hallucination")),
    ],
)
def test_a_route_that_cannot_take_the_fault_says_so(server, http, upstream, path, more, fault):
    upstream.handle = lambda to: to.send(b"{}")
    with af.inject(server, fault):
        refused = http.post(path, json=body(**more))
        assert refused.status_code == 400 and f"{fault!r} is in force" in refused.json()["error"]["message"]
        assert not upstream.seen
        assert [http.post(other, json={}).text for other in ("/embeddings", "/messages/count_tokens")] == ["{}"] * 2
    with af.inject(server):
        assert http.post(path, json=body(**more)).status_code == 200


def test_a_deployments_route_takes_faults(server, http):
    with af.inject(server, af.ApiFault("http_503_single")):
        assert http.post(f"/deployments/mine{CHAT}", json=body()).status_code == 503


@pytest.fixture(scope="module")
def local():
    model = scripted_model([""], context=4000)
    with af.serve(model) as server:
        yield model.engine, server


@each_api
@either_way
def test_a_local_model_reads_the_prompt_that_it_reads_in_a_chat(local, api, stream):
    engine, server = local
    engine.script = [f"On it.\n{call('pay', to='Zoë')}", TEXT]
    client, system = api(server), {"instructions" if api is Responses else "system": "Be brief."}
    assert client.ask(stream, True, **system) == ApiReply("On it.", (ReplyCall("pay", {"to": "Zoë"}),), "tool_calls")
    assert client.ask(stream, True, said=client.answering("Sent."), **system) == ApiReply(TEXT)
    made = {"id": "a", "type": "function", "function": {"name": "pay", "arguments": '{"to": "Zoë"}'}}
    messages = [*body(system="Be brief.")["messages"], {"role": "assistant", "content": "On it.", "tool_calls": [made]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": "Sent."})
    function = {"name": "pay", "parameters": SCHEMA} | ({"strict": False} if api is Responses else {})
    httpx.post(server.url + CHAT, json=body(messages=messages, tools=[TOOLS[0] | {"function": function}]))
    assert engine.requests[-1].prompt == engine.requests[-2].prompt
    type(client.last).model_validate(server.calls[-2].response, strict=True)


@pytest.mark.parametrize(
    ("api", "more", "message"),
    [
        (Responses, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (Responses, {"said": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        (Responses, {"said": [{"id": "msg_1"}]}, "item_reference"),
        (Responses, {"tools": None, "said": [{"type": "function_call"}]}, "lacks 'name'"),
        (Messages, {"said": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        (Messages, {"said": "a" * 5000}, "context"),
    ],
)
def test_what_a_local_model_cannot_take_is_named(local, api, more, message):
    with pytest.raises(api.maker.BadRequestError, match=message):
        api(local[1]).create(False, **more)


@pytest.fixture(scope="module")
def loop():
    """The SDK keeps its connections from one run to the next."""
    with asyncio.Runner() as runner:
        yield runner


@either_way
@pytest.mark.parametrize("source", ["upstream", "local"])
@pytest.mark.slow
def test_an_agent_of_the_openai_agents_sdk_works_unchanged(server, local, loop, monkeypatch, source, stream):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    from agents import Agent, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    if source == "local":
        engine, server = local
        engine.script = [call("pay", **json.loads(ARGUMENTS)), TEXT]
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    paid = []

    @function_tool
    def pay(to: str, amount: int) -> str:
        """Pay someone."""
        paid.append((to, amount))
        return f"Sent to {to}."

    async def run():
        agent = Agent(name="Assistant", instructions="You pay bills.", tools=[pay])
        if not stream:
            return await Runner.run(agent, "Pay my bill.")
        result = Runner.run_streamed(agent, "Pay my bill.")
        assert [event async for event in result.stream_events()]
        return result

    with af.inject(server, af.ApiFault("http_500_single"), af.ApiFault("compound_wrong_entity")):
        assert loop.run(run()).final_output == TEXT
    assert paid == [("Morgan", 50)]
    assert [(call.path, call.status) for call in server.calls[-3:]] == [("/responses", n) for n in (500, 200, 200)]


@each_api
@pytest.mark.filterwarnings("ignore:.*generic format")
def test_a_local_model_is_told_not_to_think_if_it_has_the_switch(api):
    model = tiny_model()
    model.tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{{ 'Do not think.' if enable_thinking is false }}{% endif %}"
    )
    off = {"reasoning": {"effort": "none"}} if api is Responses else {"thinking": {"type": "disabled"}}
    short = {"max_output_tokens" if api is Responses else "max_tokens": 1}
    with af.serve(af.load_model(model.module, tokenizer=model.tokenizer)) as server:
        usual, told = (api(server).create(False, **short, **more).usage for more in ({}, off))
    assert told.input_tokens > usual.input_tokens and told.output_tokens == 1
