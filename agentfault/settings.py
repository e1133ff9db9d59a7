"""The settings of a run, which its twin shares. Each is declared here, once, for every way of starting runs."""

# ruff: noqa: RUF009

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from importlib import import_module
from operator import methodcaller
from typing import Any, TypeVar

from agentfault.errors import checks_keywords, finite_number, unknown, whole_number

F = TypeVar("F", bound=Callable[..., Any])

MAX_TOKENS = 512
MAX_TURNS = 10
ENGINES = ("fast", "plain")
FEEDBACKS = ("tool", "reminder")
PER_REQUEST = ("max_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "thinking")
"""The settings that are also options of a single request."""


def _plug_in(module: str, function: str) -> Callable[..., Any]:
    return lambda *arguments: getattr(import_module(f"agentfault.{module}"), function)(*arguments)


# All that plugs into a run from the floors above. Each is imported when a run first asks for it.
resolve_guards = _plug_in("guards", "resolve_guards")
resolve_team = _plug_in("teams", "resolve_team")
team_solver = _plug_in("teams.solver", "team_solver")
_fingerprints = _plug_in("tasks.fingerprints", "fingerprints")


def hosted_name(model: Any) -> str | None:
    """The name of an Inspect model, given as an object or by that name. None for anything else."""
    if isinstance(model, str):
        return model
    return str(model) if any(kind.__module__.startswith("inspect_ai.model") for kind in type(model).__mro__) else None


def _setting(
    default: Any,
    check: Callable[[str, Any], Any],
    doc: str,
    record: Callable[[Any], Any] = lambda value: value,
    *,
    always: bool = False,
) -> Any:
    """`check(name, value)` gives the value to use, and `record` that as JSON data.

    A record leaves out a setting at its default, so a new one changes no stored study. The first ones are `always` in.
    """
    return field(default=default, metadata={"check": check, "doc": doc, "record": record, "always": always})


def _of_type(kind: Any, wanted: str, name: str, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, not {value!r:.200}.")
    return value


def _temperature(name: str, value: Any) -> float:
    if 0 < (number := finite_number(name, value)) < 1e-20:
        raise ValueError(f"{name} is {number}, so small that ordinary logits would overflow. Use 0, which is greedy.")
    return number


def _engine(name: str, value: Any) -> str:
    if value not in ENGINES:
        raise unknown(name, value, ENGINES)
    return value


def _feedback(name: str, value: Any) -> Any:
    if not callable(value) and _of_type(str, "'tool', 'reminder' or a function", name, value) not in FEEDBACKS:
        raise unknown(name, value, FEEDBACKS)
    return value


def _feedback_record(value: Any) -> str:
    """A function is known by its name and a digest of its code."""
    name = getattr(value, "__name__", type(value).__name__)
    return value if isinstance(value, str) else f"{name} {_fingerprints({name: value})[name]}"


def _grader(name: str, value: Any) -> Any:
    if hosted_name(value) is None:
        raise TypeError(f"{name} must be an Inspect model or its name, not a {type(value).__name__}.")
    if isinstance(value, str) and "/" not in value:
        raise ValueError(f"{name} {value!r:.200} has no provider. Write it as 'provider/model'.")
    return value


_count = partial(whole_number, low=1)


@dataclass(frozen=True, init=False)
class Settings:
    """How an agent is run. `timed` runs go one at a time, and are clocked. `given` names the keywords passed."""

    max_tokens: int = _setting(MAX_TOKENS, _count, "The most tokens in one reply.", always=True)
    max_turns: int = _setting(
        MAX_TURNS, _count, "The most replies in the run, or of each member of a team.", always=True
    )
    temperature: float = _setting(0.0, _temperature, "0 is greedy.", always=True)
    top_k: int = _setting(0, whole_number, "Sample among this many likeliest tokens. 0 is all.")
    top_p: float = _setting(
        1.0, partial(finite_number, high=1), "Sample among the likeliest tokens that reach this probability."
    )
    repetition_penalty: float = _setting(
        1.0,
        partial(finite_number, low=0.01, high=100),
        "Above 1, tokens of the prompt and the reply get less likely, also in greedy decoding.",
    )
    run_seed: int = _setting(
        0, whole_number, "Fixes the sampling noise, which a clean and a faulted run then share.", always=True
    )
    engine: str = _setting("fast", _engine, '"fast", or "plain", the reference with the same tokens.', always=True)
    reply_prefix: str = _setting(
        "",
        partial(_of_type, str, "text, such as '{'"),
        "Text that every reply starts with. Its tokens count as prompt.",
        always=True,
    )
    thinking: bool | None = _setting(
        None,
        partial(_of_type, bool, "True, False or None"),
        "Sets the chat template's switch for thinking. Refused where it has none.",
    )
    feedback: Any = _setting(
        "tool",
        _feedback,
        'What follows a failed call: "tool", "reminder", or a function from the call and its result to a message.',
        _feedback_record,
    )
    grader: Any = _setting(
        None, _grader, 'An Inspect model or its name, for the role "grader". It gets no faults.', str, always=True
    )
    retries: int = _setting(2, whole_number, "How often the agent's client asks again after a fault on the wire.")
    team: Any = _setting(
        None,
        lambda _, value: resolve_team(value),
        '"pipeline", "manager", "loop" or your own `Team`, in place of one agent.',
        methodcaller("record"),
    )
    guards: Any = _setting(
        (),
        lambda _, value: () if value is None else resolve_guards(value),
        'Names of guards, such as "storm_cutoff", or your own.',
        methodcaller("record"),
    )
    timed: bool = False
    given: frozenset[str] = field(default=frozenset(), compare=False)

    def __init__(self, *, timed: bool = False, given: frozenset[str] | None = None, **values: Any) -> None:
        for name in values.keys() - SETTINGS.keys():
            raise unknown("setting", name, SETTINGS)
        vars(self).update(timed=timed, given=frozenset(values) if given is None else given)
        for name, setting in SETTINGS.items():
            value = values.get(name, setting.default)
            vars(self)[name] = value if value is setting.default else setting.metadata["check"](name, value)

    def states(self, name: str) -> bool:
        """Whether `name` is a setting that the user chose. One that is left out gives way to a task's own."""
        return name in self.given or (name in SETTINGS and getattr(self, name) != SETTINGS[name].default)

    def under(self, options: Mapping[str, Any]) -> "Settings":
        """The settings for one request with these options. This checks their values."""
        own = {name: options[name] for name in PER_REQUEST if name in options}
        return replace(self, **own) if own else self

    def record(self) -> dict[str, Any]:
        """The settings as JSON data. Of a grader only the name is kept, and so never a key."""
        return {
            name: None if value is None else setting.metadata["record"](value)
            for name, setting in SETTINGS.items()
            if (value := getattr(self, name)) != setting.default or setting.metadata["always"]
        }


SETTINGS = {setting.name: setting for setting in fields(Settings) if setting.metadata}


def takes_settings(function: F) -> F:
    """Make the settings keywords of a function that ends in `**settings`, and list them in its help."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    added = [keyword(name, default=setting.default, annotation=setting.type) for name, setting in SETTINGS.items()]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *added])
    lines = (f"    {name}: {setting.metadata['doc']}" for name, setting in SETTINGS.items())
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Settings:", *lines])
    return checks_keywords(function)  # type: ignore[return-value]
