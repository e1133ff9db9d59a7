"""`explore()`."""

from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
from IPython import get_ipython

from agentfault.errors import checks_keywords
from agentfault.widgets import colab

if TYPE_CHECKING:
    from agentfault.engine.model import Model
    from agentfault.studies.results import Results

_opened: dict[str, list[tuple[int, widgets.Widget]]] = {}
"""By the id of a notebook's cell: its explorers, each with the execution that opened it."""


@checks_keywords
def explore(
    subject: "Model | Results | None" = None,
    *,
    task: Any = None,
    blocking: bool | None = None,
    max_tokens: int | None = None,
    max_turns: int | None = None,
    temperature: float | None = None,
    run_seed: int | None = None,
    reply_prefix: str | None = None,
) -> widgets.Widget:
    """Pick a layer, click a bit, and watch the agent change. It shows in a notebook.

        explore()         # recorded examples, with no model and no network
        explore(model)    # live
        explore(results)  # a campaign, finished or still running

    `task` is what the live task menu offers: a name, a suite, an Inspect task or a list. With `blocking`, work is
    done inside each click, for front ends that show no updates from other threads. The other keywords are those of
    `run_agent`, for live runs.
    """
    blocking = colab.blocking if blocking is None else blocking
    given = {"max_tokens": max_tokens, "max_turns": max_turns, "temperature": temperature}
    given |= {"run_seed": run_seed, "reply_prefix": reply_prefix}  # type: ignore[dict-item]
    settings = {name: value for name, value in given.items() if value is not None}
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
