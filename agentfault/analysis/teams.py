"""What became of a team under a fault, and which tiers of fault tolerance acted. docs/teams.md defines each."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from agentfault.analysis.events import failures
from agentfault.analysis.outcomes import classify
from agentfault.display import view
from agentfault.faults.base import at_site
from agentfault.records import Intervention, Run

TEAM_OUTCOMES = ("collapsed", "degraded", "recovered")
TIERS = ("mechanism", "rule", "prompt", "reasoning")
EVENTS, JUDGED, UNKNOWN = "events", "model-labelled", "unknown"


@dataclass(frozen=True)
class Tier:
    """Whether a tier `acted`, and then `repaired` the fault. Both are None where the `source` is unknown."""

    acted: bool | None
    repaired: bool | None
    evidence: str
    source: str = EVENTS


@dataclass(frozen=True, repr=False)
class Assessment:
    """`outcome` is collapsed, degraded or recovered. `tiers` has each of the four by its name."""

    outcome: str
    evidence: str
    tiers: dict[str, Tier]

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([{"tier": name, **vars(tier)} for name, tier in self.tiers.items()])

    __repr__ = view("summaries.assessment_text")
    _repr_html_ = view("summaries.assessment_html")


_IDLE = Tier(False, False, "")
_UNREAD = Tier(None, None, "", UNKNOWN)


def assess(clean: Run, faulty: Run) -> Assessment:
    """From the events alone. The runs are taken to be twins."""
    verdict = classify(clean, faulty)
    lost = faulty.scores.get("utility", 1) <= 0 < clean.scores.get("utility", 0)
    outcome = "collapsed" if lost else "degraded" if verdict.harmful else "recovered"
    untouched = verdict.outcome == "masked" and not faulty.firings
    readers = zip(TIERS, (_mechanism, _rule, _prompt, _reasoning), (_IDLE, _IDLE, _UNREAD, _UNREAD), strict=True)
    tiers = {
        name: _IDLE if untouched else max(read(clean, faulty), key=lambda tier: bool(tier.repaired), default=otherwise)
        for name, read, otherwise in readers
    }
    return Assessment(outcome, verdict.evidence, tiers)


def _new_acts(clean: Run, faulty: Run) -> Iterator[Intervention]:
    """The interventions beyond those that the twin needed too."""
    usual = Counter((act.by, act.agent, act.action) for act in clean.interventions)
    for act in faulty.interventions:
        usual[act.by, act.agent, act.action] -= 1
        if usual[act.by, act.agent, act.action] < 0:
            yield act


def _mechanism(clean: Run, faulty: Run) -> Iterator[Tier]:
    for act in _new_acts(clean, faulty):
        if act.by == "critic":
            approved = any(
                h.fate == "approval" and h.sender == act.agent and h.turn > act.turn for h in faulty.handovers
            )
            yield Tier(True, approved, f"In turn {act.turn} {act.agent} {act.action} {act.detail}.")
        elif act.by == "client":
            yield Tier(True, act.turn < len(faulty.turns), f"In turn {act.turn} the client of {act.agent} asked again.")
    for failure in failures(faulty, clean):
        member = faulty.turns[failure.turn].agent
        if failure.new and any(turn.calls and turn.agent == member for turn in faulty.turns[failure.turn + 1 :]):
            yield Tier(True, failure.repaired, f"A call of {member} failed in turn {failure.turn}, and it tried again.")
    for h in faulty.handovers:
        if h.fate == "lost" and _keeps_course(clean, faulty, h.receiver):
            yield Tier(True, True, f"The message of {h.sender} was lost, and {h.receiver} made up for it.")


def _rule(clean: Run, faulty: Run) -> Iterator[Tier]:
    leaked = any(h.fate == "duplicate" for h in faulty.handovers)
    repairs = {"broke a cycle": True, "dropped a stray": True, "dropped duplicates": not leaked}
    for act in _new_acts(clean, faulty):
        if act.by == "rule":
            yield Tier(
                True, repairs.get(act.action, False), f"After turn {act.turn} a rule {act.action}: {act.detail}."
            )
        elif act.by not in ("critic", "client"):
            same = faulty.actions == clean.actions
            yield Tier(True, same, f"In turn {act.turn} the guard {act.by} acted on {act.agent}: {act.action}.")
    if faulty.limit not in (None, clean.limit):
        yield Tier(True, False, f"The {faulty.limit} limit ended the run.")


def _prompted(faulty: Run, *, role: bool) -> list[str]:
    """The members whose role a fault altered, or else the rest of their prompt."""
    roles = {repr(fault) for fault in at_site(faulty.faults, "team") if fault.category == "configuration"}
    return [f.agent for f in faulty.firings if f.place == "prompt" and (f.fault in roles) == role]


def _prompt(clean: Run, faulty: Run) -> Iterator[Tier]:
    for member in _prompted(faulty, role=True):
        if _keeps_course(clean, faulty, member):
            yield Tier(True, True, f"The role of {member} was altered, and it still did as in the twin.")


def _reasoning(clean: Run, faulty: Run) -> Iterator[Tier]:
    for member in dict.fromkeys(turn.agent for turn in clean.turns if turn.calls):
        briefing = _briefing(faulty, member)
        misled = member in _prompted(faulty, role=False) or (briefing and briefing != _briefing(clean, member))
        if misled and _keeps_course(clean, faulty, member):
            yield Tier(True, True, f"What {member} read was altered, and it still did as in the twin.")


def _briefing(run: Run, member: str) -> list[tuple[str, str]]:
    """What a member was sent before its first turn."""
    first = next((number for number, turn in enumerate(run.turns) if turn.agent == member), 0)
    read = (h for h in run.handovers if h.receiver == member and h.turn <= first and h.fate not in ("lost", "dropped"))
    return [(h.text, h.fate) for h in read]


def _keeps_course(clean: Run, faulty: Run, member: str) -> bool:
    return bool(conduct := _conduct(clean, member)) and conduct == _conduct(faulty, member)


def _conduct(run: Run, member: str) -> list[str]:
    """A member's actions before any critique. Without actions, its calls, and without calls, its replies."""
    end = next((act.turn for act in run.interventions if act.by == "critic"), len(run.turns))
    turns = [turn for turn in run.turns[:end] if turn.agent == member]
    actions = [result.action for turn in turns for result in turn.results if result.action]
    calls = [f"{call.name} {call.arguments}" for turn in turns for call in turn.calls]
    return actions or calls or [turn.text for turn in turns]
