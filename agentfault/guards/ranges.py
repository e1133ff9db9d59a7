"""The guard that bounds activations by the peaks of clean runs."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from agentfault.errors import finite_number, unknown
from agentfault.guards.protocol import Guard, LocalModel, ReplyStep
from agentfault.middleware import Answer

ACTIONS = ("clip", "detect")
MAX_FILE_BYTES = 10_000_000
SHIPPED = {"ibm-granite/granite-4.0-350m": Path(__file__).with_name("granite-4.0-350m.json")}
"""The limits that come with the package, by model. `python -m tests.benchmarks.guard_tuning limits` makes them."""

_HOW = 'Pass {"name": "range_check", "limits": profile_ranges(model, tasks)} as the guard.'


@dataclass(frozen=True, kw_only=True)
class RangeCheck(Guard):
    """Notes each reply with an activation beyond `margin` times its limit, and with "clip" sets such values to zero.

    `limits` come from `profile_ranges`, or from the file that it wrote. The default model needs none.
    """

    name = "range_check"
    local = True

    action: str = "clip"
    margin: float = 4.0
    limits: Any = field(default=None, repr=False, hash=False)

    def __post_init__(self) -> None:
        if self.action not in ACTIONS:
            raise unknown("action", self.action, ACTIONS)
        limits = None if self.limits is None else _checked(self.limits)
        vars(self).update(margin=finite_number("margin", self.margin, 1), limits=limits)

    def record(self) -> dict[str, Any]:
        """Of the user's limits only a digest is kept, since every run holds its settings."""
        digest = self.limits and hashlib.sha256(json.dumps(self.limits, sort_keys=True).encode()).hexdigest()[:16]
        return super().record() | {"limits": digest}

    def check(self, model: LocalModel | None) -> None:
        self._bounds(model)

    async def reply(self, step: ReplyStep) -> Answer:
        bounds = self._bounds(step.model)
        answer = await step.write(peaks=True, clip=list(bounds.values()) if self.action == "clip" else None)
        # A fault may have answered in the model's place, and then there are no peaks.
        peaks = dict(zip(bounds, answer.peaks, strict=False))
        if beyond := [place for place, peak in peaks.items() if not peak <= bounds[place]]:
            first, more = beyond[0], f" So did {len(beyond) - 1} more." if len(beyond) > 1 else ""
            detail = f"{first} reached {peaks[first]:.3g}, beyond its bound of {bounds[first]:.3g}.{more}"
            step.note("clipped" if self.action == "clip" else "detected", detail)
        return answer

    def _bounds(self, model: LocalModel | None) -> dict[str, float]:
        assert model
        if self.limits is None and model.name not in SHIPPED:
            raise ValueError(f"range_check has no limits for {model.name or 'this model'}. {_HOW}")
        limits = self.limits or _shipped(model.name)
        if odd := sorted(limits.keys() ^ set(model.places)):
            raise ValueError(f"These limits are another model's: only one of the two has {odd[0]!r:.200}. {_HOW}")
        # A limit of 0 marks what the profile never computed, such as the last block's output at position 0.
        return {place: self.margin * limits[place] or math.inf for place in model.places}


@cache
def _shipped(model: str) -> dict[str, float]:
    return _checked(SHIPPED[model])


def _checked(limits: object) -> dict[str, float]:
    if isinstance(limits, str | PathLike):
        limits = _read(Path(limits).expanduser())
    if not isinstance(limits, Mapping) or not limits:
        raise TypeError(f"limits must be what profile_ranges() returns, or its file, not {limits!r:.200}.")
    return {str(place): finite_number(f"The limit of {place!r:.200}", peak) for place, peak in limits.items()}


def _read(path: Path) -> object:
    if not path.is_file():
        raise ValueError(f"There is no file of limits {str(path)!r:.200}. profile_ranges(..., out=...) writes one.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than a file of limits may be ({MAX_FILE_BYTES:,} bytes).")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not the JSON that profile_ranges() writes: {error}.") from None
