"""Team faults at work on prompts and replies in OpenAI's shapes, for our own teams and for the server alike."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple

from agentfault.faults.team import TeamFault
from agentfault.faults.team_edits import EDITS, TRUST

Messages = list[dict[str, Any]]
WireCall = tuple[str, str]
"""A tool's name, and its arguments as JSON text, which may be broken."""

CUT = "[Earlier text was cut.]"
_SYSTEM = ("system", "developer")


class Heard(NamedTuple):
    """A peer's message, which stands in a user message as `heading` and then `text`."""

    heading: str
    text: str


class NewPrompt(NamedTuple):
    messages: Messages
    before: str
    after: str


class NewReply(NamedTuple):
    content: str
    calls: list[WireCall]
    before: str
    after: str


@dataclass(eq=False)
class Rewriter:
    """One fault in one conversation. Its rewrites depend only on the fault, `seed` and the text.

    The caller offers it the turns of the member that it hits. `write(model, prompt)` serves a fault's `writer`.
    """

    fault: TeamFault
    seed: object
    write: Callable[[str, str], Awaitable[str]]
    _replied: bool = field(default=False, init=False)
    _edited: dict[str, str] = field(default_factory=dict, init=False)

    async def prompt(
        self, messages: Sequence[dict[str, Any]], turn: int, *, request: str = "", heard: Sequence[Heard] | None = None
    ) -> NewPrompt | None:
        """The prompt of the member's `turn` under the fault, or None if that changes nothing.

        Where the caller cannot tell, the `request` is the first user message and a peer's message is the last.
        """
        name, old = self.fault.name, list(messages)
        if self.fault.turn not in (None, turn):
            return None
        if name == "memory_loss":
            new = _forget(old, heard or ())
        elif name == "context_length_violation":
            new = _overflow(old)
        elif name == "role_ambiguity":
            new = _with_system(old, await self._edit(_system(old)))
        elif name == "blind_trust":
            new = await self._mislead(old, [Heard("", text) for text in _said(old)[-1:]] if heard is None else heard)
        elif self.fault.edits == "request" and (said := _said(old)):
            request = request if request and any(request in text for text in said) else said[0]
            new = _replaced(old, request, await self._edit(request))
        else:
            return None
        return None if new == old else NewPrompt(new, _only_in(old, new), _only_in(new, old))

    async def response(
        self, content: str, calls: Sequence[WireCall], tools: Sequence[str], turn: int
    ) -> NewReply | None:
        """The reply of the member's `turn` under the fault, or None if that changes nothing. `tools` are names."""
        edits = self.fault.edits
        if self._replied or self.fault.turn not in (None, turn):
            return None
        if edits == "text" and content.strip() and not calls and (text := await self._edit(content)) != content:
            self._replied = True
            return NewReply(text, [], content, text)
        for at, (name, arguments) in enumerate(calls if edits == "call" else ()):
            if self.fault.name == "tool_selection_error":
                call = await self._edit(name, tools), arguments
            else:
                call = name, await self._edit(arguments)
            if call != (name, arguments):
                self._replied = True
                return NewReply(content, [*calls[:at], call, *calls[at + 1 :]], f"{name} {arguments}", " ".join(call))
        return None

    async def _edit(self, text: str, tools: Sequence[str] = ()) -> str:
        fault, edit = self.fault, EDITS[self.fault.name]
        if not fault.writer:
            return edit.rule(text, Random(ascii((self.seed, fault.name, fault.seed))), tools)
        if text not in self._edited:
            self._edited[text] = (await self.write(fault.writer, edit.request(text, tools))).strip() or text
        return self._edited[text]

    async def _mislead(self, messages: Messages, heard: Sequence[Heard]) -> Messages:
        for heading, text in dict.fromkeys(heard):
            messages = _replaced(messages, heading + text, heading + await self._edit(text))
        return _with_system(messages, f"{_system(messages)}\n{TRUST}".lstrip())


def _text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def _with_text(message: dict[str, Any], text: str) -> dict[str, Any]:
    if text == _text(message):
        return message
    content = message.get("content")
    media = [part for part in content if "text" not in part] if isinstance(content, list) else []
    return message | {"content": [{"type": "text", "text": text}, *media] if media else text}


def _said(messages: Messages) -> list[str]:
    return [text for message in messages if message["role"] == "user" and (text := _text(message))]


def _replaced(messages: Messages, old: str, new: str) -> Messages:
    """With `new` for `old` in the user messages. One that this empties is left out."""
    changed = (
        (_with_text(message, _text(message).replace(old, new).strip()), True)
        if message["role"] == "user" and old in _text(message)
        else (message, False)
        for message in messages
    )
    return [message for message, touched in changed if message.get("content") or not touched]


def _system(messages: Messages) -> str:
    return _text(messages[0]) if messages and messages[0]["role"] in _SYSTEM else ""


def _with_system(messages: Messages, text: str) -> Messages:
    if messages and messages[0]["role"] in _SYSTEM:
        return [_with_text(messages[0], text), *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _forget(messages: Messages, heard: Sequence[Heard]) -> Messages:
    """Without the member's first reply and its results, and without what it heard before that reply."""
    roles = [message["role"] for message in messages]
    start = roles.index("assistant") if "assistant" in roles else len(roles)
    end = next((at for at in range(start + 1, len(roles)) if roles[at] != "tool"), len(roles))
    early, late = messages[:start], messages[end:]
    for heading, text in heard:
        early = _replaced(early, heading + text, "")
    if early and late and early[-1]["role"] == late[0]["role"] == "user":  # Some templates want roles to alternate.
        return [*early[:-1], _with_text(late[0], f"{_text(early[-1])}\n\n{_text(late[0])}"), *late[1:]]
    return early + late


def _overflow(messages: Messages) -> Messages:
    """With the older half of the history cut, by characters. No result is kept without its call."""
    system = [message for message in messages if message["role"] in _SYSTEM]
    history = [message for message in messages if message["role"] not in _SYSTEM]
    excess = sum(len(_spelt(message)) for message in history) // 2
    for at, message in enumerate(history):
        if message["role"] == "user" and excess < len(text := _spelt(message)):
            return [*system, _with_text(message, f"{CUT} {text[max(excess, 0) :]}"), *history[at + 1 :]]
        if message["role"] == "assistant" and excess < len(_spelt(message)):
            return [*system, {"role": "user", "content": CUT}, *history[at:]]
        excess -= len(_spelt(message))
    return [*system, {"role": "user", "content": CUT}] if history else messages


def _spelt(message: Mapping[str, Any]) -> str:
    calls = (json.dumps(call.get("function"), ensure_ascii=False) for call in message.get("tool_calls") or ())
    return "\n".join(filter(None, [_text(message), *calls]))


def _only_in(ours: Messages, theirs: Messages) -> str:
    """The messages that a rewrite took out or put in, as text. Those that it left alone are the same objects."""
    shared = set(map(id, theirs))
    return "\n".join(f"[{message['role']}] {_spelt(message)}" for message in ours if id(message) not in shared)
