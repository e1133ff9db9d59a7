"""Teams of agents, and the faults between their members. docs/teams.md describes them."""

from agentfault.errors import unknown
from agentfault.teams.builtin import TEAMS
from agentfault.teams.solver import team_solver
from agentfault.teams.team import Member, Team

__all__ = ["Member", "Team", "resolve_team", "team_solver"]


def resolve_team(spec: object) -> Team:
    if isinstance(spec, Team):
        return spec
    if not isinstance(spec, str):
        raise TypeError(f"team must be one of {', '.join(TEAMS)}, or a Team(...), not {spec!r:.200}.")
    if spec not in TEAMS:
        raise unknown("team", spec, TEAMS)
    return TEAMS[spec]
