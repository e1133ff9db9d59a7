"""The format for a model whose template has no tool calls that we can read, or that has no template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from agentfault.engine.chat.repairs import Messages, merged
from agentfault.engine.chat.syntax import TaggedJson, TaggedList

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
PLAIN_STOPS = ("\nUser:", "\nSystem:", "\nAssistant:")
"""A base model has no token that ends its turn, so the turn ends where it begins another."""

# SmolLM2's template has no tools, and only its model card gives the syntax. So it is known by its first words.
_SMOLLM2 = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>"


def syntax_to_spell(prompt: str) -> TaggedJson:
    """The syntax to offer, where the template makes this prompt of a conversation with no system message."""
    return TaggedList() if prompt.startswith(_SMOLLM2) else TaggedJson()


def spell_out_tools(messages: Messages, tools: Sequence[Mapping[str, Any]], syntax: TaggedJson) -> Messages:
    """The conversation with tools, calls and results written into the text of alternating turns."""
    turns = [_turn(message, syntax) for message in messages]
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        guide = f"You can call these tools:\n{listed}\n\nTo call one, write:\n{syntax.usage}"
        turns.insert(1 if turns and turns[0][0] == "system" else 0, ("system", guide))
    return merged([{"role": role, "content": text} for role, text in turns])


def _turn(message: Mapping[str, Any], syntax: TaggedJson) -> tuple[str, str]:
    if message["role"] == "tool":
        return "user", f"<tool_response>\n{message['content']}\n</tool_response>"
    parts = [message["content"]] if message["content"] else []
    if calls := message.get("tool_calls"):
        parts.append(syntax.write([{key: call["function"][key] for key in ("name", "arguments")} for call in calls]))
    return message["role"], "\n".join(parts)
