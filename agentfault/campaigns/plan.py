"""Which runs a study consists of. A task's draws are made when they are asked for, so a plan takes no memory."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from agentfault.bits import get_format
from agentfault.campaigns.conditions import drawer, own_drawer
from agentfault.campaigns.strata import Strata
from agentfault.errors import whole_number
from agentfault.faults.base import Fault, refuse_hardware
from agentfault.faults.bitflip import BitFlip
from agentfault.faults.resolving import resolve
from agentfault.faults.sampling import Pool
from agentfault.settings import Settings
from agentfault.studies.designs import Condition, Design, Placebo, Stratum, Sweep
from agentfault.studies.encoding import fault_fields
from agentfault.tasks.base import Case
from agentfault.tasks.registry import WORKLOADS, list_tasks, resolve_tasks
from agentfault.teams.aims import aim

MAX_RUNS = 1_000_000
MAX_STRATA = 256

Choice = int | Fault | tuple[Fault, ...] | Design


def digest(*key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()


@dataclass(frozen=True)
class Draw:
    """One run of a task besides its twin. `number` counts from 0 within the design.

    `stratum` is the name of its stratum or its condition. `lot` picks its run seed, where there are several.
    """

    run_id: str
    design: str
    number: int
    faults: tuple[Fault, ...] = ()
    stratum: str | None = None
    lot: int = 0


class Designs:
    """A campaign's `faults` argument, sorted by kind and checked as far as it can be without a model."""

    def __init__(self, faults: Choice | Sequence[Choice]) -> None:
        self.strata: list[Stratum] = []
        self.conditions: list[Condition] = []
        self.sweeps: list[Sweep] = []
        self.replay: list[tuple[Fault, ...]] = []
        fresh, placebos = [], []
        for item in faults if isinstance(faults, list | tuple) and not _together(faults) else [faults]:
            if isinstance(item, Stratum):
                self.strata.append(item)
            elif isinstance(item, Condition):
                self.conditions.append(item)
            elif isinstance(item, Sweep):
                self.sweeps.append(item)
            elif isinstance(item, Placebo):
                placebos.append(item.n)
            elif isinstance(item, Fault):
                self.replay.append((item,))
            elif isinstance(item, tuple) and _together(item):
                self.replay.append(item)
            elif hasattr(item, "__index__"):
                fresh.append(whole_number("faults", item))
            else:
                raise TypeError(
                    f"faults cannot hold {item!r:.200}. Give a count, a fault, a tuple of faults that act together, "
                    "a Stratum, a Condition, a sweep() or a placebo(), or one flat list of these."
                )
        if len(fresh) > 1 or len(placebos) > 1:
            raise ValueError("faults may have one count and one placebo(). For more runs, raise their numbers.")
        for kinds, named in (("strata", self.strata), ("conditions", self.conditions)):
            if len(named) > MAX_STRATA:
                raise ValueError(f"A study may have at most {MAX_STRATA} {kinds}, not {len(named):,}.")
        _refuse_repeats("stratum", [stratum.name for stratum in self.strata])
        _refuse_repeats("condition", [condition.name for condition in self.conditions])
        self.fresh, self.placebo = sum(fresh), sum(placebos)


def _together(faults: Sequence[object]) -> bool:
    return isinstance(faults, tuple) and bool(faults) and all(isinstance(fault, Fault) for fault in faults)


def _refuse_repeats(kind: str, names: list[str]) -> None:
    for name, times in Counter(names).items():
        if times > 1:
            raise ValueError(f"The {kind} {name:.300} is given {times} times, and would count as often. Give it once.")


