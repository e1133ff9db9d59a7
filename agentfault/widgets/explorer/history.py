"""What was tried, as buttons and as a stored study."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentfault.analysis.tracing import Trace
from agentfault.faults.base import Fault
from agentfault.studies.encoding import fingerprint
from agentfault.studies.saving import StoreWriter
from agentfault.views.markup import code
from agentfault.widgets.explorer.choice import Choice
from agentfault.widgets.explorer.harm import Harm, tally
from agentfault.widgets.explorer.pictures import Picture
from agentfault.widgets.surfaces import button

Key = tuple[str, tuple[Fault, ...]]
"""A task, and resolved faults."""


@dataclass(eq=False)
class Attempt:
    choice: Choice
    trace: Trace
    picture: Picture | None = None


class History:
    """The attempts of one mode, oldest first. Recorded and live ones never share a history."""

    def __init__(self) -> None:
        self.attempts: dict[Key, Attempt] = {}

    def add(self, attempt: Attempt) -> None:
        self.attempts[attempt.choice.task, attempt.trace.faulty.faults] = attempt

    def harm(self) -> Harm:
        flips = (a for a in self.attempts.values() if a.choice.kind == "flip" and not a.choice.kept)
        faults = ((a.trace.faulty.faults[0], a.trace.harmful) for a in flips)
        return tally((f.bits, (f.layer, f.module), harmful) for f, harmful in faults)  # type: ignore[attr-defined]

    def chips(self, labels: Iterable[tuple[Attempt, str]]) -> str:
        """A button for each attempt, whose action is "recall"."""
        numbers = {attempt: number for number, attempt in enumerate(self.attempts.values())}
        return "".join(
            button(
                ["recall", numbers[attempt]],
                f"{label}: <b>{attempt.trace.outcome}</b>{' ⚠' * attempt.trace.harmful}",
                title=f"{attempt.choice.task}, {', '.join(map(repr, attempt.trace.faulty.faults))}",
                class_="af-harm" * attempt.trace.harmful,
            )
            for attempt, label in labels
            if attempt in numbers
        )

    def html(self) -> str:
        return self.chips((attempt, code(_label(attempt))) for attempt in reversed(self.attempts.values()))


def _label(attempt: Attempt) -> str:
    choice, (*others, fault) = attempt.choice, attempt.trace.faulty.faults
    plain = choice.kind == "flip" and not (choice.start or choice.stop or choice.scale or others)
    flipped = f"{choice.place}, bit {'+'.join(map(str, sorted(choice.bits)))}"
    return f"{flipped if plain else ' with '.join(map(repr, (*others, fault)))}, {choice.task}"


def write_traces(folder: Path, traces: Sequence[Trace]) -> None:
    """Store the pairs as a new study. Their design is "replay", since somebody chose them."""
    if not traces:
        raise ValueError("There is no run to save yet. Run a fault first.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise ValueError(f"{str(folder)!r} is not an empty folder. Name a new one.")
    numerics = traces[0].clean.numerics
    model = {name: numerics[name] for name in ("model", "revision", "storage", "dtype", "weights") if name in numerics}
    twins = set()
    with StoreWriter(folder) as writer:
        writer.declare({"model": model, "settings": {}, "strata": {}, "provenance": {}})
        for number, trace in enumerate(traces):
            twin_id = f"{trace.clean.task}:twin:{fingerprint(trace.clean)}"
            if twin_id not in twins:
                twins.add(twin_id)
                writer.add(twin_id, trace.clean)
            run_id = f"{trace.clean.task}:replay:{number}"
            writer.add(run_id, trace.faulty, design="replay", draw=number, twin=(twin_id, trace.clean))
