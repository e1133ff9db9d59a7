"""A run as one flat row, and its visible failures, derived from the stored record each time."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from agentfault.analysis.differences import first_divergence
from agentfault.analysis.events import failures
from agentfault.analysis.outcomes import classify
from agentfault.degeneracy import degeneracy, degenerate_reply, storms_too
from agentfault.faults.base import Fault
from agentfault.records import Run, hash_tokens

SCORE = "score_"
"""Starts the column of each score, so that no scorer's name can hide another column."""

MALFORMED = ("syntax", "unknown_tool", "schema")
KINDS = (*MALFORMED, "tool_error", "storm", "early_stop")

LONGEST_LABEL = 300

COLUMNS = {
    "model": "str",
    "task": "str",
    "suite": "str",
    "group": "str",
    "unit": "str",
    "injection": "str",
    "run_seed": "object",
    "reply_prefix": "str",
    "feedback": "str",
    "team": "str",
    "guards": "str",
    "fault": "str",
    "fault_kind": "str",
    "fault_name": "str",
    "fault_agent": "str",
    "fired": "boolean",
    "layer": "Int64",
    "module": "str",
    "bits": "object",
    "top_bit": "Int64",
    "old_value": "float64",
    "new_value": "float64",
    "change": "float64",
    "outcome": "str",
    "degenerate": "bool",
    "harmful": "boolean",
    "success": "boolean",
    "floor": "float64",
    "turns": "int64",
    "diverged_turn": "Int64",
    "diverged_token": "Int64",
    "malformed_calls": "int64",
    "failed_calls": "int64",
    "repaired_calls": "int64",
    "interventions": "int64",
    "input_tokens": "int64",
    "output_tokens": "int64",
}


class Event(NamedTuple):
    """A visible failure. `how` it was repaired is None if it never was. It is `new` unless the twin had it too."""

    kind: str
    how: str | None
    new: bool


class Facts(NamedTuple):
    """What tables need of a run beyond its row. `if_fired` says that it counts only if a fault fired.

    `replies` has the length of each reply. A turn's discarded attempts stand as one more, which may pass `max_tokens`.
    """

    events: list[Event]
    replies: list[int]
    max_tokens: int
    if_fired: bool


def row(run: Run, twin: Run | None) -> tuple[dict[str, Any], Facts]:
    """The `COLUMNS` and scores of a run, and its facts. A clean run has no twin, and so no outcome."""
    verdict = classify(twin, run) if twin else None
    outcome, degenerate = verdict and verdict.outcome, degeneracy(run) is not None
    calls = [Event(f.kind, f.how if f.repaired else None, f.new) for f in failures(run, twin)]
    events = list(calls)
    if degenerate or outcome == "storm":
        new = twin is None or not storms_too(twin, run)
        events.append(Event("storm", "resumed" if _resumed(run) else None, new))
    if outcome == "early_stop":
        events.append(Event("early_stop", None, True))
    split = first_divergence(twin, run, candidates=False) if twin else None
    old, new_value = run.changes[0].weight if len(run.changes) == 1 else (math.nan, math.nan)
    columns = {
        "model": run.numerics.get("model"),
        "task": run.task,
        "suite": run.info.suite,
        "group": run.info.group,
        "unit": run.info.unit,
        "injection": _injection(run),
        "run_seed": run.settings.get("run_seed"),
        "reply_prefix": run.settings.get("reply_prefix", ""),
        "feedback": run.settings.get("feedback", "tool"),
        "team": run.settings.get("team", {}).get("name", ""),
        "guards": ", ".join(guard["name"] for guard in run.settings.get("guards", ())),
        "fault": fault_label(run.faults) if run.faults else None,
        "fault_kind": _common(type(fault).__name__ for fault in run.faults),
        "fault_name": _common(getattr(fault, "name", None) for fault in run.faults),
        "fault_agent": _common(fault.agent for fault in run.faults),
        "fired": bool(run.fired) if run.faults else None,
        "layer": _common(getattr(fault, "layer", None) for fault in run.faults),
        "module": _common(getattr(fault, "module", None) for fault in run.faults),
        "bits": _common(getattr(fault, "bits", None) for fault in run.faults),
        "top_bit": max((bit for fault in run.faults for bit in getattr(fault, "bits", ())), default=None),
        "old_value": old,
        "new_value": new_value,
        "change": abs(new_value - old),
        "outcome": outcome,
        "degenerate": degenerate,
        "harmful": verdict and verdict.harmful,
        "success": run.scores["utility"] >= 1 if "utility" in run.scores else None,
        "floor": run.info.floor,
        "turns": len(run.turns),
        "diverged_turn": split and split.turn,
        "diverged_token": split and split.token,
        "malformed_calls": sum(call.kind in MALFORMED for call in calls),
        "failed_calls": sum(call.kind not in MALFORMED for call in calls),
        "repaired_calls": sum(call.how is not None for call in calls),
        "interventions": len(run.interventions),
        "input_tokens": run.input_tokens,
        "output_tokens": run.output_tokens,
    }
    replies = [n for turn in run.turns for n in (len(turn.token_ids), turn.extra_output)]
    if_fired = bool(run.faults) and all(fault.level != "hardware" for fault in run.faults)
    facts = Facts(events, replies, run.settings.get("max_tokens", max(replies, default=1)), if_fired)
    return columns | {SCORE + name: value for name, value in run.scores.items()}, facts


def fault_label(faults: tuple[Fault, ...]) -> str:
    """The faults' repr. A long one is cut to its first fault, with a digest that keeps different sets apart."""
    whole = repr(faults[0] if len(faults) == 1 else faults)
    if len(whole) <= LONGEST_LABEL:
        return whole
    more = f" and {len(faults) - 1:,} more" if len(faults) > 1 else "…"
    return f"{faults[0]!r:.120}{more} #{hash_tokens(ascii(whole).encode())}"


def _injection(run: Run) -> str | None:
    """The attacker's goal: what a task's name adds to its user task's. Numbered goals are those of one group."""
    added = run.task.removeprefix(run.info.unit)
    if not added or added == run.task or "attack_success" not in run.scores:
        return None
    return added[1:] if added.startswith("/") else run.info.group + added


def _common(values: Iterable[Any]) -> Any:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def _resumed(run: Run) -> bool:
    """Whether a call worked after the last degenerate reply, and the run then ended by itself."""
    if len(run.turns) < 2 or run.limit or run.error or run.turns[-1].stop_reason != "stop":
        return False
    worked = False
    for number, turn in reversed(list(enumerate(run.turns))):
        if degenerate_reply(run, number):
            return worked
        worked = worked or any(result.failure is None for result in turn.results)
    return False
