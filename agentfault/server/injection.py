"""`inject()` on a server: which faults are in force, and their counters for each conversation."""

import warnings
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

from agentfault.bits import WeightChange
from agentfault.errors import unknown
from agentfault.faults.api_injector import ApiInjector
from agentfault.faults.base import Fault, at_site, refuse_hardware
from agentfault.faults.inject import Injection
from agentfault.faults.team_rewrites import Rewriter
from agentfault.server.exchange import Incoming, Served

MAX_CONVERSATIONS = 10_000


class Conversation:
    """What the faults of one block count and remember in one conversation. Only the server's thread uses it."""

    def __init__(self, faults: tuple[Fault, ...], name: str | None) -> None:
        self.api = ApiInjector(at_site(faults, "api"))
        self._rewriters = [Rewriter(fault, name, _write) for fault in at_site(faults, "team")]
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


class ServerInjection(Injection):
    """The `with` block that `inject()` returns for a server. `app` finds it among its `open_blocks()`."""

    def __init__(self, app: object, faults: tuple[Fault, ...], served: Served, members: Mapping[str, str]) -> None:
        super().__init__(app, _checked(faults, served, members))
        self._module = served.module

    @property
    def changes(self) -> tuple[WeightChange, ...]:
        if self._module is None:
            return ()
        from agentfault.faults.showing import describe

        return describe(self._module, self._faults)

    def conversation(self, request: Incoming) -> Conversation:
        """Past `MAX_CONVERSATIONS`, the one that was idle longest is forgotten."""
        name, known = request.conversation, self._conversations
        known[name] = known.pop(name) if name in known else Conversation(self._faults, name)
        if len(known) > MAX_CONVERSATIONS:
            known.popitem(last=False)
        self._unmet.discard(request.agent)
        return known[name]

    def _begin(self) -> None:
        self._conversations: OrderedDict[str | None, Conversation] = OrderedDict()
        self._unmet = {fault.agent for fault in self._faults if fault.agent}

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if self._conversations and self._unmet and not any(exception):
            warnings.warn(
                f"No request came from {min(self._unmet)!r}, so its faults did not fire. The server knows a member by "
                "serve(agents={name: words of its system prompt}), or by the header X-Agentfault-Agent.",
                stacklevel=2,
            )


def _checked(faults: tuple[Any, ...], served: Served, members: Mapping[str, str]) -> tuple[Fault, ...]:
    for fault in faults:
        if fault.site == "tool":
            raise TypeError(
                f"{fault} acts on a tool as it executes, and a server never sees that: tools run in the agent. "
                "Use it in run_agent(), or alter the model's calls with an ApiFault such as 'tool_corrupt_single'."
            )
        if fault.site == "team" and (fault.mechanism == "routing" or fault.link):
            raise ValueError(
                f"{fault} needs the routes between members, which a server does not see. Use it in "
                "run_agent(team=...), or choose a prompt or response fault and aim it with agent=."
            )
        if fault.agent and members and fault.agent not in members:
            raise unknown("member", fault.agent, members)
    if served.module is None:
        return refuse_hardware(served.name, faults)
    from agentfault.faults.resolving import resolve

    return resolve(served.module, faults)
