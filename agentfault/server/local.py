"""A model from `load_model()` behind the endpoint."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from agentfault.agents.local_model import Backend, before
from agentfault.engine.model import Model
from agentfault.engine.requests import ContextError
from agentfault.faults.base import Fault
from agentfault.faults.inject import injected
from agentfault.faults.showing import describe
from agentfault.middleware import Answer, Ask, Log
from agentfault.server.apis import chat as completions
from agentfault.server.apis.routes import with_body
from agentfault.server.exchange import EVENTS, JSON, Incoming, Json, Outgoing, Refusal, json_response, parsed
from agentfault.server.reading import Chat, checked_chat, text_of
from agentfault.settings import MAX_TOKENS, Settings

MAX_STOPS = 16
BYTES_A_TOKEN = 64
"""A body with more for each token of the context cannot fit, and is refused without being tokenized."""

_READ = {"messages", "tools", "stream", "stream_options", "stop", "max_tokens", "max_completion_tokens"}
_LABELS = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
"""Fields that ask nothing of the reply. Every field that is neither one of these nor read here is an option."""

_UNSETTLED = 16
"""A stream holds back this many characters, which may yet become a tag or part of another character."""


class Local:
    """Each request is read afresh, under exactly the hardware faults that it carries."""

    def __init__(self, model: Any) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"serve() takes a model from load_model() or a URL, not a {type(model).__name__}.")
        if injected(model):
            raise ValueError("serve() cannot start inside inject(model, ...). Use inject(server, ...) once it runs.")
        model.numerics()  # Takes in weights that were edited by hand.
        self.name, self.module, self._model = model.name, model.module, model
        self._change = lru_cache(256)(partial(_change, model.module))

    async def answer(self, request: Incoming) -> Outgoing:
        if (request.method, request.path.rstrip("/")) == ("GET", "/models"):
            listed = {"id": self.name, "object": "model", "created": 0, "owned_by": "agentfault"}
            return json_response({"object": "list", "data": [listed]})
        if (api := request.api) is None:
            routes = "POST /v1/chat/completions, /v1/responses and /v1/messages, and GET /v1/models"
            raise Refusal(404, "unknown_url", f"A local model serves {routes}.")
        if len(request.body) > BYTES_A_TOKEN * self._model.context:
            raise Refusal(400, "context_length_exceeded", f"The context holds {self._model.context:,} tokens.")
        chat = checked_chat(body := api.as_chat(request.json))
        stops = list(filter(None, [chat.stop] if isinstance(chat.stop, str) else chat.stop or ()))
        if len(stops) > MAX_STOPS:
            raise Refusal(400, "invalid_request", f"A local model takes at most {MAX_STOPS} texts in `stop`.")
        ask = self._ask(request, body, chat, stops)
        head = {"id": f"chatcmpl-{request.trace_id}", "created": int(time.time()), "model": self.name}
        arriving: asyncio.Queue[list[int]] = asyncio.Queue()
        writing = asyncio.create_task(self._write(request, ask, arriving))
        writing.add_done_callback(lambda _: arriving.put_nowait([]))
        request.cleanup.callback(writing.cancel)
        response = Outgoing(200, [("content-type", EVENTS if body.get("stream") else JSON)])
        if not (response.streams and api is completions):
            return with_body(api, response, api.from_chat(_completion(head, await writing), request.json))
        # Only the end of a reply shows which of its text is a call.
        live = not (ask.tools and ask.options.get("tool_choice") != "none")
        first = await arriving.get() if live else []
        if not first:
            await writing  # A refusal must come before the stream's status.

        async def stream() -> AsyncIterator[bytes]:
            tokens, new, sent = [], first, ""
            yield completions.chunk(head, {"role": "assistant"})
            while new:
                tokens += new
                if arriving.empty() and (more := self._settled(tokens, ask)[len(sent) :]):
                    sent += more
                    yield completions.chunk(head, {"content": more})
                new = await arriving.get()
            rest = _completion(head, await writing)
            message = rest["choices"][0]["message"]
            del message["role"]
            if sent:
                message["content"] = message["content"][len(sent) :]
            if not (chat.stream_options or {}).get("include_usage"):
                del rest["usage"]
            yield b"".join([*completions.events(rest), completions.DONE])

        return replace(response, body=stream())

    async def close(self) -> None:
        """The model stays loaded."""

    def _ask(self, request: Incoming, body: Json, chat: Chat, stops: list[str]) -> Ask:
        options = {name: value for name, value in body.items() if value is not None and name not in _READ | _LABELS}
        if options.get("thinking") is False:
            try:
                self._model.chat.check_thinking(False)
            except ValueError:  # Clients ask this by default, also of a model that has no thinking to switch off.
                del options["thinking"]
        if "stop_seqs" in options:
            raise Refusal(400, "invalid_request", "stop_seqs is called `stop` here.")
        most = chat.max_completion_tokens or chat.max_tokens or MAX_TOKENS
        asked = tuple(map(_message, body["messages"])), tuple(body.get("tools") or ()), most, request.hardware
        return Ask(request.agent, request.turn, request.turn, *asked, options=options | {"stop_seqs": stops})

    async def _write(self, request: Incoming, ask: Ask, arriving: asyncio.Queue[list[int]]) -> Answer:
        loop, model = asyncio.get_running_loop(), self._model
        log = Log((0, request.conversation or "server"), ask.faults)

        def arrived(_: int, tokens: list[int]) -> None:
            loop.call_soon_threadsafe(arriving.put_nowait, list(tokens))

        backend = Backend(self.name, model.chat, model.engine.submit, self.module)
        try:
            answer = await backend.writer(Settings(), log, on_tokens=arrived)(ask)
        except (TypeError, ValueError) as error:
            code = "context_length_exceeded" if isinstance(error, ContextError) else "invalid_request"
            raise Refusal(400, code, str(error)) from None
        told = {firing.fault: (firing.place, firing.before, firing.after) for firing in log.firings}
        for fault in filter(log.fired.__contains__, ask.faults):
            request.fire(fault, *(told.get(repr(fault)) or await asyncio.to_thread(self._change, fault)))
        return answer

    def _settled(self, tokens: list[int], ask: Ask) -> str:
        """The start of the reply's text that no later token can change."""
        chat, stops = self._model.chat, ask.options["stop_seqs"]
        held, begun = max([_UNSETTLED, *map(len, (*stops, *chat.stop_texts))]), chat.begun(ask.messages)
        text = begun + before(chat.decode(tokens), stops)
        return chat.parse(text, (), thinking=ask.options.get("thinking"), begun=begun).content[:-held]


