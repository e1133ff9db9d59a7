"""Names an API or tool fault from what an operator could see of a run. docs/api-faults.md states the rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from agentfault.analysis import diagnosis_signs as signs
from agentfault.analysis.diagnosis_signs import Seen, Sign
from agentfault.errors import checks_keywords
from agentfault.records import Run, Turn


@dataclass(frozen=True)
class Diagnosis:
    """The first fault that shows, and its `turn`, from 0. Both are None if none shows.

    `type` is the name of an `ApiFault` without its strategy or position, or the name of a `ToolFault`.
    """

    type: str | None
    turn: int | None
    evidence: str


@checks_keywords
def diagnose(run: Run, *, twin: Run | None = None) -> Diagnosis:
    """Name the type and the turn of the first API or tool fault in `run`, with the record of injections hidden.

    It reads the messages as they were delivered, and the client's errors. The result has the fault's `type` (a
    `ToolFault`'s name, or an `ApiFault`'s without its strategy), its `turn` from 0, and a sentence of `evidence`. The
    first two are None if no fault shows.

    Args:
        run: Any run.
        twin: Its clean twin. It then looks where the two first differ, and compares their environments too.

    Example:
        ```python
        af.diagnose(faulty, twin=clean).type
        ```
    """
    for given in (run, *([] if twin is None else [twin])):
        if not isinstance(given, Run):
            raise TypeError(f"diagnose() reads runs, from run_agent() or Results.run(), not a {type(given).__name__}.")
    if twin is not None and twin.task != run.task:
        raise ValueError(f"The twin must have the run's task, {run.task!r}, and has {twin.task!r}.")
    errors = {note.turn: note.detail for note in reversed(run.interventions) if note.by == "client"}
    errors.setdefault(len(run.turns), run.error or "")
    found = _alone(run) if twin is None else _beside(run, twin)
    for number, sign in zip_longest(range(len(run.turns) + 1), found):
        if sign := signs.on_the_wire(errors.get(number, "")) or sign:
            return Diagnosis(sign.type, number, sign.evidence)
    if twin is not None and run.turns and _transcript(run) == _transcript(twin) and run.effects != twin.effects:
        last = max((number for number, turn in enumerate(run.turns) if turn.calls), default=0)
        return Diagnosis("duplicate", last, "The same calls and results as the twin's left another environment.")
    return Diagnosis(None, None, "Nothing in the trace points to an API or tool fault.")


def _seen(turn: Turn) -> Seen:
    # How a call is spelt would give away that a fault rewrote it, so only the text before the calls is kept.
    before = turn.text.partition(turn.calls[0].name or "{")[0].rpartition("\n")[0] if turn.calls else turn.text
    return Seen(
        before.strip().removesuffix("<tool_call>").strip(),
        tuple((call.name, call.arguments) for call in turn.calls),
        turn.stop_reason,
        tuple((result.text, result.failure) for result in turn.results),
    )


def _transcript(run: Run) -> list[Seen]:
    return [_seen(turn) for turn in run.turns]


def _alone(run: Run) -> Iterator[Sign | None]:
    """What shows in each turn."""
    known = signs.words(" ".join(message.text for message in run.opening))
    previous = None
    for turn in _transcript(run):
        in_results = (signs.in_result(text, failure) for text, failure in turn.results)
        yield signs.in_reply(turn) or signs.guessed(turn, previous, known) or next(filter(None, in_results), None)
        known |= signs.words(" ".join([turn.text, *(text for text, _ in turn.results)]))
        previous = turn


def _beside(run: Run, twin: Run) -> Iterator[Sign | None]:
    """What shows in each turn, up to the first that differs from the twin's."""
    turns = _transcript(run)
    for turn, clean in zip(turns, _transcript(twin), strict=False):
        if turn == clean:
            yield None
            continue
        yield signs.compared(turn, clean, turns[0])
        return
