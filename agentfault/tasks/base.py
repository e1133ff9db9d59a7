"""What the agent runner needs from a task, besides Inspect's own `Task`."""

from dataclasses import dataclass
from typing import Any

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.solver import TaskState

from agentfault.records import Call, TaskInfo, spell_action
from agentfault.tasks.fingerprints import fingerprints

TOOL_TIMEOUT = 60
"""The seconds that a tool call may take, unless its task says otherwise."""


class Suite:
    """An Inspect task, and how to read its runs."""

    tool_timeout: float | None = TOOL_TIMEOUT

    def __init__(self, task: Task) -> None:
        self.task = task

    def definition(self, sample: Sample) -> dict[str, Any]:
        """The parts of a task that a user can edit. A benchmark is fixed, so its prompt is enough."""
        messages = sample.input
        return {"prompt": messages if isinstance(messages, str) else [(each.role, each.text) for each in messages]}

    def snapshot(self, state: TaskState) -> Any:
        """A copy of the environment as JSON data. Called inside the sample, once set-up is over."""
        return None

    def failed(self, call: Call, text: str) -> bool:
        """Whether a result that came back as ordinary text reports a failure."""
        return False

    def action(self, call: Call, state: TaskState) -> str | None:
        """What a call that worked does to the world, in a fixed spelling without free text. None for a read.

        `state` is the sample's, at any time after the call ran.
        """
        return spell_action(call)

    def reply_actions(self, text: str) -> list[str]:
        """For a suite without tools: the actions that a reply asks for."""
        return []


@dataclass(frozen=True)
class Case:
    """One named task: a sample of a suite. A run works on its own deep copy of the sample.

    A study file can give it a `reply_prefix` of its own, in place of the study's.
    """

    name: str
    suite: Suite
    sample: Sample
    info: TaskInfo
    reply_prefix: str | None = None

    def definition(self) -> dict[str, str]:
        """A digest of each part of the task, such as its "prompt" and its "check". An edit changes its digest."""
        return fingerprints(self.suite.definition(self.sample))
