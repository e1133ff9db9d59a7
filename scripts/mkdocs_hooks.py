"""Fits the pages, which are written to be read in the repository, to the site that mkdocs builds."""

import inspect
import re

import agentfault as af

_OUTSIDE = re.compile(r"\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)")
# Faults and guards also have methods that only the package calls.
_FOR_USERS = {"call", "catalogue", "check", "draw", "flips", "record", "reply"}
_RECEIVED = [
    "records.Turn",
    "records.ToolResult",
    "guards.protocol.GuardStep",
    "guards.protocol.ReplyStep",
    "guards.protocol.CallStep",
]


def public_members(thing: object) -> list[str]:
    """The methods and properties of a public class that the reference shows."""
    if not inspect.isclass(thing):
        return []
    members = inspect.getmembers(thing, lambda member: callable(member) or hasattr(type(member), "__get__"))
    names = [name for name, _ in members if not name.startswith("_")]
    shown = _FOR_USERS | {"applied"} if thing is af.WeightFault else _FOR_USERS
    return names if thing in (af.Results, af.Trace) else [name for name in names if name in shown]


def _entry(name: str) -> str:
    thing = getattr(af, name)
    path = thing.__name__ if inspect.ismodule(thing) else f"{thing.__module__}.{name}"
    # A run's settings join a docstring on import, and mkdocstrings reads only the source.
    _, heading, settings = (inspect.getdoc(thing) or "").partition("Settings:\n")
    listed = re.sub(r"^ {4}(\w+):", r"- `\1`:", settings, flags=re.MULTILINE)
    return f"::: {path}\n    options:\n      members: {public_members(thing) or 'false'}\n\n{heading}\n{listed}"


def on_page_markdown(markdown: str, **_: object) -> str:
    """Lists every public name for mkdocstrings, and spells out the links to files that the site lacks."""
    entries = [*map(_entry, sorted(af.__all__, key=str.lower)), *(f"::: agentfault.{path}" for path in _RECEIVED)]
    return _OUTSIDE.sub(r"\1 (`\2`)", markdown).replace("<!-- docstrings -->", "\n\n".join(entries))
