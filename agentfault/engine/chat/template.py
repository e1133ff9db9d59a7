"""A tokenizer's chat template, tried at load so that it shows every message of a run."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from agentfault.engine.chat.generic import PLAIN_TEMPLATE, spell_out_tools, syntax_to_spell
from agentfault.engine.chat.repairs import REPAIRS, Messages, sample, sample_calls
from agentfault.engine.chat.syntax import SYNTAXES, Syntax

Dicts = Sequence[Mapping[str, Any]]

# Some templates print today's date, which would give the same run other tokens tomorrow.
_FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}"

_KEYS = {
    "key": {"type": "string", "description": "A key."},
    "more": {"anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}]},
}
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "probe-description",
        "parameters": {"type": "object", "properties": _KEYS},
    },
}


class Template:
    """`syntax` is that of calls. Unless it is `native` to the template, tools are spelt out in the messages' text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._repairs: list[Callable[[Messages], Messages]] = []
        # A template for images may read only a list of parts.
        talk = sample("user", "assistant", "user")
        as_text, as_parts = (_why_not(partial(self._apply, in_parts=way), talk, ()) for way in (False, True))
        self._show = partial(self._apply, in_parts=bool(as_text and not as_parts))
        native = self._own_syntax()
        self._spelt = syntax_to_spell("" if as_text else self._show(talk, ()))
        self.native, self.syntax = bool(native), native or self._spelt
        for repair in REPAIRS:
            if self._fails(repair.sample):
                self._repairs.append(repair.apply)
        for shape, messages in (*(repair[:2] for repair in REPAIRS), ("its own reply", self._echo())):
            if cause := self._fails(messages):
                raise ValueError(
                    f"This model cannot run as an agent: its chat template cannot show {shape}. {cause} "
                    "Pass a tokenizer= with another chat_template."
                )

    def source(self, tools: Dicts = ()) -> str:
        if not self._tokenizer.chat_template:
            return PLAIN_TEMPLATE
        return self._tokenizer.get_chat_template(tools=tools or None)

    def render(self, messages: Messages, tools: Dicts = (), **options: bool) -> str:
        if not self.native:
            messages, tools = spell_out_tools(messages, tools, self._spelt), ()
        for repair in self._repairs:
            messages = repair(messages)
        return self._show(messages, tools, **options)

    def _apply(self, messages: Messages, tools: Dicts, *, in_parts: bool, **options: bool) -> str:
        if in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                chat_template=_FIXED_DATE + self.source(tools),
                tokenize=False,
                **{"add_generation_prompt": True} | options,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"The model's chat template refuses this conversation: {error}") from error

    def _fails(self, messages: Messages) -> str:
        has_calls = any("tool_calls" in message for message in messages)
        return _why_not(self.render, messages, [_TOOL]) or ("" if has_calls else _why_not(self.render, messages, ()))

    def _own_syntax(self) -> Syntax | None:
        sequels = (sample(), sample("user"), sample("assistant", "user"))
        if any(_why_not(self._show, sample_calls("value") + sequel, [_TOOL]) for sequel in sequels):
            return None
        text = "".join(self._show(sample_calls("value"), [_TOOL]).split())
        return next((syntax for syntax in SYNTAXES if syntax.sample in text), None)

    def _echo(self) -> Messages:
        """A second turn whose first reply starts with the markup that the template leaves the model to write."""
        question, reply, follow_up = messages = sample("user", "assistant", "user")
        if self._fails(messages):
            return messages
        prompt, before = self.render([question]), self.render(messages).partition(reply["content"])[0]
        markup = before.removeprefix(prompt) if before.startswith(prompt) else ""
        return [question, reply | {"content": markup + reply["content"]}, follow_up]


def _why_not(render: Callable[[Messages, Dicts], str], messages: Messages, tools: Dicts) -> str:
    """Why `render` does not show all of these sample messages and tools, or nothing if it does."""
    try:
        text = render(messages, tools)
    except ValueError as error:
        return f"It says: {error.__cause__!s:.300}"
    wanted = [tool["function"]["description"] for tool in tools]
    for message in messages:
        wanted += [call["function"]["arguments"]["key"] for call in message.get("tool_calls", ())]
        wanted.append(message["content"].rpartition("probe-")[2])
    return "" if all(part in text for part in wanted) else "It leaves text out."