class Plan:
    """The runs of `designs` on `cases`. Only the shapes and formats of `module` are read. A hosted model has none.

    `model` is what a condition's own sampler is given.
    """

    def __init__(
        self,
        module: nn.Module | None,
        cases: Sequence[Case],
        designs: Designs,
        settings: Settings,
        *,
        seed: int,
        n_bits: int,
        clean_runs: int,
        model: Any = None,
    ) -> None:
        _refuse_repeats("task", [case.name for case in cases])
        self.module, self.designs, self.settings = module, designs, settings
        self.cases = {case.name: case for case in cases}
        self.seed = whole_number("seed", seed)
        self.n_bits = whole_number("n_bits", n_bits, low=1)
        self.clean_runs = whole_number("clean_runs", clean_runs, low=1)
        self._replay = [self._checked(faults) for faults in designs.replay]
        _refuse_repeats("replay of", [" with ".join(map(repr, faults)) for faults in self._replay])
        if settings.guards:
            settings.guards.check(module)
        self._cells: dict[tuple[str, int], int] = {}
        self.samplers = {c.name: own_drawer(model, c, self._checked) for c in designs.conditions if c.draw}
        self._drawers = dict(self.samplers)
        built_in = [condition for condition in designs.conditions if not condition.draw]
        if module:
            self._plan_draws(module, built_in)
        elif designs.fresh or designs.strata or built_in or designs.sweeps or designs.placebo:
            raise TypeError(
                "Drawn faults flip bits, and a hosted model's weights are out of reach. "
                "List API, tool or team faults, as in faults=ApiFault.catalogue()."
            )
        self.runs_a_task = Counter[str]()
        for series, n in self.series().items():
            self.runs_a_task[series.partition(":")[0]] += n
        self.size = len(cases) * self.runs_a_task.total()
        if self.size > MAX_RUNS:
            raise ValueError(
                f"This study has {self.size:,} runs ({self.runs_a_task.total():,} on each of {len(cases):,} tasks), "
                f"and the limit is {MAX_RUNS:,}. Ask for fewer faults or tasks, or split it."
            )

    def _checked(self, faults: tuple[Fault, ...]) -> tuple[Fault, ...]:
        """The user's faults of one run, as runs store them."""
        for fault in faults:
            fault_fields(fault)
        faults = resolve(self.module, faults) if self.module else refuse_hardware("a hosted model", faults)
        aim(self.settings.team, faults)
        return tuple(sorted(faults, key=repr))

    def _plan_draws(self, module: nn.Module, conditions: list[Condition]) -> None:
        designs = self.designs
        self._uniform = Pool(module, n_bits=self.n_bits)
        self._strata = Strata(module, self.n_bits, designs.strata, {})
        for condition in conditions:
            self._drawers[condition.name] = draw = drawer(module, condition, self.n_bits)
            aim(self.settings.team, draw(0))
        self._format = get_format(self._uniform.draw(0).format)
        if designs.placebo and self.n_bits > self._format.mantissa_bits:
            raise ValueError(f"A placebo flips {self.n_bits} mantissa bits here, and {self._format.name} has fewer.")
        if designs.placebo:
            self._lowest = Pool(module, n_bits=self.n_bits, bits=range(self.n_bits))

        self._shapes: dict[str, Sequence[int]] = {}
        for sweep in designs.sweeps:
            pool = Pool(module, n_bits=1, scale=False, **sweep.filters)
            self._shapes |= pool.shapes
            for cell in ((parameter, bit) for parameter in pool.shapes for bit in pool.bits):
                self._cells[cell] = max(sweep.n, self._cells.get(cell, 0))

    def series(self) -> dict[str, int]:
        """The length of each series of a task's runs, by the middle of their ids."""
        designs = self.designs
        lengths = {
            "clean": self.clean_runs,
            "guarded": int(bool(self.settings.guards)),
            **{f"replay:{digest(faults)[:12]}": 1 for faults in self._replay},
            "fresh": designs.fresh,
            **{f"stratum:{stratum.name}": stratum.n for stratum in designs.strata},
            **{f"condition:{condition.name}": condition.n for condition in designs.conditions},
            **{f"sweep:{parameter}:{bit}": n for (parameter, bit), n in self._cells.items()},
            "placebo": designs.placebo,
        }
        return {series: n for series, n in lengths.items() if n}

    def definition(self, task: str) -> dict[str, str]:
        """A digest of each part of a task that may not change within one study."""
        case = self.cases[task]
        prefix = self.settings.reply_prefix if case.reply_prefix is None else case.reply_prefix
        return case.definition() | {"reply_prefix": digest(prefix)[:8]}

    def own_tasks(self) -> list[str]:
        """The tasks that the user built, which their names would not bring back elsewhere."""
        workloads = {name.split("/")[0] for name in self.cases} & set(WORKLOADS)
        listed = [name for workload in workloads for name in list_tasks(workload) if name in self.cases]
        named = {case.name: case.suite.task for case in resolve_tasks(listed)} if listed else {}
        return [name for name, case in self.cases.items() if named.get(name) is not case.suite.task]

    def identity(self) -> dict[str, Any]:
        """What may not change within one study. Both engines give the same tokens, so that choice may."""
        settings = {name: value for name, value in self.settings.record().items() if name != "engine"}
        return {"seed": self.seed, "n_bits": self.n_bits, **settings}

    def join_strata(self, earlier: dict[str, Any]) -> dict[str, Any]:
        """Fit this plan's strata to those of a stored study, and return them all."""
        if self.module is None:
            return {}
        self._strata = Strata(self.module, self.n_bits, self.designs.strata, earlier)
        return self._strata.declared

    def join_conditions(self, earlier: dict[str, Any]) -> dict[str, Any]:
        """This plan's conditions together with those of a stored study, where each name must mean the same."""
        joined = dict(earlier)
        for condition in self.designs.conditions:
            if joined.setdefault(condition.name, condition.definition) != condition.definition:
                raise ValueError(
                    f"The stored study's condition {condition.name!r} is {joined[condition.name]}, and this one is "
                    f"{condition.definition}. Give it another name, or choose another `out`."
                )
        return joined

    def draws(self, task: str) -> Iterator[Draw]:
        """Each depends only on the seed, the task, the design and its number."""
        seed = self.seed
        if self.settings.guards:
            yield Draw(f"{task}:guarded", "guarded", 0)
        for n, faults in enumerate(self._replay):
            yield Draw(f"{task}:replay:{digest(faults)[:12]}", "replay", n, faults, lot=n)
        for n in range(self.designs.fresh):
            yield Draw(f"{task}:fresh:{n}", "fresh", n, (self._uniform.draw(seed, task, n),), lot=n)
        for stratum in self.designs.strata:
            for n in range(stratum.n):
                fault = self._strata.draw(stratum.name, seed, task, "stratum", stratum.name, n)
                yield Draw(f"{task}:stratum:{stratum.name}:{n}", "stratum", n, (fault,), stratum.name, lot=n)
        for name, count in ((condition.name, condition.n) for condition in self.designs.conditions):
            for n in range(count):
                faults = self._drawers[name](seed, task, "condition", name, n)
                yield Draw(f"{task}:condition:{name}:{n}", "condition", n, faults, name, lot=n)
        for (parameter, bit), count in self._cells.items():
            for n in range(count):
                shape = self._shapes[parameter]
                index = [int(digest(seed, task, parameter, n, axis), 16) % size for axis, size in enumerate(shape)]
                fault = BitFlip(parameter, index, bit, format=self._format.name)
                lot = int(digest(seed, task, parameter), 16) + n  # The bits of one weight share a run seed.
                yield Draw(f"{task}:sweep:{parameter}:{bit}:{n}", "sweep", n, (fault,), lot=lot)
        for n in range(self.designs.placebo):
            yield Draw(f"{task}:placebo:{n}", "placebo", n, (self._lowest.draw(seed, task, "placebo", n),), lot=n)

    def seeds(self, task: str) -> int:
        """Over how many run seeds the task's faults are spread. Greedy runs are all alike, so they take the first."""
        own = self.cases[task].suite.task.config.temperature
        return self.clean_runs if (self.settings.temperature if self.settings.states("temperature") else own) else 1
