"""Follow a fault from its weight to the outcome."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from agentfault.analysis import differences
from agentfault.analysis.differences import CallDifference, Divergence, EnvironmentDifference
from agentfault.analysis.outcomes import classify
from agentfault.bits import WeightChange
from agentfault.display import view
from agentfault.errors import checks_keywords
from agentfault.faults.base import Fault
from agentfault.records import Run

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    import plotly.graph_objects as go

    from agentfault.engine.model import Model


class Pair(NamedTuple):
    """One number of each twin. A score that was not graded is None."""

    clean: float | None
    faulty: float | None


class Overflow(NamedTuple):
    """Where a value of the faulted run first became infinite or NaN.

    `position` counts the tokens of that turn's prompt and reply. `layer` is None if it is only known of the logits.
    """

    turn: int
    position: int
    layer: int | None = None
    place: str = "logits"


@dataclass(frozen=True, repr=False, eq=False)
class Trace:
    """How a faulted run differs from its clean twin, from cause to effect.

    Turns, tokens, calls and layers count from 0.

    Attributes:
        clean: The twin.
        faulty: The faulted run.
        outcome: The outcome class.
        evidence: A sentence on why.
        harmful: Whether the fault did harm.
        first_divergence: None, or the `turn` and `token` of the first token that differs, its text as `clean` and
            `faulty`, and the five likeliest (text, probability) pairs as `clean_top` and `faulty_top`. It is
            `delivered` if a fault rewrote the reply or the model gives no tokens, and then has up to 40 characters.
        first_call: None, or the `index` of the first call that differs, and that call as `clean` and `faulty`. Spacing
            and the order of arguments are no difference.
        environment: Each value that the runs left differently: its `path`, `before`, `clean` and `faulty`.
        layers: A row for each block and a column for each token: the relative distance of that block's output from the
            clean model's, when both read the clean run's tokens. None unless `trace()` had a model.
        tokens: The text of those tokens.
        overflow: None, or the `turn`, `position`, `layer` and `place` at which a value first became infinite or NaN. A
            norm counts when its sum of squares does. The search covers the first turn with such logits, or else the
            pictured one. Without a model, or under guards, it knows only of the logits.
        changes: For each changed weight: `parameter`, `index`, `bits`, `old_value` and `new_value`.
        scores: By name, a (`clean`, `faulty`) pair.
        cost: Such pairs of `turns`, `input_tokens` and `output_tokens`.

    Example:
        ```python
        af.trace(clean, faulty).first_divergence
        ```
    """

    clean: Run
    faulty: Run
    outcome: str
    evidence: str
    harmful: bool
    first_divergence: Divergence | None
    first_call: CallDifference | None
    environment: tuple[EnvironmentDifference, ...]
    layers: "pd.DataFrame | None" = None
    tokens: tuple[str, ...] = ()
    overflow: Overflow | None = None

    @property
    def changes(self) -> tuple[WeightChange, ...]:
        return self.faulty.changes

    @property
    def scores(self) -> dict[str, Pair]:
        clean, faulty = self.clean.scores, self.faulty.scores
        return {name: Pair(clean.get(name), faulty.get(name)) for name in clean | faulty}

    @property
    def cost(self) -> dict[str, Pair]:
        return {
            "turns": Pair(len(self.clean.turns), len(self.faulty.turns)),
            "input_tokens": Pair(self.clean.input_tokens, self.faulty.input_tokens),
            "output_tokens": Pair(self.clean.output_tokens, self.faulty.output_tokens),
        }

    def figure(self) -> "go.Figure":
        """The heatmap of `layers`.

        Example:
            ```python
            af.trace(clean, faulty, model=model).figure()
            ```
        """
        return view("heatmap.trace_heatmap")(self).figure()

    def save_html(self, path: str | PathLike[str]) -> Path:
        """Write the trace, with its heatmap if it has one, as one page that needs no network and no script.

        Args:
            path: The file, which is returned.

        Example:
            ```python
            af.trace(clean, faulty).save_html("trace.html")
            ```
        """
        file = Path(path).expanduser()
        file.write_text(view("page.trace_page")(self), encoding="utf-8")
        return file

    __repr__ = view("traces.trace_text")
    _repr_html_ = view("traces.trace_html")
    _ipython_display_ = view("traces.display_trace")


@checks_keywords
def trace(clean: Run, faulty: Run, *, model: "Model | None" = None) -> Trace:
    """Compare a faulted run with its clean twin: tokens, calls, environment, scores, cost and outcome.

    Faults that are injected at the time play no part.

    Args:
        clean: A run without faults or guards.
        faulty: A run of the same task. It may be clean too, which shows the noise floor.
        model: The model that made the runs. It adds each layer's distance from the clean run at each token, and finds
            where a value first overflowed.

    Raises:
        ValueError: If the runs differ in task, first prompt, run seed, numerics, or any setting but `engine` and
            `guards`. Or if `model` has other numerics, or the pictured turn is by a member with a model of its own.

    Example:
        ```python
        af.trace(clean, faulty).outcome
        ```
    """
    played: Any = next((run for run in (faulty, clean) if hasattr(run, "paired")), None)  # From a playback.
    if hasattr(model, "recorded_run"):
        if played is None:
            raise ValueError("model is a playback, and these runs are not from one. Leave out model=.")
        model = None  # It has no layers to measure.
    if played:
        clean, faulty = played.paired(clean, faulty)
    _check_twins(clean, faulty)
    verdict = classify(clean, faulty)
    found = Trace(
        clean,
        faulty,
        verdict.outcome,
        verdict.evidence,
        verdict.harmful,
        differences.first_divergence(clean, faulty),
        differences.first_call(clean, faulty),
        differences.environment(clean, faulty),
        overflow=next(
            (
                Overflow(number, turn.input_tokens - 1 + turn.nonfinite_at)
                for number, turn in enumerate(faulty.turns)
                if turn.nonfinite_at is not None
            ),
            None,
        ),
    )
    return found if model is None else _measured(found, model)


def pictured_turn(found: Trace) -> int:
    """The turn in which the runs part, or else the last that a fault reaches."""
    last, agents = len(found.clean.turns) - 1, {fault.agent for fault in found.faulty.faults}
    if found.first_divergence:
        return min(found.first_divergence.turn, last)
    return max((n for n, turn in enumerate(found.clean.turns) if {turn.agent, None} & agents), default=last)


def measure(model: "Model", clean: Run, number: int, faults: Sequence[Fault]) -> tuple["np.ndarray", tuple[str, ...]]:
    """The layer distances over one turn of the clean run, and the text of its tokens."""
    turn = clean.turns[number]
    if _has_own_model(clean, number):
        raise ValueError(f"Turn {number} is by {turn.agent!r}, which has a model of its own. Leave out model=.")
    prompt = turn.prompt_ids
    distances = model.layer_distances((*prompt, *turn.token_ids), faults, turns=clean.turns[: number + 1])
    return distances, (*map(model.chat.piece, prompt), *turn.pieces)


def with_layers(found: Trace, distances: "np.ndarray", tokens: Sequence[str]) -> Trace:
    import pandas as pd

    layers = pd.DataFrame(distances).rename_axis(index="layer", columns="token")
    return replace(found, layers=layers, tokens=tuple(tokens))


def _measured(found: Trace, model: "Model") -> Trace:
    if not hasattr(model, "layer_distances"):
        raise TypeError(f"model must be what load_model() returns, not a {type(model).__name__}.")
    if unlike := _unlike(found.clean.numerics, model.numerics(), "in the runs", "in the model"):
        raise ValueError(
            f"The model has other numerics than the runs, so its layers would not be theirs: {unlike}. "
            "Leave out model=, or make both runs again on this model."
        )
    if not found.clean.turns:
        raise ValueError("The clean run has no turn, so there are no tokens to measure at. Leave out model=.")
    number = pictured_turn(found)
    found = with_layers(found, *measure(model, found.clean, number, found.faulty.faults))
    return replace(found, overflow=_first_overflow(found, model, number))


def _first_overflow(found: Trace, model: "Model", pictured: int) -> Overflow | None:
    """It looks at the turn with the first NaN logits, or else the pictured one. A guard's clipping is not repeated."""
    faulty = found.faulty
    number = found.overflow.turn if found.overflow else pictured
    hardware = any(fault.level == "hardware" for fault in faulty.faults)
    if not hardware or number >= len(faulty.turns) or "guards" in faulty.settings or _has_own_model(faulty, number):
        return found.overflow
    site = model.first_overflow(faulty.faults, faulty.turns[: number + 1])
    return Overflow(number, site.position, site.layer, site.place) if site else found.overflow


