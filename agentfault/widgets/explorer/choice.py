"""What the controls say, and the faults that it stands for."""

from dataclasses import dataclass
from typing import Self

from agentfault.faults.base import Fault
from agentfault.faults.biterrors import BitErrors
from agentfault.faults.bitflip import BitFlip, StuckAt
from agentfault.faults.transient import ActivationFlip, CacheFlip
from agentfault.faults.weight import WeightFault, layer_of, lifetime, module_of

_TIMED = ("start", "stop")
KINDS = {
    "flip": ("Flip bits of a weight", ("scale", *_TIMED)),
    "stuck 0": ("Bits of a weight stuck at 0", ("scale", *_TIMED)),
    "stuck 1": ("Bits of a weight stuck at 1", ("scale", *_TIMED)),
    "errors": ("A bit error rate over the model", ("rate", "seed", *_TIMED)),
    "activation": ("Flip bits of a layer's output", ("feature", "start")),
    "key": ("Flip bits of a cached key", ("head", "feature", "position", "start")),
    "value": ("Flip bits of a cached value", ("head", "feature", "position", "start")),
}
"""Each kind's label, and the fields of a `Choice` that only some kinds read."""


@dataclass(frozen=True)
class Choice:
    """`bits` are in the order of their choosing. `kept` faults act together with this one."""

    task: str
    parameter: str
    index: tuple[int, ...]
    bits: tuple[int, ...]
    kind: str = "flip"
    scale: bool = False
    start: str = ""
    stop: str = ""
    rate: float = 1e-8
    seed: int = 0
    head: int = 0
    feature: int = 0
    position: int = -1
    kept: tuple[Fault, ...] = ()

    @classmethod
    def of(cls, task: str, fault: WeightFault, *, last: int | None = None) -> Self:
        """The choice of a plain flip. Its bit `last`, if it has it, counts as chosen last."""
        return cls(task, fault.parameter, fault.index, tuple(sorted(fault.bits, key=lambda bit: bit == last)))

    @property
    def in_weight(self) -> bool:
        return "scale" in KINDS[self.kind][1]

    @property
    def layer(self) -> int:
        return layer_of(self.parameter) or 0

    @property
    def place(self) -> str:
        matrix = f"{module_of(self.parameter).rpartition('.')[2]}{list(self.index)}"
        return f"layer {self.layer} {matrix if self.in_weight else f'{self.kind} {self.feature}'}"

    def faults(self) -> tuple[Fault, ...]:
        return (*self.kept, self._fault()) if self.bits or self.kind == "errors" else self.kept

    def _fault(self) -> Fault:
        start = _moment("start", self.start)
        stop = _moment("stop", self.stop) if "stop" in KINDS[self.kind][1] else None
        if self.kind == "errors":
            return BitErrors(self.rate, seed=self.seed, start=start, stop=stop)
        if self.kind == "flip":
            return BitFlip(self.parameter, self.index, self.bits, scale=self.scale, start=start, stop=stop)
        if self.in_weight:
            value = int(self.kind == "stuck 1")
            return StuckAt(self.parameter, self.index, self.bits, value, scale=self.scale, start=start, stop=stop)
        turn, token = lifetime(start, None)["start"] or (0, 0)
        if self.kind == "activation":
            return ActivationFlip(self.layer, self.feature, self.bits, turn=turn, token=token)
        place = (self.head, self.feature)
        return CacheFlip(self.layer, self.kind, place, self.bits, position=self.position, turn=turn, token=token)


def _moment(name: str, text: str) -> tuple[int, ...] | None:
    try:
        return tuple(map(int, text.strip(" ()").replace(",", " ").split())) or None
    except ValueError:
        raise ValueError(
            f"{name} is a turn, or a turn and a token, such as 1 or 1, 5. It is not {text!r:.60}."
        ) from None
