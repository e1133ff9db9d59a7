"""Any Inspect model as the agent. It has no token ids, and does not repeat itself."""

import json
from collections import OrderedDict
from dataclasses import replace
from typing import Any

from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    ContentReasoning,
    GenerateConfig,
    get_model,
)
from inspect_ai.model import Model as InspectModel
from inspect_ai.tool import ToolCall, ToolInfo

from agentfault.agents.local_model import OnTokens
from agentfault.agents.messages import with_reasoning
from agentfault.inspect_adapter import model_args_without_auth
from agentfault.middleware import Answer, Ask, Asking, Log
from agentfault.records import INEXACT, Call, StopReason, Turn, hash_tokens
from agentfault.settings import Settings

CONNECTION = {
    *("max_retries", "timeout", "attempt_timeout", "stream_idle_timeout", "max_connections", "adaptive_connections")
}
"""Options that change no reply."""
KEPT_REPLIES = 16_384
_STOPS: dict[str, StopReason] = {
    "max_tokens": "max_tokens",
    "model_length": "context",
    "content_filter": "content_filter",
}
_NOT_KEPT = ("num_choices", "logprobs", "top_logprobs", "prompt_logprobs")
"""Options that ask for more than the one reply which a run passes on."""
_clean_replies: OrderedDict[tuple[object, str], Answer] = OrderedDict()
"""The latest replies of clean runs, by model, settings and conversation."""


class HostedModel:
    """A faulted run gets its twin's replies until a fault first fires, so that only the fault can part them."""

    module = source = None

    def __init__(self, model: str | InspectModel) -> None:
        try:
            self._model = get_model(model)
        except ValueError as error:
            raise ValueError(
                f"{model!r:.200} is no Inspect model ({error!s:.300}). For local weights, pass load_model(name)."
            ) from None
        self.name, self.config = str(self._model), self._model.config
        # Inspect keeps one object for a name, except for its mock.
        self._identity = self._model if get_model(model) is self._model else model

    def numerics(self) -> dict[str, str]:
        """`endpoint` tells apart models of one name: a digest of any address, arguments and config, without keys."""
        config = self.config.model_dump(exclude_none=True, exclude=CONNECTION)
        own = [self._model.api.base_url, model_args_without_auth(self._model.model_args), config]
        spelt = json.dumps(own, sort_keys=True, default=lambda value: getattr(value, "__name__", type(value).__name__))
        named = {"model": self.name, "revision": "", "storage": "", "dtype": "", "weights": "hosted", "exact": INEXACT}
        return named | ({"endpoint": hash_tokens(spelt.encode())} if any(own) else {})

    def count_tokens(self, text: str) -> int:
        return len(text) // 4

    def writer(self, settings: Settings, log: Log, priority: int = 0, on_tokens: OnTokens | None = None) -> Asking:
        for name in ("reply_prefix", "repetition_penalty", "thinking"):
            if getattr(settings, name) != getattr(Settings, name):
                raise ValueError(f"{name} needs a local model, and {self.name} is hosted.")
        is_twin = not (log.faults or settings.guards)

        async def write(ask: Ask) -> Answer:
            options = _options(ask, settings)
            prompt_hash = hash_tokens(json.dumps([ask.messages, ask.tools], default=repr).encode())
            key = self._identity, repr((log.seed, ask.agent, ask.turn, ask.attempt, options, prompt_hash))
            answer = _clean_replies.get(key) if not is_twin and not log.fired else None
            answer = answer or await self._generate(ask, options, prompt_hash)
            if is_twin:
                _clean_replies.pop(key, None)
                _clean_replies[key] = answer
                if len(_clean_replies) > KEPT_REPLIES:
                    _clean_replies.popitem(last=False)
            log.spent.setdefault(ask.number, []).append((answer.turn.input_tokens, answer.turn.extra_output))
            return replace(answer, turn=replace(answer.turn, extra_output=0))

        return write

    async def _generate(self, ask: Ask, options: dict[str, Any], prompt_hash: str) -> Answer:
        tools = [ToolInfo(**tool["function"], options=tool.get("options")) for tool in ask.tools]
        config = GenerateConfig(**{name: value for name, value in options.items() if name != "tool_choice"})
        output = await self._model.generate([*map(_message, ask.messages)], tools, options.get("tool_choice"), config)
        calls = [Call(c.function, c.arguments, "", c.parse_error) for c in output.message.tool_calls or ()]
        usage = output.usage
        turn = Turn(
            ask.agent,
            (),
            "",
            stop_reason=_STOPS.get(output.stop_reason, "stop"),
            input_tokens=usage.total_tokens - usage.output_tokens if usage else 0,
            extra_output=usage.output_tokens if usage else 0,
            prompt_hash=prompt_hash,
        )
        signed = tuple(part.model_dump() for part in output.message.content if isinstance(part, ContentReasoning))
        return Answer(turn, "", signed=signed).rewritten(output.message.text, calls)


def _options(ask: Ask, settings: Settings) -> dict[str, Any]:
    """What the provider is asked for, besides the conversation."""
    ask.refuse(_NOT_KEPT, "A run")
    settings = settings.under(ask.options)
    options = {name: getattr(settings, name) for name in ("top_k", "top_p") if settings.states(name)} | {**ask.options}
    if settings.run_seed:
        options["seed"] = settings.run_seed + options.get("seed", 0)
    temperature = settings.temperature if ask.temperature is None else ask.temperature
    return options | {"max_tokens": ask.max_tokens, "temperature": temperature}


def _message(message: dict[str, Any]) -> ChatMessage:
    role, text = message["role"], message["content"]
    if role == "tool":
        return ChatMessageTool(content=text, tool_call_id=message.get("tool_call_id"), function=message.get("name"))
    if role == "assistant":
        made = message.get("tool_calls") or ()
        calls = [ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"]) for call in made]
        content = with_reasoning(text, message.get("reasoning_content", ""), message.get("signed", ()))
        return ChatMessageAssistant(content=content, tool_calls=calls or None)
    return ChatMessageSystem(content=text) if role == "system" else ChatMessageUser(content=text)
