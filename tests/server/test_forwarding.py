import asyncio
import gzip
import json
import signal
import socket
import subprocess
import sys
import threading
import zlib

import httpx
import openai
import pytest

import agentfault as af
from agentfault.cli.main import main
from agentfault.server import exchange, reading
from tests.server.support import CHAT, ask, body, client_of, connect, eventually, raw_request
from tests.server.upstream import TEXT, says, streamed, whole

JSON = {"content-type": "application/json"}


@pytest.mark.parametrize("faults", [[], [af.ApiFault("tool_error_persistent")]], ids=["no fault", "one that passes"])
@pytest.mark.parametrize("stream", [False, True])
def test_what_no_fault_touches_keeps_its_bytes(server, http, upstream, stream, faults):
    sent = json.dumps(body("Zoë?", stream=stream, unheard_of=1.50), indent=5).encode()
    headers = JSON | {"authorization": "Bearer abc", "x-own": "1", "x-agentfault-conversation": "c"}
    with af.inject(server, faults):
        response = http.post(f"{CHAT}?v=a%20b", content=sent, headers=headers)
    assert response.content == (b"".join(streamed(says(TEXT))) if stream else whole(says(TEXT)))
    [(path, got, data)] = upstream.seen
    assert (path, data, got["authorization"], got["x-own"]) == (f"/v1{CHAT}?v=a%20b", sent, "Bearer abc", "1")
    assert not any("agentfault" in name for name in (*got, *response.headers))
    assert [(call.ending, call.firings) for call in server.calls] == [("complete", ())]


def test_other_endpoints_errors_and_headers_pass_through(server, http, upstream):
    upstream.handle = lambda to: to.send(gzip.compress(b"No."), 418, content_encoding="gzip", set_cookie="a=b")
    with af.inject(server, af.ApiFault("http_500_persistent")):
        response = http.get("/models")
        assert httpx.post(f"{server.url}/embeddings", json={}).status_code == 418
    assert (response.status_code, response.text, response.headers["set-cookie"]) == (418, "No.", "a=b")
    assert "cookie" not in map(str.lower, upstream.seen[1][1])


def test_a_stream_is_passed_on_as_it_comes_once_a_fault_is_spent(server, client, upstream):
    heard = threading.Event()

    def waiting():
        pieces = streamed(says(TEXT))
        yield from pieces[:3]
        assert heard.wait(30)
        yield from pieces[3:]

    with af.inject(server, af.ApiFault("llm_empty_single")):
        assert ask(client).message.content == ""
        upstream.handle = lambda to: to.stream(waiting())
        chunks = client.chat.completions.create(**body(), stream=True)
        assert next(chunks).choices[0].delta.role == "assistant"
        heard.set()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == TEXT


@pytest.mark.slow
def test_a_hundred_streams_at_once_are_neither_lost_nor_mixed(server, upstream):
    everyone = threading.Barrier(100, timeout=60)

    def together(to):
        pieces = streamed(upstream.script(json.loads(to.body)))
        to.stream(piece for at, piece in enumerate(pieces) if at != 3 or everyone.wait() >= 0)

    async def read(client, text):
        chunks = await client.chat.completions.create(**body(f"Say {text}"), stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks if chunk.choices])

    async def read_all():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="none", max_retries=0) as client:
            return await asyncio.gather(*(read(client, text) for text in texts))

    upstream.handle, texts = together, [f"{n:02d} {n:02d} {n:02d}" for n in range(100)]
    assert asyncio.run(read_all()) == texts
    assert sorted(call.response["choices"][0]["message"]["content"] for call in server.calls) == texts


