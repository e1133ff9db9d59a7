"""What the notebook and terminal views share: colours, and the ways that outside text is kept as text."""

import html
import re

CLEAN, FAULTY = "#2b7bd6", "#e0620d"
"""One colour for each twin, legible on white and on black. A label always goes with it."""

UNFINISHED = (
    "The slowest runs, often storms, finish last, so rates use only a task's draws before its first missing one."
)

TEXT_LIMIT = 700
MOST_ROWS = 12

# Control characters, those that reverse the direction of text, and surrogates, which UTF-8 cannot hold.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Jupyter strips the last of these from a notebook that is not trusted.
_WRAP = "white-space:pre-wrap;word-wrap:break-word;overflow-wrap:anywhere"
_CELL = "text-align:left;vertical-align:top;padding:3px 10px;border-top:1px solid #8884;background:none"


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


def more(count: int, shown: int) -> list[str]:
    """A line on the items that a view leaves out, if there are any."""
    return [f"and {count - shown:,} more"] if count > shown else []


def code(text: str) -> str:
    """Outside text as HTML. Jupyter typesets no maths and makes no links inside `code`."""
    style = f"{_WRAP};background:none;color:inherit;padding:0;font-size:92%"
    return f'<code style="{style}">{html.escape(printable(text))}</code>'.replace("\n", "<br>")


def marked(inner: str, colour: str = FAULTY) -> str:
    """Highlighted HTML, which is still bold where styles are stripped."""
    return f'<mark style="background:{colour}44;color:inherit;outline:1px solid {colour}"><b>{inner}</b></mark>'


def note(inner: str) -> str:
    return f'<i style="opacity:.75">{inner}</i>'


def section(name: str, inner: str) -> str:
    return f'<div style="margin-top:12px"><b>{name}</b>{inner}</div>'


def folded(summary: str, inner: str) -> str:
    return f'<details style="margin:4px 0"><summary style="cursor:pointer">{summary}</summary>{inner}</details>'


def table(head: list[str], rows: list[list[str]], *, wide: bool = False) -> str:
    """A table of HTML cells. A wide one fills the page with equal columns."""
    lines = "".join(
        '<tr style="background:none">' + "".join(f'<{tag} style="{_CELL}">{cell}</{tag}>' for cell in cells) + "</tr>"
        for tag, cells in [("th", head), *(("td", row) for row in rows)]
        if cells
    )
    layout = "width:100%;table-layout:fixed" if wide else "table-layout:auto"
    return (
        f'<table style="border-collapse:collapse;margin:4px 0;font-size:inherit;color:inherit;{layout}">{lines}</table>'
    )
