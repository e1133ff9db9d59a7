"""Teams of agents, and the faults between their members. Here are the three built-in ones, by name."""

from agentfault.errors import unknown
from agentfault.teams.team import Member, Team

# The wording was tuned on the default model's clean runs, and it needs the examples.
_PLANNER = Member(
    "planner",
    "You are the planner. Split the request into steps, in its own words.\n\n"
    "Request: Find the size of box B2. Then order that size.\n"
    "Plan:\n1. Find the size of box B2.\n2. Order that size.\n\n"
    "Request: Ship 4 to Ada.\nPlan:\n1. Ship 4 to Ada.",
    cue="Plan:",
    max_tokens=96,
)
_WORKER = Member("worker", "You are the worker.", tools=True)
_REPORTER = Member("reporter", "You are the reporter. Tell the user in one sentence what the worker did or found.")
_CRITIC = Member(
    "critic",
    "You are the critic. Did the worker complete every step of the user's request? Answer Yes or No.",
    critic=True,
    max_tokens=24,
)
_ANALYST = Member(
    "analyst",
    "You are the analyst. Name the tools that the request needs, separated by commas. Write nothing else.",
    lists_tools=True,
    max_tokens=32,
)
_MANAGER = Member(
    "manager",
    "You are the manager. Turn the request into an order for the worker, in its own words.\n\n"
    "Request: Find the size of box B2. Then order that size.\nanalyst: get_size, order\n"
    "Order: First find the size of box B2, then order that size.\n\n"
    "Request: Ship 4 to Ada.\nanalyst: ship\nOrder: Ship 4 to Ada.",
    cue="Order:",
)

TEAMS = {
    team.name: team
    for team in (
        Team("pipeline", [_PLANNER, _WORKER, _REPORTER]),
        Team("manager", [_ANALYST, _MANAGER, _WORKER], route=["analyst", "manager", "worker", "manager"]),
        Team("loop", [_PLANNER, _WORKER, _CRITIC]),
    )
}


def resolve_team(spec: object) -> Team:
    if isinstance(spec, Team):
        return spec
    if not isinstance(spec, str):
        raise TypeError(f"team must be one of {', '.join(TEAMS)}, or a Team(...), not {spec!r:.200}.")
    if spec not in TEAMS:
        raise unknown("team", spec, TEAMS)
    return TEAMS[spec]
