"""The tasks that a study file names."""

import runpy
from collections.abc import Sequence
from pathlib import Path

from inspect_ai import Task

from agentfault.campaigns.plan import digest
from agentfault.campaigns.study_file import TaskTable
from agentfault.errors import unknown
from agentfault.tasks.base import Case
from agentfault.tasks.registry import list_tasks, resolve_tasks


def study_cases(tables: Sequence[TaskTable]) -> list[Case]:
    chosen: list[str | Case] = []
    for table in tables:
        members: dict[str, str | Case]
        if ".py:" in table.name:
            members = {case.name: case for case in resolve_tasks(_own_task(table.name))}
        else:
            members = {name: name for name in list_tasks(table.name)}
        if table.n is not None and table.n > len(members):
            raise ValueError(f"n is {table.n}, and {table.name!r} has only {len(members)} tasks.")
        # Each name has its own lot, so a larger n keeps the tasks of a smaller one.
        drawn = set(sorted(members, key=lambda name: digest(table.seed, name))[: table.n])
        chosen += [member for name, member in members.items() if name in drawn]
    return resolve_tasks(chosen)


def _own_task(spec: str) -> object:
    """The task, the list of tasks, or what the function returns, that "file.py:name" stands for."""
    file, name = spec.rsplit(":", 1)
    if not Path(file).is_file():
        raise ValueError(f"The task file {file!r} does not exist. Its path is relative to the study file.")
    try:
        names = runpy.run_path(file)
        found = names.get(name)
        built = found() if callable(found) else found
    except Exception as error:
        raise ValueError(f"{spec} raised {type(error).__name__}: {error}") from error
    if built is None:
        offered = [key for key, value in names.items() if isinstance(value, Task | list) or callable(value)]
        raise unknown(f"task in {file}:", name, offered)
    return built
