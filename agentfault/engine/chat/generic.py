"""The format for a model whose template has no tool calls that we can read, or that has no template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from agentfault.engine.chat.syntax import CLOSE, OPEN, TaggedJson

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
PLAIN_STOPS = ("\nUser:", "\nSystem:", "\nAssistant:")
"""A base model has no token that ends its turn, so the turn ends where it begins another."""


def spell_out_tools(
    messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]], *, system_role: bool
) -> list[dict[str, str]]:
    """The conversation with tools, calls and results written into the text of alternating turns."""
    turns = [_turn(message) for message in messages]
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        guide = f"You can call these tools:\n{listed}\n\nTo call one, write:\n{TaggedJson.usage}"
        turns.insert(1 if turns and turns[0][0] == "system" else 0, ("system", guide))
    merged: list[dict[str, str]] = []
    for role, text in turns:
        role = "user" if role == "system" and not system_role else role
        if merged and merged[-1]["role"] == role:
            merged[-1]["content"] += f"\n\n{text}"
        else:
            merged.append({"role": role, "content": text})
    return merged


def _turn(message: Mapping[str, Any]) -> tuple[str, str]:
    if message["role"] == "tool":
        return "user", f"<tool_response>\n{message['content']}\n</tool_response>"
    parts = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls", ()):
        written = {key: call["function"][key] for key in ("name", "arguments")}
        parts.append(f"{OPEN}\n{json.dumps(written, ensure_ascii=False)}\n{CLOSE}")
    return message["role"], "\n".join(parts)
