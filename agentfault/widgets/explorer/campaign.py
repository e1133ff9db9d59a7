"""A campaign, finished or still running: filters, a map, and the chosen run's trace."""

import threading
import time
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from agentfault.studies.results import Results
from agentfault.views.markup import code
from agentfault.widgets.explorer import harm
from agentfault.widgets.picker import TracePicker
from agentfault.widgets.surfaces import Panel, error_html, unused_path

if TYPE_CHECKING:
    import pandas as pd

POLL = 2.0
"""The least seconds between two looks at the folder."""

_FILTERS = ("outcome", "bits", "layer", "module", "task")


class Campaign(TracePicker):
    """What `explore(results)` returns. It only reads the campaign's folder, and opens it again when that has grown."""

    children: Any

    def __init__(self, results: Results, blocking: bool) -> None:
        self._closed, self._folder = threading.Event(), results.folder
        self._size = self._stored_bytes()
        self._map, self._status = Panel(self._cell), widgets.HTML()
        self._buttons = [widgets.Button(description=name) for name in ("Refresh", "Save trace")]
        for button, action in zip(self._buttons, (self.refresh, self._save), strict=True):
            button.on_click(lambda _, action=action: self._attempt(action))
        super().__init__(results, results.runs, [*(["part"] if "part" in results.runs else []), *_FILTERS])
        menus, runs, view = self.children
        self.children = [menus, self._map, runs, widgets.HBox([*self._buttons, self._status]), view]
        self.add_class("af")
        if self._size and not blocking:
            threading.Thread(target=self._watch, name="agentfault-campaign", daemon=True).start()

    def load(self, results: Results, runs: "pd.DataFrame") -> None:
        self._parts = results.parts
        self._harm: dict[str, harm.Harm] = {}
        super().load(results, runs)

    def refresh(self) -> None:
        """Open the folder again, and keep the selection, the filters and the chosen run."""
        self._size = self._stored_bytes()
        if self._folder.is_dir():  # A campaign without `out` leaves none.
            results = self._results.reopen()
            self.load(results, results.runs)

    def close(self) -> None:
        self._closed.set()
        super().close()

    def __repr__(self) -> str:
        return "The explorer of a campaign. It shows in a notebook."

    def _stored_bytes(self) -> int:
        return sum(file.stat().st_size for where in ("*.json*", "*/*.json*") for file in self._folder.glob(where))

    def _watch(self) -> None:
        pause = POLL
        while not self._closed.wait(pause):
            started = time.monotonic()
            self._attempt(self._refresh_if_grown)
            pause = max(POLL, 10 * (time.monotonic() - started))  # A large study must leave time for its campaign.

    def _refresh_if_grown(self) -> None:
        if self._stored_bytes() != self._size:
            self.refresh()

    def _attempt(self, action: Any) -> None:
        try:
            action()
        except Exception as error:
            self._status.value = error_html(error)

    def _cell(self, _: str, layer: int, module: str) -> None:
        self.choose(layer=layer, module=module)

    def _save(self) -> None:
        if self.trace:
            self._status.value = f"Saved {code(str(self.trace.save_html(unused_path('trace', '.html'))))}."

    def _show(self, runs: "pd.DataFrame") -> str:
        state = self._results.unfinished and f" <b>{code(self._results.unfinished)}</b>"
        self._status.value = f"{len(runs):,} of {len(self._runs):,} faulted runs match.{state}"
        self._map.value = self._map_html()
        return super()._show(runs)

    def _map_html(self) -> str:
        chosen = {column: menu.value[0] for column, menu in self.menus.items() if menu.value}
        name = chosen.get("part", next(iter(self._parts)) if len(self._parts) == 1 else None)
        if name is None:
            return "Choose a part to see its map."
        if name not in self._harm:
            self._harm[name] = harm.study_harm([self._parts[name]])
        bit, counts = chosen.get("bits"), self._harm[name]
        seen = {cell for cells in counts.values() for cell in cells}
        if not counts.get(bit):
            return "Choose a bit to see its map." if bit is None and seen else ""
        layers, modules = (sorted(set(axis)) for axis in zip(*seen, strict=True))
        about = "uniform draws" if bit is None else f"drawn faults that flip bit {bit}"
        cells = [(layer, module) for layer in layers for module in modules]
        head = f'<div class="af-head"><span>% harmful, of {about}, on all tasks {harm.key_html()}</span></div>'
        cell = (chosen.get("layer", -1), chosen.get("module", ""))
        return head + harm.map_html(cells, harm.rate_looks(counts[bit]), cell)
