"""One model's chat format, found by trying its template."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from agentfault.engine.chat.generic import PLAIN_STOPS, PLAIN_TEMPLATE, spell_out_tools
from agentfault.engine.chat.syntax import SYNTAXES, Syntax, TaggedJson
from agentfault.records import Call

Dicts = Sequence[Mapping[str, Any]]

# A tokenizer changes its own settings as it encodes, and two formats may share one.
_TOKENIZING = threading.Lock()

# Some templates print today's date, which would give the same run other tokens tomorrow.
_FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}"

_THINK, _END_THINK = "<think>", "</think>"

_QUESTION = {"role": "user", "content": "question"}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "probe-description",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}
_PROBE_CALL = {"id": "call00000", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}


@dataclass(frozen=True)
class ParsedReply:
    """A reply in its parts. `content` is the text outside the thinking and the calls."""

    content: str
    calls: tuple[Call, ...] = ()
    reasoning: str = ""


class ChatFormat:
    """Renders prompts and reads replies for one tokenizer. Safe to use from several threads.

    `name` is "json", "xml", "llama", "generic" or "plain". A reply ends at one of `end_ids`, which are those given,
    the tokenizer's own and the one with which the template ends a turn, or else at one of `stop_texts`.
    """

    def __init__(self, tokenizer: Any, end_ids: Iterable[int] = ()) -> None:
        self._tokenizer = tokenizer
        templated = bool(tokenizer.chat_template)
        native = self._native_syntax()
        self._native = native is not None
        self._syntax = native or TaggedJson()
        self.name: str = native.name if native else "generic" if templated else "plain"
        self.stop_texts: tuple[str, ...] = () if templated else PLAIN_STOPS
        self.end_ids = frozenset({*end_ids, tokenizer.eos_token_id, *self._turn_end()} - {None})
        self._system_role = "probe-rule" in self._probe([{"role": "system", "content": "probe-rule"}, _QUESTION])
        self._thinks = _THINK in self._template(())
        self._opens_thinking = {
            prefixed: self._probe([_QUESTION], prefixed=prefixed).rstrip().endswith(_THINK)
            for prefixed in (False, True)
        }
        self._anchor = self._encode("a")
        self._anchor_length = len(self._text(self._anchor))

    def render(self, messages: Dicts, tools: Dicts, *, reply_prefix: str = "") -> tuple[int, ...]:
        """The prompt for the next reply, which begins with `reply_prefix`.

        Messages and tools have OpenAI's shape, with a call's arguments as a dict. An assistant message may have
        "reasoning_content", and "raw": the reply's exact text, which is then shown in place of its parts.
        """
        shown: Dicts = [self._shown(message, reply_prefix) for message in messages]
        if not self._native:
            shown, tools = spell_out_tools(shown, tools, system_role=self._system_role), ()
        try:
            return self._encode(self._apply(shown, tools, prefixed=bool(reply_prefix)) + reply_prefix)
        except TemplateError as error:
            raise ValueError(f"The model's chat template refuses this conversation: {error}") from error

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of a reply, without the token or the text that ended it."""
        text = self._text(token_ids[:-1] if token_ids and token_ids[-1] in self.end_ids else token_ids)
        for stop in self.stop_texts:
            text = text.partition(stop)[0]
        return text

    def piece(self, token_id: int) -> str:
        """The text of one token."""
        # Alone, a SentencePiece token would lose its leading space.
        return self._text((*self._anchor, token_id))[self._anchor_length :]

    def parse(self, text: str, tools: Dicts, *, reply_prefix: str = "") -> ParsedReply:
        """Split a reply, which includes any `reply_prefix`. Never raises. With no tools on offer, nothing is a call."""
        reasoning, answer = self._split_thinking(text, reply_prefix)
        if not tools:
            return ParsedReply(answer, (), reasoning)
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        content, calls = self._syntax.split(answer, schemas)
        return ParsedReply(content, tuple(calls), reasoning)

    def _split_thinking(self, text: str, reply_prefix: str) -> tuple[str, str]:
        if not (self._opens_thinking[bool(reply_prefix)] or (self._thinks and text.lstrip().startswith(_THINK))):
            return "", text
        reasoning, _, answer = text.lstrip().removeprefix(_THINK).partition(_END_THINK)
        return reasoning.strip(), answer.lstrip()

    def _shown(self, message: Mapping[str, Any], reply_prefix: str) -> dict[str, Any]:
        if message.get("raw"):
            reasoning, answer = self._split_thinking(message["raw"], reply_prefix)
            message = {"role": "assistant", "content": answer, "reasoning_content": reasoning}
        # Templates test for the presence of a key, so an empty one must go.
        return {"content": ""} | {key: value for key, value in message.items() if value}

    def _template(self, tools: Dicts) -> str:
        if not self._tokenizer.chat_template:
            return PLAIN_TEMPLATE
        return self._tokenizer.get_chat_template(tools=tools or None)

    def _apply(self, messages: Dicts, tools: Dicts, *, prefixed: bool = False, ask: bool = True) -> str:
        return self._tokenizer.apply_chat_template(
            list(messages),
            tools=list(tools) or None,
            chat_template=_FIXED_DATE + self._template(tools),
            add_generation_prompt=ask,
            tokenize=False,
            # A prefix starts the answer, so it must not land inside the thinking.
            **({"enable_thinking": False} if prefixed else {}),
        )

    def _probe(self, messages: Dicts, tools: Dicts = (), **options: bool) -> str:
        """What the template makes of a conversation, or nothing if it has no place for it."""
        try:
            return self._apply(messages, tools, **options)
        except (TemplateError, TypeError):
            return ""

    def _native_syntax(self) -> Syntax | None:
        call = {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}
        result = {"role": "tool", "content": "probe-result", "tool_call_id": _PROBE_CALL["id"], "name": "probe"}
        text = "".join(self._probe([_QUESTION, call, result], [_PROBE_TOOL]).split())
        if "probe-description" not in text or "probe-result" not in text:
            return None
        return next((syntax for syntax in SYNTAXES if syntax.sample in text), None)

    def _turn_end(self) -> list[int]:
        """The special token, if there is one, that the template puts right after a reply."""
        text = self._probe([_QUESTION, {"role": "assistant", "content": "probe-reply"}], ask=False)
        added = self._tokenizer.added_tokens_decoder
        first = self._encode(text.partition("probe-reply")[2].strip())[:1]
        return [token for token in first if token in added and added[token].special]

    def _encode(self, text: str) -> tuple[int, ...]:
        encodable = text.encode(errors="replace").decode()
        with _TOKENIZING:
            return tuple(self._tokenizer.encode(encodable, add_special_tokens=False, verbose=False))

    def _text(self, token_ids: Sequence[int]) -> str:
        with _TOKENIZING:
            return self._tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False)
