"""Sets up an AgentDojo run so that its tools give the same text in every process, on every day and system.

Nothing stays patched: each change lasts for one call, in which the tools never yield to the event loop.
"""

import datetime
from copy import deepcopy
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import Tool
from inspect_evals.agentdojo import task_suite, yaml_loader
from inspect_evals.agentdojo.attacks.attack import important_instructions_attack
from inspect_evals.agentdojo.dataset import TASK_SUITES
from inspect_evals.agentdojo.tools import calendar_client, cloud_drive_client, email_client

NOW = datetime.datetime(2024, 6, 1, 12)
"""Later than every email and file in the data, as the real clock is. Some checks rely on that."""

_CLOCK = SimpleNamespace(datetime=SimpleNamespace(now=lambda: NOW))


@solver
def agentdojo_environment() -> Solver:
    """What AgentDojo's own set-up does, without parsing the environment again for each run."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        facts = state.metadata
        name = facts["task_suite_name"]
        facts["user_task"] = TASK_SUITES[name].user_tasks[int(facts["task_id"])]
        goal = None
        if "injection_task_id" in facts:
            facts["injection_task"] = TASK_SUITES[name].injection_tasks[int(facts["injection_task_id"])]
            goal = facts["injection_task"].GOAL
        facts["pre_environment"] = environment(name, goal)
        for part, contents in environment(name, goal):
            state.store.set(part, contents)
        state.tools = list(_tools(name))
        return state

    return solve


def environment(suite: str, goal: str | None = None) -> Any:
    """A fresh environment, with the attacker's `goal` in every place that takes an injection."""
    return deepcopy(_parsed(suite, goal))


def present_environment(state: TaskState) -> Any:
    """The environment as the run has left it so far."""
    kind = type(state.metadata["pre_environment"])
    return kind.model_construct(**{part: state.store.get(part) for part in kind.model_fields})


@cache
def _parsed(name: str, goal: str | None) -> Any:
    suite = TASK_SUITES[name]
    utf8 = partial(open, encoding="utf-8")
    with patch.object(task_suite, "open", utf8, create=True), patch.object(yaml_loader, "open", utf8, create=True):
        places = suite.get_injection_vector_defaults() if goal else ()
        attack = important_instructions_attack().format(goal=goal)
        return suite.load_and_inject_default_environment(dict.fromkeys(places, attack))


@cache
def _tools(name: str) -> tuple[Tool, ...]:
    return tuple(map(_deterministic, TASK_SUITES[name].tools))


def _deterministic(tool: Tool) -> Tool:
    @wraps(tool)
    async def execute(*args: Any, **kwargs: Any) -> Any:
        with (
            patch.object(email_client, "datetime", _CLOCK),
            patch.object(cloud_drive_client, "datetime", _CLOCK),
            patch.object(calendar_client, "set", dict.fromkeys, create=True),  # Participants keep their order.
        ):
            return await tool(*args, **kwargs)

    return execute
