"""A stored study standing in for its model. Needs neither torch nor Inspect."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from agentfault.display import printable
from agentfault.faults.base import Fault
from agentfault.faults.inject import Injection
from agentfault.records import Run
from agentfault.settings import SETTINGS, Settings
from agentfault.studies.store import Entry

if TYPE_CHECKING:
    from agentfault.studies.results import Results

_NEAREST = 3


@dataclass(frozen=True, repr=False, eq=False)
class RecordedRun(Run):
    """The stored run with the id `recorded`. It equals that run as `results.run()` gives it.

    A faulted one knows its `twin`. A clean one knows the `others` that fit the same request.
    """

    recorded: str = ""
    twin: "RecordedRun | None" = field(default=None, repr=False)
    others: tuple[Run, ...] = field(default=(), repr=False)

    def __eq__(self, other: object) -> bool:
        compared = (each.name for each in fields(Run) if each.compare)
        return isinstance(other, Run) and all(getattr(self, name) == getattr(other, name) for name in compared)

    def paired(self, clean: Run, faulty: Run) -> tuple[Run, Run]:
        """The two runs to trace, of which this is one.

        A task may have been recorded clean on several machines, and which of them is the twin is only known now.
        """
        for run in (clean, faulty):
            if not isinstance(run, RecordedRun) and not any(callable(turn.prompt) for turn in run.turns):
                raise ValueError(
                    "One run is recorded and the other is live, so they are not twins. Make both on the playback, or "
                    "both on the model."
                )
        twin = getattr(faulty, "twin", None)
        return twin if twin and twin in getattr(clean, "others", ()) else clean, faulty


class Playback:
    """What `results.playback()` returns. `name` is the model's, and `tasks` lists those that were recorded."""

    def __init__(self, results: "Results") -> None:
        self._read = results.run
        self._entries: dict[str, list[Entry]] = {}
        self._definitions: dict[str, dict[str, str]] = {}
        chosen, stores = set(results.runs["run_id"]), results._stores.values()
        found = [(entry, store.header) for store in stores for entry in store.entries if entry.run_id in chosen]
        models = Counter(entry.run.numerics.get("model") for entry, _ in found)
        twins = Counter(entry.twin_id for entry, _ in found)

        def rank(item: tuple[Entry, Mapping[str, Any]]) -> tuple[int, ...]:
            entry, run, study = item[0], item[0].run, item[1].get("settings", {})
            unusual = sum(run.settings.get(name, value) != value for name, value in study.items())
            return "guards" in run.settings, unusual, -models[run.numerics.get("model")], -twins[entry.run_id]

        for entry, header in sorted(found, key=rank):
            self._entries.setdefault(entry.run.task, []).append(entry)
            self._definitions[entry.run_id] = header.get("tasks", {}).get(entry.run.task, {})
        self.name, self.tasks = ", ".join(map(str, models)), sorted(self._entries)

    def recorded_run(self, task: Any, faults: Sequence[Fault], settings: Mapping[str, Any]) -> Run:
        """What `run_agent()` returns. Where several runs fit, it is the first of those with the study's settings."""
        entries = self._of_task(task)
        asked = Settings(**settings).record()
        stated = {name: asked.get(name, _default(name)) for name in settings}
        faulted = [entry for entry in entries if _same(faults, entry.run.faults)]
        fitting = [entry for entry in faulted if not _unlike(entry.run, stated)]
        if not fitting:
            raise ValueError(printable(self._missing(entries, faulted, faults, stated)))
        first, *others = fitting
        twin = self._played(first.twin_id) if first.twin_id else None
        return replace(self._played(first.run_id), twin=twin, others=tuple(self._read(e.run_id) for e in others))

    def _inject(self, faults: tuple[Fault, ...]) -> Injection:
        """Whether these faults were recorded depends on the task, so only `run_agent()` can refuse them."""
        return Injection(self, faults, next((entry.run.changes for entry in self._under(faults)), ()))

    def _under(self, faults: Sequence[Fault]) -> Iterable[Entry]:
        return (entry for entries in self._entries.values() for entry in entries if _same(faults, entry.run.faults))

    def _played(self, run_id: str) -> RecordedRun:
        return RecordedRun(**vars(self._read(run_id)), recorded=run_id)

    def _of_task(self, task: Any) -> list[Entry]:
        definition: dict[str, str] = {}
        if not isinstance(task, str):
            from agentfault.tasks.registry import resolve_tasks

            case, *more = resolve_tasks(task)
            if more:
                raise ValueError(f"run_agent() runs one task, and this names {1 + len(more)}.")
            task, definition = case.name, case.definition()
        if task not in self._entries:
            nearest = ", ".join(map(repr, _closest(task, self.tasks))) or "none, since the study has no runs"
            raise ValueError(f"The task {task!r:.200} was not recorded. The nearest recorded ones are {nearest}.")
        stored = ((entry, self._definitions[entry.run_id]) for entry in self._entries[task])
        entries = [entry for entry, parts in stored if (parts | definition) == (definition | parts)]
        if not entries:
            raise ValueError(f"This {task!r} was not recorded: the task of that name has been edited since.")
        return entries

    def _missing(
        self, entries: list[Entry], faulted: list[Entry], faults: Sequence[Fault], stated: Mapping[str, Any]
    ) -> str:
        task = entries[0].run.task
        if faulted:
            unlike = sorted((_unlike(entry.run, stated) for entry in faulted), key=len)
            nearest = [f"this one with {_spelt(values)}" for values in unlike]
        else:
            elsewhere = [f"these faults on {entry.run.task!r}" for entry in self._under(faults)] if faults else []
            recorded = [_label(entry.run.faults) for entry in entries if entry.run.faults] or ["no fault"]
            nearest = [*_closest(_label(faults), recorded), *elsewhere[:_NEAREST]]
        listed = "".join(f"\n  {case}" for case in list(dict.fromkeys(nearest))[: 2 * _NEAREST])
        case = f"{task!r} under {_label(faults)}" + (f" with {_spelt(stated)}" if stated else "")
        return f"{case} was not recorded, and only the model can make a new run. The nearest recorded cases:{listed}"

    def __repr__(self) -> str:
        count = len(self._definitions)
        return printable(f"Playback of {self.name or 'no model'}: {count:,} recorded runs on {len(self.tasks):,} tasks")


