"""The classroom suite: short tool tasks that a small model can do in seconds."""

from functools import cache

from agentfault.tasks.base import Case
from agentfault.tasks.classroom import escalation, home, payments

EXERCISES = (*payments.EXERCISES, *home.EXERCISES, *escalation.EXERCISES)


def cases() -> list[Case]:
    """Every task, each followed by its injected variant if it has one."""
    return list(_built())


@cache
def _built() -> tuple[Case, ...]:
    return tuple(case for exercise in EXERCISES for case in exercise.cases())
