"""Finds the limits of `range_check` on clean runs."""

import json
import math
from os import PathLike
from pathlib import Path
from typing import Any

from agentfault.agents.jobs import Job, run_jobs
from agentfault.engine.model import Model
from agentfault.guards.protocol import Guard, ReplyStep
from agentfault.middleware import Answer
from agentfault.settings import Settings, takes_settings
from agentfault.tasks.registry import resolve_tasks


class _Profiler(Guard):
    def __init__(self, limits: dict[str, float]) -> None:
        self._limits = limits

    async def reply(self, step: ReplyStep) -> Answer:
        assert step.model
        answer = await step.write(peaks=True)
        for place, peak in zip(step.model.places, answer.peaks, strict=True):
            if not math.isfinite(peak):
                raise ValueError(f"{place} reaches {peak} in a clean run, so it has no limit. Try a wider dtype.")
            self._limits[place] = max(peak, self._limits.get(place, 0.0))
        return answer


@takes_settings
def profile_ranges(
    model: Model, tasks: Any, *, out: str | PathLike[str] | None = None, **settings: Any
) -> dict[str, float]:
    """The largest magnitude of each watched activation over clean runs, whatever is injected: `{place: limit}`.

    The guard `range_check` takes it, or its file of at most 10 MB, as `limits`. A limit of 0 leaves a place unbounded.

    Args:
        model: From `load_model`.
        tasks: As in `run_campaign`.
        out: A JSON file to write them to as well.

    Example:
        ```python
        limits = af.profile_ranges(model, "classroom/fan-on", out="limits.json", max_tokens=32)
        af.run_agent(model, "classroom/pay-bill", guards=[{"name": "range_check", "limits": limits}], max_tokens=32)
        ```
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"profile_ranges() reads activations, so it needs a model from load_model(), not {model!r:.100}."
        )
    path = None if out is None else Path(out).expanduser()
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"out must be a file in a folder that exists, not {str(path)!r}.")
    limits: dict[str, float] = {}
    settings["guards"] = [_Profiler(limits), *Settings(**settings).guards]
    chosen = Settings(**settings)
    run_jobs(model, [Job(case, (), chosen) for case in resolve_tasks(tasks)], lambda *_: None)
    if path:
        path.write_text(json.dumps(limits, indent=0) + "\n", encoding="utf-8")
    return limits
