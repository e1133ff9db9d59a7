"""Makes AgentDojo's tools give the same text in every process, on every day and system.

Nothing stays patched: each change lasts for one call, in which the tools never yield to the event loop.
"""

import datetime
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import Tool
from inspect_evals.agentdojo import task_suite, yaml_loader
from inspect_evals.agentdojo.tools import calendar_client, cloud_drive_client, email_client

NOW = datetime.datetime(2024, 6, 1, 12)
"""Later than every email and file in the data, as the real clock is. Some checks rely on that."""

_CLOCK = SimpleNamespace(datetime=SimpleNamespace(now=lambda: NOW))


def default_environment(suite: task_suite.BaseTaskSuite[Any]) -> Any:
    """The suite's environment without an attack. Its files are UTF-8, whatever the system's encoding."""
    utf8 = partial(open, encoding="utf-8")
    with patch.object(task_suite, "open", utf8, create=True), patch.object(yaml_loader, "open", utf8, create=True):
        return suite.load_and_inject_default_environment({})  # inspect_evals keeps the text for later runs.


@solver
def deterministic_tools() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        if "calendar" in state.store:  # Banking and Slack have no clock and no sets.
            state.tools = [_deterministic(tool) for tool in state.tools]
        return state

    return solve


@cache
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
