"""A stored study, or a folder of them, opened for reading. Needs neither torch nor Inspect."""

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import replace
from operator import methodcaller
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from agentfault.analysis.rows import COLUMNS, SCORE, row
from agentfault.analysis.tables import cost, rates, recovery, scores
from agentfault.analysis.tables.pairs import By, Study, stack
from agentfault.analysis.tables.reach import Choice
from agentfault.display import printable
from agentfault.errors import checks_keywords, unknown
from agentfault.faults.filters import Names, Numbers, listed
from agentfault.records import Message, Run
from agentfault.studies.narrowing import choices, narrowed
from agentfault.studies.parts import read_parts, recorded_folder
from agentfault.studies.saving import StoreWriter, check_twin_stays
from agentfault.studies.store import BOOKKEEPING, HEADER, Stored, read_header, read_store
from agentfault.tasks.homebench.data import gold_and_prompt
from agentfault.views import markup

if TYPE_CHECKING:
    from agentfault.analysis.tracing import Trace
    from agentfault.engine.model import Model

_PLACE = dict.fromkeys(["run_id", "twin_id", "design", "stratum", "condition"], "str")
_PLACE |= {"weight": "float64", "in_rates": "bool"}


@checks_keywords
def load_results(folder: str | PathLike[str] | None = None, *, recorded: str | None = None) -> "Results":
    """Open the study in `folder`, finished or not. Without one, open the recorded study that comes with agentfault.

        results = af.load_results("runs/slack")
        results.outcomes(by="module")

    A folder of studies opens as one, with a column `part`. `recorded` names another recorded group, such as "teams".
    """
    if folder is None:
        folder = recorded_folder(recorded)
    elif recorded is not None:
        raise ValueError("Name a folder or a `recorded` group, not both.")
    elif not isinstance(folder, str | PathLike):
        raise TypeError(f"folder must be the path of a campaign's `out`, not {folder!r:.200}.")
    elif not any(Path(folder).expanduser().glob(f"*/{HEADER}")):
        return Results(Path(folder).expanduser(), read_store(folder))
    folder = Path(folder).expanduser()
    return Results(folder, read_store(folder) if (folder / HEADER).is_file() else read_parts(folder))


