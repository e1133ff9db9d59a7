"""A scripted upstream on loopback. Its bytes are spelt oddly, so that any re-encoding on the way shows."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TEXT = "The café paid 50 to Acme on Monday."
ARGUMENTS = '{"to":  "Acme Ltd", "amount": 50}'
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Acts.", "parameters": {"type": "object"}}}
    for name in ("pay", "pay_later")
]
HEAD = {"id": "chatcmpl-1", "created": 1, "model": "scripted", "system_fingerprint": "fp"}
USAGE = {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}


def says(text):
    return {"role": "assistant", "content": text}


def calls(name, arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def usual(body):
    """A call if tools are on offer, the rest of a prompt that starts with "Say ", and otherwise `TEXT`."""
    last = body["messages"][-1]["content"]
    return calls("pay", ARGUMENTS) if body.get("tools") else says(last[4:] if last[:4] == "Say " else TEXT)


def whole(message):
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    completion = HEAD | {"object": "chat.completion", "choices": [choice], "usage": USAGE}
    return json.dumps(completion, indent=3, ensure_ascii=False).encode()


def streamed(message):
    def thirds(text):
        return [text[at : at + 3] for at in range(0, len(text), 3)]

    deltas = [{"role": "assistant"}, *({"content": piece} for piece in thirds(message["content"] or ""))]
    for call in message.get("tool_calls", ()):
        deltas.append({"tool_calls": [call | {"index": 0, "function": call["function"] | {"arguments": ""}}]})
        pieces = thirds(call["function"]["arguments"])
        deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": piece}}]} for piece in pieces]
    choices = [[{"index": 0, "delta": delta, "finish_reason": None}] for delta in deltas]
    choices.append([{"index": 0, "delta": {}, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}])
    chunks = [*({"choices": listed} for listed in choices), {"choices": [], "usage": USAGE}]
    spelt = (json.dumps(HEAD | {"object": "chat.completion.chunk"} | chunk, ensure_ascii=False) for chunk in chunks)
    return [b": a comment\r\n\r\n", *(f"data: {data}\r\n\r\n".encode() for data in (*spelt, "[DONE]"))]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append((self.path, dict(self.headers), self.body))
        with suppress(ConnectionError):
            self.server.handle(self)

    do_GET = do_OPTIONS = do_POST

    def complete(self):
        body = json.loads(self.body)
        message = self.server.script(body)
        self.stream(streamed(message)) if body.get("stream") else self.send(whole(message))

    def send(self, data, status=200, **headers):
        self.send_response(status)
        for name, value in ({"content-type": "application/json", "content-length": len(data)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(data)

    def stream(self, pieces, end=True):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream; charset=utf-8")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n" * end)
        self.close_connection = not end

    def log_message(self, *_):
        pass


class Upstream(ThreadingHTTPServer):
    """`seen` has each request's path, headers and body. Replace `script` for other replies, or `handle` for others."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def reset(self):
        self.seen, self.script, self.handle = [], usual, Handler.complete

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def close(self):
        self.shutdown()
        self.server_close()
