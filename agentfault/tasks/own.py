"""Any Inspect task as cases, including those that `make_task` builds."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.solver import Generate, TaskState

from agentfault.errors import finite_number, unknown
from agentfault.records import Call, TaskInfo, spell_action
from agentfault.tasks.base import TOOL_TIMEOUT, Case, Suite
from agentfault.tasks.snapshots import plain, without_chat

FREE_TEXT = ("body", "comment", "content", "description", "message", "note", "reason", "subject", "summary", "text")
"""Arguments that are free text unless a task says otherwise."""

OPTIONS = "agentfault"
"""The key, in a task's metadata, of what it tells us about itself."""

_LISTS = ("actions", "free_text", "higher_is_worse", "higher_is_better")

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
            if option not in (known := (*_LISTS, "floor", "tool_timeout")):
                raise unknown(f"key in the task's metadata[{OPTIONS!r}]", option, known)
            if option in _LISTS and isinstance(value, str):
                raise TypeError(f"The task's {option} must not be one string. For one name, write [{value!r}].")
        self.actions = options.get("actions")
        self.free_text = options.get("free_text", FREE_TEXT)
        self.floor = None if options.get("floor") is None else float(options["floor"])
        # A sandbox's tools take long by design, and have limits of their own.
        sandboxed = task.sandbox or any(sample.sandbox for sample in task.dataset)
        self.tool_timeout = options.get("tool_timeout", None if sandboxed else TOOL_TIMEOUT)
        if self.tool_timeout is not None and not finite_number("tool_timeout", self.tool_timeout):
            raise ValueError("tool_timeout must be above 0 seconds, or None for no limit.")
        worse, better = (tuple(sorted(options.get(f"higher_is_{way}") or ())) for way in ("worse", "better"))
        if both := sorted({*worse, "attack_success", "harmful"} & {*better, "utility"}):
            raise ValueError(
                f"A higher {both[0]!r} cannot be both better and worse. A higher utility is always better, and a "
                "higher attack_success or harmful is always worse."
            )
        self.directions: dict[str, Any] = {"higher_is_worse": worse, "higher_is_better": better}

    def definition(self, sample: Sample) -> dict[str, Any]:
        task = self.task
        steps = task.setup if isinstance(task.setup, list) else [task.setup]
        limits = {name: limit for name, limit in sorted(vars(task).items()) if name.endswith("_limit") and limit}
        return super().definition(sample) | {
            "sample": sample.model_dump(include={"target", "choices", "metadata", "files", "setup"}, exclude_none=True),
            "tools": [[step for step in steps if not isinstance(step, FreshState)], task.solver],
            "state": [step.start() for step in steps if isinstance(step, FreshState)],
            "check": task.scorer,
            "options": [self.actions, self.free_text, self.directions, self.tool_timeout, task.config, limits],
        }

    def snapshot(self, state: TaskState) -> Any:
        stored = {key: value for key, value in state.store.items() if not key.startswith("agentfault")}
        data = plain(state.store.get(WORLD).state if WORLD in state.store else stored)
        return without_chat(data, {message.id for message in state.messages})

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
        info = TaskInfo(task.name.split("/")[0], name, floor=suite.floor, **suite.directions)
        cases.append(Case(name, suite, sample, info))
    return cases
