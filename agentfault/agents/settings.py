"""The settings of a run, which its twin shares."""

from dataclasses import dataclass, fields
from typing import Any

from inspect_ai.model import Model as InspectModel

from agentfault.engine.requests import ENGINES
from agentfault.errors import finite_number, unknown, whole_number

MAX_TOKENS = 512
MAX_TURNS = 10
RETRIES = 2
_UNSTATED: tuple[tuple[str, object], ...] = (("retries", RETRIES), ("team", None), ("guards", []))
"""Defaults that a record leaves out, so that it names the same study in every format."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How an agent is run. See `run_agent` for each field. `timed` runs go one at a time, and are clocked."""

    max_tokens: int = MAX_TOKENS
    max_turns: int = MAX_TURNS
    temperature: float = 0.0
    run_seed: int = 0
    engine: str = "fast"
    reply_prefix: str = ""
    grader: str | InspectModel | None = None
    retries: int = RETRIES
    team: Any = None
    guards: Any = ()
    timed: bool = False

    def __post_init__(self) -> None:
        for name, low in (("max_tokens", 1), ("max_turns", 1), ("run_seed", 0), ("retries", 0)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), low))
        object.__setattr__(self, "temperature", finite_number("temperature", self.temperature))
        if self.engine not in ENGINES:
            raise unknown("engine", self.engine, ENGINES)
        if not isinstance(self.reply_prefix, str):
            raise TypeError(f"reply_prefix must be text, such as '{{', not {self.reply_prefix!r:.200}.")
        if not isinstance(self.grader, str | InspectModel | None):
            raise TypeError(f"grader must be an Inspect model or its name, not a {type(self.grader).__name__}.")
        if isinstance(self.grader, str) and "/" not in self.grader:
            raise ValueError(f"grader {self.grader!r:.200} has no provider. Write it as 'provider/model'.")
        if self.team is not None:
            from agentfault.agents.teams import resolve_team

            object.__setattr__(self, "team", resolve_team(self.team))
        if self.guards in (None, (), []):
            object.__setattr__(self, "guards", ())
        else:
            from agentfault.agents.guards import resolve_guards

            object.__setattr__(self, "guards", resolve_guards(self.guards))

    def record(self) -> dict[str, Any]:
        """The settings as JSON data. Of a grader only the name is kept, and so never a key."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "timed"}
        values |= {
            "grader": None if self.grader is None else str(self.grader),
            "team": self.team and self.team.record(),
            "guards": [guard.record() for guard in self.guards],
        }
        return {name: value for name, value in values.items() if (name, value) not in _UNSTATED}
