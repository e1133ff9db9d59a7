"""A `Run` as one stored record, and back. A faulted run keeps only what differs from its twin."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, replace
from functools import cached_property, partial
from typing import Any

from agentfault.bits import WeightChange
from agentfault.campaigns.jsonl import dumps, pack, unpack
from agentfault.faults.base import Fault
from agentfault.faults.kinds import kind_named
from agentfault.records import (
    Call,
    Candidates,
    Effect,
    Firing,
    Handover,
    Intervention,
    Message,
    Run,
    TaskInfo,
    ToolResult,
    Turn,
    common_length,
)

Record = dict[str, Any]

_PACKED = ("token_ids", "pieces", "top", "prompt")
_ALWAYS = ("task", "scores")
_LOGS = {"firings": Firing, "handovers": Handover, "interventions": Intervention}


def encode(run: Run, twin: Run | None) -> Record:
    record = _run_fields(run)
    if twin is not None:
        empty: Record = {name: [] for name in _LOGS}
        record, inherited = empty | record, empty | _run_fields(twin)
        record = {k: v for k, v in record.items() if k in _ALWAYS or dumps(v) != dumps(inherited[k])}
    if run.faults:
        record["faults"] = [_fault_fields(fault) for fault in run.faults]
    if run.fired != run.faults:
        record["fired"] = [_fault_fields(fault) for fault in run.fired]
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
    return hashlib.sha256(dumps([_run_fields(twin), turns]).encode()).hexdigest()[:10]


def _fields(value: Any, leave: Sequence[str] = ()) -> Record:
    """A dataclass's fields, without those that hold their default."""
    kept = ((field, getattr(value, field.name)) for field in fields(value) if field.name not in leave)
    return {field.name: item for field, item in kept if field.default is MISSING or item != field.default}


def _fault_fields(fault: Fault) -> Record:
    arguments = {name: list(v) if isinstance(v, tuple) else v for name, v in fault.arguments().items()}
    return {"kind": type(fault).__name__, **arguments}


def _run_fields(run: Run) -> Record:
    """The fields that a faulted run may inherit. Empty logs are left out, as in format 1, so a twin keeps its id."""
    if run.info.withheld:
        run = replace(run, firings=tuple(map(_without_prompt, run.firings)))
    own = ("turns", "faults", "fired", "changes", "seconds", *_LOGS)
    return {field.name: getattr(run, field.name) for field in fields(run) if field.name not in own} | {
        "info": _fields(run.info),
        "opening": [] if run.info.withheld else [_fields(message) for message in run.opening],
        "effects": [_fields(effect) for effect in run.effects],
        "actions": list(run.actions),
        **{name: [_fields(entry) for entry in log] for name in _LOGS if (log := getattr(run, name))},
    }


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


class Decoded:
    """The run of one record. Its prompts and likeliest tokens are unpacked when first asked for."""

    run: Run

    def __init__(self, record: Record, twin: "Decoded | None") -> None:
        self._twin = twin
        self._packed = record.get("detail")
        values = {name: _READERS[name](v) if name in _READERS else v for name, v in record.items() if name in _OF_RUN}
        values.setdefault("fired", values.get("faults", ()))
        tokens = iter(unpack(record["tokens"]) if "tokens" in record else ())
        values["turns"] = tuple(
            twin._shared_turns[i] if twin and turn is None else self._turn(i, turn, *next(tokens))
            for i, turn in enumerate(record["turns"])
        )
        self.run = Run(**(vars(twin.run) | values if twin else values))

    def _turn(self, i: int, turn: Record, token_ids: list[int], pieces: list[str]) -> Turn:
        calls = tuple(Call(**call) for call in turn["calls"])
        results = tuple(ToolResult(**result) for result in turn["results"])
        plain: Record = turn | {"calls": calls, "results": results}
        return Turn(
            **plain,
            token_ids=tuple(token_ids),
            pieces=tuple(pieces),
            top=_Top(self, i),
            prompt=partial(self._prompt, i),
        )

    @cached_property
    def _shared_turns(self) -> list[Turn]:
        """The turns for a faulted run that repeats them. Its probabilities were its own, so it gets none."""
        return [replace(turn, top={}) for turn in self.run.turns]

    @cached_property
    def detail(self) -> Record:
        return unpack(self._packed) if self._packed else {"prompts": {}, "top": {}}

    def _prompt(self, turn: int) -> tuple[int, ...]:
        if self.run.info.withheld:
            from agentfault.agents.prompts import rebuild_prompt

            return rebuild_prompt(self.run)
        deltas = []
        while (delta := self.detail["prompts"].get(str(turn))) is not None:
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
        columns = self._owner.detail["top"].get(str(self._turn), ())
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


def _entries(kind: type, records: list[Record]) -> tuple[Any, ...]:
    return tuple(kind(**record) for record in records)


_OF_RUN = {field.name for field in fields(Run)}
_READERS: Record = {
    "info": lambda info: TaskInfo(**info),
    "faults": _faults,
    "fired": _faults,
    "changes": lambda changes: tuple(WeightChange(**c | {"index": tuple(c["index"])}) for c in changes),
    "opening": lambda messages: tuple(Message(**message) for message in messages),
    "effects": lambda effects: tuple(Effect(**effect) for effect in effects),
    "actions": tuple,
    **{name: partial(_entries, kind) for name, kind in _LOGS.items()},
}
