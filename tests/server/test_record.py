import base64
import json
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import pytest

import agentfault as af
from agentfault.server import journal as record
from tests.server.support import CHAT, ask, body, client_of
from tests.server.upstream import TEXT, TOOLS, USAGE, calls

SAMPLE = Path(__file__).with_name("format_1.jsonl")
TYPES = ("http_500", "http_reset", "http_timeout", "http_cut_stream", "llm_truncate", "tool_error")
FAULTS = [af.ApiFault(f"{name}_single") for name in TYPES]


def session(server, stream):
    """What a client sees of the requests that the `FAULTS` hit in turn, and of those after them."""
    client, seen = client_of(server), []
    for at, tools in enumerate([{}] * 6 + [{"tools": TOOLS}] * 2):
        try:
            message = ask(client.with_options(timeout=1) if at == 2 else client, stream=stream, **tools).message
            seen.append(message.content or message.tool_calls[0].function.arguments)
        except openai.APIError as error:
            seen.append(type(error).__name__)
    return seen


EXPECTED = ["InternalServerError", "APIConnectionError", "APITimeoutError", "APIConnectionError"]
EXPECTED += [TEXT[:10], TEXT, "{}", '{"to":  "Acme Ltd", "amount": 50}']


@pytest.mark.parametrize("stream", [False, True])
def test_a_record_has_faults_and_recovery_and_replays_with_no_upstream(upstream, tmp_path, stream):
    path = tmp_path / "new" / "calls.jsonl"
    with af.serve(upstream.url, record=path) as server, af.inject(server, FAULTS):
        assert session(server, stream) == EXPECTED
    assert list(record.read_record(path)) == server.calls
    firings = [firing for call in server.calls for firing in call.firings]
    assert len({firing.trace_id for firing in firings}) == len(FAULTS)
    assert (firings[4].before, firings[4].after) == (TEXT, f"{TEXT[:10]}\n[finish reason: length]")
    upstream.reset()
    with af.serve(replay=path if stream else server.calls) as again:
        assert session(again, stream) == EXPECTED
        with pytest.raises(openai.InternalServerError):  # The first answer again.
            ask(client_of(again), stream=stream)
        with pytest.raises(openai.NotFoundError, match="no such request"):
            ask(client_of(again), "Something else.")
    assert not upstream.seen


def test_format_1_replays_for_ever_also_as_an_editor_or_a_kill_leaves_it(tmp_path):
    data = SAMPLE.read_bytes()
    (tmp_path / "saved.jsonl").write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n") + data[:50])
    assert list(record.read_record(tmp_path / "saved.jsonl")) == list(record.read_record(SAMPLE))
    with af.serve(replay=SAMPLE) as server:
        assert session(server, True) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 3}\n', "has format 3"),
        ('{"format": 1}\n', "line 1, is not a call"),
        ("a", "line 1"),
        ("", "no calls"),
    ],
)
def test_another_file_is_neither_replayed_nor_overwritten(upstream, tmp_path, text, message):
    (path := tmp_path / "calls.jsonl").write_text(text)
    with pytest.raises(ValueError, match=message):
        af.serve(replay=path)
    if text:
        with pytest.raises(ValueError, match="exists already"):
            af.serve(upstream.url, record=path)
    assert path.read_text() == text


def test_no_key_is_stored_wherever_it_comes_from_or_turns_up(upstream, tmp_path):
    url = upstream.url.replace("//", "//me:SECRET-pass%2Fword@") + "/SECRET0123456789abcdef?code=SECRET-url"
    headers = {"authorization": "Bearer SECRET-bearer", "api-key": "SECRET", "cookie": "a=SECRET-cookie; b=1"}

    def echo(to):
        text = f"Bad key in {to.path} {to.headers} SECRET-bearer SECRET-pass/word, like sk-proj-SECRET***********wxyz"
        to.send(json.dumps({"error": {"message": text}}).encode() if len(upstream.seen) % 2 else text.encode(), 401)

    with af.serve(url, record=tmp_path / "calls.jsonl") as server, httpx.Client(headers=headers) as http:
        with af.inject(server, af.ApiFault("llm_error_persistent", probability=1, count=1)):
            for _ in range(2):  # The stream spells the key three letters at a time.
                request = body("Say SECRET-bearer", stream=True, api_key="SECRET-field")
                assert http.post(server.url + CHAT, json=request).status_code == 200
        upstream.handle = echo
        for _ in range(2):
            assert "SECRET-query" in http.post(f"{server.url}{CHAT}?token=SECRET-query", json=body()).text
    stored = (tmp_path / "calls.jsonl").read_text() + repr([vars(call) for call in server.calls]) + repr(server)
    assert "SECRET" not in stored and base64.b64encode(b"me:SECRET-pass/word").decode() not in stored
    assert server.calls[0].firings[0].before == server.calls[1].response["choices"][0]["message"]["content"]
    assert stored.count("Bad key in") == 4


def test_users_redact_more_and_the_record_still_replays(upstream, tmp_path):
    redact, text = ["zoë+1@bank", re.compile(r"DE\d{6}")], "Pay zoë+1@bank at DE123456."
    with af.serve(upstream.url, redact=redact) as server:
        assert ask(client_of(server), f"Say {text}", stream=True).message.content == text
    assert server.calls[0].request["messages"][0]["content"] == "Say Pay [redacted] at [redacted]."
    with pytest.warns(UserWarning, match="redacted from 1 of the record's replies"):
        again = af.serve(replay=server.calls, redact=redact)
    with again, af.inject(again, af.ApiFault("http_429_single")):
        client = client_of(again, api_key="another-key", max_retries=1)
        assert ask(client, f"Say {text}", stream=True).message.content == "Pay [redacted] at [redacted]."


