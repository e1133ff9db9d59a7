"""`explore()`."""

from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
from IPython import get_ipython

from agentfault.settings import takes_settings
from agentfault.widgets import colab

if TYPE_CHECKING:
    from agentfault.engine.model import Model
    from agentfault.studies.results import Results

_opened: dict[str, list[tuple[int, widgets.Widget]]] = {}
"""By the id of a notebook's cell: its explorers, each with the execution that opened it."""


@takes_settings
def explore(
    subject: "Model | Results | None" = None, *, task: Any = None, blocking: bool | None = None, **settings: Any
) -> widgets.Widget:
    """Pick a layer, click a bit, and watch the agent change. It shows in a notebook.

    The explorer's `trace` is the result on the screen, and `save(folder)` stores its history as a study. Settings are
    for live runs, of one agent without guards. Lower caps make a storm end sooner.

    Args:
        subject: A model, for live runs; a campaign's results, finished or not; or nothing, for recorded examples.
        task: What the live task menu offers: a name, a suite, an Inspect task or a list. The default is "classroom".
        blocking: Work inside each click, for a front end that shows no updates from other threads. Stop is then off.
            It is the default on Colab.

    Example:
        ```python
        af.explore()
        ```
    """
    blocking = colab.blocking if blocking is None else blocking
    settings = {name: value for name, value in settings.items() if value is not None}
    if settings.get("team") or settings.get("guards"):
        raise ValueError("The explorer runs one agent without guards. Use run_agent() for a team or guards.")
    if subject is None or hasattr(subject, "layer_distances"):
        explorer = _explorer(subject, task, settings, blocking)
    elif not hasattr(subject, "provenance"):
        hint = "To browse a folder, use explore(load_results(folder))." if isinstance(subject, str) else ""
        raise TypeError(f"explore() takes a model from load_model(), results, or nothing, not {subject!r:.100}. {hint}")
    elif settings or task is not None:
        raise ValueError(
            f"Results are only browsed, so they take no {next(iter(settings), 'task')}. Use their filters."
        )
    else:
        from agentfault.widgets.explorer.campaign import Campaign

        explorer = Campaign(subject, blocking)
    _close_earlier(explorer)
    return explorer


def _explorer(model: Any, task: Any, settings: dict[str, Any], blocking: bool) -> widgets.Widget:
    from agentfault.widgets.explorer.examples import Examples
    from agentfault.widgets.explorer.screen import Explorer
    from agentfault.widgets.explorer.session import Session

    session = Session(Examples(), task, settings, blocking)
    if model is None:
        session.reset()
        session.read_ahead()
    else:
        from agentfault.faults.inject import injected

        if injected(model):
            raise ValueError(
                "explore() cannot start inside inject(), since it chooses its own faults. Leave the block."
            )
        session.use(model)
    return Explorer(session)


def _close_earlier(explorer: widgets.Widget) -> None:
    """Running a cell again closes the explorers that it opened before, and so stops their work."""
    shell = get_ipython()
    if hasattr(shell, "kernel") and (cell := shell.get_parent().get("metadata", {}).get("cellId")):
        for execution, earlier in _opened.get(cell, ()):
            if execution != shell.execution_count:
                earlier.close()
        kept = [opened for opened in _opened.get(cell, ()) if opened[0] == shell.execution_count]
        _opened[cell] = [*kept, (shell.execution_count, explorer)]
