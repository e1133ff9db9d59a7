"""One model's chat format, found by trying its template."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from agentfault.engine.chat.generic import PLAIN_STOPS
from agentfault.engine.chat.repairs import Messages, sample
from agentfault.engine.chat.syntax import TaggedJson
from agentfault.engine.chat.template import Dicts, Template
from agentfault.records import Call

# A tokenizer changes its own settings as it encodes, and two formats may share one.
_TOKENIZING = threading.Lock()

_THINK, _END_THINK = "<think>", "</think>"
_THINKING_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class ParsedReply:
    """A reply in its parts. `content` is the text outside the thinking and the calls."""

    content: str
    calls: tuple[Call, ...] = ()
    reasoning: str = ""


class ChatFormat:
    """Renders prompts and reads replies for one tokenizer. Safe to use from several threads.

    `name` is "json", "list", "xml", "llama", "generic" or "plain". A reply ends at one of `end_ids`, which are those
    given, the tokenizer's own and the one with which the template ends a turn, or else at one of `stop_texts`.
    """

    def __init__(self, tokenizer: Any, end_ids: Iterable[int] = ()) -> None:
        self._tokenizer, self._template = tokenizer, Template(tokenizer)
        templated, self._syntax = bool(tokenizer.chat_template), self._template.syntax
        generic = not self._template.native and type(self._syntax) is TaggedJson
        self.name: str = self._syntax.name if not generic else "generic" if templated else "plain"
        self.stop_texts: tuple[str, ...] = () if templated else PLAIN_STOPS
        self.end_ids = frozenset({*end_ids, tokenizer.eos_token_id, *self._turn_end()} - {None})
        ask = partial(self._template.render, sample("user"), ())
        self._switches = [name for name in _THINKING_SWITCHES if ask(**{name: True}) != ask(**{name: False})]
        self._thinks = _THINK in self._template.source()
        self._opens_thinking = {on: ask(**self._switched(on)).rstrip().endswith(_THINK) for on in (None, False, True)}
        self._anchor = self._encode("a")
        self._anchor_length = len(self._text(self._anchor))

    def render(
        self, messages: Dicts, tools: Dicts, *, reply_prefix: str = "", thinking: bool | None = None
    ) -> tuple[int, ...]:
        """The prompt for the next reply, which begins with `reply_prefix`, or continues a `begun` last message.

        Messages and tools have OpenAI's shape, with a call's arguments as a dict. An assistant message may have
        "reasoning_content", and "raw": the reply's exact text, which is then shown in place of its parts, and of
        the begun message that it continued. `thinking` sets the template's own switch.
        """
        begun = self.begun(messages)
        self.check_thinking(thinking, begun or reply_prefix)
        if begun and not begun.startswith(reply_prefix):
            raise ValueError(f"The last message begins the reply, and not with the reply_prefix {reply_prefix!r}.")
        thinking = False if begun or reply_prefix else thinking
        options = {"add_generation_prompt": False, "continue_final_message": True} if begun else {}
        text = self._template.render(self._shown(messages, thinking), tools, **options, **self._switched(thinking))
        return self._encode(text if begun else text + reply_prefix)

    @staticmethod
    def begun(messages: Dicts) -> str:
        """The text that the reply continues: that of a last message which is the assistant's and holds no call."""
        last = messages[-1] if messages else {}
        return last.get("content") or "" if last.get("role") == "assistant" and not last.get("tool_calls") else ""

    def call_opening(self, name: str = "") -> str:
        """The text with which any call begins, or a call of the tool `name`. As a `reply_prefix` it forces one."""
        before, after = self._syntax.around_name
        return before + name + after if name else before

    def thinks(self, thinking: bool | None) -> bool:
        """Whether replies start with thinking under this setting."""
        return self._opens_thinking[thinking] or (bool(self._switches) and thinking is True)

    def check_thinking(self, thinking: bool | None, reply_prefix: str = "") -> None:
        """Refuse a choice of `thinking` that the template cannot honour."""
        if thinking is not None and not self._switches:
            raise ValueError(f"thinking={thinking} cannot be set: the model's chat template has no switch for it.")
        if thinking and reply_prefix:
            raise ValueError("thinking=True cannot go with a reply_prefix or a begun reply, which starts the answer.")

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

    def parse(
        self, text: str, tools: Dicts, *, reply_prefix: str = "", thinking: bool | None = None, begun: str = ""
    ) -> ParsedReply:
        """Split a reply, which includes any `reply_prefix` or `begun` text. Never raises.

        With no tools on offer, nothing is a call. The content leaves out `begun`, which the caller already has.
        """
        opened = not begun and self._opens_thinking[False if reply_prefix else thinking]
        reasoning, answer = self._split_thinking(text, opened)
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        content, calls = self._syntax.split(answer, schemas) if tools else (answer, [])
        known = begun if content.startswith(begun) else self._syntax.split(begun, schemas)[0].strip()
        return ParsedReply(content.removeprefix(known), tuple(calls), reasoning)

    def _split_thinking(self, text: str, opened: bool) -> tuple[str, str]:
        if not (opened or (self._thinks and text.lstrip().startswith(_THINK))):
            return "", text
        reasoning, _, answer = text.lstrip().removeprefix(_THINK).partition(_END_THINK)
        return reasoning.strip(), answer.lstrip()

    def _shown(self, messages: Dicts, thinking: bool | None) -> Messages:
        shown: Messages = []
        for message in messages:
            if raw := message.get("raw"):
                if continued := bool((begun := self.begun(shown)) and raw.startswith(begun)):
                    shown.pop()
                reasoning, answer = self._split_thinking(raw, not continued and self._opens_thinking[thinking])
                message = {"role": "assistant", "content": answer, "reasoning_content": reasoning}
            # Templates test for the presence of a key, so an empty one must go.
            shown.append({"content": ""} | {key: value for key, value in message.items() if value})
        return shown

    def _switched(self, thinking: bool | None) -> dict[str, bool]:
        return {} if thinking is None else dict.fromkeys(self._switches, thinking)

    def _turn_end(self) -> list[int]:
        """The special token, if there is one, that the template puts right after a reply."""
        messages = sample("user", "assistant")
        text = self._template.render(messages, add_generation_prompt=False)
        added = self._tokenizer.added_tokens_decoder
        first = self._encode(text.partition(messages[-1]["content"])[2].strip())[:1]
        return [token for token in first if token in added and added[token].special]

    def _encode(self, text: str) -> tuple[int, ...]:
        encodable = text.encode(errors="replace").decode()
        with _TOKENIZING:
            return tuple(self._tokenizer.encode(encodable, add_special_tokens=False, verbose=False))

    def _text(self, token_ids: Sequence[int]) -> str:
        with _TOKENIZING:
            return self._tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False)
