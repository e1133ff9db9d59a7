"""What all faults have in common."""

import inspect
from functools import cache
from typing import Any, ClassVar, Literal

Level = Literal["hardware", "runtime", "team"]
Moment = tuple[int, int]
"""A turn of one agent and a token of its reply, both from 0. Token 0 comes with the reading of the prompt."""

_signature = cache(inspect.signature)


class Fault:
    """A frozen value. Each kind is a dataclass whose constructor takes its own fields, as literals.

    `agent` confines it to one member of a team.
    """

    level: ClassVar[Level]
    agent: str | None

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments that do not have their default. They make this fault again, also from JSON."""
        parameters = _signature(type(self)).parameters.values()
        return {p.name: getattr(self, p.name) for p in parameters if getattr(self, p.name) != p.default}

    def __repr__(self) -> str:
        (_, first), *rest = self.arguments().items()
        return f"{type(self).__name__}({first!r}{''.join(f', {name}={value!r}' for name, value in rest)})"


def agent_name(agent: object) -> str | None:
    if agent is not None and not (isinstance(agent, str) and agent):
        raise TypeError(f'agent must be the name of a team member, such as "planner", not {agent!r:.200}.')
    return agent
