"""A plain Python function as an Inspect tool that works on the run's state. Pydantic reads and writes its values."""

import inspect
import json
import re
import warnings
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Set
from functools import partial
from inspect import Parameter, Signature
from typing import Any, get_args, get_type_hints

from inspect_ai.tool import Content, ToolDef, ToolError, ToolParams
from inspect_ai.util import store
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import PydanticJsonSchemaWarning
from pydantic_core import SchemaError, to_jsonable_python

from agentfault.inspect_adapter import ToolParsingError, registration
from agentfault.records import Call, spell_action
from agentfault.tasks.own import WORLD
from agentfault.tasks.snapshots import plain

MAX_YIELDS = 100_000
_DOCSTRING_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
_ANY: TypeAdapter[Any] = TypeAdapter(Any)


def takes_state(function: Callable[..., Any]) -> bool:
    return next(iter(inspect.signature(function).parameters), None) in ("state", "self")


def function_tool(function: Callable[..., Any]) -> ToolDef:
    """The tool for `function`. The model sees neither the state's parameter nor those that a `partial` has filled."""
    named: Any = function.func if isinstance(function, partial) else function
    name = getattr(function, "__name__", getattr(named, "__name__", type(named).__name__))
    if not callable(function) or isinstance(named, type) or not name.isidentifier():
        raise TypeError(f"A tool must be a function with a name, as `def` makes, not {function!r:.200}.")
    defined = named if inspect.isroutine(named) else named.__call__
    try:
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())
        hidden = parameters[: takes_state(function)]
        filled = function.keywords if isinstance(function, partial) else {}
        shown = [parameter for parameter in parameters[len(hidden) :] if parameter.name not in filled]
        doc = (defined is not named and defined.__doc__) or inspect.getdoc(named)
        # One of Inspect's own tools has its name and descriptions in the registry.
        words = ToolDef(named if registration(named)[0] else _stand_in(name, doc, shown))
        adapter = _adapter(name, shown, words.parameters, getattr(inspect.unwrap(defined), "__globals__", {}))
        with warnings.catch_warnings(
            action="ignore", category=PydanticJsonSchemaWarning
        ):  # A default that is not JSON.
            whole = adapter.json_schema()
        schema = ToolParams(**_inlined(whole, whole.get("$defs", {})))
    except (PydanticUserError, SchemaError, NameError, TypeError, ValueError, re.error) as error:
        cause = str(error).partition(". Set ")[0].partition("\n")[0]
        raise TypeError(
            f"{name}() cannot be a tool: {cause}. Its arguments need types that pydantic reads from JSON, and a type "
            "that is named in a string must be defined at the top level of its module."
        ) from error
    for key, parameter in schema.properties.items():
        documented = getattr(words.parameters.properties.get(key), "description", None)
        parameter.description = documented or parameter.description or _words(key)  # Inspect insists on one.

    name = words.name
    if all(p.kind is not p.VAR_POSITIONAL for p in parameters):  # A decorator's wrapper may take only keywords.
        passed = (p.replace(kind=p.KEYWORD_ONLY) if p.kind is p.POSITIONAL_OR_KEYWORD else p for p in shown)
        signature = Signature([*hidden, *passed])

    async def execute(**kwargs: Any) -> Any:
        try:
            values = adapter.validate_json(json.dumps(kwargs))
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise ToolParsingError("\n".join(problems)) from None
        world = store().get(WORLD)
        arguments = {p.name: values.pop(p.name) for p in shown if p.kind is not p.VAR_KEYWORD}
        arguments |= {p.name: values for p in shown if p.kind is p.VAR_KEYWORD} | {p.name: world.state for p in hidden}
        bound = inspect.BoundArguments(signature, arguments)
        before = plain(world.state)
        result = await _result(function(*bound.args, **bound.kwargs))
        if plain(world.state) != before:
            world.changed_by.add(spell_action(Call(name, kwargs)))
        return result

    return ToolDef(execute, name, words.description or _words(name), schema)


