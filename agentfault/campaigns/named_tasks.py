"""The tasks that a study file names."""

import importlib
import runpy
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from inspect_ai import Task

from agentfault.campaigns.plan import digest
from agentfault.errors import unknown
from agentfault.studies.keys import TaskTable
from agentfault.tasks.base import Case
from agentfault.tasks.registry import list_tasks, resolve_tasks


def study_cases(tables: Sequence[TaskTable], limit: int | None = None) -> list[Case]:
    """With a `limit`, a random sample of the study's tasks, which keeps the tasks of any lower limit."""
    chosen: list[Case] = []
    for table in tables:
        members: dict[str, str | Case]
        if table.own:
            members = {case.name: case for case in resolve_tasks(_own_task(table.name, table._home))}
        else:
            members = {name: name for name in list_tasks(table.name)}
        if table.n is not None and table.n > len(members):
            raise ValueError(f"n is {table.n}, and {table.name!r} has only {len(members)} tasks.")
        # Each name has its own lot, so a larger n keeps the tasks of a smaller one.
        drawn = set(sorted(members, key=lambda name: digest(table.seed, name))[: table.n])
        cases = resolve_tasks([member for name, member in members.items() if name in drawn])
        chosen += [replace(case, reply_prefix=table.reply_prefix) for case in cases]
    chosen = resolve_tasks(chosen)
    kept = set(sorted((case.name for case in chosen), key=lambda name: digest("limit", name))[:limit])
    return [case for case in chosen if case.name in kept]


def _own_task(spec: str, home: Path) -> object:
    """The task, the list of tasks, or what the function returns, that "file.py:name" or "module:name" stands for.

    Modules are also looked for in `home`, the study file's folder, as they are beside a script.
    """
    file, name = spec.rsplit(":", 1)
    if (is_file := file.endswith(".py")) and not (home / file).is_file():
        raise ValueError(f"The task file {str(home / file)!r} does not exist. Its path is relative to the study file.")
    if str(home) not in sys.path:
        sys.path.append(str(home))
    try:
        names = runpy.run_path(str(home / file)) if is_file else vars(importlib.import_module(file))
        found = names.get(name)
        built = found() if callable(found) else found
    except Exception as error:
        raise ValueError(f"{spec} raised {type(error).__name__}: {error}") from error
    if built is None:
        offered = [key for key, value in names.items() if isinstance(value, Task | list) or callable(value)]
        raise unknown(f"task in {file}:", name, offered)
    return built
