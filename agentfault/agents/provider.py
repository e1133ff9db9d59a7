"""The Inspect provider, which decides whose request it is serving, and so whether it carries faults."""

from contextvars import ContextVar

from inspect_ai._util.registry import RegistryInfo, set_registry_info
from inspect_ai.log._samples import _active_model_event
from inspect_ai.model import ChatMessage, GenerateConfig, ModelAPI, ModelInfo, ModelOutput, set_model_info
from inspect_ai.model._model import active_model
from inspect_ai.tool import ToolChoice, ToolInfo

from agentfault.agents.agent import Agent, Source
from agentfault.agents.options import AS_SETTINGS
from agentfault.settings import Settings

CONCURRENCY = 24

solving: ContextVar[Agent | None] = ContextVar("agentfault_solving", default=None)
"""The agent of the run whose solver is at work. Scorers run outside the solver's context, and see None."""

_INSPECTS_OWN = {
    *("max_retries", "timeout", "attempt_timeout", "stream_idle_timeout", "max_connections", "adaptive_connections"),
    *("system_message", "max_tool_output", "reasoning_history", "fail_on_refusal", "cache"),
}
"""Options that Inspect has acted on before it calls a provider."""


class Provider(ModelAPI):
    """Serves the agent under test with its faults, and every other caller with clean weights."""

    def __init__(self, backend: Source) -> None:
        super().__init__(backend.name)
        set_registry_info(self, RegistryInfo(type="modelapi", name="agentfault"))
        # Inspect looks up an unknown model by building its provider again, which would load a second copy.
        set_model_info(f"agentfault/{backend.name}", ModelInfo())
        self.backend = backend

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        options = {name: value for name, value in config if value is not None and name not in _INSPECTS_OWN}
        # A hosted model's own limit and temperature count as the task's, since a run always sends both.
        own = {name: value for name, value in getattr(self.backend, "config", ()) if name in AS_SETTINGS and value}
        agent = self.agent() or Agent(self.backend, "a model role", Settings())
        return await agent.reply(input, tools, own | options | {"tool_choice": tool_choice})

    def agent(self) -> Agent | None:
        """The agent under test, if this request is its own."""
        return None if self.serves_a_role() else solving.get()

    def serves_a_role(self) -> bool:
        """Whether the eval's own model is being asked under another role's name, as Inspect's defaults allow."""
        event, model = _active_model_event.get(), active_model()
        return event is not None and event.role is not None and model is not None and model.api is self

    async def count_text_tokens(self, text: str) -> int:
        return self.backend.count_tokens(text)

    def max_connections(self) -> int:
        return CONCURRENCY