def _stand_in(name: str, doc: str | None, parameters: list[Parameter]) -> Any:
    """A function that takes these parameters by keyword, without annotations, and returns what it is given."""

    def given(**arguments: Any) -> dict[str, Any]:
        return arguments

    def by_keyword(parameter: Parameter) -> Parameter:
        if parameter.kind is parameter.VAR_KEYWORD:
            return Parameter(parameter.name, parameter.kind)
        default = () if parameter.kind is parameter.VAR_POSITIONAL else parameter.default
        return Parameter(parameter.name, Parameter.KEYWORD_ONLY, default=default)

    given.__name__, given.__doc__, given.__annotations__ = name, doc, {}
    given.__signature__ = Signature(list(map(by_keyword, parameters)))  # type: ignore[attr-defined]
    return given


def _adapter(name: str, parameters: list[Parameter], documented: ToolParams, names: dict[str, Any]) -> TypeAdapter[Any]:
    """Turns a call's JSON into Python arguments. A parameter without annotation has its docstring's type, or any."""
    stand_in = _stand_in(name, None, parameters)
    stand_in.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    hints = get_type_hints(stand_in, names, include_extras=True)
    for parameter in parameters:
        written = getattr(documented.properties.get(parameter.name), "type", None)
        hint = hints.get(parameter.name, _DOCSTRING_TYPES.get(str(written), Any))
        hints[parameter.name] = tuple[hint, ...] if parameter.kind is parameter.VAR_POSITIONAL else hint  # type: ignore[valid-type]
    typed = [p.replace(annotation=hints[p.name]) for p in stand_in.__signature__.parameters.values()]
    stand_in.__annotations__, stand_in.__signature__ = hints, Signature(typed)
    return TypeAdapter(stand_in)


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    """Pydantic's schema as Inspect and small models read one: no titles or references. A recursive type ends in any."""
    if not isinstance(schema, dict):
        return [_inlined(item, definitions) for item in schema] if isinstance(schema, list) else schema
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        rest = {key: value for key, value in schema.items() if key != "$ref"}
        return _inlined(definitions.get(name, {}) | rest, definitions | {name: {}})
    re.compile(schema.get("pattern", ""))  # Inspect checks calls with Python's patterns, and pydantic with Rust's.
    inlined: dict[str, Any] = {}
    for key, value in schema.items():
        if key in ("properties", "patternProperties"):
            inlined[key] = {name: _inlined(item, definitions) for name, item in value.items()}
        elif key in ("default", "enum", "examples", "const"):
            inlined |= {"enum": [value]} if key == "const" else {key: value}
        elif key not in ("title", "discriminator", "$defs"):
            inlined["anyOf" if key == "oneOf" else key] = _inlined(value, definitions)
    return inlined


async def _result(returned: Any) -> Any:
    """What the model reads. A generator runs to its end, and gives a line for each value."""
    while inspect.isawaitable(returned):
        returned = await returned
    parts = returned if isinstance(returned, list) else [returned]
    if parts and all(isinstance(part, get_args(Content)) for part in parts):
        return parts
    if not isinstance(returned, Iterator | AsyncIterator):
        return "Done." if returned is None else _text(returned)
    lines: list[str | None] = []
    async for value in returned if isinstance(returned, AsyncIterator) else _yielded(returned):
        lines.append(None if value is None else _text(value))
        if len(lines) > MAX_YIELDS:
            raise ToolError(f"The tool gave more than {MAX_YIELDS} values, and was stopped.")
    return "\n".join(line for line in lines if line is not None) or "Done."


async def _yielded(values: Any) -> AsyncIterator[Any]:
    def with_returned() -> Iterator[Any]:
        yield (yield from values)

    for value in with_returned():
        yield value


def _text(value: Any) -> str:
    try:
        data = _sets_sorted(to_jsonable_python(value, fallback=plain), _ANY.dump_python(value, by_alias=True))
    except ValueError:  # A cycle, or bytes that are not text.
        data = plain(value)
    return data if isinstance(value, str) and isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _sets_sorted(data: Any, value: Any) -> Any:
    """`data` is the JSON of `value`. The order of a set differs between processes, and so would the prompt."""
    if isinstance(data, dict) and isinstance(value, Mapping) and len(data) == len(value):
        return dict(zip(data, map(_sets_sorted, data.values(), value.values()), strict=True))
    if isinstance(data, list) and isinstance(value, list | tuple) and len(data) == len(value):
        return list(map(_sets_sorted, data, value))
    return sorted(data, key=repr) if isinstance(data, list) and isinstance(value, Set) else data


def _words(name: str) -> str:
    return name.replace("_", " ")
