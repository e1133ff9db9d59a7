"""What API and tool faults share: how often they fire, and their randomness."""

from dataclasses import dataclass
from random import Random
from typing import Any

from agentfault.errors import finite_number, whole_number
from agentfault.faults.base import Fault, agent_name

MAX_DELAY = 3600.0


@dataclass(frozen=True, init=False, repr=False)
class RuntimeFault(Fault):
    """`probability`, `count` and `delay` are None where the fault's name decides."""

    name: str
    probability: float | None
    count: int | None
    delay: float | None
    seed: int
    agent: str | None

    def _fill(self, probability: object, count: object, delay: object, seed: object, agent: object, **own: Any) -> None:
        vars(self).update(
            own,
            probability=None if probability is None else finite_number("probability", probability, high=1),
            count=None if count is None else whole_number("count", count),
            delay=None if delay is None else finite_number("delay, in seconds,", delay, high=MAX_DELAY),
            seed=whole_number("seed", seed),
            agent=agent_name(agent),
        )

    def random(self, key: tuple[Any, ...]) -> Random:
        """The fault's own randomness at the place that `key` names. It is the same in every process."""
        return Random(ascii((self.seed, self.name, *key)))
