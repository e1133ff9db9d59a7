"""The types of all that a study stores. A study may come from anyone, so nothing is read without them."""

from typing import Any, Literal, NotRequired, get_args, get_type_hints

from pydantic import ConfigDict, NonNegativeInt, TypeAdapter, with_config
from typing_extensions import TypedDict

from agentfault.records import Run, Turn

Design = Literal["clean", "fresh", "stratum", "replay", "sweep", "placebo", "guarded", "condition", "search"]
DESIGNS: tuple[str, ...] = get_args(Design)


class _Place(TypedDict):
    run_id: str
    twin_id: str | None
    design: Design
    stratum: str | None
    draw: NonNegativeInt
    input_tokens: int
    output_tokens: int
    task: str
    scores: dict[str, float]
    turns: tuple[Turn | None, ...]
    faults: NotRequired[list[dict[str, Any]]]
    fired: NotRequired[list[dict[str, Any]]]
    detail: NotRequired[str]


_INHERITED = {name: NotRequired[kind] for name, kind in get_type_hints(Run).items()}
_Line = TypedDict("_Line", _INHERITED | get_type_hints(_Place, include_extras=True))  # type: ignore[misc]


class _Detail(TypedDict):
    prompts: dict[int, tuple[int, tuple[int, ...]] | None]
    top: dict[int, tuple[list[int], list[list[str]], list[list[float]]]]


class _Named(TypedDict):
    name: str


class _Settings(TypedDict, total=False):
    """The settings that tables compute with. Any others are only ever shown, as text."""

    n_bits: int
    max_tokens: int
    max_turns: int
    temperature: float
    run_seed: int
    reply_prefix: str
    feedback: str
    team: _Named
    guards: list[_Named]


class _Stratum(TypedDict):
    share: float
    layers: NotRequired[list[int]]
    modules: NotRequired[list[str]]
    bits: NotRequired[list[int]]
    include_bits: NotRequired[list[int]]


class _Planned(TypedDict):
    tasks: list[str]
    runs: dict[str, NonNegativeInt]


class _Header(TypedDict, total=False):
    model: dict[str, str]
    settings: _Settings
    strata: dict[str, _Stratum]
    conditions: dict[str, dict[str, Any]]
    provenance: dict[str, Any]
    plan: list[_Planned]
    tasks: dict[str, dict[str, str]]
    files: dict[str, Literal["open", "closed"]]
    lines: NonNegativeInt


LINE: TypeAdapter[Any] = TypeAdapter(with_config(ConfigDict(extra="forbid"))(_Line))
"""From a line's JSON to its place in the study and its fields of `Run`, each of the type declared there."""

DETAIL, SETTINGS, STUDY = TypeAdapter(_Detail), TypeAdapter(_Settings), TypeAdapter(_Header)
