"""What the notebook and terminal views share: colours, and HTML in which outside text stays text."""

import html

from agentfault.display import printable

CLEAN, FAULTY = "#2b7bd6", "#e0620d"
"""One colour for each twin, legible on white and on black. A label always goes with it."""

UNFINISHED = (
    "The slowest runs, often storms, finish last, so rates use only a task's draws before its first missing one."
)

# Jupyter strips the last of these from a notebook that is not trusted.
_WRAP = "white-space:pre-wrap;word-wrap:break-word;overflow-wrap:anywhere"
_CELL = "text-align:left;vertical-align:top;padding:3px 10px;border-top:1px solid #8884;background:none"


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
