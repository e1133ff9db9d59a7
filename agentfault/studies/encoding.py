"""A `Run` as one stored record, and back. A faulted run keeps only what differs from its twin."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, fields, is_dataclass, replace
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import Any

from agentfault.faults.base import Fault
from agentfault.faults.kinds import kind_named
from agentfault.records import Candidates, Firing, Run, Turn, common_length
from agentfault.studies.jsonl import dumps, pack, unpack
from agentfault.studies.schema import DETAIL, LINE, SETTINGS
from agentfault.tasks.homebench.scoring import floor_of

Record = dict[str, Any]

_PACKED = ("token_ids", "pieces", "top", "prompt")
_ALWAYS = ("task", "scores")
_OWN = ("turns", "faults", "fired", "changes", "seconds")
_EVEN_AT_DEFAULT = ("opening", "effects", "actions", "limit", "error")
"""Format 1 wrote these always. A twin's other fields are left out at their default, so a new one changes no id."""


def encode(run: Run, twin: Run | None) -> Record:
    if twin is None:
        record = _twin_fields(run)
    else:
        inherited = _run_fields(twin)
        record = {k: v for k, v in _run_fields(run).items() if k in _ALWAYS or dumps(v) != dumps(inherited[k])}
    if run.faults:
        record["faults"] = [fault_fields(fault) for fault in run.faults]
    if run.fired != run.faults:
        record["fired"] = [fault_fields(fault) for fault in run.fired]
    if run.faults and run.seconds is not None:
        record["seconds"] = run.seconds
    if run.changes:
        record["changes"] = [_fields(change) | {"index": list(change.index)} for change in run.changes]

    theirs = twin.turns if twin else ()
    own = [i for i, turn in enumerate(run.turns) if i >= len(theirs) or not _same(turn, theirs[i])]
    record["turns"] = [_turn_fields(turn) if i in own else None for i, turn in enumerate(run.turns)]
    if own:
        record["tokens"] = pack([[list(run.turns[i].token_ids), list(run.turns[i].pieces)] for i in own])
        prompts = {} if run.info.withheld else {str(i): _prompt_delta(run.turns, theirs, i) for i in own}
        record["detail"] = pack({"prompts": prompts, "top": _kept_top(run, twin)})
    return record


def fingerprint(twin: Run) -> str:
    """A hash of all that a faulted run can inherit from `twin`."""
    turns = [[_turn_fields(turn), list(turn.token_ids), list(turn.pieces)] for turn in twin.turns]
    return hashlib.sha256(dumps([_twin_fields(twin), turns]).encode()).hexdigest()[:10]


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _fields(value: Any, leave: Sequence[str] = ()) -> Record:
    """A dataclass's fields, without those that hold their default."""
    kept = ((field, getattr(value, field.name)) for field in fields(value) if field.name not in leave)
    return {field.name: item for field, item in kept if item != _default(field)}


def fault_fields(fault: Fault) -> Record:
    """Refuses a class of the user's own, without whose code the study would not open."""
    kind = type(fault)
    if not kind.__module__.startswith("agentfault."):
        raise TypeError(
            f"A study cannot store a {kind.__name__}, since it must open without your code. Run it with "
            "inject() and run_agent(), or build its pattern from built-in faults with Condition(draw=...)."
        )
    arguments = {name: list(v) if isinstance(v, tuple) else v for name, v in fault.arguments().items()}
    return {"kind": kind.__name__, **arguments}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return _fields(value) if is_dataclass(value) else value


def _run_fields(run: Run) -> Record:
    """The fields that a faulted run may inherit."""
    if run.info.withheld:
        run = replace(run, opening=(), firings=tuple(map(_without_prompt, run.firings)))
    return {field.name: _plain(getattr(run, field.name)) for field in fields(run) if field.name not in _OWN}


def _twin_fields(run: Run) -> Record:
    stated = {*_fields(run, leave=_OWN), *_EVEN_AT_DEFAULT}
    return {name: value for name, value in _run_fields(run).items() if name in stated}


def _without_prompt(firing: Firing) -> Firing:
    return replace(firing, before="", after="") if firing.place == "prompt" else firing


def _turn_fields(turn: Turn) -> Record:
    lists = {"calls": [_fields(call) for call in turn.calls], "results": [_fields(result) for result in turn.results]}
    return _fields(turn, leave=_PACKED) | lists


def _same(a: Turn, b: Turn) -> bool:
    # As text, since == takes 1 for True and NaN for a change.
    return (a.token_ids, a.pieces) == (b.token_ids, b.pieces) and dumps(_turn_fields(a)) == dumps(_turn_fields(b))


