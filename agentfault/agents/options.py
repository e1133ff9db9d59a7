"""The options of one request, from a task or a client of the server. Each is honoured, or refused by name."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from inspect_ai.tool import ToolFunction

from agentfault.settings import Settings

Options = Mapping[str, Any]

AS_SETTINGS = ("max_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "thinking")
"""The options that are also settings of a run."""

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    **dict.fromkeys(("n", "num_choices", "best_of"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "logprobs", "top_logprobs"), (0,)),
}
"""Values that ask for what happens anyway."""


def applied(options: Options, settings: Settings) -> Settings:
    """The settings for one request. This checks the options' values."""
    own = {name: options[name] for name in AS_SETTINGS if name in options}
    return replace(settings, **own) if own else settings


def forced_tool(choice: Any, offered: Collection[str]) -> str | None:
    """The tool that a `tool_choice` of Inspect or OpenAI forces: its name, "" for any, or None if it forces none."""
    match choice:
        case None | "auto" | "none":
            return None
        case "any" | "required" if offered:
            return ""
        case ToolFunction(name=name) | {"function": {"name": str(name)}} if name in offered:
            return name
    raise ValueError(f"tool_choice={choice!r:.200} is not 'auto' or 'none', and forces none of the tools on offer.")


def refuse(options: Options, names: Collection[str], model: str) -> None:
    """Refuse any of these options that asks for something."""
    for name, value in options.items():
        if name in names and value not in (None, [], {}, *(neutral := _NEUTRAL.get(name, ()))):
            instead = "".join(f", or set {name}={value!r}" for value in neutral[:1])
            raise ValueError(f"{model} cannot honour {name:.100}={value!r:.200}. Leave it out{instead}.")
