"""Any Inspect task as cases, including those that `make_task` builds."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.solver import Generate, TaskState

from agentfault.errors import unknown
from agentfault.records import Call, TaskInfo
from agentfault.tasks.base import Case, Suite, spell_action
from agentfault.tasks.snapshots import plain

FREE_TEXT = ("body", "comment", "content", "description", "message", "note", "reason", "subject", "summary", "text")
"""Arguments that are free text unless a task says otherwise."""

OPTIONS = "agentfault"
"""The key, in a task's metadata, of what it tells us about itself."""

WORLD = "agentfault:world"
"""The key of a run's `World` in Inspect's store."""


class World:
    """The state of one run of a task from `make_task`, and the calls that changed it."""

    def __init__(self, state: Any) -> None:
        self.state = state
        self.changed_by: set[str] = set()


class FreshState:
    """The solver that gives a run its `World`."""

    def __init__(self, builder: Callable[[], Any] | None) -> None:
        self._builder = builder

    async def __call__(self, state: TaskState, generate: Generate) -> TaskState:
        state.store.set(WORLD, World(self.build()))
        return state

    def build(self) -> Any:
        built = self._builder() if self._builder else None
        try:
            return deepcopy(built)  # A builder that refers to a global list would let runs see each other's changes.
        except TypeError as error:
            raise TypeError(f"The state cannot be copied or compared: {error}. Keep only data in it.") from error

    def start(self) -> Any:
        """The state that runs start from, or its builder if that never gives the same twice."""
        built = self.build()
        return built if plain(built) == plain(self.build()) else self._builder


class OwnSuite(Suite):
    """The environment is the run's `World` if it has one, and otherwise Inspect's store."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        options = (task.metadata or {}).get(OPTIONS, {})
        for option, value in options.items():
            if option not in (known := ("actions", "free_text", "floor")):
                raise unknown(f"key in the task's metadata[{OPTIONS!r}]", option, known)
            if isinstance(value, str):
                raise TypeError(f"The task's {option} must not be one string. For one name, write [{value!r}].")
        self.actions = options.get("actions")
        self.free_text = options.get("free_text", FREE_TEXT)
        self.floor = options.get("floor")

    def definition(self, sample: Sample) -> dict[str, Any]:
        task = self.task
        steps = task.setup if isinstance(task.setup, list) else [task.setup]
        limits = {name: limit for name, limit in sorted(vars(task).items()) if name.endswith("_limit") and limit}
        return super().definition(sample) | {
            "sample": sample.model_dump(include={"target", "choices", "metadata", "files", "setup"}, exclude_none=True),
            "tools": [[step for step in steps if not isinstance(step, FreshState)], task.solver],
            "state": [step.start() for step in steps if isinstance(step, FreshState)],
            "check": task.scorer,
            "options": [(task.metadata or {}).get(OPTIONS), task.config, limits],
        }

    def snapshot(self, state: TaskState) -> Any:
        if WORLD in state.store:
            return plain(state.store.get(WORLD).state)
        return plain({key: value for key, value in state.store.items() if not key.startswith("agentfault")})

    def action(self, call: Call, state: TaskState) -> str | None:
        if self.actions is not None:
            acts = call.name in self.actions
        else:
            acts = WORLD not in state.store or spell_action(call) in state.store.get(WORLD).changed_by
        return spell_action(call, self.free_text) if acts else None


def cases_of(task: Task) -> list[Case]:
    """A case for each sample, named `<task>/<sample id>`. A lone sample without an id takes the task's name."""
    suite = OwnSuite(task)
    cases = []
    for number, sample in enumerate(task.dataset, start=1):
        sample_id = number if sample.id is None else sample.id  # Inspect numbers them so too, in place.
        name = task.name if len(task.dataset) == 1 and sample_id == 1 else f"{task.name}/{sample_id}"
        cases.append(Case(name, suite, sample, TaskInfo(task.name.split("/")[0], name, floor=suite.floor)))
    return cases
