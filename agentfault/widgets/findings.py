"""Menus that narrow a notebook's table by part, layer, module and bit, down to the runs behind it."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import pandas as pd

from agentfault.display import printable
from agentfault.findings.style import Shown
from agentfault.studies.results import Results
from agentfault.views.markup import code
from agentfault.widgets.picker import pick_trace
from agentfault.widgets.surfaces import error_html, labelled


class Controls(widgets.VBox):
    """`table` of the runs that the menus leave, and the trace of any of them. Runs of the outcome `first` come first.

    Controls(results, recovery.repairs, first="malformed")
    """

    def __init__(self, results: Results, table: Callable[[Results], pd.DataFrame], *, first: str) -> None:
        self._results, self._table, self._first = results, table, first
        runs = results.runs
        choices: dict[str, set[Any]] = {
            "part": set(results.parts),
            "layer": {int(layer) for layer in runs["layer"].dropna()},
            "module": set(runs["module"].dropna()),
            "bit": {bit for bits in runs["bits"].dropna() for bit in bits},
        }
        self.menus = {
            name: labelled(
                widgets.Dropdown, name, options=[("(all)", None), *((printable(str(v)), v) for v in sorted(found))]
            )
            for name, found in choices.items()
        }
        self.view = widgets.HTML(layout={"max_height": "320px", "overflow": "auto"})
        self.picker = pick_trace(results, by=["design", "outcome", "task"], runs=runs.head(0))
        super().__init__(
            [widgets.HBox([*self.menus.values()], layout={"flex_flow": "row wrap"}), self.view, self.picker]
        )
        for menu in self.menus.values():
            menu.observe(self._update, "value")
        self._update()

    def _update(self, _: object = None) -> None:
        try:
            narrowed = self._results.narrow(**{name: menu.value for name, menu in self.menus.items()})
            state = narrowed.unfinished and f"<b>{code(narrowed.unfinished)}</b>"
            self.view.value = state + Shown(self._table(narrowed))._repr_html_()
            runs = narrowed.runs.sort_values("outcome", key=lambda outcome: outcome != self._first, kind="stable")
            self.picker.load(narrowed, runs)
        except Exception as error:  # JupyterLab hides what a handler raises.
            self.view.value = error_html(error)
