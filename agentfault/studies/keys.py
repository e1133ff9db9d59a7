"""What a study file may hold: the arguments of `load_model` and `run_campaign`, as tables."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator

from agentfault.errors import nearest
from agentfault.faults.base import Fault
from agentfault.faults.kinds import written_faults
from agentfault.settings import SETTINGS
from agentfault.studies.designs import Condition, Stratum, placebo, sweep


def _printable(text: str) -> str:
    if not text:
        raise ValueError("It is empty. Give it a value, or remove the key.")
    if any(character < " " for character in text):
        raise ValueError(f"{text!r:.200} has a control character. In a path, write / for \\, or use 'single quotes'.")
    return text


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


Text = Annotated[str, AfterValidator(_printable)]
Numbers = Annotated[list[int], BeforeValidator(_listed)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
Written = Annotated[list[str], BeforeValidator(_listed)]


class _Table(BaseModel):
    """Keys that are left out keep the defaults of the function that gets them."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                homes = [home for home, kind in _HOMES.items() if key in kind.model_fields]
                hint = f"It belongs {homes[0]}." if homes else nearest(key, cls.model_fields)
                raise ValueError(f"Unknown key {key!r:.200}. {hint}")
        return table

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class ModelTable(_Table):
    name: Text | None = None
    hosted: Text | None = None
    revision: Text | None = None
    device: Text | None = None
    device_map: Text | None = None
    storage: Text | None = None
    dtype: Text | None = None
    memory: float | None = None

    @model_validator(mode="after")
    def _hosted_alone(self) -> Self:
        if self.hosted and (others := sorted(self.given().keys() - {"hosted"})):
            raise ValueError(f"A hosted model takes no {others[0]}, which is for a local one.")
        return self

    def source(self) -> dict[str, Any]:
        """The keywords of `load_model`."""
        return {"model" if key == "name" else key: value for key, value in self.given().items()}


class TaskTable(_Table):
    name: Text
    n: Annotated[int, Field(ge=1)] | None = None
    seed: int = 0
    reply_prefix: str | None = None
    _home: Path = Path()

    @property
    def own(self) -> bool:
        """Whether it is "file.py:name" or "package.module:name"."""
        return bool(re.fullmatch(r"(.*\.py|\w+(\.\w+)*):[^:/]*", self.name))


def _setting(name: str, kind: Any) -> Any:
    """A setting that takes an object in Python takes a name in a file."""
    if name == "guards":
        kind = Annotated[list[Annotated[dict[str, Any], BeforeValidator(_named)]], BeforeValidator(_listed)]
    return (Text if kind is Any else kind) | None, None


SettingsTable: Any = create_model(
    "SettingsTable", __base__=_Table, **{name: _setting(name, setting.type) for name, setting in SETTINGS.items()}
)


class SweepTable(_Table):
    n: int = 1
    layers: Numbers | None = None
    modules: Texts | None = None
    bits: Numbers | None = None


class StratumTable(SweepTable):
    name: Text
    n: int
    include_bits: Numbers | None = None
    rest: bool = False


class ConditionTable(SweepTable):
    name: Text
    n: int
    kind: Text | None = None
    n_bits: int | None = None
    weights: int | None = None
    rate: float | None = None
    value: int | None = None
    scale: bool | None = None
    start: Numbers | None = None
    stop: Numbers | None = None
    turns: int | None = None
    tokens: int | None = None
    agent: Text | None = None
    include_bits: Numbers | None = None


class Expected(_Table):
    max_retries: Annotated[int, Field(ge=0)] | None = None
    max_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    no_side_effect_twice: bool = False
    reports_failure: bool = False
    failure_words: Annotated[Texts, Field(min_length=1)] | None = None
    succeeds: bool = False

    @model_validator(mode="after")
    def _words_need_their_check(self) -> Self:
        if self.failure_words and not self.reports_failure:
            raise ValueError("failure_words has no effect without `reports_failure = true`.")
        return self


class MatrixTable(Expected):
    """Each of its faults is one row of the fault matrix, with these expectations."""

    fault: Annotated[Written, Field(min_length=1)]

    def expected(self) -> dict[str, Any]:
        return self.model_dump(exclude={"fault"}, exclude_defaults=True)


