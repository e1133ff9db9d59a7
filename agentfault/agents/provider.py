"""Where Inspect's model calls and tool calls enter a run. Only those of the agent under test carry faults."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from typing import Any

from inspect_ai.event import ModelEvent
from inspect_ai.log import transcript
from inspect_ai.model import ChatMessage, GenerateConfig, ModelAPI, ModelInfo, ModelOutput, set_model_info
from inspect_ai.tool import ToolChoice, ToolError, ToolInfo

from agentfault.agents.agent import Agent
from agentfault.agents.eval_thread import OverdueError, runner
from agentfault.agents.hosted_model import CONNECTION, HostedModel
from agentfault.agents.local_model import Backend
from agentfault.inspect_adapter import name_provider, serves_a_role
from agentfault.settings import PER_REQUEST, Settings

CONCURRENCY = 24

solving: ContextVar[Agent | None] = ContextVar("agentfault_solving", default=None)
"""The agent of the run whose solver is at work. Scorers run outside the solver's context, and see None."""

_INSPECTS_OWN = {*CONNECTION, "system_message", "max_tool_output", "reasoning_history", "fail_on_refusal", "cache"}
"""Options that Inspect has acted on before it calls a provider."""


class Provider(ModelAPI):
    """Serves the agent under test with its faults, and every other caller with clean weights."""

    def __init__(self, backend: Backend | HostedModel) -> None:
        super().__init__(backend.name)
        name_provider(self, "agentfault")
        # Inspect looks up an unknown model by building its provider again, which would load a second copy.
        set_model_info(f"agentfault/{backend.name}", ModelInfo())
        self.backend = backend

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        options = {name: value for name, value in config if value is not None and name not in _INSPECTS_OWN}
        # A hosted model's own limit and temperature count as the task's, since a run always sends both.
        own = {name: value for name, value in getattr(self.backend, "config", ()) if name in PER_REQUEST and value}
        agent = self.agent() or Agent(self.backend, "a model role", Settings())
        return await agent.reply(input, tools, own | options | {"tool_choice": tool_choice})

    def agent(self) -> Agent | None:
        """The agent under test, if this request is its own."""
        return None if serves_a_role(self) else solving.get()

    async def count_text_tokens(self, text: str) -> int:
        return self.backend.count_tokens(text)

    def max_connections(self) -> int:
        return CONCURRENCY


async def use_tool(call_id: str, execute: Callable[[], Any]) -> Any:
    """Send a call through its run's middleware and time limit, whatever solver makes it."""
    agent = solving.get()
    return await (agent.use_tool(call_id, partial(_in_time, execute, agent.tool_timeout)) if agent else execute())


async def _in_time(execute: Callable[[], Any], limit: float | None) -> Any:
    start = datetime.now(UTC)

    def writing() -> float:
        """The seconds that the tool has waited for models, which depend on the machine and its load."""
        asked = (event for event in transcript().events if isinstance(event, ModelEvent) and event.timestamp >= start)
        return sum(((event.completed or datetime.now(UTC)) - event.timestamp).total_seconds() for event in asked)

    try:
        return await runner()[0].call(execute, limit or math.inf, writing)
    except OverdueError:
        raise ToolError(f"The tool did not finish within {limit:g} s, and was stopped.") from None
