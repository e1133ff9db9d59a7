"""Sends the tool calls of a run through its layers and its time limit, whatever solver makes them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from datetime import UTC, datetime
from functools import partial, wraps
from importlib import import_module
from typing import Any
from unittest.mock import patch

from inspect_ai.agent._handoff import AgentTool
from inspect_ai.event import ModelEvent
from inspect_ai.log import transcript
from inspect_ai.tool import ToolCall, ToolDef, ToolError

from agentfault.agents.agent import Agent
from agentfault.agents.eval_thread import runner
from agentfault.agents.provider import solving
from agentfault.agents.tool_time import OverdueError

tool_timeout: ContextVar[float | None] = ContextVar("agentfault_tool_timeout", default=None)


@contextmanager
def layered_tools() -> Iterator[None]:
    """Inspect has no hook around a tool's execution, so the function that makes each call gets a wrapped tool."""
    module = import_module("inspect_ai.model._call_tools")
    call_tool = module.call_tool

    async def layered(tools: list[ToolDef], text: str, id: str | None, call: ToolCall, *rest: Any, **more: Any) -> Any:
        if agent := solving.get():
            tools = [_wrapped(tool, agent, call.id) if tool.name == call.function else tool for tool in tools]
        return await call_tool(tools, text, id, call, *rest, **more)

    with patch.object(module, "call_tool", layered):
        yield


def _wrapped(definition: ToolDef, agent: Agent, call_id: str) -> ToolDef:
    if isinstance(definition.tool, AgentTool):
        return definition

    @wraps(definition.tool)
    async def tool(**arguments: Any) -> Any:
        execute = partial(_in_time, partial(definition.tool, **arguments))
        return await (agent.use_tool(call_id, execute) if agent.layers else execute())

    wrapped = copy(definition)
    wrapped.tool = tool
    return wrapped


async def _in_time(execute: Callable[[], Any]) -> Any:
    limit, start = tool_timeout.get(), datetime.now(UTC)

    def writing() -> float:
        """The seconds that the tool has waited for models, which depend on the machine and its load."""
        asked = (event for event in transcript().events if isinstance(event, ModelEvent) and event.timestamp >= start)
        return sum(((event.completed or datetime.now(UTC)) - event.timestamp).total_seconds() for event in asked)

    try:
        return await runner()[0].call(execute, limit or math.inf, writing)
    except OverdueError:
        raise ToolError(f"The tool did not finish within {limit:g} s, and was stopped.") from None