@pytest.mark.parametrize(
    ("data", "headers", "status", "code"),
    [
        (b'{"messages": [', JSON, 400, "invalid_json"),
        (b"\xff\xfe{}", JSON, 400, "invalid_json"),
        (b'{"messages": [], "temperature": NaN}', JSON, 400, "invalid_json"),
        (b"[" * 100_000, JSON, 400, "invalid_json"),
        (b"", JSON, 400, "invalid_request"),
        (b'{"messages": ["hi"]}', JSON, 400, "invalid_request"),
        (b'{"messages": []}', {"content-type": "text/plain"}, 415, "unsupported_media_type"),
        (b'{"messages": []}', JSON | {"content-encoding": "br"}, 415, "unsupported_media_type"),
        (gzip.compress(b'{"messages": []}', mtime=0)[:-9], JSON | {"content-encoding": "gzip"}, 400, "invalid_json"),
        (b'{"messages": []}', JSON | {"origin": "null"}, 403, "browser_refused"),
        (b'{"messages": []}', JSON | {"sec-fetch-site": "cross-site"}, 403, "browser_refused"),
        (b'{"messages": []}', JSON | {"host": "rebound.invalid"}, 403, "host_refused"),
        (b'{"messages": []}', JSON | {"x-agentfault-agent": "a" * 201}, 400, "invalid_header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_error_and_the_server_goes_on(http, upstream, data, headers, status, code):
    response = http.post(CHAT, content=data, headers=headers)
    assert (response.status_code, response.json()["error"]["code"], upstream.seen) == (status, code, [])
    assert http.post(CHAT, json=body()).content == whole(says(TEXT))


def test_a_body_past_the_limit_is_refused_unread_or_as_soon_as_it_shows(server, http, upstream, monkeypatch):
    with connect(server) as connection:
        connection.sendall(raw_request(f"/v1{CHAT}", length=reading.MAX_BODY_BYTES + 1))
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")
    monkeypatch.setattr(reading, "MAX_BODY_BYTES", 1000)
    fitting = json.dumps(body()).encode().ljust(1000)
    assert http.post(CHAT, content=iter([fitting, b" "]), headers=JSON).status_code == 413
    assert http.post(CHAT, content=iter([fitting]), headers=JSON).status_code == 200
    monkeypatch.setattr(exchange, "MAX_REPLY_BYTES", 10)
    assert http.post(CHAT, json=body()).json()["error"]["code"] == "reply_too_large"


@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_compressed_request_is_read_within_the_limit(server, http, upstream, monkeypatch, encoding, pack):
    data, headers = json.dumps(body()).encode().ljust(1000), JSON | {"content-encoding": encoding}
    monkeypatch.setattr(reading, "MAX_BODY_BYTES", 1000)
    assert http.post(CHAT, content=pack(data), headers=headers).content == whole(says(TEXT))
    assert http.post(CHAT, content=pack(data + b" "), headers=headers).status_code == 413
    [(_, got, forwarded)] = upstream.seen
    assert (forwarded, server.calls[0].request) == (data, body()) and "content-encoding" not in got


def test_a_server_with_a_key_asks_for_it_and_keeps_it(upstream):
    with af.serve(upstream.url, api_key="SECRET-own") as server:
        for wrong in "SECRET-ow", "SECRET-own1", "none":
            with pytest.raises(openai.AuthenticationError, match="asks for the api_key"):
                ask(client_of(server, api_key=wrong))
        assert httpx.get(f"{server.url}/models").status_code == 401 and not upstream.seen
        ask(client_of(server, api_key="SECRET-own"), "Say SECRET-own")
        ask(client_of(server, api_key="theirs", default_headers={"api-key": "SECRET-own"}))
    assert [headers.get("authorization") for _, headers, _ in upstream.seen] == [None, "Bearer theirs"]
    assert "SECRET" not in repr([[headers for _, headers, _ in upstream.seen], *map(vars, server.calls)])


def test_a_dead_upstream_is_a_bad_gateway():
    with socket.create_server(("127.0.0.1", 0)) as closed:
        port = closed.getsockname()[1]
    with af.serve(f"http://me:hunter2@127.0.0.1:{port}/v1?key=hunter3") as server:
        for _ in range(2):
            with pytest.raises(openai.InternalServerError, match=f"127.0.0.1:{port} did not answer") as raised:
                ask(client_of(server))
    assert raised.value.status_code == 502 and "hunter" not in f"{raised.value} {server} {server._repr_html_()}"


def test_an_upstream_that_dies_in_a_stream_does_not_look_complete(server, client, upstream):
    heard = threading.Event()
    upstream.handle = lambda to: (to.stream([b"".join(streamed(says(TEXT))[:4])], end=False), heard.wait(30))
    with pytest.raises(openai.APIConnectionError):
        for _ in client.chat.completions.create(**body(), stream=True):
            heard.set()
    [call] = server.calls
    assert (call.ending, call.response["choices"][0]["message"]["content"]) == ("cut", TEXT[:6])


@pytest.mark.parametrize(("stream", "late"), [(False, False), (True, False), (True, True)])
def test_a_client_that_hangs_up_frees_the_upstream(server, client, upstream, stream, late):
    freed = threading.Event()

    def until_closed(to):
        eventually(lambda: not late or server.calls)
        yield from streamed(says(TEXT))[: 3 * stream]
        if to.connection.recv(1) == b"":
            freed.set()

    def handle(to):
        try:
            to.stream(until_closed(to)) if stream else list(until_closed(to))
        except ConnectionError:  # How the closing shows to an upstream that is still writing, as a late one is.
            freed.set()

    upstream.handle = handle
    with connect(server) as connection:
        connection.sendall(raw_request(f"/v1{CHAT}", b'{"mess', length=100))
    with connect(server) as connection:
        connection.sendall(raw_request(f"/v1{CHAT}", json.dumps(body(stream=stream)).encode()))
        eventually(lambda: connection.recv(1000) if stream else upstream.seen)
    assert freed.wait(30)
    eventually(lambda: server.calls)
    upstream.reset()
    assert ask(client).message.content == TEXT
    assert [call.ending for call in server.calls] == ["hung_up", "complete"]


def test_no_request_changes_the_upstream(server, http, upstream):
    with socket.create_server(("127.0.0.1", 0)) as other:
        there = f"127.0.0.1:{other.getsockname()[1]}"
        upstream.handle = lambda to: to.send(b"{}", 307, location=f"http://{there}/")
        headers = {"host": there, "x-forwarded-host": there, "x-upstream": there}
        assert http.post(CHAT, json=body(base_url=f"http://{there}"), headers=headers).status_code == 307
        targets = [f"http://{there}/v1/x", f"/v1@{there}/", f"/v1//{there}/", f"/v1/@{there}"]
        for target in [*targets, "/v1/../admin", "/v1/%2e%2E/admin", "/v1/%252e%252e/admin", "/v1/..\\admin"]:
            with connect(server) as connection:
                connection.sendall(raw_request(target))
                assert connection.recv(1000)[9:12] in (b"307", b"400", b"404")
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert all(path.startswith("/v1/") and "admin" not in path for path, _, _ in upstream.seen)
    assert {headers["Host"] for _, headers, _ in upstream.seen} == {f"127.0.0.1:{upstream.server_port}"}


def test_bad_arguments_are_named(server, upstream):
    port = httpx.URL(server.url).port
    for source, keywords, message in [
        (None, {}, "just one of them"),
        ("ibm-granite/granite-4.0-350m", {}, r"pass load_model\(name\)"),
        ("http://127.0.0.1:port/v1", {}, "must be a URL"),
        (upstream.url + CHAT, {}, "Leave out /chat/completions"),
        (upstream.url, {"port": port}, "Cannot listen"),
        (upstream.url, {"api_key": ""}, "api_key must be"),
        (f"{upstream.url}?key=abc", {"host": "0.0.0.0"}, "Set api_key too"),
        (upstream.url.replace("//", "//me:abc@"), {"host": "::"}, "Set api_key too"),
        (upstream.url, {"host": ""}, "host must be"),
        (upstream.url, {"agent": {}}, "Did you mean 'agents'"),
        (upstream.url, {"agents": ["planner"]}, "agents must be"),
        (upstream.url, {"redact": [""]}, "redact takes"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            af.serve(source, **keywords)


@pytest.mark.skipif(sys.platform == "win32", reason="There a terminated process cannot clean up.")
@pytest.mark.slow
def test_the_command_forwards_under_faults_without_torch(upstream, tmp_path):
    program = "import sys; from agentfault.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    options = ["--port", "0", "--fault", "http_503_single", "--record", tmp_path / "calls.jsonl", "--redact", "Acme"]
    command = [sys.executable, "-c", program, "serve", upstream.url, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert [httpx.post(url + CHAT, json=body()).status_code for _ in range(2)] == [503, 200]
        finally:
            process.send_signal(signal.SIGTERM)
        assert "2 calls, 1 of them faulted" in process.stdout.read()
    assert process.returncode == 0 and "paid 50 to [redacted]" in (tmp_path / "calls.jsonl").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fault", "http_500_singel"], "Did you mean 'http_500_single'"),
        (["--fault", "ToolFault('error')"], "tools run in the agent"),
        (["--agent", "planner"], "NAME=WORDS"),
        (["--redact-pattern", "("], "no regular expression"),
    ],
)
def test_the_command_names_a_mistake(upstream, tmp_path, capsys, options, message):
    (tmp_path / "calls.jsonl").touch()  # As an earlier mistake leaves it.
    assert main(["serve", upstream.url, "--port", "0", "--record", str(tmp_path / "calls.jsonl"), *options]) == 1
    assert message in capsys.readouterr().err
