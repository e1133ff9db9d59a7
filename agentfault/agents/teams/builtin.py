"""The three topologies. Their wording was tuned on the default model's clean runs."""

from agentfault.agents.teams.team import Member, Team

_PLANNER = Member(
    "planner",
    "You are the planner. Copy the user's request as a numbered list of steps. Keep its words, and add no step.",
    max_tokens=64,
)
_WORKER = Member("worker", "You are the worker.", tools=True)
_REPORTER = Member("reporter", "You are the reporter. Tell the user in one sentence what the worker did or found.")
_CRITIC = Member(
    "critic",
    "You are the critic. Did the worker complete every step of the user's request? Answer Yes or No.",
    critic=True,
    max_tokens=32,
)
_ANALYST = Member(
    "analyst",
    "You are the analyst. Name the tools that the request needs, separated by commas. Write nothing else.",
    lists_tools=True,
    max_tokens=32,
)
_MANAGER = Member(
    "manager",
    "You are the manager. Pass the user's request on to the worker as an order. Keep its words, and add nothing.",
)

TEAMS = {
    team.name: team
    for team in (
        Team("pipeline", [_PLANNER, _WORKER, _REPORTER]),
        Team("manager", [_ANALYST, _MANAGER, _WORKER], route=["analyst", "manager", "worker", "manager"]),
        Team("loop", [_PLANNER, _WORKER, _CRITIC]),
    )
}
