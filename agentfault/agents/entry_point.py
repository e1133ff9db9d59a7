"""Registers the provider `agentfault/<model>`. Inspect imports this in every process, so it must stay light."""

from inspect_ai.model import ModelAPI, modelapi


@modelapi(name="agentfault")
def agentfault() -> type[ModelAPI]:
    from agentfault.agents.named_provider import NamedProvider

    return NamedProvider
