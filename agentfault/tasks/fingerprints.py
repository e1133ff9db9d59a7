"""A digest of the user's own code and data, the same in every process and version of Python.

A function counts as its syntax tree, so comments and layout do not matter, with every value and function that it names.
Of installed packages only names count, and the arguments of Inspect's solvers, tools and scorers.
"""

import ast
import dis
import hashlib
import inspect
import json
import linecache
import site
import sysconfig
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, get_args

from inspect_ai.model import ChatMessageBase
from inspect_ai.tool import ToolDef
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from agentfault.inspect_adapter import registration
from agentfault.tasks.snapshots import plain, without_chat

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_LIBRARIES = (*_INSTALLED, str(Path(__file__).parents[1] / "_")[:-1], "<frozen", "<string>")
_WRITERS = {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]


def fingerprints(parts: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each part. What the code itself writes to, such as a list of calls, is left out: runs change it."""
    written: set[tuple[str, str]] = set()
    _Reader(written).read(list(parts.values()))
    return {name: digest(_Reader(written).read(part)) for name, part in parts.items()}


class _Reader:
    def __init__(self, written: set[tuple[str, str]]) -> None:
        self._written = written
        self._seen: dict[int, Any] = {}

    def read(self, value: Any) -> Any:
        """`value` as JSON data."""
        if isinstance(value, Enum):
            return [value.name, self.read(value.value)]
        if value is None or isinstance(value, str | bytes | int | float):
            return plain(value)
        if isinstance(value, Set):
            return sorted((_Reader(self._written).read(item) for item in value), key=repr)
        if isinstance(value, tuple):  # Whether equal tuples are one object is up to the compiler.
            return [self.read(item) for item in value]
        if id(value) in self._seen:
            return "<again>"
        self._seen[id(value)] = value
        return self._object(value)

    def _object(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return [[self.read(key), self.read(item)] for key, item in value.items()]
        if isinstance(value, Sequence):
            return [self.read(item) for item in value]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, partial):
            return self.read((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self.read((value.__func__, value.__self__))
        if isinstance(value, ToolDef):
            schema = value.parameters.model_dump(mode="json", exclude_none=True)
            return [value.name, value.description, schema, self.read(value.tool)]
        if isinstance(value, property) or hasattr(value, "__wrapped__"):
            return self.read(value.fget if isinstance(value, property) else value.__wrapped__)
        if isinstance(value, FieldInfo):
            return [value.description, plain(value.metadata), self.read((value.default, value.default_factory))]
        if get_args(value):
            return self.read(get_args(value))
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, ChatMessageBase):
            return without_chat(plain(value))
        if isinstance(value, BaseModel):
            return [self.read(type(value)), self.read(value.model_dump(exclude_defaults=True))]
        if _is_own(type(value)):
            return self.read((type(value), getattr(value, "__dict__", None) or plain(value)))
        # Clients, locks and loggers have attributes that say nothing about the task.
        data = is_dataclass(value) or any(hasattr(type(value), name) for name in ("to_dict", "tolist"))
        return plain(value) if data or not hasattr(value, "__dict__") else type(value).__name__

    def _class(self, kind: type) -> Any:
        if not _is_own(kind):
            return kind.__name__
        members = {
            name: member
            for name, member in vars(kind).items()
            if not name.startswith(("_", "model_"))
            or (isinstance(member, FunctionType) and _is_own(member) and not name.startswith("__annotate"))
        }
        fields = kind.model_fields if issubclass(kind, BaseModel) else {}
        return self.read((kind.__name__, kind.__bases__, dict(sorted(members.items())), fields))

    def _function(self, function: FunctionType) -> Any:
        code, enclosed = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # Not assigned yet.
                enclosed[name] = cell.cell_contents
        if not _is_own(function):
            held = [self.read(part) for part in _code_in(list(enclosed.values()))]
            if function.__module__.startswith("agentfault."):
                return [part for part in held if part]
            registered, arguments = registration(function)
            return [registered or function.__name__, without_chat(plain(arguments)), held]
        tree = _tree(code)
        nodes = list(ast.walk(tree)) if tree else []
        self._written |= {(function.__module__, name) for name in _written(nodes)}
        names, attributes = set(_names(code, "LOAD_GLOBAL")), set(_names(code, "LOAD_ATTR", "LOAD_METHOD"))
        known = {name: function.__globals__[name] for name in names if name in function.__globals__} | enclosed
        used = {name: value for name, value in known.items() if (function.__module__, name) not in self._written}
        for module in [value for value in used.values() if isinstance(value, ModuleType) and _is_own(value)]:
            used |= {f"{module.__name__}.{name}": vars(module)[name] for name in attributes & vars(module).keys()}
        signature = (function.__defaults__, function.__kwdefaults__, function.__annotations__)
        return [_syntax(tree) if tree else _bytecode(code), self.read(signature), self.read(dict(sorted(used.items())))]


def _is_own(value: FunctionType | ModuleType | type) -> bool:
    if isinstance(value, FunctionType):
        # `python -c` and dataclasses both compile "<string>".
        typed = value.__code__.co_filename == "<string>" and not value.__name__.startswith("__")
        return typed or not value.__code__.co_filename.startswith(_LIBRARIES)
    module = inspect.getmodule(value)
    file = getattr(module, "__file__", None)
    return not file.startswith(_LIBRARIES) if file else module is None or module.__name__ == "__main__"


def _code_in(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if callable(value) or isinstance(value, ToolDef):
            yield value
        elif isinstance(value, list | tuple):
            yield from _code_in(value)


def _names(code: CodeType, *operations: str) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in operations)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant, *operations)


def _written(nodes: Sequence[ast.AST]) -> Iterator[str]:
    """The names from outside a function to which its `nodes` assign or add."""
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from node.names
        elif isinstance(node, ast.Attribute | ast.Subscript) and (
            not isinstance(node.ctx, ast.Load) or getattr(node, "attr", None) in _WRITERS
        ):
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            if isinstance(node, ast.Name) and node.id not in local:
                yield node.id


def _tree(code: CodeType) -> ast.AST | None:
    """The definition that `code` was compiled from, if its source is at hand."""
    linecache.checkcache(code.co_filename)
    for node in _definitions("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno, ()):
        name = getattr(node, "name", "<lambda>")
        if name == code.co_name and (not isinstance(node, ast.Lambda) or _made(node, code)):
            return node
    return None


def _made(node: ast.Lambda, code: CodeType) -> bool:
    """Lambdas can share a line. The right one holds all the instructions."""
    spans: list[Any] = [(a, c, b, d) for a, b, c, d in code.co_positions() if c is not None and (a, c) != (b, d)]
    if not spans:  # Python 3.12 does not say where a constant stands.
        constant = not any(isinstance(part, ast.Name) for part in ast.walk(node.body))
        return constant and len(node.args.args) == code.co_argcount
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return all(start <= span[:2] and span[2:] <= end and span != start + end for span in spans)


@lru_cache(maxsize=32)
def _definitions(source: str) -> dict[int, list[ast.AST]]:
    """The functions that start on each line, the innermost first."""
    found: dict[int, list[ast.AST]] = {}
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef):
                found.setdefault([*getattr(node, "decorator_list", ()), node][0].lineno, []).insert(0, node)
    return found


def _syntax(node: Any) -> Any:
    """Like `ast.dump`, without the empty fields and empty pieces of f-strings that versions of Python differ in."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return ["f", *(_syntax(part) for part in node.values if getattr(part, "value", None) != "")]
    if isinstance(node, ast.AST):
        fields = {name: _syntax(value) for name, value in sorted(ast.iter_fields(node)) if value not in (None, [])}
        return [type(node).__name__, fields]
    return [_syntax(item) for item in node] if isinstance(node, list) else node


def _bytecode(code: CodeType) -> Any:
    """For a function without source, as typed at a prompt. This does depend on the version of Python."""
    constants = [_bytecode(each) if isinstance(each, CodeType) else plain(each) for each in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]
