"""Two surfaces that each change in one message: HTML with buttons, and a plotly figure.

A map of 168 `Button`s takes seconds to open, and a `FigureWidget` validates each change on the kernel's thread.
"""

import html
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets

from agentfault.display import capped, printable
from agentfault.views.markup import code

Act = Callable[..., None]
"""Is given the name of an action, and its values."""


@cache
def _static(name: str) -> str:
    return (Path(__file__).with_name("static") / name).read_text(encoding="utf-8")


class _Feed(widgets.Widget):
    """What a surface shows.

    An anywidget whose script takes over two seconds to load, as on a busy machine, still appears but ignores every
    later message from Python. A plain widget has no such limit, so all that changes is sent through this one.
    For the same reason a surface gets its layout and classes when it is made.
    """

    value = traitlets.Any().tag(sync=True)


class _Surface(anywidget.AnyWidget):
    feed = traitlets.Instance(_Feed).tag(sync=True, **widgets.widget_serialization)

    def __init__(self, act: Act, empty: object, **keywords: Any) -> None:
        super().__init__(feed=_Feed(value=empty), **keywords)
        self.on_msg(lambda _, action, __: act(*action))


class Panel(_Surface):
    """HTML in which each `button()` calls `act`."""

    _esm, _css = _static("panel.js"), _static("style.css")
    value = traitlets.Unicode()

    def __init__(self, act: Act, **keywords: Any) -> None:
        super().__init__(act, "", **keywords)
        traitlets.dlink((self, "value"), (self.feed, "value"))


class Plot(_Surface):
    """A `figure` as plain data, or else a message. A click on a column calls `act("token", its meta)`."""

    _esm = _static("plot.js")
    library = traitlets.Unicode().tag(sync=True)
    figure = traitlets.Dict()

    def __init__(self, act: Act) -> None:
        from plotly.offline import get_plotlyjs

        super().__init__(act, {}, library=get_plotlyjs(), _dom_classes=["af-plot"])

    def show(self, figure: dict[str, Any], message: str) -> None:
        self.figure = figure
        self.feed.value = figure | {"message": message}


def button(action: list[Any], inner: str, **attributes: object) -> str:
    """A button of a `Panel`. An attribute such as `aria_label` is written `aria-label`, and `class_` is `class`."""
    named = {"data-act": json.dumps(action)} | {k.strip("_").replace("_", "-"): v for k, v in attributes.items()}
    spelt = "".join(f' {name}="{html.escape(printable(str(value)))}"' for name, value in named.items())
    return f'<button type="button"{spelt}>{inner}</button>'


def error_html(error: BaseException | str) -> str:
    """JupyterLab hides what a handler raises, so every handler shows it like this."""
    ours = isinstance(error, str | ValueError | TypeError)
    return f'<span role="alert"><b>Error:</b> {code(capped(str(error) if ours else repr(error), 400))}</span>'


def labelled(kind: type[widgets.Widget], name: str, width: str = "auto", **keywords: Any) -> Any:
    """A control whose label takes the room that it needs."""
    return kind(description=name, style={"description_width": "initial"}, layout={"width": width}, **keywords)


def offer(menu: Any, options: list[tuple[str, Any]], chosen: object) -> None:
    """Give a menu these options, with `chosen` selected if it is among them, and otherwise the first."""
    values = [value for _, value in options]
    with menu.hold_sync():
        if list(menu.options) != options:
            menu.options = options
        menu.value = chosen if chosen in values else next(iter(values), None)


def unused_path(stem: str, suffix: str = "") -> Path:
    """A name in the working folder that nothing has yet."""
    number = 1
    while (path := Path(f"{stem}-{number}{suffix}")).exists():
        number += 1
    return path
