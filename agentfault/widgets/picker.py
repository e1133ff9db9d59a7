"""Menus that lead from a study to one trace."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from agentfault.display import printable
from agentfault.errors import checks_keywords, unknown
from agentfault.views.markup import note
from agentfault.widgets.surfaces import error_html, labelled, offer

if TYPE_CHECKING:
    import pandas as pd

    from agentfault.analysis.tracing import Trace
    from agentfault.studies.results import Results

MOST_RUNS = 500


class TracePicker(widgets.VBox):
    """`menus` has a menu for each column, `run` is the list of runs, and `view` shows `trace`.

    A menu's value is `()` for all, or one value in a tuple. A run with a tuple, as in `bits`, is under each item.
    """

    def __init__(self, results: "Results", runs: "pd.DataFrame", by: Sequence[str]) -> None:
        self.menus = {column: labelled(widgets.Dropdown, column) for column in by}
        self.run, self.view = labelled(widgets.Select, "run", "99%", rows=5), widgets.HTML()
        self.trace: Trace | None = None
        self._lock, self._filling = threading.RLock(), False
        super().__init__([widgets.HBox([*self.menus.values()], layout={"flex_flow": "row wrap"}), self.run, self.view])
        for menu in (*self.menus.values(), self.run):
            menu.observe(lambda _: self.choose(), "value")
        self.load(results, runs)

    def load(self, results: "Results", runs: "pd.DataFrame") -> None:
        with self._lock:
            self._results, self._runs = results, runs[runs["twin_id"].notna()].reset_index(drop=True)
            self.choose()

    def choose(self, /, **values: Any) -> None:
        """Set some menus, and fill those that follow."""
        with self._lock:
            if self._filling:
                return
            self._filling, self.trace = True, None
            try:
                self.view.value = self._show(self._narrow(values))
            except Exception as error:
                self.view.value = error_html(error)
            finally:
                self._filling = False

    def _narrow(self, chosen: dict[str, Any]) -> "pd.DataFrame":
        runs = self._runs
        for column, menu in self.menus.items():
            values = runs[column].astype(object).explode().fillna("")
            counts = sorted(values.value_counts().items(), key=lambda item: (isinstance(item[0], str), item[0]))
            options = [(f"{_short(value) or '(none)'} ({count:,})", (value,)) for value, count in counts]
            wanted = (chosen[column],) if column in chosen else menu.value
            offer(menu, [(f"(all) ({len(runs):,})", ()), *options], wanted)
            if menu.value:
                runs = runs.loc[values.index[values == menu.value[0]]]
        return runs

    def _show(self, runs: "pd.DataFrame") -> str:
        rows = runs.head(MOST_RUNS).fillna({"fault": "no fault"}).itertuples()
        options = [(_short(f"{r.run_id}: {r.outcome}, {r.fault}"), r.run_id) for r in rows]
        offer(self.run, options, self.run.value)
        if runs.empty:
            return note("There is no run to show.")
        self.trace = self._results.trace(self.run.value)
        cut = note(f"The list has the first {MOST_RUNS} of {len(runs):,} runs.") if len(runs) > MOST_RUNS else ""
        return cut + self.trace._repr_html_()


@checks_keywords
def pick_trace(
    results: "Results", *, by: str | Sequence[str] = ("outcome", "task"), runs: "pd.DataFrame | None" = None
) -> TracePicker:
    """A menu for each column in `by`, each narrowing the next, then a list of runs, and the chosen run's trace.

    The list has the first 500 runs. The widget's `trace` is the one on the screen.

    Args:
        results: A study, or a selection of one.
        by: Columns of `runs`.
        runs: Some rows of `results.runs`, in the order to list them, perhaps with further columns. The default is all.

    Example:
        ```python
        af.pick_trace(results, by=["outcome", "module"])
        ```
    """
    table = results.runs if runs is None else runs
    columns = [by] if isinstance(by, str) else list(by)
    for column in columns:
        if column not in table:
            raise unknown("column", column, list(table))
    return TracePicker(results, table, columns)


def _short(value: object) -> str:
    return printable(str(value)[:200]).replace("\n", " ")