@pytest.mark.parametrize(("limit", "value"), [("KEPT_CALLS", 2), ("KEPT_BYTES", 25_000)])
def test_memory_keeps_the_latest_calls_and_the_file_all(upstream, tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(record, limit, value)
    with af.serve(upstream.url, record=tmp_path / "calls.jsonl") as server, httpx.Client() as http:
        for _ in range(5):
            http.post(server.url + CHAT, json=body("a" * 10_000))
    assert [call.number for call in server.calls] == [3, 4]
    assert len(list(record.read_record(tmp_path / "calls.jsonl"))) == 5


def test_a_clients_text_stays_text_where_the_server_shows_itself(server, http):
    http.post(CHAT, json=body(), headers={"x-agentfault-agent": b"<img src=x>\x9b"})
    assert "<img" not in server._repr_html_() and "<img src=x>\\x9b" in repr(server)


def test_keys_in_a_body_stay_out_of_a_file_that_only_its_owner_reads(upstream, tmp_path):
    settings = {
        "data_sources": [{"parameters": {"authentication": {"key": "SECRET-a", "connection_string": "SECRET b"}}}],
        "extra_headers": {"x-goog-api-key": "SECRET-c", "Helicone-Auth": "Bearer SECRET-d", "X-Title": "kept"},
        **dict.fromkeys(["aws_secret_access_key", "aws_access_key_id", "azure_ad_token", "apiKey"], "SECRET"),
        "api_keys": ["SECRET-e"],
        "prompt_cache_key": "kept",
    }
    many = " ".join(f"HF_TOKEN=SECRET{n:012d} sk-SECRET{n:012d}" for n in range(200))
    upstream.script = lambda _: calls("fetch", '{"api_key": "SECRET-f1", "page_token": "kept0123456789abcdef"}')
    (path := tmp_path / "calls.jsonl").touch(0o644)
    with af.serve(upstream.url, record=path) as server, af.inject(server, af.ApiFault("tool_error_single")):
        for stream in False, True, False:
            ask(client_of(server), many, stream=stream, extra_body=settings)
    assert "SECRET" not in path.read_text() and path.read_text().count("kept") == 9
    assert sys.platform == "win32" or path.stat().st_mode & 0o777 == 0o600


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("anything", "Is there anything else?"),
        ("PLACEHOLDER", "Put it for PLACEHOLDER."),
        ("none", 'GET /list?key=price&token=next {"key": "created_at", "password": "hunter22"} api_key=os.environ'),
        ("SECRET-of-mine", "Your key is SECRET-of-mine."),
        ("none", "GET /list?key=SECRET0123456789abcdef with sk-SECRET0123456789abcdef"),
    ],
)
def test_a_replay_gives_the_first_servers_answer_and_the_record_no_key(upstream, tmp_path, key, text):
    with af.serve(upstream.url, record=tmp_path / "calls.jsonl") as server:
        ask(client_of(server, api_key=key), f"Say {text}", stream=True)
    assert "SECRET" not in (tmp_path / "calls.jsonl").read_text()
    with af.serve(replay=tmp_path / "calls.jsonl") as again:
        for replaying in {key, key if "SECRET" in key else "another"}:
            assert ask(client_of(again, api_key=replaying), f"Say {text}", stream=True).message.content == text


def test_format_1_matches_requests_as_it_redacted_them(tmp_path):
    call = json.loads(SAMPLE.read_text().splitlines()[5])
    call["request"] = body("Is [redacted] at /list[redacted]", stream=True, azure_ad_token="in the clear")
    (tmp_path / "calls.jsonl").write_text(json.dumps(call))
    with af.serve(replay=tmp_path / "calls.jsonl") as server:
        client, more = client_of(server, api_key="anything"), {"azure_ad_token": "in the clear"}
        assert ask(client, "Is anything at /list?key=price", stream=True, extra_body=more).message.content == TEXT


def test_a_full_disk_costs_the_file_one_call_and_the_client_nothing(upstream, tmp_path, caplog):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / "calls.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with (
        pytest.warns(UserWarning, match="lacks 1 of the calls: File too"),
        af.serve(upstream.url, record=path) as server,
    ):
        client = client_of(server)
        ask(client, "a" * 5_000_000)  # So that the limit is above what any other open file holds.
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 100, limits[1]))
        try:
            assert ask(client).message.content == TEXT
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        ask(client)
    assert [call.number for call in record.read_record(path)] == [0, 2]
    assert len(server.calls) == 3 and "File too large" in caplog.text


def test_a_record_belongs_to_one_server(upstream, tmp_path):
    path = tmp_path / "calls.jsonl"
    with af.serve(upstream.url, record=path), pytest.raises(ValueError, match="another server is recording"):
        af.serve(upstream.url, record=path)
    with af.serve(upstream.url, record=path) as server:  # The first recorded nothing.
        ask(client_of(server))
    assert [json.loads(line)["number"] for line in path.read_text().splitlines()] == [0]


@pytest.mark.parametrize("stream", [False, True])
def test_the_tokens_of_a_cut_reply_count(server, stream):
    faults = af.ApiFault("http_500_single"), af.ApiFault("http_cut_stream_persistent", count=2)
    with af.inject(server, faults), httpx.Client() as http:
        for _ in range(4):
            with suppress(httpx.RemoteProtocolError):
                http.post(server.url + CHAT, json=body(stream=stream))
    assert [call.ending for call in server.calls] == ["complete", "cut", "cut", "complete"]
    assert [call.usage for call in server.calls] == [None, USAGE, USAGE, USAGE]
