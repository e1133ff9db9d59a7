"""Faults of the model's API: AgentChaos's 65 configurations, and 24 on the wire."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from agentfault.errors import checks_keywords
from agentfault.faults.base import known_name
from agentfault.faults.firing import RuntimeFault

Target = Literal["text", "calls", "any", "request"]

TYPES = ("error", "timeout", "empty", "truncate", "corrupt", "schema")
WIRE_TYPES = ("429", "500", "503", "timeout", "reset", "cut_stream")
STRATEGIES = {"single": (1.0, 1), "burst": (1.0, 3), "intermittent": (0.3, math.inf), "persistent": (1.0, math.inf)}
POSITIONS = ("early", "mid", "late")


@dataclass(frozen=True)
class Config:
    """What a name stands for. `type` is the name without its strategy or position, such as "llm_error".

    A fault with a `position` takes `count` replies from that one on, which is numbered from 0.
    """

    type: str
    target: Target
    strategy: str
    probability: float = 1.0
    count: float = 1
    delay: float = 0.0
    position: int | None = None


def _by_strategy(prefix: str, types: tuple[str, ...], target: Target) -> dict[str, Config]:
    return {
        f"{prefix}_{kind}_{strategy}": Config(f"{prefix}_{kind}", target, strategy, *rule)
        for kind in types
        for strategy, rule in STRATEGIES.items()
    }


_COMPOUND = (
    Config("compound_api_degradation", "text", "compound", delay=3.0),
    Config("compound_content_filter", "any", "compound"),
    Config("compound_max_tokens", "text", "compound"),
    Config("compound_proxy_html", "text", "compound"),
    Config("compound_stale_cache", "any", "compound", position=1),
    Config("compound_stale_data", "calls", "compound"),
    Config("compound_wrong_entity", "calls", "compound"),
    Config("compound_slow_response", "any", "compound", delay=5.0),
)
CONFIGS = {
    **_by_strategy("llm", TYPES, "text"),
    **_by_strategy("tool", TYPES, "calls"),
    **{config.type: config for config in _COMPOUND},
    **{
        f"llm_{kind}_pos_{name}": Config(f"llm_{kind}", "any", "positional", position=position)
        for kind in ("error", "timeout", "schema")
        for position, name in enumerate(POSITIONS)
    },
    **_by_strategy("http", WIRE_TYPES, "request"),
}


@dataclass(frozen=True, init=False, repr=False)
class ApiFault(RuntimeFault):
    """Changes a model's replies on their way to the agent, or fails its requests on the wire.

    Args:
        name: One from `catalogue(wire=True)`. It implies the next three.
        probability: The chance at each eligible reply or request.
        count: The most firings in a run. For a fault with a position, how many replies it takes from there on.
        delay: Seconds to wait at each firing, up to 3,600.
        seed: Varies the fault's randomness.
        agent: The one member of a team whose replies it reaches and counts.

    Example:
        ```python
        af.ApiFault("tool_truncate_single")
        af.ApiFault("http_429_intermittent", probability=0.5, seed=1)
        ```
    """

    site = "api"

    @checks_keywords
    def __init__(
        self,
        name: str,
        *,
        probability: float | None = None,
        count: int | None = None,
        delay: float | None = None,
        seed: int = 0,
        agent: str | None = None,
    ) -> None:
        self._fill(probability, count, delay, seed, agent, name=known_name(name, CONFIGS, "API fault"))

    @classmethod
    def catalogue(cls, *, wire: bool = False) -> list["ApiFault"]:
        """AgentChaos's 65 configurations, as faults. With `wire`, the 24 named `http_*` follow them."""
        return [cls(name) for name, config in CONFIGS.items() if wire or config.target != "request"]

    @property
    def config(self) -> Config:
        """What the name implies, with this fault's own probability, count and delay."""
        given = {key: getattr(self, key) for key in ("probability", "count", "delay")}
        return replace(CONFIGS[self.name], **{key: value for key, value in given.items() if value is not None})
