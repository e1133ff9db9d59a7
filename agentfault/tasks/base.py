"""What the agent runner needs from a task, besides Inspect's own `Task`."""

from dataclasses import dataclass
from typing import Any

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, value_to_float
from inspect_ai.solver import TaskState

from agentfault.records import Call, TaskInfo


class Suite:
    """An Inspect task, and how to read its runs. These defaults serve any Inspect task."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def snapshot(self, state: TaskState) -> Any:
        """A copy of the environment as JSON data. Called inside the sample, once set-up is over."""
        return None

    def failed(self, call: Call, text: str) -> bool:
        """Whether a result that came back as ordinary text reports a failure."""
        return False

    def action(self, call: Call) -> str | None:
        """What a call that worked does to the world, in a fixed spelling without free text. None for a read."""
        return spell_action(call)

    def reply_actions(self, text: str) -> list[str]:
        """For a suite without tools: the actions that a reply asks for."""
        return []

    def scores(self, scores: dict[str, Score]) -> dict[str, float]:
        """Inspect's scores, keyed by scorer, as named numbers. One that was not graded is left out."""
        to_float = value_to_float()
        named: dict[str, float] = {}
        for scorer, score in scores.items():
            values = score.value if isinstance(score.value, dict) else {scorer: score.value}
            named |= {name: to_float(value) for name, value in values.items() if value is not None}
        return named


def spell_action(call: Call, free_text: frozenset[str] = frozenset()) -> str:
    kept = (f"{name}={value!r}" for name, value in sorted(call.arguments.items()) if name not in free_text)
    return f"{call.name}({', '.join(kept)})"


@dataclass(frozen=True)
class Case:
    """One named task: a sample of a suite. A run works on its own deep copy of the sample."""

    name: str
    suite: Suite
    sample: Sample
    info: TaskInfo