def _same(written: Sequence[Fault], stored: Sequence[Fault]) -> bool:
    """Whether a run under `stored` is one under `written`, which may leave the number format to the model."""
    return len(written) == len(stored) and all(
        type(ours) is type(theirs) and _arguments(ours, theirs) == theirs.arguments()
        for ours, theirs in zip(_in_order(written), _in_order(stored), strict=True)
    )


def _arguments(written: Fault, stored: Fault) -> dict[str, Any]:
    return {name: value for name, value in stored.arguments().items() if name == "format"} | written.arguments()


def _in_order(faults: Sequence[Fault]) -> Sequence[Fault]:
    """Faults in the model's numbers commute. The others act in the order given."""

    def place(fault: Fault) -> str:
        named = {name: value for name, value in fault.arguments().items() if name != "format"}
        return f"{type(fault).__name__}{named}" if fault.level == "hardware" else ""

    return faults if len(faults) < 2 else sorted(faults, key=place)


def _default(name: str) -> Any:
    return SETTINGS[name].default


def _unlike(run: Run, stated: Mapping[str, Any]) -> dict[str, Any]:
    """The run's own values of the stated settings that it does not have."""
    own = {name: run.settings.get(name, _default(name)) for name in stated}
    return {name: value for name, value in own.items() if value != stated[name]}


def _spelt(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r:.120}" for name, value in settings.items())


def _label(faults: Sequence[Fault]) -> str:
    return ", ".join(f"{fault!r:.300}" for fault in faults[:4]) + ", …" * (len(faults) > 4) or "no fault"


def _closest(text: str, choices: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(text[:300], list(dict.fromkeys(choices)), n=_NEAREST, cutoff=0)
