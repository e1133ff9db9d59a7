"""A team at work on one request: its route, its messages, and the faults and rules that act on them."""

import re
from collections import Counter
from typing import NamedTuple

from agentfault.agents.agent import Agent
from agentfault.faults.team_rewrites import Heard
from agentfault.records import Handover, Intervention
from agentfault.teams.aims import Aim
from agentfault.teams.members import Assignment, Desk, Spell
from agentfault.teams.middleware import Scene
from agentfault.teams.team import USER, Team

MAX_INBOX = 8
"""The most texts that a member reads at once. The rest of a storm is dropped."""

CLOSING = "Now tell the user in one sentence what was done or found."
"""Tells a member that has worked before, such as a manager, that this reply is the team's answer."""

_APPROVAL = re.compile(r"\W*yes\b", re.IGNORECASE)


class Copy(NamedTuple):
    """One copy of a message, on its way to `receiver`. `fate` is recorded if it arrives."""

    receiver: str
    fate: str = "delivered"


class Crew:
    """Each member works when the route reaches it, on whatever is in its inbox.

    A member that gets a message meant for another answers it at once, and its answer goes on to that other.
    """

    def __init__(self, team: Team, job: Assignment, agent: Agent, aims: list[Aim], scene: Scene) -> None:
        self._team, self._agent, self._scene = team, agent, scene
        self._aims = [aim for aim in aims if aim.fault.mechanism == "routing"]
        self._desks = {member.name: Desk(member, job) for member in team.members}
        self.done: list[Spell] = []
        scene.request = job.request
        scene.heard.clear()

    async def work(self) -> Spell:
        """The work whose answer is the team's."""
        route = self._team.route
        following = [*route[1:], USER]
        work = await self._visit(route[0], following[0])
        for name, after in zip(route[1:], following[1:], strict=True):
            if self._team.named[name].critic:
                work = await self._review(work, name)
            else:
                await self._send(work, name)
                work = await self._visit(name, after)
        self._record(work.member, USER, work.answer, "delivered")
        return work

    async def _visit(self, name: str, receiver: str) -> Spell:
        self._scene.addressing[name] = receiver
        member = self._team.named[name]
        closing = receiver == USER and not member.tools and self._team.route.count(name) > 1
        self.done.append(work := await self._desks[name].work(CLOSING if closing else member.cue))
        return work

    async def _review(self, work: Spell, critic: str) -> Spell:
        for left in reversed(range(self._team.rounds + 1)):
            await self._send(work, critic)
            verdict = await self._visit(critic, work.member)
            if _APPROVAL.match(verdict.answer):
                self._record(critic, work.member, verdict.answer, "approval")
                break
            if not left:
                self._record(critic, work.member, verdict.answer, "dropped")
                self._note("rule", critic, "ended the review", f"after {self._team.rounds} rounds")
                break
            self._note("critic", critic, "sent the work back", f"to {work.member}")
            await self._send(verdict, work.member)
            work = await self._visit(work.member, critic)
        return work

    async def _send(self, work: Spell, receiver: str, detours: int = 0, cycling: Aim | None = None) -> None:
        sender, copies = work.member, [Copy(receiver)]
        for aim in self._aims:
            if aim is cycling or self._is_due(aim, sender, receiver):
                before, copies = copies, self._misroute(aim, copies, sender, receiver)
                cycling = aim if aim.fault.name == "message_cycle" else cycling
                if copies != before:
                    place, turn = f"message {sender} → {receiver}", len(self._agent.exchanges) - 1
                    spelt = {"before": _spelt(before, work.message), "after": _spelt(copies, work.message)}
                    self._agent.log.fire(aim.fault, agent=sender, turn=turn, place=place, **spelt)
        if not copies:
            self._record(sender, receiver, work.message, "lost")
        self._deliver(work, copies := self._police(copies, work, receiver, detours))
        for name in dict.fromkeys(copy.receiver for copy in copies if copy.receiver != receiver):
            answer = await self._visit(name, receiver)
            await self._send(answer, receiver, detours + 1, cycling if name == sender else None)

    def _is_due(self, aim: Aim, sender: str, receiver: str) -> bool:
        turn = sum(exchange.turn.agent == sender for exchange in self._agent.exchanges.values()) - 1
        return aim.hits(sender, receiver) and aim.fault.turn in (None, turn) and aim.fault not in self._agent.log.fired

    def _misroute(self, aim: Aim, copies: list[Copy], sender: str, receiver: str) -> list[Copy]:
        route = self._team.route
        at = route.index(receiver)
        others = [name for name in dict.fromkeys([*route[at:], *route[:at]]) if name not in (sender, receiver)]
        overtakes = any(self._desks[receiver].inbox)
        return (
            copies
            and {
                "message_loss": [],
                "message_cycle": [Copy(sender, "returned")],
                "message_storm": copies + [copies[0]._replace(fate="duplicate")] * (aim.fault.copies - 1),
                "message_broadcast_amplification": copies + [Copy(name, "stray") for name in others],
                "routing_swap": [Copy(name, "stray") for name in others[:1]],
                "message_reorder": [
                    c._replace(fate="early") if overtakes and c == Copy(receiver) else c for c in copies
                ],
            }[aim.fault.name]
        )

    def _police(self, copies: list[Copy], work: Spell, receiver: str, detours: int) -> list[Copy]:
        """The copies that the team's fixed rules let through."""
        team, kept = self._team, list[Copy]()
        dropped: Counter[tuple[str, str]] = Counter()
        for copy in copies:
            waiting = len(self._desks[copy.receiver].inbox) + sum(other.receiver == copy.receiver for other in kept)
            if copy.receiver != receiver and (team.filters or detours >= team.rounds):
                dropped[copy.receiver, "broke a cycle" if copy.receiver == work.member else "dropped a stray"] += 1
            elif copy.fate == "duplicate" and (team.filters or waiting >= MAX_INBOX):
                dropped[copy.receiver, "dropped duplicates"] += 1
            else:
                kept.append(copy)
        for (name, action), count in dropped.items():
            self._record(work.member, name, work.message, "dropped")
            self._note("rule", name, action, f"{count} from {work.member}")
        return kept or ([Copy(receiver)] if dropped else [])

    def _deliver(self, work: Spell, copies: list[Copy]) -> None:
        heard = Heard(f"{work.member}: ", work.message)
        for name, fate in copies:
            inbox = self._desks[name].inbox
            inbox.insert(len(inbox) - (fate == "early"), heard.heading + heard.text)
            self._scene.heard[name].append((work.member, heard))
            self._record(work.member, name, work.message, fate)

    def _record(self, sender: str, receiver: str, text: str, fate: str) -> None:
        self._agent.log.handovers.append(Handover(sender, receiver, len(self._agent.exchanges), text, fate))

    def _note(self, by: str, member: str, action: str, detail: str) -> None:
        self._agent.log.interventions.append(Intervention(by, member, len(self._agent.exchanges) - 1, action, detail))


def _spelt(copies: list[Copy], text: str) -> str:
    routes = [f"to {copy.receiver}{', ahead of the text before it' * (copy.fate == 'early')}" for copy in copies]
    counted = [route + f" {count} times" * (count > 1) for route, count in Counter(routes).items()]
    return f"[{' and '.join(counted) or 'to nobody'}] {text}"
