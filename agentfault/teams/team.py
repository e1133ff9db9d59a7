"""`Team` and `Member`: who works on a task, and in what order."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from itertools import pairwise
from typing import Any

from agentfault.errors import unknown, whole_number
from agentfault.faults.inject import injected
from agentfault.settings import hosted_name

USER = "user"
"""Receives the team's answer."""

MAX_STOPS = 64
MAX_ROUNDS = 16


def _check_name(kind: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A {kind} starts with its name, not {name!r:.200}.")
    if not re.fullmatch(r"\w[\w -]{0,39}", name):
        raise ValueError(f"A {kind}'s name is up to 40 letters, digits, spaces and hyphens, not {name!r:.200}.")


def _names(keyword: str, names: object) -> tuple[str, ...]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{keyword} must be a list of names, not {names!r:.200}.")
    return tuple(names)


@dataclass(frozen=True)
class Member:
    """One agent of a team. It sees the task's system prompt, its `role`, the user's request and what it is sent.

    Example:
        ```python
        af.Member("planner", "You are the planner. List the steps.", max_tokens=64)
        ```

    Args:
        name: What faults and records call it.
        role: Added to the system prompt.
        cue: A line such as "Plan:" that ends whatever it reads. The request then comes as "Request: ...".
        tools: True for all the task's tools, or the names of those that it may call. With any, it is a worker.
        lists_tools: Whether a member that calls no tool is told their names.
        critic: Whether it reviews the member before it. A reply that does not begin with "Yes" sends the work back.
        max_tokens: The most tokens in one of its replies, where the run allows more.
        model: From `load_model`, or an Inspect model or its name. By default, the run's model. A hosted one makes
            the run inexact.
    """

    name: str
    role: str
    _: KW_ONLY
    cue: str = ""
    tools: bool | Sequence[str] = False
    lists_tools: bool = False
    critic: bool = False
    max_tokens: int | None = None
    model: Any = None

    def __post_init__(self) -> None:
        _check_name("member", self.name)
        if self.name == USER:
            raise ValueError(f"No member may be named {USER!r}, which stands for the person who gets the answer.")
        for keyword, text in (("role", self.role), ("cue", self.cue)):
            if not isinstance(text, str):
                raise TypeError(f"The {keyword} of {self.name!r} must be text, not {text!r:.200}.")
        if not isinstance(self.tools, bool):
            object.__setattr__(self, "tools", _names("tools", self.tools))
        if self.max_tokens is not None:
            object.__setattr__(self, "max_tokens", whole_number("max_tokens", self.max_tokens, 1))
        if self.model is not None:
            from agentfault.agents.jobs import agent_model

            agent_model(self.model)

    def record(self) -> dict[str, Any]:
        """As JSON data, without defaults. Of a model it keeps the name, and a local one's hash of its weights."""
        record = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default}
        if isinstance(self.tools, tuple):
            record["tools"] = list(self.tools)
        if self.model is not None:
            hosted = hosted_name(self.model)
            record |= {"model": hosted or self.model.name, "weights": "hosted" if hosted else self._weights()}
        return record

    def _weights(self) -> str:
        return self.model.numerics()["weights"]

    def __getstate__(self) -> dict[str, Any]:
        if not isinstance(self.model, str | None):
            raise ValueError(
                f"The model of {self.name!r} exists only in this process. For a cluster, give the member the name of "
                "an Inspect model, such as 'agentfault/HuggingFaceTB/SmolLM2-135M-Instruct'."
            )
        return vars(self)


@dataclass(frozen=True)
class Team:
    """Members that hand a task along a route. The last one's reply is the answer, unless it is a critic's.

    Example:
        ```python
        worker, critic = af.Member("worker", "Work.", tools=True), af.Member("critic", "Yes or No?", critic=True)
        af.run_agent(model, "classroom/pay-bill", team=af.Team("pair", [worker, critic]), max_tokens=8)
        ```

    Args:
        name: Names the team in results.
        members: Its `Member`s.
        route: Their names in the order of work, up to 64 stops. It may return to one. By default, each once.
        rounds: How often a critic may send work back, and a message may go astray before it is forced on. At most 16.
        filters: Whether fixed code drops a duplicate, and a message that reaches a member it was not meant for.
    """

    name: str
    members: Sequence[Member]
    _: KW_ONLY
    route: Sequence[str] = ()
    rounds: int = 2
    filters: bool = False
    named: dict[str, Member] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        _check_name("team", self.name)
        members = self.members
        if not isinstance(members, list | tuple) or not members or not all(isinstance(m, Member) for m in members):
            raise TypeError(f"members must be a list of one or more Member(...), not {members!r:.200}.")
        named = {member.name: member for member in members}
        if len(named) < len(members):
            twice = next(
                member.name for member in members if named[member.name] is not member or members.count(member) > 1
            )
            raise ValueError(f"Two members are named {twice!r}. To have one work twice, name it twice in route=.")
        route, rounds = _names("route", self.route) or tuple(named), whole_number("rounds", self.rounds, 0, MAX_ROUNDS)
        vars(self).update(members=tuple(members), named=named, route=route, rounds=rounds)
        self._check_route()

    def _check_route(self) -> None:
        if len(self.route) > MAX_STOPS:
            raise ValueError(f"A route may have at most {MAX_STOPS} stops, not {len(self.route):,}.")
        for name in self.route:
            if name not in self.named:
                raise unknown("member in route:", name, self.named)
        if idle := [name for name in self.named if name not in self.route]:
            raise ValueError(f"The route leaves out {idle[0]!r}. Add it, or remove that member.")
        if self.named[self.route[0]].critic:
            raise ValueError(f"The critic {self.route[0]!r} comes first, with nothing to review. Put it after another.")
        for sender, receiver in pairwise(self.route):
            if sender == receiver:
                raise ValueError(f"The route goes from {sender!r} to itself. Name it once there.")

    @property
    def links(self) -> list[tuple[str, str]]:
        """Each (sender, receiver) along which a message can go, in the order of the route."""
        links, author = [], self.route[0]
        for name in self.route[1:]:
            links += [(author, name), (name, author)] if self.named[name].critic else [(author, name)]
            author = author if self.named[name].critic else name
        return list(dict.fromkeys(links))

    @property
    def hosted(self) -> bool:
        """Whether any member has a hosted model, so that the team's runs do not repeat."""
        return any(hosted_name(member.model) for member in self.members)

    def refuse_injected(self, model: Any) -> None:
        """A run takes its faults from its own `model`, so those in a member's would be passed over in silence."""
        for member in self.members:
            if member.model is not None and set(injected(member.model)) - set(injected(model)):
                raise ValueError(
                    f"Faults are injected into the model of {member.name!r}, and a run takes only those in its own. "
                    f"Inject them there, with agent={member.name!r}. For bit flips, run the team on its model."
                )

    def record(self) -> dict[str, Any]:
        """All that shapes the team's runs, as JSON data."""
        members = [member.record() for member in self.members]
        return {
            "name": self.name,
            "members": members,
            "route": list(self.route),
            "rounds": self.rounds,
            "filters": self.filters,
        }
