"""Fits the pages, which are written to be read in the repository, to the site that mkdocs builds."""

import re

import agentfault

_OUTSIDE = re.compile(r"\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)")


def on_page_markdown(markdown: str, **_: object) -> str:
    """Lists every public name for mkdocstrings, and spells out the links to files that the site lacks."""
    names = "\n\n".join(f"::: agentfault.{name}" for name in sorted(agentfault.__all__, key=str.lower))
    return _OUTSIDE.sub(r"\1 (`\2`)", markdown).replace("<!-- docstrings -->", names)
