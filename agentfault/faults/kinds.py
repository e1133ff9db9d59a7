"""The kinds of fault by name, for reading a fault from its repr or from a stored run."""

import ast
from importlib import import_module

from agentfault.errors import unknown
from agentfault.faults.base import Fault

MAX_REPR_LENGTH = 1_000_000

_HOMES = {
    "BitFlip": "bitflip",
    "StuckAt": "bitflip",
    "BitErrors": "biterrors",
    "ActivationFlip": "transient",
    "CacheFlip": "transient",
    "ApiFault": "api",
    "ToolFault": "tool",
    "TeamFault": "team",
}


def kind_named(name: str) -> type[Fault]:
    if name not in _HOMES:
        raise unknown("kind of fault", name, _HOMES)
    return getattr(import_module(f"agentfault.faults.{_HOMES[name]}"), name)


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
        if not isinstance(call, ast.Call) or (name := ast.unparse(call.func).split(".")[-1]) not in _HOMES:
            raise problem
        try:
            arguments = [ast.literal_eval(node) for node in call.args]
            keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        except ValueError:
            raise problem from None
        faults.append(kind_named(name)(*arguments, **keywords))
    return tuple(faults)
