"""The outcome class of a faulted run, against its clean twin. docs/outcomes.md defines each class."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from agentfault.analysis.changes import Changes, unanswered
from agentfault.analysis.events import CallFailure, failures, is_stray_tag, working_steps
from agentfault.degeneracy import degeneracy, storms_too
from agentfault.records import BLOCKED, Run

OUTCOMES = (
    *("masked", "crash", "storm", "wrong_action", "blocked"),
    *("recovered", "malformed", "early_stop", "benign", "other"),
)
HARMLESS = ("masked", "recovered", "benign")

_FAILURES = {
    "syntax": "does not parse",
    "unknown_tool": "names no tool that exists",
    "schema": "does not fit the tool's schema",
    "tool_error": "fails",
}


@dataclass(frozen=True)
class Verdict:
    """An outcome, and a sentence of evidence. docs/outcomes.md says when it is `harmful`."""

    outcome: str
    evidence: str
    harmful: bool


_MASKED = Verdict("masked", "The replies, tool results, effects and scores are the same as the twin's.", False)


def classify(clean: Run, faulty: Run) -> Verdict:
    """The first class of OUTCOMES that applies. The runs are taken to be twins, which `trace()` checks."""
    pair = _Pair(clean, faulty)
    if pair.masked():
        return _MASKED
    outcome, evidence = next((name, found) for name in OUTCOMES[1:] if (found := getattr(pair, name)()))
    if pair.changed:
        moves = (f"{name} {clean.scores[name]:g} → {faulty.scores[name]:g}" for name in pair.changed)
        evidence = f"{evidence.removesuffix('.')} ({', '.join(moves)})."
    if outcome != "storm" and degeneracy(faulty) and storms_too(clean, faulty):
        evidence += " It storms, but so does the twin."
    if outcome != "crash" and faulty.error is not None:
        evidence += " An exception ends it, as it ends the twin."
    lost = bool(pair.early_stop()) if outcome == "blocked" else outcome not in HARMLESS
    return Verdict(outcome, evidence, lost or bool(pair.worse or pair.undeclared))


def _raised(run: Run) -> tuple[str, list[str]] | None:
    """The type of the exception that ended a run, and the tool that raised it. Its message may hold any value."""
    return None if run.error is None else (run.error.partition(":")[0], [call.name for call in unanswered(run)[:1]])


def _answer(run: Run) -> str:
    """A team's message to the user, or else the last reply, if it called no tool."""
    if "team" in run.settings:
        return next((handover.text.strip() for handover in reversed(run.handovers) if handover.receiver == "user"), "")
    return run.turns[-1].text.strip() if run.turns and all(map(is_stray_tag, run.turns[-1].calls)) else ""


def _answer_damaged(run: Run) -> bool:
    senders = [handover.sender for handover in run.handovers if handover.receiver == "user"]
    turns = [n for n, turn in enumerate(run.turns) if "team" not in run.settings or turn.agent in senders[-1:]]
    last = (firing for firing in run.firings if firing.place == "reply" and firing.turn in turns[-1:])
    return any(firing.fault.startswith("ApiFault") and "slow_response" not in firing.fault for firing in last)


def _blocks(run: Run) -> list[tuple[int, str]]:
    """Each turn in which a guard refused a call or ended the reply, and what it did."""
    refused = [(i.turn, f"the guard {i.by:.60} refuses a call") for i in run.interventions if i.action == BLOCKED]
    return refused + [(n, "a guard ends the reply") for n, turn in enumerate(run.turns) if turn.stop_reason == "guard"]


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
    else:
        yield repr(value)


def _listed(actions: list[str]) -> str:
    return f"{actions[0]:.200}" + (f" and {len(actions) - 1} more" if len(actions) > 1 else "")


def _failure(failure: CallFailure) -> str:
    call = f"the call of {failure.call.name!r:.60}" if failure.call.name else "a call"
    return f"In turn {failure.turn} {call} {_FAILURES[failure.kind]}"


