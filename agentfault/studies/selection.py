"""The stored runs of one or more studies as rows, and the ways to choose among them that keep rates fair."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import Any, Self

import pandas as pd

from agentfault.analysis.rows import COLUMNS, SCORE, row
from agentfault.analysis.tables.pairs import RunSet
from agentfault.analysis.tables.reach import Choice
from agentfault.errors import checks_keywords, unknown
from agentfault.faults.filters import Names, Numbers, listed
from agentfault.records import Message, Run
from agentfault.studies.narrowing import choices, narrowed
from agentfault.studies.store import BOOKKEEPING, Stored
from agentfault.tasks.homebench.data import gold_and_prompt

_PLACE = dict.fromkeys(["run_id", "twin_id", "design", "stratum", "condition"], "str")
_PLACE |= {"weight": "float64", "in_rates": "bool"}


class Selection:
    """What `Results` holds. `_steps` repeat the selection on the folders in `_opened`."""

    def __init__(self, folder: Path, stored: Stored | Mapping[str, Stored]) -> None:
        self.folder = folder
        self._opened: Path | list[Path] = folder
        self._in_parts = not isinstance(stored, Stored)
        self._stores = parts = {"": stored} if isinstance(stored, Stored) else dict(stored)
        headers = {p: {k: v for k, v in s.header.items() if k not in BOOKKEEPING} for p, s in parts.items()}
        self.provenance: dict[str, Any] = headers if self._in_parts else headers[""]
        self._steps: tuple[methodcaller, ...] = ()
        self._choices: list[Choice] = []
        self._entries = {entry.run_id: entry for part in parts.values() for entry in part.entries}
        self._weighted: set[str] = set()
        self._facts, rows = {}, []
        for part, entry in ((name, entry) for name in parts for entry in parts[name].entries):
            twin = self._stored(entry.twin_id) if entry.twin_id else None
            columns, self._facts[entry.run_id] = row(entry.run, twin)
            rows.append({"part": part} | {name: getattr(entry, name) for name in _PLACE} | columns)
        types = ({"part": "str"} if self._in_parts else {}) | _PLACE | COLUMNS
        named = {name for entry in self._entries.values() for name in entry.run.scores}
        types |= {SCORE + name: "float64" for name in sorted(named)}
        self.runs = pd.DataFrame({name: pd.Series([r.get(name) for r in rows], dtype=t) for name, t in types.items()})

    @property
    def parts(self) -> dict[str, Self]:
        """Each part as a study of its own, with the same run ids. A lone study is one part, named as its folder is."""
        if not self._in_parts:
            return {self.folder.resolve().name if self.folder.is_dir() else "unsaved": self}
        return {name: self._part(name) for name in self.provenance}

    def _part(self, name: str) -> Self:
        part = self._with(self.runs[self.runs["part"] == name], methodcaller("_part", name))
        part.folder, part.provenance, part._in_parts = self._stores[name].folder, self.provenance[name], False
        part._stores = {"": self._stores[name]}
        return part

    @property
    def unfinished(self) -> str:
        """Such as "Unfinished: 20 of 41 runs". It is empty if every planned run is there."""
        stores = self._stores.items()
        return "; ".join(s.unfinished + (f" in {name}" if name else "") for name, s in stores if s.unfinished)

    def run(self, run_id: str) -> Run:
        """The stored run, with its transcript. What is withheld is filled in if the data is at hand.

        Args:
            run_id: One of `runs["run_id"]`.

        Example:
            ```python
            results.run(results.runs["run_id"].iloc[0])
            ```
        """
        run = self._stored(run_id)
        if run.info.withheld and (found := gold_and_prompt(run.task)):
            return replace(run, opening=(Message("user", found.prompt), Message("gold answer", found.gold)))
        return run

    def _stored(self, run_id: str) -> Run:
        if not isinstance(run_id, str):
            raise TypeError(f'run_id must be one text from runs["run_id"], not a {type(run_id).__name__}.')
        if run_id not in self._entries:
            raise unknown("run", run_id, self._entries)
        return self._entries[run_id].run

    @checks_keywords
    def hold_out(self, tasks: str | Iterable[str]) -> Self:
        """The study without these tasks and their user tasks' other injections: for a fault that was chosen on them.

        Args:
            tasks: One task or user task, or several.

        Example:
            ```python
            results.hold_out(results.runs["task"].iloc[0]).runs
            ```
        """
        units = dict(zip(self.runs["unit"], self.runs["unit"], strict=True))
        units |= dict(zip(self.runs["task"], self.runs["unit"], strict=True))
        named = [tasks] if isinstance(tasks, str) else list(tasks)
        for task in named:
            if task not in units:
                raise unknown("task", task, units)
        kept = ~self.runs["unit"].isin([units[task] for task in named])
        return self._with(self.runs[kept], methodcaller("hold_out", named))

    @checks_keywords
    def narrow(
        self,
        *,
        part: Names = None,
        suite: Names = None,
        layer: Numbers = None,
        module: Names = None,
        bit: Numbers = None,
    ) -> Self:
        """The faulted runs that match, with the clean, placebo and guarded runs of their tasks.

        Each keyword takes one value or several. Runs keep their weights, so `weighted` rows give the rate among the
        uniform draws that match. There are none unless every stratum that has such faults has a run among them.
        Nothing narrows by outcome, which would make rates meaningless: to read such runs, query `runs`.

        Args:
            part: An unknown part, suite or module is refused.
            suite: The task's benchmark.
            layer: A layer or bit that no fault hit leaves no runs.
            module: The name in `runs`, or its last part, such as "q_proj".
            bit: Keeps the faults that flip it, whatever else they flip.

        Example:
            ```python
            results.narrow(layer=range(14), bit=14).outcomes()
            ```
        """
        parts = self.parts
        names = list(parts) if part is None else listed(part)
        for name in names:
            if name not in parts:
                raise unknown("part", name, parts)
        chosen = choices(self.runs, suite=suite, layer=layer, module=module, bit=bit)
        kept = narrowed(self.runs, chosen)
        step = methodcaller("narrow", part=None if part is None else names, **dict(chosen))
        found = self._with(kept[kept["part"].isin(names)] if self._in_parts else kept, step)
        if self._in_parts:
            found.provenance = {name: header for name, header in self.provenance.items() if name in names}
            found._stores = {name: self._stores[name] for name in found.provenance}
        weighted = (parts[name]._run_set().weighted() for name in names if parts[name].provenance.get("strata"))
        found._weighted = {run_id for pairs in weighted for run_id in pairs.study.runs["run_id"].iloc[pairs.rows]}
        found._choices = [*self._choices, *chosen]
        return found

    def _with(self, runs: pd.DataFrame, *steps: methodcaller) -> Self:
        found = copy(self)
        found.runs, found._steps = runs.reset_index(drop=True), (*self._steps, *steps)
        return found

    def _run_set(self, over: str = "tasks") -> RunSet:
        provenance = {} if self._in_parts else self.provenance
        return RunSet(self.runs, self._facts, provenance, self._choices, self._weighted, over)
