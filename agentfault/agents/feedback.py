"""What an agent is told after a failed call, beyond the tool's own error."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from inspect_ai.model import ChatMessageUser

from agentfault.records import Call, ToolResult

REMINDER = "That call failed. Correct it and call the tool again. The request was: "


def feedback_on(failures: Iterable[tuple[Call, ToolResult]], feedback: Any, request: str) -> str:
    """The one user message that follows the failed calls of a reply, or nothing."""
    texts = []
    for call, result in failures:
        message = REMINDER + request if feedback == "reminder" else feedback(deepcopy(call), result)
        if not isinstance(message, str | ChatMessageUser | None):
            raise TypeError(f"feedback must return the text of a user message, or None, not {message!r:.200}.")
        texts.append(message.text if isinstance(message, ChatMessageUser) else message)
    return "\n\n".join(dict.fromkeys(filter(None, texts)))
