"""Menus that narrow a table by part, layer, matrix and bit, and lead from each of its counts to the runs counted."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
import pandas as pd

from agentfault.display import printable
from agentfault.errors import checks_keywords, unknown
from agentfault.views.markup import code, note, table
from agentfault.views.tables import number
from agentfault.widgets.surfaces import error_html, labelled, offer

if TYPE_CHECKING:
    from agentfault.studies.results import Results

Table = Callable[["Results"], pd.DataFrame]
_LABELS = ("kind", "cap", "measure", "metric", "subset")


class Browser(widgets.VBox):
    """`menus` narrow the `table`, `count` chooses one of its numbers, `run` lists their runs, and `view` shows one."""

    def __init__(self, results: "Results", make: Table, counts: Sequence[str]) -> None:
        self._results, self._make, self._counts, self._busy = results, make, counts, False
        runs = results.runs
        choices = {"part": results.parts, "layer": runs["layer"].dropna(), "module": runs["module"].dropna()}
        choices["bit"] = runs["bits"].explode().dropna()
        self.menus = {
            name: labelled(widgets.Dropdown, name, options=[("(all)", ()), *_options(values)])
            for name, values in choices.items()
        }
        self._shown = widgets.HTML(layout={"max_height": "300px", "overflow": "auto"})
        self.count, self.run = (
            labelled(widgets.Dropdown, "count", "99%"),
            labelled(widgets.Select, "run", "99%", rows=5),
        )
        self.view = widgets.HTML()
        menus = widgets.HBox([*self.menus.values()], layout={"flex_flow": "row wrap"})
        super().__init__([menus, self._shown, self.count, self.run, self.view])
        self._narrow()
        for step, changed in (
            (self._narrow, self.menus.values()),
            (self._list, [self.count]),
            (self._open, [self.run]),
        ):
            for menu in changed:
                menu.observe(lambda _, step=step: self._attempt(step), "value")

    def _attempt(self, step: Callable[[], None]) -> None:
        """Each step goes on to the next by itself, so the menus that it fills must not start them again."""
        if not self._busy:
            self._busy = True
            try:
                step()
            except Exception as error:
                offer(self.run, [], None)
                self.view.value = error_html(error)
            finally:
                self._busy = False

    def _narrow(self) -> None:
        chosen = {name: menu.value for name, menu in self.menus.items() if menu.value != ()}
        self._narrowed = self._results.narrow(**chosen)
        self.table = found = self._make(self._narrowed)
        for column in set(self._counts) - set(found):
            raise unknown("column", column, list(found))
        names = [column for column in found if column in self._results.runs or column in _LABELS]
        rates = found.filter(["n", "rate", "low", "high"] if "rate" in found else [])
        shown = list(dict.fromkeys([*names, *self._counts, *rates]))
        cells = [[_cell(value) for value in row] for row in found[shown].to_numpy(object)]
        self._shown.value = table([code(name) for name in shown], cells) if cells else ""
        options = [
            (printable(f"{column} = {row[column]:,.0f}: {_label(row[names])}"), (at, column))
            for at, (_, row) in enumerate(found.iterrows())
            for column in self._counts
            if pd.notna(row[column]) and row[column]
        ]
        offer(self.count, options, None)
        self._list()

    def _list(self) -> None:
        options = []
        if self.count.value:
            at, column = self.count.value
            for run in self._narrowed.behind(self.table.iloc[at], column).fillna({"outcome": "clean"}).itertuples():
                times = f", counted {run.counted:g} times" * (run.counted != 1)
                options.append((printable(f"{run.run_id}: {run.outcome}{times}"), (run.run_id, pd.notna(run.twin_id))))
        offer(self.run, options, self.run.value)
        self._open()

    def _open(self) -> None:
        if self.run.value is None:
            self.view.value = note("This selection counts no run.")
        else:
            run_id, faulted = self.run.value
            self.view.value = (self._results.trace if faulted else self._results.run)(run_id)._repr_html_()


@checks_keywords
def browse(results: "Results", table: Table, counts: str | Sequence[str] = ("count", "n")) -> Browser:
    """A table with menus for the part, layer, matrix and bit. Each count lists exactly its runs, and opens any of them.

    Args:
        results: A study, or a selection of one.
        table: A function from the narrowed results to some rows of one of their tables, with all its columns.
        counts: The table's columns whose runs can be listed, as for `results.behind()`.

    Example:
        ```python
        af.browse(results, lambda chosen: chosen.damage().query("measure == 'harmful'"))
        ```
    """
    return Browser(results, table, [counts] if isinstance(counts, str) else list(counts))


def _options(values: Any) -> list[tuple[str, Any]]:
    return [(printable(str(value)), value if isinstance(value, str) else int(value)) for value in sorted(set(values))]


def _label(cells: pd.Series) -> str:
    return ", ".join(
        cell if isinstance(cell, str) else f"{name} {cell}" for name, cell in cells.dropna().items() if cell != ""
    )


def _cell(value: Any) -> str:
    if isinstance(value, float) and value % 1:
        return code(number(value, ".3f"))
    return "" if pd.isna(value) is True else code(f"{value:,.0f}" if isinstance(value, float) else str(value))
