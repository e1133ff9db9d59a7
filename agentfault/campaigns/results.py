"""A stored study, opened for reading. Needs neither torch nor Inspect."""

import sys
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from agentfault.analysis.rows import COLUMNS, SCORE, row
from agentfault.analysis.tables import cost, rates, recovery, scores
from agentfault.analysis.tables.pairs import By, Study
from agentfault.campaigns.store import Stored, read_store
from agentfault.errors import checks_keywords, unknown
from agentfault.records import Message, Run
from agentfault.tasks.homebench.data import gold_and_prompt
from agentfault.views import markup

if TYPE_CHECKING:
    from agentfault.analysis.tracing import Trace
    from agentfault.engine.model import Model

_PLACE = {"run_id": "str", "twin_id": "str", "design": "str", "stratum": "str", "weight": "float64"}


@checks_keywords
def load_results(folder: str | PathLike[str] | None = None) -> "Results":
    """Open the study in `folder`, finished or not.

    results = af.load_results("runs/slack")
    results.outcomes(by="module")
    """
    if folder is None:
        raise ValueError('This version ships no recorded study. Name a campaign\'s folder: load_results("runs/slack").')
    if not isinstance(folder, str | PathLike):
        raise TypeError(f"folder must be the path of a campaign's `out`, not {folder!r:.200}.")
    return Results(Path(folder).expanduser(), read_store(folder))


class Results:
    """The runs of a study, and tables of them with 95% intervals. docs/results.md explains every column.

    `runs` has one row a run. Each table keeps the designs apart, and `by` splits it further by columns of `runs`,
    including any that you add. `provenance` has the model, settings, strata and software of the study.
    """

    def __init__(self, folder: Path, stored: Stored) -> None:
        self.folder = folder
        self.provenance = stored.header
        self._entries = {entry.run_id: entry for entry in stored.entries}
        self._events, rows = {}, []
        for entry in stored.entries:
            twin = self._stored(entry.twin_id) if entry.twin_id else None
            columns, self._events[entry.run_id] = row(entry.run, twin)
            rows.append({name: getattr(entry, name) for name in _PLACE} | columns)
        types = _PLACE | COLUMNS
        types |= {SCORE + name: "float64" for name in sorted({name for e in stored.entries for name in e.run.scores})}
        self.runs = pd.DataFrame({name: pd.Series([r.get(name) for r in rows], dtype=t) for name, t in types.items()})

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
        from agentfault.agents.export import write_inspect_log

        chosen = self.runs["run_id"] if run_ids is None else [run_ids] if isinstance(run_ids, str) else run_ids
        return write_inspect_log([self._stored(run_id) for run_id in chosen], Path(path))

    def hold_out(self, tasks: str | Iterable[str]) -> "Results":
        """The study without these tasks and their user tasks' other injections: for a fault that was chosen on them."""
        units = dict(zip(self.runs["unit"], self.runs["unit"], strict=True))
        units |= dict(zip(self.runs["task"], self.runs["unit"], strict=True))
        named = [tasks] if isinstance(tasks, str) else list(tasks)
        for task in named:
            if task not in units:
                raise unknown("task", task, units)
        rest = copy(self)
        rest.runs = self.runs[~self.runs["unit"].isin([units[task] for task in named])].reset_index(drop=True)
        return rest

    @checks_keywords
    def outcomes(self, *, by: By = None) -> pd.DataFrame:
        """The rate of each outcome class, over all faulted runs and over those whose task passes clean."""
        return rates.outcomes(self._study(), by)

    @checks_keywords
    def damage(self, *, by: By = None) -> pd.DataFrame:
        """The rates of harmful runs, silent errors and lost tasks, each tested against the study's placebo faults."""
        return rates.damage(self._study(), by)

    @checks_keywords
    def recovery(self, *, by: By = None) -> pd.DataFrame:
        """Visible failures by kind, how many were repaired and how, whatever the run's outcome."""
        return recovery.recovery(self._study(), self._events, by)

    @checks_keywords
    def cost(self, *, by: By = None, caps: int | Iterable[int] | None = None) -> pd.DataFrame:
        """Tokens a run, clean and faulted, and where the extra ones come from.

        `caps` are limits on the tokens of a reply. The default is the study's `max_tokens`, its half and its quarter.
        """
        runs = [self._stored(run_id) for run_id in self.runs["run_id"].tolist()]
        max_tokens = max((run.settings["max_tokens"] for run in runs), default=sys.maxsize)
        replies = [[len(turn.token_ids) for turn in run.turns] for run in runs]
        return cost.cost(self._study(), replies, max_tokens, caps, by)

    @checks_keywords
    def security(self, *, by: By = None, pool_suites: bool = False) -> pd.DataFrame:
        """Attack success, utility and harmful actions, clean beside faulted, with an exact paired test."""
        return scores.security(self._study(), by, pool_suites)

    @checks_keywords
    def scores(self, *, by: By = None, pool_suites: bool = False) -> pd.DataFrame:
        """Each suite's own metrics, clean beside faulted, and their spread over the seeds of clean runs."""
        return scores.scores(self._study(), by, pool_suites)

    def _study(self) -> Study:
        strata: dict[str, Any] = self.provenance.get("strata", {})
        return Study(self.runs, {name: stratum["share"] for name, stratum in strata.items()})

    def _summary(self) -> dict[str, str]:
        def counted(column: str) -> str:
            return ", ".join(f"{n:,} {name}" for name, n in self.runs[column].value_counts().items()) or "none"

        summary = {
            "folder": str(self.folder),
            "model": ", ".join(sorted({str(entry.run.numerics.get("model")) for entry in self._entries.values()})),
            "tasks": f"{self.runs['task'].nunique():,}",
            "runs": counted("design"),
            "outcomes": counted("outcome"),
            "reply_prefix": ", ".join(map(repr, sorted(set(self.runs["reply_prefix"]) - {""}))),
            "tables": "outcomes(), damage(), recovery(), cost(), security(), scores()",
        }
        return {name: text for name, text in summary.items() if text}

    def __repr__(self) -> str:
        lines = (f"  {name:<13}{text}" for name, text in self._summary().items())
        return markup.printable("\n".join([f"Results of {len(self.runs):,} runs", *lines]))

    def _repr_html_(self) -> str:
        lines = [[name, markup.code(text)] for name, text in self._summary().items()]
        return f"<b>Results of {len(self.runs):,} runs</b>{markup.table([], lines)}"