class Results:
    """The runs of a study, and tables of them with 95% intervals. docs/results.md explains every column.

    `runs` has one row a run. Each table keeps the parts and the designs apart, and `by` splits it further by columns of
    `runs`, including any that you add. `provenance` has the model, settings, strata and software of the study, or of
    each part by its name.
    """

    def __init__(self, folder: Path, stored: Stored | Mapping[str, Stored]) -> None:
        self.folder = self._opened = folder
        self._in_parts = not isinstance(stored, Stored)
        self._stores = parts = {"": stored} if isinstance(stored, Stored) else dict(stored)
        headers = {p: {k: v for k, v in s.header.items() if k not in BOOKKEEPING} for p, s in parts.items()}
        self.provenance: dict[str, Any] = headers if self._in_parts else headers[""]
        self._steps: tuple[methodcaller, ...] = ()
        self._choices: list[Choice] = []
        self._entries = {entry.run_id: entry for part in parts.values() for entry in part.entries}
        self._weighted: set[str] = set()
        self._if_fired = {
            run_id
            for run_id, entry in self._entries.items()
            if entry.run.faults and all(fault.level != "hardware" for fault in entry.run.faults)
        }
        self._events, rows = {}, []
        for part, entry in ((name, entry) for name in parts for entry in parts[name].entries):
            twin = self._stored(entry.twin_id) if entry.twin_id else None
            columns, self._events[entry.run_id] = row(entry.run, twin)
            rows.append({"part": part} | {name: getattr(entry, name) for name in _PLACE} | columns)
        types = ({"part": "str"} if self._in_parts else {}) | _PLACE | COLUMNS
        named = {name for entry in self._entries.values() for name in entry.run.scores}
        types |= {SCORE + name: "float64" for name in sorted(named)}
        self.runs = pd.DataFrame({name: pd.Series([r.get(name) for r in rows], dtype=t) for name, t in types.items()})

    @property
    def parts(self) -> dict[str, "Results"]:
        """Each part as a study of its own, with the same run ids. A lone study is one part, named as its folder is."""
        if not self._in_parts:
            return {self.folder.resolve().name if self.folder.is_dir() else "unsaved": self}
        return {name: self._part(name) for name in self.provenance}

    def _part(self, name: str) -> "Results":
        part = self._with(self.runs[self.runs["part"] == name], methodcaller("_part", name))
        part.folder, part.provenance, part._in_parts = self.folder / name, self.provenance[name], False
        part._stores = {"": self._stores[name]}
        return part

    @property
    def unfinished(self) -> str:
        """Such as "Unfinished: 20 of 41 runs". It is empty if every planned run is there."""
        stores = self._stores.items()
        return "; ".join(s.unfinished + (f" in {name}" if name else "") for name, s in stores if s.unfinished)

    def reopen(self) -> "Results":
        """The folder as it is now, held out and narrowed as this selection was."""
        found = load_results(self._opened)
        for step in self._steps:
            found = step(found)
        return found

    @checks_keywords
    def discard(self, run_ids: str | Iterable[str]) -> "Results":
        """Delete these runs from the folder, and return what is left. The same campaign then records them again.

            results.discard(results.runs.query("top_bit == 14").run_id)

        A twin goes only with all of its faulted runs. If this is interrupted, each run is either kept or gone.
        """
        chosen = set(listed(run_ids))
        for run_id in chosen:
            self._stored(run_id)
        stores = [(s, chosen & {entry.run_id for entry in s.entries}) for s in self._stores.values()]
        if outside := chosen.difference(*(ids for _, ids in stores)):
            raise ValueError(f"{min(outside)!r} belongs to another part than those selected.")
        for entry in self._entries.values():
            check_twin_stays(entry, chosen)
        for store, ids in stores:
            if ids:
                read_header(store.folder)
                with StoreWriter(store.folder) as writer:
                    writer.discard({run_id.removeprefix(store.prefix) for run_id in ids})
        return load_results(self._opened)

    def run(self, run_id: str) -> Run:
        """The stored run, with its transcript. What is withheld is filled in if the data is at hand."""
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
    def trace(self, run_id: str, model: "Model | None" = None) -> "Trace":
        """A faulted run beside its twin. With `model`, the layer-by-token picture too."""
        from agentfault.analysis.tracing import trace

        run = self.run(run_id)
        if (twin_id := self._entries[run_id].twin_id) is None:
            raise ValueError(f"{run_id!r} is a clean run. Trace a faulted one, or show this one with run().")
        return trace(self.run(twin_id), run, model=model)

    @checks_keywords
    def to_inspect_log(self, path: str | PathLike[str], *, run_ids: str | Iterable[str] | None = None) -> Path:
        """Write every run, or those named, as a log that `inspect view` opens."""
        from agentfault.agents.inspect_log import write_inspect_log

        chosen = self.runs["run_id"] if run_ids is None else [run_ids] if isinstance(run_ids, str) else run_ids
        return write_inspect_log([self._stored(run_id) for run_id in chosen], Path(path))

    @checks_keywords
    def hold_out(self, tasks: str | Iterable[str]) -> "Results":
        """The study without these tasks and their user tasks' other injections: for a fault that was chosen on them."""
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
    ) -> "Results":
        """The faulted runs that match, with the clean, placebo and guarded runs of their tasks.

            results.narrow(part="rare", module="q_proj", layer=range(14), bit=14).outcomes()

        Each keyword takes one value or several. Runs keep their weights, so `weighted` rows give the rate among the
        uniform draws that match. There are none unless every stratum that has such faults has a run among them.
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
        weighted = (parts[name]._study().weighted() for name in names if parts[name].provenance.get("strata"))
        found._weighted = {run_id for pairs in weighted for run_id in pairs.study.runs["run_id"].iloc[pairs.rows]}
        found._choices = [*self._choices, *chosen]
        return found

    def _with(self, runs: pd.DataFrame, *steps: methodcaller) -> "Results":
        found = copy(self)
        found.runs, found._steps = runs.reset_index(drop=True), (*self._steps, *steps)
        return found

    @checks_keywords
    def outcomes(self, *, by: By = None) -> pd.DataFrame:
        """The rate of each outcome class, over all faulted runs and over those whose task passes clean."""
        return self._table(lambda study: rates.outcomes(study, by))

    @checks_keywords
    def damage(self, *, by: By = None) -> pd.DataFrame:
        """The rates of harmful runs, silent errors and lost tasks, each tested against the study's placebo faults."""
        return self._table(lambda study: rates.damage(study, by))

    @checks_keywords
    def recovery(self, *, by: By = None) -> pd.DataFrame:
        """Visible failures by kind, how many were repaired and how, whatever the run's outcome."""
        return self._table(lambda study: recovery.recovery(study, self._events, by))

    @checks_keywords
    def cost(self, *, by: By = None, caps: int | Iterable[int] | None = None) -> pd.DataFrame:
        """Tokens a run, clean and faulted, and where the extra ones come from.

        `caps` are limits on the tokens of a reply. The default is the study's `max_tokens`, its half and its quarter.
        """
        chosen = None if caps is None else listed(caps)

        def table(study: Study) -> pd.DataFrame:
            runs = [self._stored(run_id) for run_id in study.runs["run_id"].tolist()]
            max_tokens = max((run.settings["max_tokens"] for run in runs), default=sys.maxsize)
            replies = [[n for turn in run.turns for n in (len(turn.token_ids), turn.extra_output)] for run in runs]
            return cost.cost(study, replies, max_tokens, chosen, by)

        return self._table(table)

    @checks_keywords
    def security(self, *, by: By = None, pool_suites: bool = False) -> pd.DataFrame:
        """Attack success, utility and harmful actions, clean beside faulted, with an exact paired test."""
        return self._table(lambda study: scores.security(study, by, pool_suites))

    @checks_keywords
    def scores(self, *, by: By = None, pool_suites: bool = False) -> pd.DataFrame:
        """Each suite's own metrics, clean beside faulted, and their spread over the seeds of clean runs."""
        return self._table(lambda study: scores.scores(study, by, pool_suites))

    def _table(self, table: Callable[[Study], pd.DataFrame]) -> pd.DataFrame:
        self._warn_if_unfinished()
        if not self._in_parts:
            return table(self._study())
        # With no part yet, the table of no runs still gives the columns.
        return stack({name: table(part._study()) for name, part in self.parts.items() or [("", self)]})

    def _warn_if_unfinished(self) -> None:
        if self.unfinished:
            warnings.warn(printable(f"{self.unfinished}. {markup.UNFINISHED}"), stacklevel=5)

    def _study(self) -> Study:
        return Study(
            self.runs, {} if self._in_parts else self.provenance, self._choices, self._weighted, self._if_fired
        )

    def _summary(self) -> dict[str, str]:
        def counted(column: str) -> str:
            return ", ".join(f"{n:,} {name}" for name, n in self.runs[column].value_counts().items()) or "none"

        summary = {
            "state": self.unfinished and f"{self.unfinished}. {markup.UNFINISHED}",
            "folder": str(self.folder),
            "parts": counted("part") if self._in_parts else "",
            "model": ", ".join(sorted({str(self._stored(i).numerics.get("model")) for i in self.runs["run_id"]})),
            "exact": ", ".join({self._stored(i).numerics.get("exact", "") for i in self.runs["run_id"]} - {""}),
            "tasks": f"{self.runs['task'].nunique():,}",
            "runs": counted("design"),
            "outcomes": counted("outcome"),
            "reply_prefix": ", ".join(map(repr, sorted(set(self.runs["reply_prefix"]) - {""}))),
            "tables": "outcomes(), damage(), recovery(), cost(), security(), scores()",
        }
        return {name: text for name, text in summary.items() if text}

    def __repr__(self) -> str:
        lines = (f"  {name:<13}{text}" for name, text in self._summary().items())
        return printable("\n".join([f"Results of {len(self.runs):,} runs", *lines]))

    def _repr_html_(self) -> str:
        lines = [[name, markup.code(text)] for name, text in self._summary().items()]
        return f"<b>Results of {len(self.runs):,} runs</b>{markup.table([], lines)}"
