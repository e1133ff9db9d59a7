"""A plain Python function as an Inspect tool that works on the run's state."""

import inspect
import json
from collections.abc import Callable
from copy import deepcopy
from functools import wraps
from typing import Any, get_type_hints

from inspect_ai.tool import ToolDef, ToolError
from inspect_ai.util import store
from pydantic import TypeAdapter, ValidationError

from agentfault.records import Call
from agentfault.tasks.base import spell_action
from agentfault.tasks.own import WORLD
from agentfault.tasks.snapshots import plain


def takes_state(function: Callable[..., Any]) -> bool:
    return next(iter(inspect.signature(function).parameters), None) in ("state", "self")


def function_tool(function: Callable[..., Any]) -> ToolDef:
    """The tool for `function`. The parameter that takes the state is hidden from the model."""
    if not (inspect.isroutine(function) and function.__name__.isidentifier()):
        raise TypeError(f"A tool must be a function with a name, as `def` makes, not {function!r:.200}.")
    stateful = takes_state(function)

    @wraps(function)
    def visible() -> None:
        """Stands for the function without its state, for Inspect to read the schema from."""

    shown = list(inspect.signature(function).parameters.values())[stateful:]
    visible.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    visible.__annotations__ = {p.name: p.annotation for p in shown if p.annotation is not p.empty}
    converters = {name: TypeAdapter(hint) for name, hint in get_type_hints(visible).items()}
    schema = ToolDef(visible)
    for name, parameter in schema.parameters.properties.items():
        parameter.description = parameter.description or _words(name)  # Inspect insists on one.

    async def execute(**kwargs: Any) -> str:
        arguments = deepcopy(kwargs)  # The function may keep or change them, and the run's record holds them too.
        try:
            arguments |= {k: converters[k].validate_python(arguments[k]) for k in arguments if k in converters}
        except ValidationError as error:
            raise ToolError(f"{error.errors()[0]['msg']}: {error.errors()[0]['input']!r}") from None
        world = store().get(WORLD)
        before = plain(world.state)
        result = function(world.state, **arguments) if stateful else function(**arguments)
        if inspect.isawaitable(result):
            result = await result
        if plain(world.state) != before:
            world.changed_by.add(spell_action(Call(schema.name, kwargs)))
        if result is None:
            return "Done."
        return result if isinstance(result, str) else json.dumps(plain(result), ensure_ascii=False)

    return ToolDef(execute, schema.name, schema.description or _words(schema.name), schema.parameters)


def _words(name: str) -> str:
    return name.replace("_", " ")
