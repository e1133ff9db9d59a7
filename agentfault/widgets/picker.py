"""Menus that lead from a study to one trace."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from agentfault.errors import checks_keywords, unknown
from agentfault.views.markup import capped, code, note, printable

if TYPE_CHECKING:
    import pandas as pd

    from agentfault.campaigns.results import Results

ALL = "all"
MOST_RUNS = 500


class TracePicker(widgets.VBox):
    """`menus` has a menu for each column, `run` is the menu of runs, and `view` shows the trace."""

    def __init__(self, results: "Results", runs: "pd.DataFrame", by: Sequence[str]) -> None:
        self._results, self._runs, self._filling = results, runs, False
        self._labels = {column: _labels(runs[column]) for column in by}
        self.menus = {column: _menu(column) for column in by}
        self.run, self.view = _menu("run", width="98%"), widgets.HTML()
        super().__init__([widgets.HBox([*self.menus.values()], layout={"flex_flow": "row wrap"}), self.run, self.view])
        for menu in (*self.menus.values(), self.run):
            menu.observe(self._update, "value")
        self._update()

    def _update(self, _: object = None) -> None:
        if self._filling:
            return
        self._filling = True
        try:
            self.view.value = self._narrow()
        except Exception as error:  # JupyterLab hides what a handler raises.
            self.view.value = f"<b>Error:</b> {code(capped(str(error)))}"
        finally:
            self._filling = False

    def _narrow(self) -> str:
        runs = self._runs
        for column, menu in self.menus.items():
            labels = self._labels[column].loc[runs.index]
            counts = labels.value_counts()
            options = [(f"{label} ({counts[label]:,})", (label,)) for label in _ordered(runs[column], labels)]
            _offer(menu, [(f"{ALL} ({len(runs):,})", ()), *options])
            if menu.value:
                runs = runs[labels == menu.value[0]]
        shown = runs.head(MOST_RUNS)
        names = (_short(f"{row.outcome}: {row.task}, {row.fault or 'no fault'}", 200) for row in shown.itertuples())
        _offer(
            self.run, [(f"{n}. {name}", id) for n, (name, id) in enumerate(zip(names, shown["run_id"], strict=True), 1)]
        )
        if runs.empty:
            return note("There is no run to show.")
        cut = note(f"The menu has the first {MOST_RUNS} of {len(runs):,} runs.") if len(runs) > MOST_RUNS else ""
        return cut + self._results.trace(self.run.value)._repr_html_()


@checks_keywords
def pick_trace(
    results: "Results", *, by: str | Sequence[str] = ("outcome", "task"), runs: "pd.DataFrame | None" = None
) -> TracePicker:
    """A menu for each column in `by`, each narrowing the next, then a menu of runs, and that run's trace.

        pick_trace(results, by=["team", "fault_name", "outcome"])

    `runs` narrows the choice to some rows of `results.runs`, in their order, and may have further columns.
    """
    table = results.runs if runs is None else runs
    columns = [by] if isinstance(by, str) else list(by)
    for column in columns:
        if column not in table:
            raise unknown("column", column, list(table))
    return TracePicker(results, table[table["twin_id"].notna()].reset_index(drop=True), columns)


def _short(text: str, limit: int) -> str:
    return printable(text[:limit]).replace("\n", " ")


def _labels(values: "pd.Series") -> "pd.Series":
    return values.astype(object).where(values.notna(), "").map(lambda value: _short(str(value), 200) or "(none)")


def _ordered(values: "pd.Series", labels: "pd.Series") -> list[str]:
    return list(labels.loc[values.sort_values().index].unique())


def _menu(name: str, width: str = "auto") -> widgets.Dropdown:
    return widgets.Dropdown(description=name, style={"description_width": "initial"}, layout={"width": width})


def _offer(menu: widgets.Dropdown, options: list[tuple[str, Any]]) -> None:
    """Change a menu's options, and keep its choice if that is still among them."""
    chosen, values = menu.value, [value for _, value in options]
    menu.options = options
    menu.value = chosen if chosen in values else next(iter(values), None)
