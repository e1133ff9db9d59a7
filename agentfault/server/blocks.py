"""`inject()` on a server: which faults are in force, and their counters for each conversation."""

import warnings
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, Self

from agentfault.bits import WeightChange
from agentfault.display import view
from agentfault.errors import unknown
from agentfault.faults.api import ApiFault
from agentfault.faults.api_injector import ApiInjector
from agentfault.faults.base import Fault, checked_fault
from agentfault.faults.hosted import refuse_hardware
from agentfault.faults.team import TeamFault
from agentfault.faults.team_rewrites import Rewriter
from agentfault.faults.tool import ToolFault
from agentfault.server.exchange import Incoming, Source

MAX_CONVERSATIONS = 10_000


class Conversation:
    """What the faults of one block count and remember in one conversation. Only the server's thread uses it."""

    def __init__(self, faults: tuple[Fault, ...], name: str | None) -> None:
        self.api = ApiInjector(fault for fault in faults if isinstance(fault, ApiFault))
        self._rewriters = [Rewriter(fault, name, _write) for fault in faults if isinstance(fault, TeamFault)]
        self._faults = faults
        self._requests: Counter[str] = Counter()

    def key(self, request: Incoming) -> tuple[Any, ...]:
        """Names a new request, which fixes the faults' randomness there."""
        self._requests[request.agent] += 1
        return request.conversation, request.agent, self._requests[request.agent]

    def rewriters(self, agent: str) -> list[Rewriter]:
        return [rewriter for rewriter in self._rewriters if rewriter.fault.agent in (None, agent)]

    def reaching(self, agent: str) -> list[Fault]:
        return [fault for fault in self._faults if fault.agent in (None, agent)]


async def _write(model: str, prompt: str) -> str:
    from agentfault.teams.middleware import write_rewrite

    return await write_rewrite(model, prompt)


class Block:
    """The `with` block that `inject()` returns for a server, which keeps its open blocks in `opened`."""

    def __init__(
        self, faults: Iterable[Fault], source: Source, members: Mapping[str, str], opened: list["Block"]
    ) -> None:
        self._faults = _checked(tuple(map(checked_fault, faults)), source, members)
        self._module, self._opened = source.module, opened
        self._conversations: OrderedDict[str | None, Conversation] = OrderedDict()
        self._unmet: set[str] | None = None

    def conversation(self, request: Incoming) -> Conversation:
        """Past `MAX_CONVERSATIONS`, the one that was idle longest is forgotten."""
        name, known = request.conversation, self._conversations
        known[name] = known.pop(name) if name in known else Conversation(self._faults, name)
        if len(known) > MAX_CONVERSATIONS:
            known.popitem(last=False)
        if self._unmet is None:
            self._unmet = {fault.agent for fault in self._faults if fault.agent}
        self._unmet.discard(request.agent)
        return known[name]

    def __enter__(self) -> Self:
        if self in self._opened:
            raise ValueError("This injection is already in force. Call inject() again for another block.")
        self._conversations, self._unmet = OrderedDict(), None
        self._opened.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.remove(self)
        if self._unmet and not exception[0]:
            warnings.warn(
                f"No request came from {min(self._unmet)!r}, so its faults did not fire. The server knows a member by "
                "serve(agents={name: words of its system prompt}), or by the header X-Agentfault-Agent.",
                stacklevel=2,
            )

    def _changes(self) -> tuple[WeightChange, ...]:
        if self._module is None:
            return ()
        from agentfault.faults.showing import describe

        return describe(self._module, self._faults)

    def __repr__(self) -> str:
        return "\n".join(view("weights.faults_text")(self._faults, self._changes())) or "No faults"

    def _repr_html_(self) -> str:
        return view("weights.faults_html")(self._faults, self._changes())


def _checked(faults: tuple[Fault, ...], source: Source, members: Mapping[str, str]) -> tuple[Fault, ...]:
    for fault in faults:
        if isinstance(fault, ToolFault):
            raise TypeError(
                f"{fault} acts on a tool as it executes, and a server never sees that: tools run in the agent. "
                "Use it in run_agent(), or alter the model's calls with an ApiFault such as 'tool_corrupt_single'."
            )
        if isinstance(fault, TeamFault) and (fault.mechanism == "routing" or fault.link):
            raise ValueError(
                f"{fault} needs the routes between members, which a server does not see. Use it in "
                "run_agent(team=...), or choose a prompt or response fault and aim it with agent=."
            )
        if fault.agent and members and fault.agent not in members:
            raise unknown("member", fault.agent, members)
    if source.module is None:
        return refuse_hardware(source.name, faults)
    from agentfault.faults.resolving import resolve

    return resolve(source.module, faults)
