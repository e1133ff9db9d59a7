"""How data shows itself without importing its views, and how outside text is kept short and harmless."""

import re
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

TEXT_LIMIT = 700
MOST_ROWS = 12

# Control characters, those that reverse the direction of text, and surrogates, which UTF-8 cannot hold.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def view(name: str) -> Callable[..., Any]:
    """The function of `agentfault.views` with this dotted name, imported when it is called. It can be a method."""
    module, _, function = name.rpartition(".")
    return lambda *shown: getattr(import_module(f"agentfault.views.{module}"), function)(*shown)


def printable(text: str) -> str:
    """`text` with every character that could steer a terminal spelt out."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def capped(text: str, limit: int = TEXT_LIMIT) -> str:
    """`text` without its middle, if it is long."""
    if len(text) <= limit + 40:
        return text
    tail = limit // 4
    return f"{text[: limit - tail]} [… {len(text) - limit:,} characters …] {text[-tail:]}"


def shared_length(a: str, b: str) -> int:
    """How many characters two texts share from their start."""
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def progress_bar(shown: bool | None = None, **options: Any) -> Any:
    """A tqdm bar, by default only in a notebook or a terminal. It is text, since a saved notebook loses a widget."""
    from tqdm import tqdm

    if type(sys.stdout).__module__.startswith("ipykernel"):  # There stderr is pink.
        return tqdm(file=sys.stdout, disable=shown is not None and not shown, **options)
    return tqdm(disable=None if shown is None else not shown, **options)
