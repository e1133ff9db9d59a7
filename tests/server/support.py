import socket
import time
from urllib.parse import urlsplit

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

CHAT = "/chat/completions"


def body(text="Pay my bill.", system=None, **more):
    opening = [{"role": "system", "content": system}] if system else []
    return {"model": "scripted", "messages": [*opening, {"role": "user", "content": text}], **more}


def client_of(server, **keywords):
    return openai.OpenAI(**{"base_url": server.url, "api_key": "none", "max_retries": 0} | keywords)


def ask(client, *arguments, stream=False, **more):
    """The first choice, as the client itself puts it together."""
    if not stream:
        return client.chat.completions.create(**body(*arguments, **more)).choices[0]
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**body(*arguments, **more), stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def connect(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=30)


def raw_request(target, data=b"", headers="", length=None):
    head = f"POST {target} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{headers}"
    return f"{head}Content-Length: {len(data) if length is None else length}\r\n\r\n".encode() + data


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