def _has_own_model(run: Run, number: int) -> bool:
    members = run.settings.get("team", {}).get("members", ())
    return any(member["name"] == run.turns[number].agent and member.get("model") for member in members)


def _check_twins(clean: Run, faulty: Run) -> None:
    for name, run in (("clean", clean), ("faulty", faulty)):
        if not isinstance(run, Run):
            raise TypeError(f"{name} must be a Run, from run_agent() or results.run(), not a {type(run).__name__}.")
    if clean.faults:
        advice = "Make the first run outside inject()." if faulty.faults else "Swap them: trace(clean, faulty)."
        raise ValueError(f"The first run must be clean, but it ran under {clean.faults[0]}. {advice}")
    if clean.settings.get("guards"):
        raise ValueError(
            "The first run has guards, and what they cost would be taken for the baseline. A guarded run's twin has "
            "none: make the first run without guards=."
        )
    ours, theirs = (_identity(run) for run in (clean, faulty))
    if unlike := _unlike(ours, theirs, "in the clean run", "in the faulty one"):
        raise ValueError(
            f"These runs are not twins: {unlike}. Make both runs with the same task, settings, model and machine."
        )
    prompts = [turn.prompt_hash for run in (clean, faulty) for turn in run.turns[:1] if turn.prompt_hash]
    rewritten = any(firing.turn == 0 and firing.place == "prompt" for firing in faulty.firings)
    if clean.opening != faulty.opening if rewritten else len(set(prompts)) > 1:
        raise ValueError(f"These runs are not twins: both tasks are named {clean.task!r}, but their prompts differ.")


def _identity(run: Run) -> dict[str, Any]:
    """What twins share. Both engines write the same tokens, and a guarded run has an unguarded twin."""
    settings = {name: value for name, value in run.settings.items() if name not in ("engine", "guards")}
    return {"task": run.task, **settings, **{f"numerics[{name!r}]": value for name, value in run.numerics.items()}}


def _unlike(a: Mapping[str, Any], b: Mapping[str, Any], in_a: str, in_b: str) -> str:
    names = (name for name in {**a, **b} if a.get(name) != b.get(name))
    return "; ".join(f"{name} is {a.get(name)!r:.100} {in_a} and {b.get(name)!r:.100} {in_b}" for name in names)
