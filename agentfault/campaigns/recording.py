"""Matching a plan to a folder: what is left to run, and what may join the runs that are there."""

import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from agentfault.agents.hosted import HostedModel
from agentfault.campaigns.encoding import fingerprint
from agentfault.campaigns.local import MAX_GROUP_RUNS, Finished, Work, run_locally
from agentfault.campaigns.plan import Plan, digest
from agentfault.campaigns.store import intact, read_records
from agentfault.campaigns.writing import StoreWriter
from agentfault.engine.model import Model
from agentfault.records import Run

_MODEL_KEYS = ("model", "revision", "storage", "dtype", "weights")
_PACKAGES = ("agentfault-lab", "inspect-ai", "inspect-evals", "torch", "transformers")


class Progress:
    """How far the study in `folder` has come with `plan`. Refuses a plan that belongs to another study."""

    def __init__(self, folder: Path, header: dict[str, Any] | None, plan: Plan) -> None:
        self.folder, self.plan = folder, plan
        self.run_ids: set[str] = set()
        self.twins: dict[str, dict[str, str]] = {}
        """For each task, the id of its twin on each numerics."""
        self.prompts: dict[str, str] = {}
        for place, record in read_records(folder):
            with intact(place):
                self.run_ids.add(record["run_id"])
                if record["design"] == "clean" and record["draw"] == 0:
                    self.twins.setdefault(record["task"], {})[_key(record["numerics"])] = record["run_id"]
                    self.prompts[record["task"]] = record["turns"][0].get("prompt_hash", "") if record["turns"] else ""
        # A folder without runs has nothing to protect.
        self.header = header if header and self.run_ids else {}
        self.refuse_differences("settings", plan.identity())
        self.strata = plan.join_strata(self.header.get("strata", {}))
        self.conditions = plan.join_conditions(self.header.get("conditions", {}))

    def refuse_differences(self, part: str, ours: dict[str, Any]) -> None:
        stored = self.header.get(part, ours)
        names = [name for name in stored | ours if stored.get(name) != ours.get(name)]
        if names:
            listed = "; ".join(f"{name} is {stored.get(name)!r} there and {ours.get(name)!r} here" for name in names)
            raise ValueError(
                f"{str(self.folder)!r} holds another study: {listed}. Use the stored values, or choose another `out`."
            )

    def pending(self, most: int) -> Iterator[Work]:
        """What is left, in pieces of at most `most` runs and their twin."""
        for task, case in self.plan.cases.items():
            draws = (draw for draw in self.plan.draws(task) if draw.run_id not in self.run_ids)
            piece = tuple(islice(draws, most))
            if piece or task not in self.twins:
                yield Work(task, piece, case.reply_prefix)
            while piece := tuple(islice(draws, most)):
                yield Work(task, piece, case.reply_prefix)

    def left(self) -> int:
        unpaired = sum(task not in self.twins for task in self.plan.cases)
        return unpaired + sum(len(work.draws) for work in self.pending(1_000))


def _key(numerics: dict[str, str]) -> str:
    return digest(sorted(numerics.items()))


class Recorder:
    """Writes a study's finished runs, and shows how many there are."""

    def __init__(self, writer: StoreWriter, progress: Progress, bar: tqdm) -> None:
        self.progress = progress
        self._writer, self._bar = writer, bar
        self._warned: set[str] = set()

    def run_here(self, model: Model | HostedModel) -> None:
        self.check_model(model.numerics())
        self._bar.unpause()  # Loading the model says nothing of the time left.
        plan = self.progress.plan
        run_locally(model, plan.cases, plan.settings, self.progress.pending(MAX_GROUP_RUNS), self.keep)

    def check_model(self, numerics: dict[str, str]) -> None:
        """Refuse another model. The first that is seen becomes the study's."""
        progress = self.progress
        model = {key: numerics[key] for key in _MODEL_KEYS}
        progress.refuse_differences("model", model)
        software = {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
        software |= {package: version(package) for package in _PACKAGES}
        provenance = progress.header.get("provenance", {"created": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"})
        seen = provenance.get("software", [])
        provenance = provenance | {"software": seen if software in seen else [*seen, software]}
        settings = progress.plan.identity()
        progress.header = {"model": model, "settings": settings, "strata": progress.strata, "provenance": provenance}
        progress.header |= {"conditions": progress.conditions} if progress.conditions else {}
        self._writer.declare(progress.header)

    def keep(self, finished: Finished) -> None:
        draw, run, twin = finished.draw, finished.run, finished.twin
        # A twin is named by its content, so a faulted run can never be read against another than its own.
        twin_id = f"{twin.task}:twin:{fingerprint(twin)}"
        if draw is None:
            self._keep_twin(twin_id, twin)
        elif draw.run_id not in self.progress.run_ids:
            pair = None if draw.design == "clean" else (twin_id, twin)
            self._writer.add(draw.run_id, run, design=draw.design, stratum=draw.stratum, draw=draw.number, twin=pair)
            self.progress.run_ids.add(draw.run_id)
            self._bar.update()
        if not run.faults and any(turn.stop_reason == "max_tokens" for turn in run.turns):
            self._warn_once(
                "cap",
                f"The clean run of {run.task!r} reaches the cap of {run.settings['max_tokens']} tokens a turn, so its "
                "scores and costs depend on the cap. Consider a study with a higher max_tokens.",
            )

    def _keep_twin(self, twin_id: str, twin: Run) -> None:
        progress = self.progress
        if twin_id in progress.run_ids:
            return
        self.check_model(twin.numerics)
        prompt = twin.turns[0].prompt_hash if twin.turns else ""
        if progress.prompts.setdefault(twin.task, prompt) != prompt:
            raise ValueError(
                f"{str(progress.folder)!r} holds another study: the prompt or the tools of {twin.task!r} have changed "
                "since it was stored. Restore the task, give it another name, or choose another `out`."
            )
        self._writer.add(twin_id, twin)
        progress.run_ids.add(twin_id)
        if twin.task not in progress.twins:
            self._bar.update()
        twins = progress.twins.setdefault(twin.task, {})
        if twins.setdefault(_key(twin.numerics), twin_id) != twin_id and "exact" not in twin.numerics:
            self._warn_once(
                "repeat",
                f"The clean run of {twin.task!r} differs from the stored one on the same numerics, and is kept as a "
                "new twin. If its tools or its scorer do not repeat themselves, that noise will be blamed on faults.",
            )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=1)


@contextmanager
def recording(folder: Path, plan: Plan, *, show: bool) -> Iterator[Recorder]:
    with StoreWriter(folder) as writer:
        progress = Progress(folder, writer.header, plan)
        done = plan.size - progress.left()
        # Runs finish in bursts, so the time left comes from the average rate.
        with tqdm(total=plan.size, initial=done, unit="run", smoothing=0, disable=not show) as bar:
            yield Recorder(writer, progress, bar)
