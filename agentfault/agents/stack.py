"""The layers of one run, in order."""

from typing import Any

from agentfault.faults.base import Fault
from agentfault.middleware import Layer, Log
from agentfault.settings import Settings


def layers_for(faults: tuple[Fault, ...], settings: Settings, log: Log, module: Any) -> list[Layer]:
    """From the agent to the model: guards, the API, the team. Tool calls pass through them the other way round.

    So a guard sees a reply as it is delivered, and a call as it reaches the tool.
    """
    layers: list[Layer] = []
    if settings.guards:
        from agentfault.guards import guard_layers

        layers += guard_layers(settings.guards, log, module)
    if runtime := tuple(fault for fault in faults if fault.level == "runtime"):
        from agentfault.agents.api_faults import runtime_layers

        layers += runtime_layers(runtime, settings.retries, log)
    return layers
