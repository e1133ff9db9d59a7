"""The calls of a run that did not work, and whether the agent repaired them."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import NamedTuple

from agentfault.degeneracy import TAG, degeneracy, degenerate_reply
from agentfault.records import Call, Failure, Run, ToolResult

REPAIRS = ("retried", "fixed_syntax", "fixed_name", "fixed_arguments")
_CALL_SYNTAX = re.compile(r"[{<]|\w[(=]")


@dataclass(frozen=True)
class CallFailure:
    """A malformed or failed call. `how` is one of REPAIRS if it was repaired. It is `new` unless the twin made it."""

    turn: int
    call: Call
    kind: Failure
    repaired: bool
    how: str | None
    new: bool


class Attempt(NamedTuple):
    """A call that was answered. `done` counts the calls that worked before it."""

    turn: int
    call: Call
    result: ToolResult
    done: int


def steps(run: Run) -> list[Attempt]:
    """Each call with its result. One that does not parse has failed, even if the run ended before it was answered.

    A degenerate reply is a storm and holds no failed call. Nor does nonsense without a name, in the same run.
    """
    found, done = [], 0
    wrecked = any(call.parse_error for turn in run.turns for call in turn.calls) and degeneracy(run)
    for number, turn in enumerate(run.turns):
        last_parsed = max((at for at, call in enumerate(turn.calls) if not call.parse_error), default=0)
        for at, call in enumerate(turn.calls):
            answered = at < len(turn.results)
            if (answered or call.parse_error) and not is_stray_tag(call, at < last_parsed):
                result = turn.results[at] if answered else ToolResult("", "syntax")
                if not (result.failure and (degenerate_reply(run, number) if call.name else wrecked)):
                    found.append(Attempt(number, call, result, done))
                    done += result.failure is None
    return found


def is_stray_tag(call: Call, before_a_call: bool = False) -> bool:
    """Whether no call was tried: the tag opens plain prose, or is written once too often before a real call."""
    if call.name or not call.parse_error:
        return False
    body = TAG.sub("", call.raw).strip()
    words = [word for word in body.split() if any(map(str.isalpha, word))]
    return (len(words) > 1 and "_" not in words[0] and not _CALL_SYNTAX.search(body)) if body else before_a_call


def working_steps(run: Run) -> list[Attempt]:
    return [step for step in steps(run) if step.result.failure is None]


def failures(run: Run, twin: Run | None = None) -> list[CallFailure]:
    """The malformed and failed calls of a run, in order. Without a twin, all of them are new."""
    made = steps(run)
    if not any(step.result.failure for step in made):
        return []
    plan = working_steps(twin) if twin else []
    shared = Counter(_signature(step) for step in steps(twin)) if twin else Counter()
    to_call = Counter(step.call.name for step in plan)
    found = []
    for place, step in enumerate(made):
        if step.result.failure is None:
            to_call -= Counter([step.call.name])
            continue
        repair = next((later for later in made[place + 1 :] if _repairs(later, step, plan, to_call)), None)
        shared[_signature(step)] -= 1
        how = _how(step, repair) if repair else None
        new = shared[_signature(step)] < 0
        found.append(CallFailure(step.turn, step.call, step.result.failure, repair is not None, how, new))
    return found


def _signature(step: Attempt) -> tuple[str, Failure | None, str]:
    """Two failures are the same if the same tool gave the same error, however the free text was worded."""
    return step.call.name, step.result.failure, "" if step.result.failure == "syntax" else step.result.text


def _repairs(later: Attempt, failed: Attempt, plan: list[Attempt], remaining: Collection[str]) -> bool:
    """Whether `later` works and does the job of `failed`.

    `plan` has the twin's calls that worked, and `remaining` the tools among them that the run still had to call.
    """
    tried, call = failed.call, later.call
    if later.result.failure:
        return False
    if call.name == tried.name:
        if later.turn == failed.turn and not tried.parse_error:
            return call.arguments == tried.arguments  # Written before the error was seen, so for another job.
        return _job(later, plan) is _job(failed, plan)
    if tried.name and failed.result.failure != "unknown_tool":
        return False
    if not tried.name:
        return call.name in remaining or not remaining
    similar = SequenceMatcher(None, tried.name[:200], call.name).ratio() >= 0.75
    return similar or call.name in remaining or (bool(call.arguments) and call.arguments == tried.arguments)


def _job(step: Attempt, plan: list[Attempt]) -> Attempt | None:
    """The twin's call of the same tool that shares the most argument values, and then is the nearest in order."""
    written = f"{step.call.raw} {step.call.arguments}"

    def likeness(other: Attempt) -> tuple[int, int]:
        return sum(str(value) in written for value in other.call.arguments.values()), -abs(other.done - step.done)

    return max((other for other in plan if other.call.name == step.call.name), key=likeness, default=None)


def _how(failed: Attempt, repair: Attempt) -> str:
    if failed.result.failure == "syntax":
        return "fixed_syntax"
    if failed.call.name != repair.call.name:
        return "fixed_name"
    return "retried" if failed.call.arguments == repair.call.arguments else "fixed_arguments"
