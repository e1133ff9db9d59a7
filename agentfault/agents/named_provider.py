"""The provider that Inspect builds from a name, as in `inspect eval --model agentfault/NAME -M fault=...`."""

import inspect
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from inspect_ai.model import GenerateConfig
from inspect_ai.util import sample_limits

from agentfault.agents.agent import Agent
from agentfault.agents.local_model import Backend
from agentfault.agents.provider import Provider
from agentfault.engine.loading import load_model
from agentfault.engine.model import Model
from agentfault.errors import unknown
from agentfault.faults.kinds import parse_faults
from agentfault.faults.resolving import resolve
from agentfault.inspect_adapter import sample_active, serves_a_role, solver_has_ended
from agentfault.settings import SETTINGS, Settings

_SETTINGS = tuple(name for name in SETTINGS if name not in ("grader", "retries", "team", "guards"))
_LOADING = tuple(name for name, p in inspect.signature(load_model).parameters.items() if p.kind is p.KEYWORD_ONLY)

_loaded: dict[str, Model] = {}


class NamedProvider(Provider):
    """A model by name or folder, under the `fault` of its model arguments. Instances share their weights."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        fault: str | list[str] | None = None,
        **arguments: Any,
    ) -> None:
        for name in arguments:
            if name not in (*_SETTINGS, *_LOADING):
                raise unknown("model argument", name, ("fault", *_SETTINGS, *_LOADING))
        self._settings = Settings(**{name: arguments.pop(name) for name in _SETTINGS if name in arguments})
        faults = () if fault is None else parse_faults(_written(fault))
        if any(fault.level != "hardware" or fault.agent for fault in faults):
            raise ValueError("As a model argument, a fault must be in the hardware. For the others, use run_agent().")
        self.model = _shared_model(model_name, arguments)
        self.faults = resolve(self.model.module, faults)
        self._agents: WeakKeyDictionary[Any, Agent] = WeakKeyDictionary()
        super().__init__(Backend(model_name, self.model.chat, self.model.engine.submit, self.model.module))

    def agent(self) -> Agent | None:
        if serves_a_role(self) or solver_has_ended():
            return None
        sample, settings = sample_active(), self._settings
        if sample is None:
            return Agent(self.backend, "a direct call", settings, self.faults)
        if not settings.states("max_turns") and (own_limit := sample_limits().turn.limit):
            settings = replace(settings, max_turns=int(own_limit))
        name = f"{sample.task}/{sample.sample.id}/{sample.epoch}"
        agent = self._agents.setdefault(sample, Agent(self.backend, name, settings, self.faults))
        agent.settings = settings
        return agent


def _written(fault: object) -> str:
    """The fault as it was typed. Inspect's command line reads it as YAML, and splits it at its commas."""
    parts = fault if isinstance(fault, list) else [fault]
    if not all(isinstance(part, str | int) for part in parts):
        # Inspect would take two such objects for the same argument, and reuse the first one's model.
        raise TypeError("As a model argument, a fault must be text. Pass repr(fault).")
    return ",".join(map(str, parts))


def _shared_model(name: str, keywords: dict[str, Any]) -> Model:
    key = repr((name, sorted(keywords.items())))
    if key not in _loaded:
        _loaded[key] = load_model(name, **keywords)
    return _loaded[key]
