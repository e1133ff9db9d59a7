"""The format for a model whose template has no tool calls that we can read, or that has no template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from agentfault.engine.chat.repairs import Messages, merged
from agentfault.engine.chat.syntax import CLOSE, OPEN, TaggedJson

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
PLAIN_STOPS = ("\nUser:", "\nSystem:", "\nAssistant:")
"""A base model has no token that ends its turn, so the turn ends where it begins another."""


def spell_out_tools(messages: Messages, tools: Sequence[Mapping[str, Any]]) -> Messages:
    """The conversation with tools, calls and results written into the text of alternating turns."""
    turns = [_turn(message) for message in messages]
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        guide = f"You can call these tools:\n{listed}\n\nTo call one, write:\n{TaggedJson.usage}"
        turns.insert(1 if turns and turns[0][0] == "system" else 0, ("system", guide))
    return merged([{"role": role, "content": text} for role, text in turns])


def _turn(message: Mapping[str, Any]) -> tuple[str, str]:
    if message["role"] == "tool":
        return "user", f"<tool_response>\n{message['content']}\n</tool_response>"
    parts = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls", ()):
        written = {key: call["function"][key] for key in ("name", "arguments")}
        parts.append(f"{OPEN}\n{json.dumps(written, ensure_ascii=False)}\n{CLOSE}")
    return message["role"], "\n".join(parts)
