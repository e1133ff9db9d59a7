"""Translation between Inspect's messages and the engine's chat format."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import Any

from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageTool,
    Content,
    ContentReasoning,
    ContentText,
    ModelOutput,
    ModelUsage,
    StopReason,
)
from inspect_ai.tool import ToolCall, ToolCallError, ToolInfo

from agentfault.records import Call, ToolResult, Turn

_RAW = "agentfault_raw"
_ERROR_PREFIX = "Error: "
_CUT: dict[str, StopReason] = {
    "max_tokens": "max_tokens",
    "length": "max_tokens",
    "context": "model_length",
    "content_filter": "content_filter",
}


def call_id(turn: int, call: int) -> str:
    """The same in every run, and nine letters and digits long, which some chat templates insist on."""
    return f"call{turn:03d}{call:02d}"


def result_text(text: str, error: ToolCallError | None) -> str:
    """What the model is told of a call. Inspect keeps an error apart from the text, which is then empty."""
    return _ERROR_PREFIX + error.message if error else text


def result_error(text: str, kind: Any) -> ToolCallError:
    """The error that `result_text` shows as `text`."""
    return ToolCallError(kind, text.removeprefix(_ERROR_PREFIX))


def tool_result(
    call: Call, text: str, error: ToolCallError | None, offered: Collection[str], failed: bool
) -> ToolResult:
    """What came of a call. `failed` says that its suite reads the text as an error."""
    text = result_text(text, error)
    if call.parse_error:
        return ToolResult(text, "syntax")
    if error and error.type == "parsing":
        return ToolResult(text, "schema" if call.name in offered else "unknown_tool")
    return ToolResult(text, "tool_error" if error or failed else None)


def tool_schema(tool: ToolInfo) -> dict[str, Any]:
    """A tool in OpenAI's shape, with any `options` that it has for a provider."""
    parameters = tool.parameters.model_dump(exclude_none=True)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function} | ({"options": tool.options} if tool.options else {})


def chat_message(message: ChatMessage) -> dict[str, Any]:
    """A message in the shape that chat templates read."""
    parts = [] if isinstance(message.content, str) else message.content
    if media := [part.type for part in parts if not isinstance(part, ContentText | ContentReasoning)]:
        raise ValueError(f"A {message.role} message has {media[0]} content, and the model reads only text.")
    shaped: dict[str, Any] = {"role": message.role, "content": message.text}
    if isinstance(message, ChatMessageTool):
        shaped["content"] = result_text(message.text, message.error)
        shaped |= {"tool_call_id": message.tool_call_id, "name": message.function}
    elif isinstance(message, ChatMessageAssistant):
        thoughts = [part for part in parts if isinstance(part, ContentReasoning)]
        shaped["reasoning_content"] = "".join(part.reasoning for part in thoughts if not part.redacted)
        if any(part != ContentReasoning(reasoning=part.reasoning) for part in thoughts):
            shaped["signed"] = [part.model_dump() for part in thoughts]
        shaped["raw"] = (message.metadata or {}).get(_RAW)
        shaped["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.function, "arguments": call.arguments}}
            for call in message.tool_calls or ()
        ]
    return shaped


def assistant_message(
    turn: int,
    text: str,
    content: str,
    calls: Sequence[Call],
    reasoning: str = "",
    signed: Sequence[Any] = (),
    continued: bool = False,
) -> ChatMessageAssistant:
    """A reply as Inspect's message.

    One that has a malformed call, or that `continued` a begun message, keeps its exact `text` for the next prompt.
    """
    tool_calls = [
        ToolCall(call_id(turn, index), call.name or "unknown", deepcopy(call.arguments), parse_error=call.parse_error)
        for index, call in enumerate(calls)
    ]
    return ChatMessageAssistant(
        content=with_reasoning(content, reasoning, signed),
        tool_calls=tool_calls or None,
        source="generate",
        metadata={_RAW: text} if continued or any(call.parse_error for call in calls) else None,
    )


def with_reasoning(text: str, reasoning: str, signed: Sequence[Any]) -> str | list[Content]:
    thoughts = [ContentReasoning(**part) for part in signed or [{"reasoning": reasoning}] * bool(reasoning)]
    return [*thoughts, ContentText(text=text)] if thoughts else text


def model_output(model: str, turn: Turn, message: ChatMessageAssistant) -> ModelOutput:
    ended: StopReason = "tool_calls" if turn.calls else "stop"
    read, written = turn.input_tokens, len(turn.token_ids)
    return ModelOutput(
        model=model,
        choices=[ChatCompletionChoice(message=message, stop_reason=_CUT.get(turn.stop_reason, ended))],
        usage=ModelUsage(input_tokens=read, output_tokens=written, total_tokens=read + written),
    )
