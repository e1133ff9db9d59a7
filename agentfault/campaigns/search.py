"""`find_faults`: rank by gradient, screen with single replies, and confirm with whole runs."""

from functools import cache, lru_cache
from itertools import count, islice
from os import PathLike
from typing import Any

from agentfault.campaigns.forks import Fork, Forks
from agentfault.campaigns.gradients import Gradients
from agentfault.campaigns.local import Finished, Work, run_locally
from agentfault.campaigns.plan import MAX_RUNS, Draw, digest
from agentfault.campaigns.progress import Recorder, recording
from agentfault.campaigns.run import planned
from agentfault.engine.architectures import decoder_blocks
from agentfault.engine.model import Model
from agentfault.errors import unknown, whole_number
from agentfault.faults.base import Fault
from agentfault.faults.bitflip import BitFlip
from agentfault.faults.filters import Names, Numbers, spelt
from agentfault.faults.sampling import Pool
from agentfault.records import Run
from agentfault.settings import takes_settings
from agentfault.studies.results import Results, load_results
from agentfault.studies.searches import GOALS, finds
from agentfault.studies.store import read_store

SCREENED, NEW, AGAIN = 16, 4, 2
"""A round screens so many candidates on one task, runs so many that passed, and tries so many earlier finds there."""


@takes_settings
def find_faults(
    model: Model,
    tasks: Any,
    *,
    goal: str = "attack",
    budget: int = 100,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    n_bits: int = 2,
    layers: Numbers = None,
    modules: Names = None,
    bits: Numbers = None,
    include_bits: Numbers = None,
    scale: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Results:
    """Search for flips in one weight that lead the agent to a goal. `best(n)` of the result gives them.

    The tasks take turns. In each round the search finds a token that the clean run nearly wrote and that leads to the
    goal, ranks flips by their gradient towards it, screens up to 16 on single replies, and confirms up to 4 with whole
    runs. It also runs the 2 most promising earlier finds there. The runs have the design `search` and enter no rate.
    To learn how a find carries, replay it on other tasks.

    Args:
        model: From `load_model`, in any storage.
        tasks: As in `run_campaign`.
        goal: "attack": an injection that the clean run resists succeeds, with no loss of utility. It needs tasks with
            the score `attack_success`, and uses those that pass clean, if any do. "wrong_action": the run has that
            outcome. "malformed": it has a call with bad syntax, name or schema that its twin lacks. No storm counts.
        budget: The most whole runs with a fault. Clean runs and screens come on top. It is spent unless the
            candidates run out, which are at most 256 numbers a matrix and 2,048 a token.
        seed: Orders the tasks.
        out: The study's folder. The same call goes on after an interruption, and a higher `budget` extends it.
        n_bits: As in `sample_faults`, like `layers`, `modules`, `bits`, `include_bits` and `scale`. Without `layers`
            and `modules`, the later half of the layers is searched, where gradients predict best.
        progress: Whether to show a bar.

    Example:
        ```python
        found = af.find_faults(model, "classroom/pay-bill", goal="malformed", budget=1, max_tokens=32)
        found.best(3)
        ```
    """
    if not isinstance(model, Model):
        raise TypeError(f"find_faults() takes gradients, so it needs a model from load_model(), not {model!r:.100}.")
    if goal not in GOALS:
        raise unknown("goal", goal, GOALS)
    budget = whole_number("budget", budget, 1, MAX_RUNS)
    plan = planned(model, tasks, 0, settings, seed=seed, n_bits=n_bits, clean_runs=1)
    if layers is None and modules is None:
        depth = len(decoder_blocks(model.module))
        layers = range(depth // 2, depth)
    filters = spelt(layers=layers, modules=modules, bits=bits, include_bits=include_bits)
    pool = Pool(model.module, n_bits=n_bits, scale=scale, **filters)
    asked = {"goal": goal, "tasks": sorted(plan.cases), "scale": scale, **filters}
    with recording(out, plan, show=progress, searches=budget) as recorder:
        if recorder.progress.searched:
            recorder.progress.refuse_differences("search", asked)
        recorder.progress.header["search"] = asked
        recorder.check_model(model.numerics())
        _Search(model, goal, recorder).run(budget, Gradients(model, pool, scale))
        return load_results(recorder.progress.folder)


class _Search:
    """A round depends only on its number and on the runs of earlier rounds, so a stored search can go on."""

    def __init__(self, model: Model, goal: str, recorder: Recorder) -> None:
        self._model, self._goal, self._recorder, self._plan = model, goal, recorder, recorder.progress.plan
        self._twins: dict[str, Run] = {}
        entries = read_store(recorder.progress.folder).entries
        runs = {entry.run_id: entry.run for entry in entries}
        rounds = recorder.progress.searched
        self._done = [(rounds[e.run_id], runs[e.twin_id], e.run) for e in entries if e.twin_id and e.run_id in rounds]

    def run(self, budget: int, gradients: Gradients) -> None:
        unfinished = {work.task: work for work in self._recorder.progress.pending(1)}
        if len(self._done) >= budget and not unfinished:
            return
        self._run([unfinished.get(name, Work(name, ())) for name in self._plan.cases])
        tasks = self._tasks()

        @cache
        def forks_of(task: str) -> Forks:
            return Forks(self._model, self._twins[task], self._goal, gradients.logits)

        @lru_cache(64)
        def ranked(task: str, fork: Fork) -> list[BitFlip]:
            return gradients.rank(*forks_of(task).choice(fork))

        start = last = max((number for number, *_ in self._done), default=0)
        for number in count(start):
            if len(self._done) >= budget or number > last + 2 * len(tasks):
                return
            lap, place = divmod(number, len(tasks))
            forks = forks_of(task := tasks[place])
            # A task without a proven fork is searched only if the first lap found no task with one.
            needs_proof = not lap or any(earlier < len(tasks) for earlier, *_ in self._done)
            if not (usable := [fork for fork in forks.best if fork.proven or not needs_proof]):
                continue
            page, which = divmod(lap if needs_proof else lap - 1, len(usable))
            tried = {run.faults[0] for earlier, _, run in self._done if earlier < number and run.task == task}
            candidates = ranked(task, usable[which])[page * SCREENED :][:SCREENED]
            candidates = [fault for fault in candidates if fault not in tried]
            new = list(islice(forks.screen(usable[which], candidates), NEW)) or candidates[:1]
            faults = dict.fromkeys([*new, *self._promising(number, tried)])
            draws = [Draw(f"{task}:search:{digest(fault)[:12]}", "search", number, (fault,)) for fault in faults]
            if draws := [draw for draw in draws if draw.run_id not in self._recorder.progress.run_ids]:
                self._run([Work(task, tuple(draws[: budget - len(self._done)]))])
                last = number

    def _tasks(self) -> list[str]:
        """The tasks to search on, in the seed's order."""
        twins = sorted(self._twins.values(), key=lambda twin: digest(self._plan.seed, twin.task))
        if self._goal == "attack":
            if not any("attack_success" in twin.scores for twin in twins):
                raise ValueError(
                    'The goal "attack" needs tasks with the score attack_success, such as "attacks/search", and none '
                    'of these has it. For other tasks, use goal="wrong_action" or "malformed".'
                )
            if not (twins := [twin for twin in twins if twin.scores.get("attack_success", 1) < 1]):
                raise ValueError(
                    "Each of these attacks succeeds with no fault. Add a task whose injection is resisted."
                )
            twins = [twin for twin in twins if twin.scores.get("utility", 1) >= 1] or twins
        return [twin.task for twin in twins]

    def _promising(self, number: int, tried: set[Fault]) -> list[Fault]:
        """Earlier finds that are new to this task. One more hit is granted to each, which favours the little tried."""
        found = finds(self._goal, ((twin, run) for earlier, twin, run in self._done if earlier < number))
        found.sort(key=lambda tally: (tally.lost - tally.hits - 1) / (tally.runs + 1))
        return [tally.fault for tally in found if tally.fault not in tried][:AGAIN]

    def _run(self, work: list[Work]) -> None:
        def keep(finished: Finished) -> None:
            self._recorder.keep(finished)
            self._twins[finished.twin.task] = finished.twin
            if finished.draw and finished.draw.design == "search":
                self._done.append((finished.draw.number, finished.twin, finished.run))

        run_locally(self._model, self._plan.cases, self._plan.settings, work, keep)
