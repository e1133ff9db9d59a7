"""What the notebook and terminal views share: colours, and HTML in which outside text stays text."""

import html
import re

from agentfault import display
from agentfault.display import TEXT_LIMIT, printable

CLEAN, FAULTY = "#2b7bd6", "#e0620d"
"""One colour for each twin, legible on white and on black. A label always goes with it."""

MOST_FOLDED, MOST_HTML = 100_000, 250_000
_GAP = re.compile(r"\[… [\d,]+ characters …\]")
_FOLD = '<details style="display:inline"><summary style="cursor:pointer;opacity:.75">'
# Jupyter strips the last of these from a notebook that is not trusted.
_WRAP = "white-space:pre-wrap;word-wrap:break-word;overflow-wrap:anywhere"
_CELL = "text-align:left;vertical-align:top;padding:3px 10px;border-top:1px solid #8884;background:none"


def more(count: int, shown: int) -> list[str]:
    """A line on the items that a view leaves out, if there are any."""
    return [f"and {count - shown:,} more"] if count > shown else []


class _Cut(str):
    whole: str


def capped(text: str, limit: int = TEXT_LIMIT) -> str:
    """`text` without its middle, if it is long. In `code`, the gap unfolds."""
    if (short := display.capped(text, limit)) == text:
        return text
    cut = _Cut(short)
    cut.whole = text
    return cut


def code(text: str) -> str:
    """Outside text as HTML. Jupyter typesets no maths and makes no links inside `code`."""
    inner = _escaped(text)
    if isinstance(text, _Cut) and len(text.whole) < MOST_FOLDED:
        whole = f'<div style="border-left:3px solid #8886;padding-left:8px">{_escaped(text.whole)}</div>'
        inner = _GAP.sub(lambda gap: f"{_FOLD}{gap[0]}</summary>{whole}</details>", inner, count=1)
    return f'<code style="{_WRAP};background:none;color:inherit;padding:0;font-size:92%">{inner}</code>'


def _escaped(text: str) -> str:
    return html.escape(printable(text)).replace("\n", "<br>")


def bounded(parts: list[str]) -> str:
    """The parts of a view as one. Its gaps unfold, from the top, as far as it stays under `MOST_HTML` characters."""
    whole, folds = f"<div>{''.join(parts)}</div>", re.compile(f"{_FOLD}(.*?)</summary>.*?</details>")
    room = MOST_HTML - len(folds.sub(r"\1", whole))

    def kept(fold: re.Match[str]) -> str:
        nonlocal room
        fits = len(fold[0]) < room
        room -= fits * len(fold[0])
        return fold[0] if fits else fold[1]

    return folds.sub(kept, whole)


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
