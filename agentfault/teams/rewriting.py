"""A second model as the writer of a fault's rewrite."""

from inspect_ai.model import GenerateConfig, get_model

from agentfault.agents.provider import solving


async def write_rewrite(model: str, prompt: str) -> str:
    """The reply of the Inspect model of this name. It is no member, so no fault reaches it and no turn is counted."""
    token = solving.set(None)
    try:
        return (await get_model(model).generate(prompt, config=GenerateConfig(temperature=0))).completion
    finally:
        solving.reset(token)