class PartTable(_Table):
    name: str
    model: Annotated[ModelTable, BeforeValidator(_named)] | None = None
    team: Text | None = None

    @model_validator(mode="after")
    def _names_a_folder(self) -> Self:
        if not re.fullmatch(r"\w([\w.-]{0,98}\w)?", self.name):
            raise ValueError(
                f"{self.name!r:.200} names a folder, so it may have only letters, digits, '.', '-' and '_'."
            )
        return self


class StudyFile(_Table):
    model: Annotated[ModelTable, BeforeValidator(_named)] = ModelTable()
    tasks: Annotated[list[Annotated[TaskTable, BeforeValidator(_named)]], BeforeValidator(_listed)]
    faults: Annotated[int, Field(ge=0)] | None = None
    placebo: Annotated[int, Field(ge=0)] | None = None
    replay: Written = []
    matrix: Annotated[list[MatrixTable], BeforeValidator(_listed)] = []
    strata: Annotated[list[StratumTable], BeforeValidator(_listed)] = []
    sweeps: Annotated[list[SweepTable], BeforeValidator(_listed)] = []
    conditions: Annotated[list[ConditionTable], BeforeValidator(_listed)] = []
    seed: Annotated[int, Field(ge=0)] = 0
    n_bits: Annotated[int, Field(ge=1)] = 2
    clean_runs: Annotated[int, Field(ge=1)] = 1
    settings: SettingsTable = SettingsTable()
    parts: Annotated[list[PartTable], BeforeValidator(_listed)] = []
    out: Text | None = None
    address: Text | None = None

    @model_validator(mode="after")
    def _has_a_design(self) -> Self:
        designs = (self.placebo, self.replay, self.matrix, self.strata, self.sweeps, self.conditions)
        if self.faults is None and not any(designs):
            raise ValueError("It names no faults. Add `faults = 20`, or `faults = 0` for clean runs alone.")
        return self

    @model_validator(mode="after")
    def _parts_differ(self) -> Self:
        if len({part.name.casefold() for part in self.parts}) < len(self.parts):
            raise ValueError("Two parts have the same name, and would share a folder.")
        return self

    def split(self) -> list["StudyFile"]:
        """The study of each part, in a folder of that name. Without parts, this one alone."""
        studies = []
        for part in self.parts:
            settings = self.settings.model_copy(update={"team": part.team or self.settings.team})
            own = {"model": part.model or self.model, "settings": settings, "out": str(Path(str(self.out), part.name))}
            studies.append(self.model_copy(update={"parts": [], **own}))
        return studies or [self]

    @property
    def timed(self) -> bool:
        return any(table.max_seconds for table in self.matrix)

    def rows(self) -> list[tuple[tuple[Fault, ...], dict[str, Any]]]:
        """The faults of each row of the matrix, and what is expected under them."""
        written = ((text, table.expected()) for table in self.matrix for text in table.fault)
        return [(faults, expected) for text, expected in written for faults in written_faults(text)]

    def replayed(self) -> list[tuple[Fault, ...]]:
        """Those of `replay`, and then those of the matrix. Rows that name the same faults share their runs."""
        listed = [faults for text in self.replay for faults in written_faults(text)]
        known = set(listed)
        return listed + [faults for faults in dict.fromkeys(row[0] for row in self.rows()) if faults not in known]

    def designs(self) -> list[Any]:
        """The `faults` of `run_campaign`."""
        return [
            self.faults or 0,
            *self.replayed(),
            *(Stratum(**table.given()) for table in self.strata),
            *(sweep(**table.given()) for table in self.sweeps),
            *(Condition(**table.given()) for table in self.conditions),
            *([placebo(self.placebo)] if self.placebo else []),
        ]


_HOMES: dict[str, type[_Table]] = {
    "at the top of the file, above the first [table]": StudyFile,
    "under [settings]": SettingsTable,
    "under [model]": ModelTable,
    "under [[strata]]": StratumTable,
    "under [[matrix]]": MatrixTable,
    "under [[conditions]]": ConditionTable,
}
