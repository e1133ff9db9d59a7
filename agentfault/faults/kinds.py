"""The kinds of fault by name, for reading a fault from its repr or from a stored run."""

import ast
import re
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module
from inspect import isabstract
from typing import Any

from agentfault.errors import nearest, unknown
from agentfault.faults.base import Fault

MAX_REPR_LENGTH = 1_000_000

_CATALOGUE = re.compile(r"(?:af\.)?(\w+)(?:\.catalogue\(\)|\((['\"])([\w*]*\*[\w*]*)\2\))")


@cache
def _kinds() -> dict[str, type[Fault]]:
    """Each kind of fault that the package exports, so that a new one is listed nowhere else."""
    package = import_module("agentfault")
    named = {
        name: getattr(package, name)
        for name, home in package._HOMES.items()
        if name[0].isupper() and home.startswith("faults.")
    }
    return {name: kind for name, kind in named.items() if hasattr(kind, "site") and not isabstract(kind)}


def kind_named(name: str) -> type[Fault]:
    if name not in _kinds():
        raise unknown("kind of fault", name, _kinds())
    return _kinds()[name]


def parse_faults(text: str) -> tuple[Fault, ...]:
    """Read the repr of a fault, or of a tuple or list of faults, without running it as code."""
    example = "BitFlip('model.layers.0.self_attn.q_proj.weight', (18, 780), bits=(10, 14))"
    problem = ValueError(f"Cannot read {text!r:.200} as a fault. Write it as {example}.")
    if len(text) > MAX_REPR_LENGTH:
        raise ValueError(f"A written fault may have at most {MAX_REPR_LENGTH:,} characters, not {len(text):,}.")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise problem from None
    faults = []
    for call in tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree]:
        if not isinstance(call, ast.Call) or (name := ast.unparse(call.func).split(".")[-1]) not in _kinds():
            raise problem
        try:
            arguments = [ast.literal_eval(node) for node in call.args]
            keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        except ValueError:
            raise problem from None
        faults.append(kind_named(name)(*arguments, **keywords))
    return tuple(faults)


def written_faults(text: str) -> list[tuple[Fault, ...]]:
    """The faults of each run that `text` names: a repr, `ApiFault.catalogue()`, or a pattern, `ApiFault('http_*')`."""
    if len(text) > 200 or not (found := _CATALOGUE.fullmatch(text.strip())):
        return [parse_faults(text)]
    kind: Any = kind_named(found[1])
    if not hasattr(kind, "catalogue"):
        raise ValueError(f"{found[1]} has no catalogue. ApiFault, ToolFault and TeamFault have one.")
    listed = kind.catalogue(wire=True) if found[1] == "ApiFault" and found[3] else kind.catalogue()
    chosen: list[tuple[Fault, ...]] = [(fault,) for fault in listed if fnmatchcase(fault.name, found[3] or "*")]
    if not chosen:
        raise ValueError(f"No {found[1]} is named like {found[3]!r}. {nearest(found[3], (f.name for f in listed))}")
    return chosen
