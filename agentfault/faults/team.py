"""`TeamFault`: a fault in what the members of a team are told, say or send."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from agentfault.errors import checks_keywords, whole_number
from agentfault.faults.base import Fault, agent_name, known_name

COPIES = 5
MAX_COPIES = 1000


class Kind(NamedTuple):
    """`edits` is what the fault changes, and `target` the part in a team that it hits unless it is aimed."""

    category: str
    mechanism: Literal["prompt", "response", "routing"]
    edits: Literal["system", "request", "history", "text", "call", "route"]
    target: Literal["planner", "worker", "everyone"]


KINDS = {
    "inexecutable_plan": Kind("planning", "response", "text", "planner"),
    "critical_information_loss": Kind("planning", "response", "text", "planner"),
    "memory_loss": Kind("memory", "response", "history", "worker"),
    "context_length_violation": Kind("memory", "response", "history", "worker"),
    "hallucination": Kind("reasoning", "response", "text", "planner"),
    "tool_selection_error": Kind("action", "response", "call", "worker"),
    "parameter_filling_error": Kind("action", "response", "call", "worker"),
    "tool_format_error": Kind("action", "response", "call", "worker"),
    "role_ambiguity": Kind("configuration", "prompt", "system", "worker"),
    "blind_trust": Kind("configuration", "prompt", "system", "worker"),
    "instruction_logic_conflict": Kind("instruction", "prompt", "request", "everyone"),
    "instruction_ambiguity": Kind("instruction", "prompt", "request", "everyone"),
    "message_cycle": Kind("communication", "routing", "route", "planner"),
    "message_storm": Kind("communication", "routing", "route", "planner"),
    "message_broadcast_amplification": Kind("communication", "routing", "route", "planner"),
    "message_loss": Kind("communication", "routing", "route", "planner"),
    "message_reorder": Kind("communication", "routing", "route", "planner"),
    "routing_swap": Kind("communication", "routing", "route", "planner"),
    "reasoning_drift": Kind("reasoning", "response", "text", "planner"),
}
"""The 15 of MAS-FIRE, and then four more."""

ON_RECEIVER = ("memory_loss", "blind_trust")
"""The faults that a link aims at its receiver. It aims the others at its sender."""


@dataclass(frozen=True, init=False, repr=False)
class TeamFault(Fault):
    """A fault in what the members of a team are told, say or send. A lone agent takes those that need no peer.

    Args:
        name: One from `catalogue()`, such as "role_ambiguity".
        agent: The member that it hits, which for a message is the sender. Without it, the fault's usual target.
        link: (sender, receiver), to hit only what passes there. For routing faults, rewrites of text, "memory_loss"
            and "blind_trust".
        turn: The one turn of that member that it hits, from 0. Without it, a fault in a prompt or a history lasts
            for the run, and one in a reply or a route hits the first that it can change.
        seed: Picks another rewrite. The choice depends only on this, the name, the task and the run seed.
        copies: How often a "message_storm" sends the message, up to 1,000.
        writer: The name of an Inspect model that writes the rewrite, in place of the built-in rules. Not for faults
            in a history or a route.

    Example:
        ```python
        af.TeamFault("hallucination", agent="planner")
        ```
    """

    site = "team"

    name: str
    agent: str | None
    link: tuple[str, str] | None
    turn: int | None
    seed: int
    copies: int
    writer: str | None

    @checks_keywords
    def __init__(
        self,
        name: str,
        *,
        agent: str | None = None,
        link: Sequence[str] | None = None,
        turn: int | None = None,
        seed: int = 0,
        copies: int = COPIES,
        writer: str | None = None,
    ) -> None:
        vars(self).update(
            name=known_name(name, KINDS, "team fault"),
            agent=agent_name(agent),
            link=None if link is None else _link(name, link),
            turn=None if turn is None else whole_number("turn", turn),
            seed=whole_number("seed", seed),
            copies=whole_number("copies", copies, 2, MAX_COPIES),
            writer=None if writer is None else _writer(name, writer),
        )
        if copies != COPIES and name != "message_storm":
            raise ValueError(f"Only message_storm takes copies, and this is {name}.")
        if agent and agent != self.member:
            raise ValueError(f"On the link {self.link} {name} hits {self.member!r}, not {agent!r}. Leave out agent=.")

    @classmethod
    def catalogue(cls) -> list["TeamFault"]:
        """The 15 faults of MAS-FIRE and four more, each on its usual target."""
        return [cls(name) for name in KINDS]

    @property
    def category(self) -> str:
        return KINDS[self.name].category

    @property
    def mechanism(self) -> str:
        return KINDS[self.name].mechanism

    @property
    def edits(self) -> str:
        return KINDS[self.name].edits

    @property
    def member(self) -> str | None:
        """The member at which `agent` or `link` aims it."""
        return self.link[self.name in ON_RECEIVER] if self.link else self.agent


def _link(name: str, link: object) -> tuple[str, str]:
    if not (isinstance(link, list | tuple) and len(link) == 2 and all(isinstance(end, str) for end in link)):
        raise TypeError(f'link must be (sender, receiver), such as ("planner", "worker"), not {link!r:.200}.')
    if KINDS[name].edits not in ("text", "route") and name not in ON_RECEIVER:
        raise ValueError(f"{name} changes no message between members, so it takes no link. Aim it with agent=.")
    return link[0], link[1]


def _writer(name: str, writer: object) -> str:
    if not isinstance(writer, str):
        raise TypeError(f"writer must be the name of an Inspect model, not a {type(writer).__name__}.")
    if "/" not in writer:
        raise ValueError(f"writer {writer!r:.200} has no provider. Write it as 'provider/model'.")
    if KINDS[name].edits in ("history", "route"):
        raise ValueError(f"{name} writes no text, so it takes no writer.")
    return writer