def _prompt_delta(turns: Sequence[Turn], theirs: Sequence[Turn], i: int) -> list[Any] | None:
    """None for the prompt of the twin's turn. Otherwise how much of the previous prompt is kept, and what follows."""
    prompt = turns[i].prompt_ids
    if i < len(theirs) and prompt == theirs[i].prompt_ids:
        return None
    kept = common_length(prompt, turns[i - 1].prompt_ids) if i else 0
    return [kept, list(prompt[kept:])]


def _kept_top(run: Run, twin: Run | None) -> Record:
    """By turn: positions, texts and probabilities. A faulted run keeps those of its first differing token."""
    tops = {i: turn.top for i, turn in enumerate(run.turns)} if twin is None else {}
    for i, (ours, theirs) in enumerate(zip(run.turns, twin.turns if twin else (), strict=False)):
        if ours.token_ids != theirs.token_ids:
            at = common_length(ours.token_ids, theirs.token_ids)
            tops = {i: {at: ours.top[at]}} if at in ours.top else {}
            break
    return {
        str(i): [list(top), *([[pair[side] for pair in pairs] for pairs in top.values()] for side in (0, 1))]
        for i, top in tops.items()
    }


def typed(record: Record) -> Record:
    """A line's JSON as values of the types that `Run` declares."""
    tokens = iter(unpack(record["tokens"]) if "tokens" in record else ())
    turns = [turn and turn | dict(zip(("token_ids", "pieces"), next(tokens), strict=True)) for turn in record["turns"]]
    line = LINE.validate_python({name: value for name, value in record.items() if name != "tokens"} | {"turns": turns})
    if "settings" in line:
        SETTINGS.validate_python(line["settings"], strict=True)
    if "info" in line and line["info"].suite == "homebench":  # Formats 1 and 2 have the score of an empty answer.
        line["info"] = replace(line["info"], floor=floor_of(line["info"].group))
    return line | {name: _faults(line[name]) for name in ("faults", "fired") if name in line}


class Decoded:
    """The run of one typed line. Its prompts and likeliest tokens are unpacked when first asked for."""

    run: Run

    def __init__(self, line: Record, twin: "Decoded | None") -> None:
        self._twin, self._packed, self._run_id = twin, line.get("detail"), line["run_id"]
        values = {name: value for name, value in line.items() if name in _OF_RUN}
        values.setdefault("fired", values.get("faults", ()))
        shared = twin._shared_turns if twin else []
        values["turns"] = tuple(self._own(i, turn) if turn else shared[i] for i, turn in enumerate(line["turns"]))
        self.run = Run(**(vars(twin.run) | values if twin else values))

    def _own(self, i: int, turn: Turn) -> Turn:
        vars(turn).update(top=_Top(self, i), prompt=partial(self._prompt, i))
        return turn

    @cached_property
    def _shared_turns(self) -> list[Turn]:
        """The turns for a faulted run that repeats them. Its probabilities were its own, so it gets none."""
        return [replace(turn, top={}) for turn in self.run.turns]

    @cached_property
    def detail(self) -> Mapping[str, Any]:
        try:
            return DETAIL.validate_python(unpack(self._packed) if self._packed else {"prompts": {}, "top": {}})
        except (ValueError, TypeError, RecursionError, zlib.error):
            raise ValueError(f"The stored `detail` of {self._run_id!r} is damaged. Restore it from a copy.") from None

    def _prompt(self, turn: int) -> tuple[int, ...]:
        if self.run.info.withheld:
            return resolve_name("agentfault.agents.prompts:rebuild_prompt")(self.run)
        deltas = []
        while (delta := self.detail["prompts"].get(turn)) is not None:
            deltas.append(delta)
            turn -= 1
        prompt = self._twin._prompt(turn) if self._twin and turn >= 0 else ()
        for kept, rest in reversed(deltas):
            prompt = (*prompt[:kept], *rest)
        return prompt


class _Top(Mapping[int, Candidates]):
    def __init__(self, owner: Decoded, turn: int) -> None:
        self._owner, self._turn = owner, turn

    @cached_property
    def _items(self) -> dict[int, Candidates]:
        columns = self._owner.detail["top"].get(self._turn, ())
        return {at: tuple(zip(texts, chances, strict=True)) for at, texts, chances in zip(*columns, strict=True)}

    def __getitem__(self, position: int) -> Candidates:
        return self._items[position]

    def __iter__(self) -> Iterator[int]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


def _faults(records: list[Record]) -> tuple[Fault, ...]:
    return tuple(kind_named(r["kind"])(**{name: v for name, v in r.items() if name != "kind"}) for r in records)


_OF_RUN = {field.name for field in fields(Run)}