def _change(module: Any, fault: Fault) -> tuple[str, str, str]:
    changes = describe(module, [fault])
    old, new = (
        "\n".join(f"{c.parameter}{list(c.index)} = {c.form.value(getattr(c, side))!r}" for c in changes)
        for side in ("old", "new")
    )
    return "weights", old, new


def _message(message: Json) -> Json:
    """In the shape that chat templates read."""
    content = message.get("content")
    if media := [part["type"] for part in content if part["type"] != "text"] if isinstance(content, list) else []:
        raise Refusal(400, "invalid_request", f"A message has {media[0]!r:.50} content, and the model reads only text.")
    shaped = {key: message.get(key) for key in ("name", "tool_call_id", "reasoning_content")}
    role = "system" if message["role"] == "developer" else message["role"]
    calls = [call | {"function": _function(call["function"])} for call in message.get("tool_calls") or ()]
    return shaped | {"role": role, "content": text_of(content), "tool_calls": calls}


def _function(function: Json) -> Json:
    arguments = parsed(function.get("arguments", ""))
    return {"name": function["name"], "arguments": arguments if isinstance(arguments, dict) else {}}


def _completion(head: Json, answer: Answer) -> Json:
    """A call that does not parse stays in the text, as the model wrote it."""
    turn = answer.turn
    broken = [call.raw for call in turn.calls if call.parse_error]
    content = "\n".join(filter(None, [answer.content, *broken]))
    calls = [
        {
            "id": f"{head['id'][-6:]}{index:03d}",  # Some chat templates insist on nine letters and digits.
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
        }
        for index, call in enumerate(turn.calls)
        if not call.parse_error
    ]
    message: Json = {"role": "assistant", "content": content or (None if calls else "")}
    message |= {key: value for key, value in (("tool_calls", calls), ("reasoning_content", answer.reasoning)) if value}
    reason = "length" if turn.stop_reason in ("max_tokens", "context") else "tool_calls" if calls else "stop"
    read, written = turn.input_tokens, len(turn.token_ids)
    return head | {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }
