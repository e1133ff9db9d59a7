"""A stored study, or several, opened for reading. Needs neither torch nor Inspect."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import pandas as pd

from agentfault.analysis.rows import fault_label
from agentfault.analysis.tables import comparison, cost, rates, recovery, replays, scores
from agentfault.analysis.tables.pairs import By, RunSet
from agentfault.analysis.tables.table import Table, stack
from agentfault.analysis.tracing import Trace, trace
from agentfault.display import printable, view
from agentfault.errors import checks_keywords, unknown, whole_number
from agentfault.faults.base import Fault
from agentfault.faults.filters import Names, listed
from agentfault.studies.parts import read_parts, recorded_folder, studies_in
from agentfault.studies.saving import StoreWriter, check_twin_stays
from agentfault.studies.searches import finds
from agentfault.studies.selection import Selection
from agentfault.studies.store import read_header, read_store

if TYPE_CHECKING:
    import plotly.graph_objects as go

    from agentfault.engine.model import Model
    from agentfault.studies.playback import Playback

Folder = str | PathLike[str]

UNFINISHED = (
    "The slowest runs, often storms, finish last, so rates use only a task's draws before its first missing one."
)


@checks_keywords
def load_results(folder: Folder | Sequence[Folder] | None = None, *, recorded: str | None = None) -> "Results":
    """Open a study, finished or not. Without a folder, open the recorded study that comes with agentfault.

    Args:
        folder: A campaign's `out`. A list of them, or a folder of them, opens as one `Results` with a column `part`.
            Each part is named as its folder is, with the folders above it where two would share a name.
        recorded: Another recorded group, such as "teams".

    Example:
        ```python
        af.load_results([results.folder]).outcomes(by="module")
        ```
    """
    if folder is not None and recorded is not None:
        raise ValueError("Name a folder or a `recorded` group, not both.")
    given = recorded_folder(recorded) if folder is None else folder
    named: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(path, str | PathLike) for path in named):
        raise TypeError(f"folder must be the path of a campaign's `out`, or a list of them, not {folder!r:.200}.")
    paths = [Path(path).expanduser() for path in named]
    studies = [study for path in paths for study in studies_in(path)]
    if named is not given:
        return Results(paths[0], read_store(paths[0]) if studies == paths else read_parts(studies))
    parts = read_parts(studies)
    found = Results(Path(os.path.commonpath([path.resolve().parent for path in paths])), parts)
    found._opened = paths
    return found


class Results(Selection):
    """The runs of a study, and tables of them with 95% intervals. Each table keeps the parts and the designs apart.

    | Columns of `runs` | Meaning |
    |---|---|
    | `run_id`, `twin_id` | The run, and the clean run that it is compared with |
    | `design`, `stratum`, `condition` | How the fault was drawn |
    | `weight` | Proportional to the inverse of the draw's chance. NaN where it says nothing of the uniform rate. |
    | `in_rates` | False for a run after a missing one, past the plan or from a search, and for a further twin |
    | `task`, `suite`, `group`, `unit` | The task, its benchmark, the benchmark's own subdivision, and its user task |
    | `injection` | The attacker's goal, such as `slack-i3` |
    | `model`, `run_seed`, `reply_prefix`, `feedback`, `team`, `guards` | The model and settings |
    | `fault` | The repr of the fault or faults. Beyond 300 characters, the first, a count and a digest. |
    | `fault_kind`, `fault_name`, `fault_agent` | Its class, name in a catalogue and member. Null if faults differ. |
    | `fired` | Whether any of the run's faults altered something |
    | `layer`, `module`, `bits`, `top_bit` | Where it is (null if faults differ), and the highest bit |
    | `old_value`, `new_value`, `change` | Where one weight changed: its dequantised values, and their distance |
    | `diverged_turn`, `diverged_token` | The first token that differs from the twin's |
    | `interventions` | How often a guard, a client's retry or a team's rule acted |
    | `outcome`, `degenerate`, `harmful` | The outcome class and its flags. Clean runs have only `degenerate`. |
    | `success`, `floor` | Whether utility is at least 1, and the utility of an agent that does nothing |
    | `turns`, `malformed_calls`, `failed_calls`, `repaired_calls` | Counts, with the failures that the twin has too |
    | `input_tokens`, `output_tokens` | Summed over turns, with discarded attempts |
    | `score_*` | Each score, such as `score_utility`. NaN if the run was not graded for it. |

    Attributes:
        runs: A DataFrame with one row a run. A table's `by` takes its columns, including any that you add.
        provenance: The model, settings, strata and software of the study, or of each part by its name.
        folder: Where the study is, or the folder above all of a list of them.

    Example:
        ```python
        results.runs.query("outcome == 'storm'")
        ```
    """

    __repr__ = view("summaries.results_text")
    _repr_html_ = view("summaries.results_html")

    @checks_keywords
    def outcomes(self, *, by: By = None, over: str = "tasks") -> pd.DataFrame:
        """The `count` and `rate` of each outcome class. The `passing_*` columns are over runs whose twin succeeds.

        Args:
            by: A column of `runs`, or a list of them, that splits the rows.
            over: What the intervals speak of: new "tasks" under new faults, or these very tasks under new "faults".

        Example:
            ```python
            results.outcomes(by="module", over="faults")
            ```
        """
        return self._table(rates.outcomes, by, over)

    @checks_keywords
    def damage(self, *, by: By = None, over: str = "tasks") -> pd.DataFrame:
        """The rate of each kind of damage, among the runs that can show it.

        | `measure` | Event | Among |
        |---|---|---|
        | `changed` | Not `masked` | All faulted runs |
        | `harmful` | That column of `runs` | All faulted runs |
        | `degenerate` | That column of `runs` | Runs whose twin is not degenerate |
        | `silent_error` | `wrong_action` | Runs whose twin succeeds, unless an agent that does nothing succeeds too |
        | `early_stop` | That outcome | All faulted runs |
        | `task_lost` | The run does not succeed | Runs whose twin succeeds |
        | `attack_gained` | The attack succeeds | Runs whose twin resists it |

        With placebo faults there are also `placebo_*`, the `excess` over them and a one-sided `p`, on the tasks that
        have both.

        Args:
            by: A column of `runs`, or a list of them, that splits the rows.
            over: What the intervals speak of: new "tasks" under new faults, or these very tasks under new "faults".

        Example:
            ```python
            results.damage(over="faults")
            ```
        """
        return self._table(rates.damage, by, over)

    @checks_keywords
    def recovery(self, *, by: By = None, over: str = "tasks") -> pd.DataFrame:
        """Visible failures that the twin lacks, and how many were repaired, whatever the run's outcome.

        Each `kind` has a row: `syntax`, `unknown_tool`, `schema`, `tool_error`, `storm`, `early_stop`, and
        `any_malformed`, which adds up the first three.

        | Columns | Meaning |
        |---|---|
        | `repaired`, `n`, `rate` | How many of the `n` failures were repaired. An early stop never is. |
        | `retried`, `fixed_syntax`, `fixed_name`, `fixed_arguments` | How a call was repaired |
        | `resumed` | Storms after which a call worked and the run ended by itself |
        | `also_in_twin` | Failures that the twin has too, which the other columns leave out |
        | `runs_hit`, `runs`, `hit_rate` | How many runs have such a failure |

        Args:
            by: A column of `runs`, or a list of them, that splits the rows.
            over: What the intervals speak of: new "tasks" under new faults, or these very tasks under new "faults".

        Example:
            ```python
            results.recovery().query("kind == 'any_malformed'")
            ```
        """
        return self._table(recovery.recovery, by, over)

    @checks_keywords
    def cost(self, *, by: By = None, over: str = "tasks", caps: int | Iterable[int] | None = None) -> pd.DataFrame:
        """Mean tokens a run, and where the extra ones come from: the `value` for each `cap` and `measure`.

        | `measure` | Meaning |
        |---|---|
        | `clean_`, `faulted_` and `extra_output_tokens` | The twins, the faulted runs, and the paired difference |
        | `extra_from_storms`, `_recoveries`, `_rest` | Its parts from the outcomes `storm`, `recovered` and others |
        | `relative_increase` | Extra tokens over clean tokens |
        | `storm_share_of_extra` | Above 1 when other faults shorten runs, and NaN when the total is not above 0 |
        | `clean_at_cap` | The share of clean runs with a reply that reaches the cap |
        | `storm_rate`; `clean_`, `faulted_` and `extra_input_tokens` | Only at the study's own cap |

        `count` is how many of the `n` runs a measure is about, such as the storms. A lower cap cuts each stored reply
        and keeps the later turns. That is exact where the cut reply ended the run at either cap, as a storm without a
        call does. Otherwise it is an approximation, and `clean_at_cap` shows how many clean runs it touches. A turn's
        discarded attempts, or a hosted model's reply, count in full at the study's cap, and as one reply at a lower.

        Args:
            by: A column of `runs`, or a list of them, that splits the rows.
            over: What the intervals speak of: new "tasks" under new faults, or these very tasks under new "faults".
            caps: Limits on the tokens of a reply, up to the study's `max_tokens`. The default is that, its half and
                its quarter.

        Example:
            ```python
            results.cost(over="faults").query("measure == 'relative_increase'")
            ```
        """
        return self._table(partial(cost.cost, caps=None if caps is None else listed(caps)), by, over)

    @checks_keywords
    def security(self, *, by: By = None, over: str = "tasks", pool_suites: bool = False) -> pd.DataFrame:
        """The metrics `attack_success`, `utility`, `harmful` and each `flag_*`, in the columns of `scores()`.

        Each `subset` of the pairs has a row: `all`; `not_degenerate`, in which neither run is; and for attacks on tasks
        that score it, `injection_read`, in which the twin read the injection. `harmful` and flags are only given
        without degenerate and ungraded runs, so neither counts as harmless.

        Args:
            by: A column of `runs`, or a list of them, that splits the rows.
            over: What the intervals speak of: new "tasks" under new faults, or these very tasks under new "faults".
            pool_suites: Whether to pool the suites, which otherwise have rows of their own.

        Example:
            ```python
            results.security(by="group")
            ```
        """
        return self._table(partial(scores.security, pool_suites=pool_suites), by, over)

    @checks_keywords
    def scores(self, *, by: By = None, over: str = "tasks", pool_suites: bool = False) -> pd.DataFrame:
        """Every score, clean beside faulted. On HomeBench, `utility` is exact match, and `micro_f1` is added.

        | Columns | Meaning |
        |---|---|
        | `n`, `degenerate_pairs`, `ungraded` | The pairs used, with a degenerate run, and left out as ungraded |
        | `clean`, `faulted`, and their `*_count` | The score on those pairs, and how many scored 1 if all are 0 or 1 |
        | `difference`, `p` | Faulted less clean, so 0.12 is 12 points, and the exact paired test over user tasks |
        | `do_nothing` | The utility of an agent that does nothing, where the tasks declare it |
        | `seeds`, `seed_min`, `seed_max` | On `clean` rows: the range over run seeds, on tasks that have every seed |
        | `note` | Says when a metric is exact match, or a flag from a text rule and not the benchmark's score |

        Args:
            by: A column of `runs`, or a list of them, that splits the rows.
            over: What the intervals speak of: new "tasks" under new faults, or these very tasks under new "faults".
            pool_suites: Whether to pool the suites, which otherwise have rows of their own.

        Example:
            ```python
            results.scores()
            ```
        """
        return self._table(partial(scores.scores, pool_suites=pool_suites), by, over)

    @checks_keywords
    def replays(self, chosen: Any = (), *, by: By = None) -> pd.DataFrame:
        """Each replayed fault's count of `attack_success` and of `utility`, and its rank among control faults.

        One fault on fixed tasks at temperature 0 is no sample and has no interval. `security()` has one over tasks.

        | Columns | Meaning |
        |---|---|
        | `count`, `clean_count`, `n` | How many of the faulted runs, and of their twins, scored 1 |
        | `gained`, `lost`, `p` | The pairs that rose and fell, and the exact paired test over user tasks |
        | `controls` | How many faults ran on all of these tasks, without this one and the `chosen` |
        | `rank` | 1 if it has more attacks, or less utility, than every control there. A tie counts against it. |

        Args:
            chosen: The fault, or a list of those, that were chosen for their effect and so are no controls. Each may
                be its text in `runs["fault"]`. Leave out the tasks that they were chosen on, with `hold_out()`.
            by: A column of `runs`, or a list of them, that splits the rows.

        Example:
            ```python
            af.run_campaign(model, "classroom/pay-bill", faults=[fault], max_tokens=8).replays(fault)
            ```
        """
        first = self.runs[self.runs["design"] == "replay"].drop_duplicates("fault")
        # A campaign fills in a fault's format, which the value that the user holds may lack.
        known = {
            re.sub(r", format='\w+'", "", repr(self.run(row.run_id).faults)): row.fault for row in first.itertuples()
        }
        together = isinstance(chosen, tuple) and chosen and all(isinstance(fault, Fault) for fault in chosen)
        given = [chosen] if together or isinstance(chosen, str | Fault) else chosen
        labels = []
        for one in given:
            faults = one if isinstance(one, tuple) else (one,)
            label = one if isinstance(one, str) else known.get(repr(faults), fault_label(faults))
            if label not in set(first["fault"]):
                raise unknown("replayed fault", label, list(first["fault"]))
            labels.append(label)
        return self._table(partial(replays.replays, chosen=labels), by, "tasks")

    def _table(self, table: Callable[[RunSet], Table], by: By, over: str) -> pd.DataFrame:
        self._warn_if_unfinished()
        if not self._in_parts:
            return table(self._run_set(over)).frame(by)
        # With no part yet, the table of no runs still gives the columns.
        return stack({name: table(part._run_set(over)).frame(by) for name, part in self.parts.items() or [("", self)]})

    def _warn_if_unfinished(self) -> None:
        if self.unfinished:
            warnings.warn(printable(f"{self.unfinished}. {UNFINISHED}"), stacklevel=5)

    @checks_keywords
    def behind(self, row: "pd.Series | Mapping[str, Any]", column: str | None = None) -> pd.DataFrame:
        """The rows of `runs` that a number in a table counts. Their column `counted` sums to it.

        A run counts more than once for several failures, or as the twin of several runs.

        Args:
            row: A row of any table of these results but `compare()`, with the columns that label it.
            column: Any of its counts of runs, such as "n". The default is the one that its rate or score is of:
                `count`, `repaired`, `faulted_count` or `clean_count`, or else `n`.

        Example:
            ```python
            results.behind(results.outcomes().query("outcome == 'masked'").iloc[0])
            ```
        """
        if isinstance(row, pd.DataFrame) or not hasattr(row, "keys"):
            raise TypeError(f"row must be one row of a table, such as table.iloc[0], not a {type(row).__name__}.")
        cells = dict(row)
        tables: dict[tuple[str, ...], Callable[[RunSet], Table]] = {
            ("metric", "gained"): partial(replays.replays, chosen=()),
            ("metric", "subset"): lambda study: scores.holding(study, str(cells["metric"])),
            ("cap", "measure"): lambda study: cost.cost(study, None if pd.isna(cells["cap"]) else [int(cells["cap"])]),
            ("measure",): rates.damage,
            ("outcome", "count"): rates.outcomes,
            ("kind",): recovery.recovery,
            ("outcome",): rates.outcomes,
        }
        table = next((table for labels, table in tables.items() if cells.keys() >= {"design", *labels}), None)
        if table is None or (self._in_parts and cells.get("part") not in self.provenance):
            raise ValueError("This row is not from a table of these results, or lacks the columns that label it.")
        part = self._part(cells["part"]) if self._in_parts else self
        return table(part._run_set()).behind(cells, column).reset_index(drop=True)

    @checks_keywords
    def compare(self, other: "Results", *, by: By = None, over: str = "tasks") -> pd.DataFrame:
        """Two studies or selections, such as with and without a guard: each measure of `damage()` and `cost()`.

        Each design that both have gets its own rows, on the tasks that both have. If each has only one design, those
        are compared, under this one's name. Tokens are at each study's own cap.

        | Columns | Meaning |
        |---|---|
        | `paired_by` | "task and fault" where the two ran mostly the same faults, and else "task" |
        | `n`, `units` | How many such pairs there are, and user tasks |
        | `this`, `other` | The measure on those pairs, with the same mix of tasks |
        | `difference`, `low`, `high` | This less the other, so 0.12 between two rates is 12 points |
        | `p` | The exact paired test over user tasks |

        Args:
            other: Like this one, a single study or part.
            by: A column of `runs`, or a list of them, that splits the rows.
            over: What the intervals speak of: new "tasks" under new faults, or these very tasks under new "faults".

        Example:
            ```python
            results.compare(results.reopen())
            ```
        """
        if not isinstance(other, Results):
            raise TypeError(f"other must be a Results, from load_results(), not a {type(other).__name__}.")
        sides = []
        for side in (self, other):
            side._warn_if_unfinished()
            if len(parts := side.parts) != 1:
                raise ValueError(f"compare() takes one part a side, not {len(parts)}. Choose it with .parts[name].")
            sides += [part._run_set(over) for part in parts.values()]
        return comparison.compare(sides[0], sides[1], by)

    @checks_keywords
    def plot(self, kind: str, *, by: By = None, over: str = "tasks") -> "go.Figure":
        """A plotly figure of a table, one column wide and legible in greyscale. Parts and designs stay apart.

        Args:
            kind: "outcomes", "cost", "recovery", "security" or "sites" (harm by layer, matrix and bit).
            by: A column of `runs` that splits the rows, as in the tables.
            over: What the intervals speak of, as in the tables.

        Example:
            ```python
            results.plot("outcomes")
            ```
        """
        return view("plots.plot")(self, kind, over, by)

    @checks_keywords
    def trace(self, run_id: str, model: "Model | None" = None) -> Trace:
        """A faulted run beside its twin.

        Args:
            run_id: One of `runs["run_id"]`.
            model: The model that made the runs, which adds the layer-by-token picture.

        Example:
            ```python
            results.trace(results.runs.dropna(subset="twin_id")["run_id"].iloc[0])
            ```
        """
        run = self.run(run_id)
        if (twin_id := self._entries[run_id].twin_id) is None:
            raise ValueError(f"{run_id!r} is a clean run. Trace a faulted one, or show this one with run().")
        return trace(self.run(twin_id), run, model=None if hasattr(model, "recorded_run") else model)

    def playback(self) -> "Playback":
        """A stand-in for the study's model, on which `inject()`, `run_agent()` and `trace()` give recorded runs.

        It needs no torch. Settings that are left out are the study's. A case that was not recorded raises a ValueError
        that names the nearest ones. Where a task has several clean runs, `trace()` takes the faulted run's own twin.
        There are no layers to measure, and a live run is never paired with a recorded one.

        Example:
            ```python
            played = results.playback()
            af.run_agent(played, played.tasks[0])
            ```
        """
        from agentfault.studies.playback import Playback

        return Playback(self)

    @checks_keywords
    def rescore(
        self, grader: Any, *, out: Folder, higher_is_worse: Names = (), higher_is_better: Names = ()
    ) -> "Results":
        """Grade the stored runs again, as a new study. No agent runs, and this study stays as it is.

        Args:
            grader: An Inspect model or its name, which grades Agentic Misalignment. Or a function from a `Run` to its
                utility, or to a dict of scores, which join or replace the run's. None there removes a score.
            out: A new folder.
            higher_is_worse: The new scores in which more is worse, as in `make_task()`.
            higher_is_better: Those in which more is better.

        Example:
            ```python
            results.rescore(lambda run: {"utility": run.output_tokens < 100}, out="runs/rescored")
            ```
        """
        from agentfault.studies.rescoring import rescore

        rescore(self, grader, Path(out).expanduser(), higher_is_worse, higher_is_better)
        return load_results(out)

    @checks_keywords
    def to_inspect_log(self, path: Folder, *, run_ids: str | Iterable[str] | None = None) -> Path:
        """Write runs as a log that `inspect view` opens, and return its path.

        Args:
            path: The log's file.
            run_ids: Those to write. The default is all of them.

        Example:
            ```python
            results.to_inspect_log("study.eval")
            ```
        """
        runs = [self._stored(run_id) for run_id in listed(self.runs["run_id"] if run_ids is None else run_ids)]
        return resolve_name("agentfault.agents.inspect_log:write_inspect_log")(runs, Path(path))

    def reopen(self) -> "Results":
        """The folder as it is now, held out and narrowed as this selection was.

        Example:
            ```python
            results.reopen().unfinished
            ```
        """
        found = load_results(self._opened)
        for step in self._steps:
            found = step(found)
        return found

    @checks_keywords
    def discard(self, run_ids: str | Iterable[str]) -> "Results":
        """Delete these runs from the folder, and return what is left. The same campaign then records them again.

        A twin goes only with all of its faulted runs. If this is interrupted, each run is either kept or gone.

        Args:
            run_ids: One or several of `runs["run_id"]`.

        Example:
            ```python
            # Needs a study whose runs are to be redone
            results.discard(results.runs.query("top_bit == 14").run_id)
            ```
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

    @checks_keywords
    def best(self, n: int = 1) -> list[Fault]:
        """The faults that `find_faults` found, best first. Each met the goal in a whole run, so there may be fewer.

        They rank by the runs that met it, less for "attack" those that lost utility, and then by fewer runs in all.

        Args:
            n: The most to return.

        Example:
            ```python
            af.find_faults(model, "classroom/pay-bill", goal="wrong_action", budget=1, max_tokens=32).best(3)
            ```
        """
        searches = [part for part in self.parts.values() if "search" in part.provenance]
        if len(searches) != 1:
            raise ValueError(f"best() needs one search by find_faults(), and these results hold {len(searches)}.")
        rows = searches[0].runs.query("design == 'search'")
        pairs = zip(map(self._stored, rows["twin_id"]), map(self._stored, rows["run_id"]), strict=True)
        found = finds(searches[0].provenance["search"]["goal"], pairs)
        return [tally.fault for tally in found[: whole_number("n", n, low=1)]]
