"""A team's middleware: the faults in prompts and replies, and each member's own model and token cap."""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace

from inspect_ai.model import GenerateConfig, get_model

from agentfault.agents.agent import Agent
from agentfault.agents.jobs import agent_model, backend_of
from agentfault.agents.provider import solving
from agentfault.faults.team import ON_RECEIVER
from agentfault.faults.team_rewrites import Heard, Rewriter, WireCall
from agentfault.middleware import Answer, Ask, Asking, Log, Middleware
from agentfault.records import Call
from agentfault.teams.aims import Aim
from agentfault.teams.team import Team


@dataclass(eq=False)
class Scene:
    """What middleware cannot tell from a conversation.

    `request` is the user's. By member, `heard` has each sender and message, and `addressing` whom its reply is for.
    """

    request: str = ""
    heard: dict[str, list[tuple[str, Heard]]] = field(default_factory=lambda: defaultdict(list))
    addressing: dict[str, str] = field(default_factory=dict)


class Rewriting(Middleware):
    """One fault in the prompts or the replies of the member that it hits."""

    def __init__(self, aim: Aim, scene: Scene, log: Log) -> None:
        self._aim, self._scene, self._log = aim, scene, log
        self._rewriter = Rewriter(aim.fault, log.seed, write_rewrite)
        self._noted: set[tuple[str, str, str]] = set()

    async def reply(self, ask: Ask, onward: Asking) -> Answer:
        aim, scene = self._aim, self._scene
        if not aim.hits(ask.agent, scene.addressing.get(ask.agent)):
            return await onward(ask)
        heard = [message for sender, message in scene.heard[ask.agent] if aim.peer in (None, sender)]
        if heard or not (aim.peer and aim.fault.name in ON_RECEIVER):
            prompt = await self._rewriter.prompt(ask.messages, ask.turn, request=scene.request, heard=heard)
            if prompt:
                self._fire(ask, "prompt", prompt.before, prompt.after)
                ask = replace(ask, messages=tuple(prompt.messages))
        answer = await onward(ask)
        calls, tools = answer.turn.calls, ask.tool_names
        if any(call.parse_error for call in calls):
            return answer
        reply = await self._rewriter.response(answer.content, list(map(_wire, calls)), tools, ask.turn)
        if not reply:
            return answer
        self._fire(ask, "call" if calls else "reply", reply.before, reply.after)
        kept = [old if _wire(old) == new else _call(*new) for old, new in zip(calls, reply.calls, strict=True)]
        return answer.rewritten(reply.content, kept)

    def _fire(self, ask: Ask, place: str, before: str, after: str) -> None:
        """A change that lasts through a member's turns is noted once."""
        if (ask.agent, before, after) not in self._noted:
            self._noted.add((ask.agent, before, after))
            self._log.fire(self._aim.fault, agent=ask.agent, turn=ask.number, place=place, before=before, after=after)


def _wire(call: Call) -> WireCall:
    return call.name, json.dumps(call.arguments, ensure_ascii=False)


def _call(name: str, arguments: str) -> Call:
    raw = f'{{"name": {json.dumps(name)}, "arguments": {arguments}}}'
    try:
        parsed = json.loads(arguments)
    except ValueError as error:
        return Call(name, {}, raw, f"The arguments are not valid JSON: {error}.")
    return Call(name, parsed, raw) if isinstance(parsed, dict) else Call(name, {}, raw, "The arguments are no object.")


class Staffing(Middleware):
    """Gives each member its token cap and its own model, which the run's hardware faults do not reach."""

    def __init__(self, team: Team, agent: Agent) -> None:
        self._members = team.named
        self._writers = {
            member.name: backend_of(agent_model(member.model)).writer(
                agent.settings, agent.log, agent.priority, agent.on_tokens
            )
            for member in team.members
            if member.model is not None
        }

    async def reply(self, ask: Ask, onward: Asking) -> Answer:
        if ask.agent in self._writers:
            ask, onward = replace(ask, faults=()), self._writers[ask.agent]
        cap = self._members[ask.agent].max_tokens if ask.agent in self._members else None
        if cap is None or cap >= ask.max_tokens:
            return await onward(ask)
        answer = await onward(replace(ask, max_tokens=cap))
        # A role's cap is part of the team's design, and no limit of the run.
        cut = answer.turn.stop_reason == "max_tokens"
        return replace(answer, turn=replace(answer.turn, stop_reason="length")) if cut else answer


async def write_rewrite(model: str, prompt: str) -> str:
    """The reply of the Inspect model of this name. It is no member, so no fault reaches it and no turn is counted."""
    token = solving.set(None)
    try:
        return (await get_model(model).generate(prompt, config=GenerateConfig(temperature=0))).completion
    finally:
        solving.reset(token)
