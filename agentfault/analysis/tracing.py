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
from agentfault.errors import checks_keywords
from agentfault.faults.base import Fault
from agentfault.records import Run
from agentfault.views.heatmap import Heatmap
from agentfault.views.page import trace_page
from agentfault.views.traces import trace_html, trace_text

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

    `layers` has a row for each block and a column for each of `tokens`: the relative distance of that block's
    output from the clean model's, when both read the clean run's tokens. It is None unless `trace()` had a model,
    and `overflow` then knows only of the logits.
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
        """The heatmap of `layers`."""
        if self.layers is None:
            raise ValueError("This trace has no layer distances. Make it with trace(clean, faulty, model=model).")
        split = self.first_divergence
        number = pictured_turn(self)
        return heatmap(self.clean, number, self.faulty.faults, split, self.layers.to_numpy(), self.tokens).figure()

    def save_html(self, path: str | PathLike[str]) -> Path:
        """Write the trace, with its heatmap if it has one, as one page that opens without a network."""
        file = Path(path).expanduser()
        file.write_text(trace_page(self), encoding="utf-8")
        return file

    def __repr__(self) -> str:
        return trace_text(self)

    def _repr_html_(self) -> str:
        return trace_html(self)

    def _ipython_display_(self) -> None:
        from IPython import get_ipython
        from IPython.display import display

        display({"text/plain": repr(self), "text/html": self._repr_html_()}, raw=True)
        if self.layers is not None and hasattr(get_ipython(), "kernel"):  # From a terminal it would open a browser.
            display(self.figure())


@checks_keywords
def trace(clean: Run, faulty: Run, *, model: "Model | None" = None) -> Trace:
    """Compare a faulted run with its clean twin: tokens, calls, environment, scores, cost and outcome.

        trace(clean, faulty).outcome
        trace(clean, faulty, model=model).figure()

    With the `model` that made the runs, it also measures each layer's distance from the clean run at each token,
    and finds where a value first overflowed.
    Faults that are injected at the time play no part. Runs that are not twins are refused.
    """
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


def heatmap(
    clean: Run,
    number: int,
    faults: Sequence[Fault],
    split: Divergence | None,
    distances: "np.ndarray",
    tokens: Sequence[str],
) -> Heatmap:
    """The picture of what `measure` gives for turn `number`."""
    reply_at = len(tokens) - len(clean.turns[number].token_ids)
    divergence_at = reply_at + split.token if split and split.turn == number else None
    faulted = {at for fault in faults if (at := getattr(fault, "layer", None)) is not None}
    return Heatmap(distances, tokens, reply_at, divergence_at, faulted)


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
