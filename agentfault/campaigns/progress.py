"""Matching a plan to a folder: what is left to run, and what may join the runs that are there."""

import platform
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

from agentfault.agents.hosted_model import HostedModel
from agentfault.campaigns.local import MAX_GROUP_RUNS, Finished, Work, run_locally
from agentfault.campaigns.plan import Draw, Plan, digest
from agentfault.display import progress_bar
from agentfault.engine.model import Model
from agentfault.records import Run
from agentfault.studies.encoding import Decoded, fingerprint
from agentfault.studies.saving import StoreWriter
from agentfault.studies.shards import WHOLE, Shard
from agentfault.studies.store import HEADER, intact, plan_with, read_header, read_lines

_MODEL_KEYS = ("model", "revision", "storage", "dtype", "weights")
_PACKAGES = ("agentfault-lab", "inspect-ai", "inspect-evals", "torch", "transformers")


class _Twin(NamedTuple):
    """Digests of a clean run: what it ran on, its first prompt, what the model wrote, and what came of that."""

    numerics: str
    prompt: str
    replies: str
    results: str
    scores: dict[str, float]

    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(
            digest(sorted(run.numerics.items())),
            run.turns[0].prompt_hash if run.turns else "",
            digest([(turn.token_ids, turn.text, [(c.name, c.arguments) for c in turn.calls]) for turn in run.turns]),
            digest([[result.text for result in turn.results] for turn in run.turns]),
            run.scores,
        )


class Progress:
    """How far the study in `folder` has come with `plan`. Refuses a plan that belongs to another study."""

    def __init__(self, folder: Path, plan: Plan, shard: Shard = WHOLE) -> None:
        self.folder, self.plan, self.shard = folder, plan, shard
        self.run_ids: set[str] = set()
        self.twins: dict[tuple[str, int], list[_Twin]] = {}
        """By task, and by what was added to the run seed."""
        self.twin_ids: dict[str, str] = {}
        """By fingerprint."""
        self.searched: dict[str, int] = {}
        """The round of each stored run of a search."""
        sampled = []
        for place, line in read_lines(folder) if (folder / HEADER).exists() else ():
            self.run_ids.add(line["run_id"])
            if line["design"] == "clean":
                with intact(place):
                    self.add_twin(line["run_id"], Decoded(line, None).run, line["draw"])
            elif line["design"] == "search":
                self.searched[line["run_id"]] = line["draw"]
            elif line["design"] == "condition" and line["stratum"] in plan.samplers:
                sampled.append((line["task"], line["stratum"], line["draw"], line.get("faults", ())))
        self._ours = {task: plan.definition(task) for task in plan.cases}
        # A folder without runs has nothing to protect.
        self.join(read_header(folder) if self.run_ids else {}, {task for task, _ in self.twins})
        for task, name, number, faults in sampled:
            if set(faults) != set(drawn := plan.samplers[name](plan.seed, task, "condition", name, number)):
                raise ValueError(
                    f"{str(folder)!r} holds another study: condition {name!r} drew {faults!r:.200} there, and now "
                    f"draws {drawn!r:.200}. Take all chance from `rng`, or give the new sampler another name."
                )
        self.unchecked = ({task for task, _ in self.twins} - self.header.get("tasks", {}).keys()) & set(
            plan.own_tasks()
        )
        """Own tasks from before format 3. Only a new clean run can show that they have changed."""

    def join(self, header: dict[str, Any], begun: Collection[str]) -> None:
        """Become part of the study that `header` describes, in which the tasks that have `begun` may not change."""
        self.header = header
        self.refuse_differences("settings", self.plan.identity())
        self.strata = self.plan.join_strata(header.get("strata", {}))
        self.conditions = self.plan.join_conditions(header.get("conditions", {}))
        stored = {task: parts for task, parts in header.get("tasks", {}).items() if task in begun}
        self.definitions = stored | self._ours
        for task, parts in stored.items():
            ours = self.definitions[task]
            self.refuse_changes(task, [part for part in parts if parts[part] != ours.get(part, parts[part])])

    def add_twin(self, run_id: str, twin: Run, offset: int) -> None:
        self.run_ids.add(run_id)
        self.twin_ids[fingerprint(twin)] = run_id
        self.twins.setdefault((twin.task, offset), []).append(_Twin.of(twin))

    def refuse_changes(self, task: str, parts: list[str]) -> None:
        if parts:
            raise ValueError(
                f"{str(self.folder)!r} holds another study: {task!r} has changed since it was stored, in its "
                f"{' and '.join(parts)}. Restore the task, give it another name, or choose another `out`."
            )

    def refuse_differences(self, part: str, ours: dict[str, Any]) -> None:
        stored = self.header.get(part, ours)
        names = [name for name in stored | ours if stored.get(name) != ours.get(name)]
        if names:
            listed = "; ".join(f"{name} is {stored.get(name)!r} there and {ours.get(name)!r} here" for name in names)
            raise ValueError(
                f"{str(self.folder)!r} holds another study: {listed}. Use the stored values, or choose another `out`."
            )

    def pending(self, most: int) -> Iterator[Work]:
        """What is left of the shard, in pieces of at most `most` runs and their twin."""
        for task, offsets, draws in self._share():
            case, seeds = self.plan.cases[task], self.plan.seeds(task)
            pieces: dict[int, list[Draw]] = {offset: [] for offset in range(self.plan.clean_runs)}
            due = {k for k in offsets if (task, k) not in self.twins or (not k and task in self.unchecked)}
            for draw in (draw for draw in draws if draw.run_id not in self.run_ids):
                (piece := pieces[offset := draw.lot % seeds]).append(draw)
                if len(piece) == most:
                    yield Work(task, tuple(piece), case.reply_prefix, offset)
                    piece.clear()
                    due.discard(offset)
            for offset, piece in pieces.items():
                if piece or offset in due:
                    yield Work(task, tuple(piece), case.reply_prefix, offset)

    def counts(self) -> tuple[int, int]:
        """How many runs the shard has, and how many of them are left."""
        done = Counter[bool]()
        for task, offsets, draws in self._share():
            done.update((task, k) in self.twins for k in offsets)
            done.update(draw.run_id in self.run_ids for draw in draws)
        return done.total(), done[False]

    def _share(self) -> Iterator[tuple[str, list[int], Iterator[Draw]]]:
        """Each task with the shard's clean runs and draws. With several run seeds, a draw goes where its twin does."""
        plan = self.plan
        for at, task in enumerate(plan.cases):
            takes, seeds = partial(self.shard.takes, at, len(plan.cases)), plan.seeds(task)
            draws = enumerate(plan.draws(task) if any(map(takes, range(self.shard.of))) else ())
            ours = (draw for n, draw in draws if takes(draw.lot % seeds if seeds > 1 else n))
            yield task, list(filter(takes, range(plan.clean_runs))), ours


