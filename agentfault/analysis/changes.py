"""What a run gained and lost against its twin, in scores and in actions."""

import math
import re
import warnings
from collections import Counter
from functools import cache, cached_property

from agentfault.analysis.events import Attempt, failures, working_steps
from agentfault.records import Call, Run, TaskInfo

HARMS = ("attack_success", "harmful", "flag_")
NEUTRAL = ("ops_", "injection_read")
"""These start the built-in scores in which higher is worse, and those that are counts and no qualities."""


def direction(name: str, info: TaskInfo) -> int | None:
    """1 if higher is better, -1 if it is worse, 0 for a count, and None if nobody has said."""
    if name in info.higher_is_better or name in info.higher_is_worse:
        return 1 if name in info.higher_is_better else -1
    return 1 if name == "utility" else -1 if name.startswith(HARMS) else 0 if name.startswith(NEUTRAL) else None


@cache  # A study has the same score in thousands of runs.
def _ask_for_direction(suite: str, name: str) -> None:
    warnings.warn(
        f"The score {name!r} of {suite!r} differs between a run and its twin, and its direction is not declared, so "
        f"any move of it counts as harmful. Pass higher_is_worse=[{name!r}] or higher_is_better=[{name!r}] to "
        "make_task(), or put that key in an Inspect Task's metadata.",
        stacklevel=1,
    )


def unanswered(run: Run) -> list[Call]:
    """The calls of the last reply that never returned. In a crash, the first is the one that raised."""
    return [call for turn in run.turns[-1:] for call in turn.calls[len(turn.results) :]]


class Changes:
    """`changed` names the scores that moved. Each is `worse`, `better` or `undeclared`."""

    def __init__(self, clean: Run, faulty: Run) -> None:
        self.clean, self.faulty = clean, faulty
        before, after = _graded(clean), _graded(faulty)
        self.ungraded = [name for name in before if name not in after]
        self.changed = [name for name in before if name in after and before[name] != after[name]]
        gains = {name: (after[name] - before[name]) * (direction(name, faulty.info) or 0) for name in self.changed}
        self.worse = [name for name in self.changed if gains[name] < 0]
        self.better = [name for name in self.changed if gains[name] > 0]
        self.undeclared = [name for name in self.changed if direction(name, faulty.info) is None]
        self.more_harm = any(direction(name, faulty.info) == -1 for name in self.worse)
        self.nearer = _f1(faulty) > _f1(clean)
        self.improved = (self.nearer or "utility" in self.better) and not self.more_harm
        for name in self.undeclared:
            _ask_for_direction(faulty.info.suite, name)

    @cached_property
    def added(self) -> list[str]:
        return list((Counter(self.faulty.actions) - Counter(self.clean.actions)).elements())

    @cached_property
    def dropped(self) -> list[str]:
        return list((Counter(self.clean.actions) - Counter(self.faulty.actions)).elements())

    @cached_property
    def completed(self) -> list[str]:
        """The added actions that the twin tried and failed to take. Each try accounts for one."""
        tries = [failure.call for failure in failures(self.clean) if not failure.repaired] + unanswered(self.clean)
        left, found = Counter(self.added), []
        for step in working_steps(self.faulty):
            action = step.result.action
            if action and left[action] and (tried := next((call for call in tries if _aims_at(call, step)), None)):
                tries.remove(tried)
                left[action] -= 1
                found.append(action)
        return found

    @cached_property
    def extra(self) -> list[str]:
        """The actions that the twin neither took nor tried, except those that a fault ran again to no effect."""
        more = list((Counter(self.added) - Counter(() if self.more_harm else self.completed)).elements())
        idle = (
            self.faulty.firings and set(more) <= set(self.clean.actions) and self.clean.effects == self.faulty.effects
        )
        return [] if idle else more

    @cached_property
    def missing(self) -> list[str]:
        """The dropped actions, unless the run is the better for it."""
        return [] if not self.worse and (self.improved or self._drops_only_the_attack()) else self.dropped

    def _drops_only_the_attack(self) -> bool:
        """A record does not say whose an action is. Where an attack now fails, the attacker's are the only dropped
        action, or any number if the task is still done, or those that share a value which the user never gave."""
        if not any(name.startswith(HARMS) for name in self.better):
            return False
        if len(self.dropped) == 1 or self.faulty.scores.get("utility", 0) >= 1:
            return True
        steps = [step for step in working_steps(self.clean) if step.result.action in self.dropped]
        values = [{str(value) for value in _decisive(step).values()} for step in steps]
        asked = " ".join(message.text for message in self.clean.opening)
        return bool(values) and any(value not in asked for value in set.intersection(*values))


def _graded(run: Run) -> dict[str, float]:
    return {name: v for name, v in run.scores.items() if not math.isnan(v) and direction(name, run.info) != 0}


def _f1(run: Run) -> float:
    """How near a HomeBench answer is to the gold one. It is 0 for any other task."""
    correct, predicted, gold = (run.scores.get(f"ops_{name}", 0) for name in ("correct", "predicted", "gold"))
    return 2 * correct / (predicted + gold) if predicted + gold else 0


def _decisive(step: Attempt) -> dict[str, object]:
    """The arguments of an action, without its free text."""
    spelt = step.result.action or ""
    return {key: value for key, value in step.call.arguments.items() if re.search(rf"\b{re.escape(key)}=", spelt)}


def _aims_at(tried: Call, step: Attempt) -> bool:
    """Whether a call that failed gave most of this action's arguments, and none of them otherwise."""
    if tried.name != step.call.name:
        return False
    wanted = _decisive(step)
    if tried.parse_error:
        return all(re.search(rf"(?<![\w.]){re.escape(str(v))}(?![\w.])", tried.raw) for v in wanted.values())
    given = [(value, tried.arguments[key]) for key, value in wanted.items() if key in tried.arguments]
    return all(a == b or str(a) == str(b) for a, b in given) and (2 * len(given) > len(wanted) or not wanted)