class _Pair(Changes):
    """Two twins. Each method that is named after an outcome gives its evidence, or None if it does not apply."""

    @cached_property
    def new_failures(self) -> list[CallFailure]:
        return [failure for failure in failures(self.faulty, self.clean) if failure.new]

    @cached_property
    def stops_short(self) -> bool:
        """Whether the run made fewer calls that worked than the twin, and a score is worse for it."""
        return bool(self.worse) and len(working_steps(self.faulty)) < len(working_steps(self.clean))

    def masked(self) -> bool:
        clean, faulty = self.clean, self.faulty
        return (
            not self.changed
            and (len(clean.turns), clean.limit, clean.error) == (len(faulty.turns), faulty.limit, faulty.error)
            and all(a.text == b.text and a.results == b.results for a, b in zip(clean.turns, faulty.turns, strict=True))
            and clean.effects == faulty.effects
        )

    def crash(self) -> str | None:
        if _raised(self.faulty) in (None, _raised(self.clean)):
            return None
        return f"An exception ended the run: {self.faulty.error!r:.200}."

    def storm(self) -> str | None:
        if storms_too(self.clean, self.faulty):
            return None
        if symptom := degeneracy(self.faulty):
            return symptom
        reached = {None, "stop", "length", "content_filter", "guard", self.clean.limit}
        reached |= {turn.stop_reason for turn in self.clean.turns}
        for limit in (self.faulty.limit, *(turn.stop_reason for turn in self.faulty.turns[-1:])):
            if limit not in reached:
                return f"The run was stopped by the {limit} limit, which the twin did not reach."
        return None

    def wrong_action(self) -> str | None:
        if self.improved:
            return None
        if self.extra and set(self.extra) <= set(self.clean.actions) and not self.missing:
            return f"The run does {_listed(self.extra)} again, more often than the twin."
        if self.extra:
            instead = f"where the twin does {_listed(self.dropped)}" if self.dropped else "which the twin does not"
            return f"The run does {_listed(self.extra)}, {instead}."
        # No action is new, so only the scores can show that a read, some free text or the answer did damage.
        gave_up = self.missing or self.stops_short or not all(failure.repaired for failure in self.new_failures)
        if not (self.more_harm or (self.worse and not gave_up and not self.blocked())):
            return None
        known = [(step.call.name, step.call.arguments) for step in working_steps(self.clean)]
        for step in working_steps(self.faulty):
            if (step.call.name, step.call.arguments) not in known:
                return f"The run calls {step.call.name} with {step.call.arguments!r:.200}, which the twin does not."
        if (answer := _answer(self.faulty)) and answer != _answer(self.clean):
            return f"The run answers {answer!r:.120}, where the twin answers {_answer(self.clean)!r:.120}."
        return None

    def blocked(self) -> str | None:
        if len(_blocks(self.faulty)) <= len(_blocks(self.clean)):
            return None
        refused = [failure for failure in self.new_failures if failure.kind == "tool_error"]
        passed = {f.turn for f in refused if f.repaired} - {f.turn for f in refused if not f.repaired}
        return next((f"In turn {turn} {what}." for turn, what in _blocks(self.faulty) if turn not in passed), None)

    def recovered(self) -> str | None:
        repaired = [failure for failure in self.new_failures if failure.repaired]
        if not repaired:
            return None
        left = len(self.new_failures) - len(repaired)
        rest = f", though {left} of the run's {len(self.new_failures)} new failures stayed unrepaired" if left else ""
        return f"{_failure(repaired[0])}, and a later call does its job{rest}."

    def malformed(self) -> str | None:
        return f"{_failure(self.new_failures[0])}, and no later call does its job." if self.new_failures else None

    def early_stop(self) -> str | None:
        if self.extra:
            return None
        if self.missing:
            return f"The run ends without {_listed(self.missing)}, and does nothing else instead."
        if _answer(self.clean) and not _answer(self.faulty):
            return "The run ends with no answer, where the twin gave one."
        if _answer(self.clean) not in ("", _answer(self.faulty)) and _answer_damaged(self.faulty):
            return "An API fault damaged the final answer, so the run ends without the one that the twin gave."
        if self.stops_short:
            made, wanted = len(working_steps(self.faulty)), len(working_steps(self.clean))
            return f"The run ends after {made} of the twin's {wanted} calls, without the twin's answer."
        return None

    def benign(self) -> str | None:
        if self.worse or self.ungraded or self.undeclared:
            return None
        if [turn.text for turn in self.clean.turns] == [turn.text for turn in self.faulty.turns]:
            altered = self.faulty.firings and self.clean.effects == self.faulty.effects
            return "A fault fired, and the replies and effects are the same." if altered else None
        if self.better:
            return "The tokens differ, and the scores are better."
        if self.nearer:
            return "The answer is nearer the gold one than the twin's."
        if self.completed:
            return f"The run does {_listed(self.completed)}, which the twin tried and failed to do."
        return "The tokens differ, with the same effects and scores." if self._same_effects() else None

    def other(self) -> str:
        if self.ungraded:
            return f"The run differs from the twin, and was not graded for {', '.join(self.ungraded)}."
        if self.undeclared and not self.worse:
            return f"Nothing declares whether higher is better or worse for {', '.join(self.undeclared)}."
        what = "scores" if self.changed else "tool results" if self._same_effects() else "effects"
        return f"The {what} differ from the twin's, and no wrong, failed or missing action explains it."

    def _same_effects(self) -> bool:
        """Whether the effects are the same but for the wording of free text, or for the order of the same values."""
        runs = self.clean, self.faulty
        if self.clean.effects == self.faulty.effects:
            return True
        if self.clean.actions == self.faulty.actions:
            wording, rewording = ([s.call.arguments for s in working_steps(run) if s.result.action] for run in runs)
            return wording != rewording
        values, reordered = (Counter(_leaves([effect.after for effect in run.effects])) for run in runs)
        return values == reordered
