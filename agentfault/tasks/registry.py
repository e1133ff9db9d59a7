"""From what a user calls a task to the cases that run.

A workload is a module, imported only when one of its names comes up. Its `suites()` gives the task names under
each suite name, and its `case(name)` builds one of them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from inspect_ai import Task

from agentfault.errors import checks_keywords, nearest, unknown
from agentfault.tasks.base import Case
from agentfault.tasks.homebench.data import SUITES as HOMEBENCH_SUITES
from agentfault.tasks.own import cases_of

WORKLOADS = {
    "classroom": "classroom",
    "attacks": "classroom.attacks",
    "agentdojo": "agentdojo.cases",
    "misalignment": "misalignment",
    "homebench": "homebench.cases",
}


class Catalogue(NamedTuple):
    suites: Mapping[str, list[str]]
    tasks: set[str]
    case: Callable[[str], Case]

    def names(self, name: str) -> list[str]:
        if name in self.tasks:
            return [name]
        if name in self.suites:
            return list(self.suites[name])
        raise unknown("task or suite", name, [*self.suites, *sorted(self.tasks)])


@checks_keywords
def list_tasks(suite: str | None = None) -> list[str]:
    """The names of the tasks in a suite.

    Example:
        ```python
        af.list_tasks("classroom")
        ```

    Args:
        suite: Such as "attacks", "agentdojo/slack" or "homebench/mixed". Without one it lists every workload, and
            HomeBench as its five groups, so nothing is downloaded.
    """
    if suite is None:
        bundled = [name for workload in WORKLOADS if workload != "homebench" for name in list_tasks(workload)]
        return [*bundled, *HOMEBENCH_SUITES]
    if not isinstance(suite, str):
        raise TypeError(f"suite must be a name such as 'agentdojo/slack', not {suite!r:.200}.")
    return _catalogue(_workload(suite)).names(suite)


def resolve_tasks(spec: Any) -> list[Case]:
    """The cases of a task name, a suite name, an Inspect task, a case or a list of these: in order, each once."""
    found: dict[str, Case] = {}
    for case in _cases(spec, {}):
        if (
            found.setdefault(case.name, case).sample != case.sample
            or found[case.name].suite.task is not case.suite.task
        ):
            raise ValueError(
                f"Two different tasks are named {case.name!r}. Give each its own name, or each sample an id."
            )
    if not found:
        raise ValueError("No task was given. list_tasks() has the names to choose from.")
    return list(found.values())


def _cases(spec: Any, catalogues: dict[str, Catalogue]) -> Iterator[Case]:
    if isinstance(spec, Case):
        yield spec
    elif isinstance(spec, Task):
        yield from cases_of(spec)
    elif isinstance(spec, str):
        workload = _workload(spec)
        if workload not in catalogues:
            catalogues[workload] = _catalogue(workload)
        yield from map(catalogues[workload].case, catalogues[workload].names(spec))
    elif isinstance(spec, Iterable) and not isinstance(spec, bytes | Mapping):
        for item in spec:
            yield from _cases(item, catalogues)
    else:
        hint = " If this function builds a task, call it." if callable(spec) else ""
        raise TypeError(f"A task is a name, a suite name, an Inspect Task or a list of these, not {spec!r:.200}.{hint}")


def _workload(name: str) -> str:
    workload = name.split("/")[0]
    if workload not in WORKLOADS:
        choices = [*WORKLOADS, *_catalogue("agentdojo").suites, *list_tasks()]
        meant = [choice for choice in choices if choice.endswith(f"/{name}")] or choices
        raise ValueError(
            f"Unknown task or suite {name!r:.200}. {nearest(name, meant)} Names begin with {', '.join(WORKLOADS)}."
        )
    return workload


def _catalogue(workload: str) -> Catalogue:
    module = import_module(f"agentfault.tasks.{WORKLOADS[workload]}")
    if workload == "classroom":
        cases = {case.name: case for case in module.cases()}
        return Catalogue({workload: list(cases)}, set(cases), cases.__getitem__)
    suites = module.suites()
    return Catalogue(suites, set().union(*suites.values()), module.case)
