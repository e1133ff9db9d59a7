"""Sends the tool calls of a run through its layers, whatever solver makes them."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial, wraps
from importlib import import_module
from typing import Any
from unittest.mock import patch

from inspect_ai.agent._handoff import AgentTool
from inspect_ai.tool import ToolCall, ToolDef

from agentfault.agents.agent import Agent
from agentfault.agents.provider import solving


@contextmanager
def layered_tools() -> Iterator[None]:
    """Inspect has no hook around a tool's execution, so the function that makes each call gets a wrapped tool."""
    module = import_module("inspect_ai.model._call_tools")
    call_tool = module.call_tool

    async def layered(tools: list[ToolDef], text: str, id: str | None, call: ToolCall, *rest: Any, **more: Any) -> Any:
        agent = solving.get()
        if agent and agent.layers:
            tools = [_wrapped(tool, agent, call.id) if tool.name == call.function else tool for tool in tools]
        return await call_tool(tools, text, id, call, *rest, **more)

    with patch.object(module, "call_tool", layered):
        yield


def _wrapped(definition: ToolDef, agent: Agent, call_id: str) -> ToolDef:
    if isinstance(definition.tool, AgentTool):
        return definition

    @wraps(definition.tool)
    async def tool(**arguments: Any) -> Any:
        return await agent.use_tool(call_id, partial(definition.tool, **arguments))

    wrapped = copy(definition)
    wrapped.tool = tool
    return wrapped