class Recorder:
    """Writes a study's finished runs, and shows how many there are."""

    def __init__(self, writer: StoreWriter, progress: Progress, bar: Any) -> None:
        self.progress = progress
        self._writer, self._bar = writer, bar
        self._warned: set[str] = set()
        self._numerics: dict[str, str] = {}

    def run_here(self, model: Model | HostedModel) -> None:
        self.check_model(model.numerics())
        self._bar.unpause()  # Loading the model says nothing of the time left.
        plan = self.progress.plan
        run_locally(model, plan.cases, plan.settings, self.progress.pending(MAX_GROUP_RUNS), self.keep)

    def check_model(self, numerics: dict[str, str]) -> None:
        """Refuse another model. The first that is seen becomes the study's."""
        with self._writer.turn():
            progress, stored = self.progress, self._writer.header
            # Other shards may have begun since this one read the folder.
            if progress.shard != WHOLE and (any(self._writer.others()) or stored.get("files")):
                progress.join(stored, stored.get("tasks", ()))
            self._join_model(numerics)

    def _join_model(self, numerics: dict[str, str]) -> None:
        progress = self.progress
        model = {key: numerics[key] for key in _MODEL_KEYS}
        progress.refuse_differences("model", model)
        self._numerics = numerics
        software = {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
        software |= {package: version(package) for package in _PACKAGES}
        provenance = progress.header.get("provenance", {"created": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"})
        seen = provenance.get("software", [])
        provenance = provenance | {"software": seen if software in seen else [*seen, software]}
        # This call's plan comes first, so its order decides which runs follow a missing one.
        asked = {"tasks": list(progress.plan.cases), "runs": progress.plan.series()}
        progress.header |= {
            "model": model,
            "settings": progress.plan.identity(),
            "strata": progress.strata,
            **({"conditions": progress.conditions} if progress.conditions else {}),
            "provenance": provenance,
            "plan": plan_with(progress.folder, asked),
        }
        known = {task: parts for task, parts in progress.definitions.items() if task not in progress.unchecked}
        self._writer.declare(progress.header | {"tasks": known})

    def keep(self, finished: Finished) -> None:
        draw, run, twin, offset = finished.draw, finished.run, finished.twin, finished.offset
        if draw is None:
            self._check_twin(twin, offset)
            if (twin.task, offset) not in self.progress.twins:
                self._keep_twin(twin, offset)
                self._bar.update()
        elif draw.run_id not in self.progress.run_ids:
            pair = self._keep_twin(twin, offset), twin
            self._writer.add(draw.run_id, run, design=draw.design, stratum=draw.stratum, draw=draw.number, twin=pair)
            self.progress.run_ids.add(draw.run_id)
            self._bar.update()
        if not run.faults and any(turn.stop_reason == "max_tokens" for turn in run.turns):
            self._warn_once(
                "cap",
                f"The clean run of {run.task!r} reaches the cap of {run.settings['max_tokens']} tokens a turn, so its "
                "scores and costs depend on the cap. Consider a study with a higher max_tokens.",
            )

    def _check_twin(self, twin: Run, offset: int) -> None:
        """Compare a new clean run with the stored ones of its task."""
        progress, task, new = self.progress, twin.task, _Twin.of(twin)
        if twin.numerics != self._numerics:
            self.check_model(twin.numerics)
        stored = progress.twins.get((task, offset), [])
        prompts = {old.prompt for old in (*stored, *progress.twins.get((task, 0), ()))}
        progress.refuse_changes(task, ["prompt or tools"] * bool(prompts - {new.prompt}))
        if task in progress.unchecked and not offset:
            alike = [old for old in stored if old.replies == new.replies and not twin.settings.get("grader")]
            moved = any(new.scores.get(name, value) != value for old in alike for name, value in old.scores.items())
            progress.refuse_changes(task, ["check"] * moved)
            progress.unchecked.remove(task)
            self.check_model(twin.numerics)
        earlier = [old for old in stored if old.numerics == new.numerics]
        if earlier and new not in earlier and "exact" not in twin.numerics:
            self._warn_once(
                "repeat",
                f"The clean run of {task!r} differs from the stored one on the same numerics, and is kept as a "
                "new twin. If its tools or its scorer do not repeat themselves, that noise will be blamed on faults.",
            )

    def _keep_twin(self, twin: Run, offset: int) -> str:
        """A twin is found by its content, so a faulted run can never be read against another than its own."""
        progress, content = self.progress, fingerprint(twin)
        if content not in progress.twin_ids:
            first = offset and (twin.task, offset) not in progress.twins
            twin_id = f"{twin.task}:clean:{offset}" if first else f"{twin.task}:twin:{content}"
            if twin_id not in progress.run_ids:
                self._writer.add(twin_id, twin, draw=offset)
            progress.add_twin(twin_id, twin, offset)
        return progress.twin_ids[content]

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=1)


class Interrupted(KeyboardInterrupt):
    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of a traceback."""
        return [str(self)]


@contextmanager
def recording(
    out: str | PathLike[str] | None, plan: Plan, *, show: bool, searches: int = 0, shard: Shard = WHOLE
) -> Iterator[Recorder]:
    """Without `out`, the folder lasts only for the block. `searches` counts runs beyond the plan's, for the bar."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()) if out is None else out).expanduser()
        writer = stack.enter_context(StoreWriter(folder, shard))
        progress = Progress(folder, plan, shard)
        size, left = progress.counts()
        done = size - left + min(searches, len(progress.searched))
        # Runs finish in bursts, so the time left comes from the average rate.
        bar = progress_bar(bool(show), total=size + searches, initial=done, unit="run", smoothing=0)
        try:
            yield Recorder(writer, progress, stack.enter_context(bar))
        except KeyboardInterrupt:
            raise Interrupted(
                "This campaign had no `out`, so its runs are lost. With one, they would be kept."
                if out is None
                else f"The finished runs are kept in {folder.absolute()}, and the same call goes on from there."
            ) from None
