"""Which member and link of a team a fault hits, and the refusal of one that cannot apply."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

from agentfault.agents.agent import SOLO
from agentfault.errors import unknown
from agentfault.faults.base import Fault
from agentfault.faults.team import KINDS, ON_RECEIVER, TeamFault
from agentfault.teams.team import Member, Team

ALONE = Team("lone agent", [Member(SOLO, "", tools=True)])
"""Stands for a run without a team."""

_THIRD_PARTY = ("message_broadcast_amplification", "routing_swap")


@dataclass(frozen=True)
class Aim:
    """`fault` hits `member`, or all if that is None. With a `peer`, only in what passes between the two."""

    fault: TeamFault
    member: str | None
    peer: str | None = None

    def hits(self, member: str, receiver: str | None = None) -> bool:
        """Whether it hits `member` while that is at work on a message for `receiver`."""
        return self.member in (None, member) and (self.fault.name in ON_RECEIVER or self.peer in (None, receiver))


def aim(team: Team | None, faults: Iterable[Fault]) -> list[Aim]:
    """The aims of the team faults among `faults`. Any fault that cannot apply to this team is refused."""
    team, aims = team or ALONE, []
    for fault in faults:
        for name in filter(None, [fault.agent, *(getattr(fault, "link", None) or ())]):
            if team is ALONE and name != SOLO:
                raise ValueError(f'{fault!r:.200} is aimed at a member of a team. Give one, such as team="pipeline".')
            if name not in team.named:
                raise unknown(f"member of the team {team.name!r}:", name, team.named)
        if fault.level == "hardware" and fault.agent and team.named[fault.agent].model is not None:
            raise ValueError(
                f"{fault!r:.200} is in the run's model, and {fault.agent!r} has a model of its own. "
                "Run the team on that model, and give the other members theirs."
            )
        if fault.site == "team":
            aims.append(found := _aim(team, cast(TeamFault, fault)))
            if reason := _obstacle(team, found):
                whom = 'a lone agent (give a team, such as team="loop")' if team is ALONE else f"the team {team.name!r}"
                raise ValueError(f"{fault!r} cannot apply to {whom}: {reason}.")
    return aims


def _aim(team: Team, fault: TeamFault) -> Aim:
    if fault.link:
        return Aim(fault, fault.member, fault.link[fault.name not in ON_RECEIVER])
    target = KINDS[fault.name].target
    if fault.agent or target == "everyone":
        return Aim(fault, fault.agent)
    worker = next((name for name in team.route if team.named[name].tools), team.route[-1])
    if target == "worker":
        return Aim(fault, worker)
    briefers = (sender for sender, receiver in team.links if receiver == worker and not team.named[sender].critic)
    return Aim(fault, next(briefers, team.route[0]))


def _obstacle(team: Team, found: Aim) -> str | None:
    fault, member, links = found.fault, found.member, team.links
    if fault.link and fault.link not in links:
        return f"it has no such link, only {', '.join(map(str, links))}"
    if fault.category in ("planning", "communication") and member not in dict(links):
        return f"{member!r} sends nothing to another member"
    if fault.name == "blind_trust" and member not in [receiver for _, receiver in links]:
        return f"{member!r} hears from no other member"
    if fault.category == "action" and member and not team.named[member].tools:
        return f"{member!r} calls no tools"
    if fault.name in _THIRD_PARTY and len(team.members) < 3:
        return "it has no third member for the message to reach"
    return None
