"""What one forward pass holds."""

from dataclasses import dataclass, field

from torch import Tensor

from agentfault.engine.patches import Split
from agentfault.engine.taps import Gauge, Tap
from agentfault.engine.workspace import Workspace


@dataclass
class Span:
    """Consecutive tokens of one reply. Logits are wanted for the last `n_logits`.

    With `outputs`, each block that runs leaves its output there.
    """

    tokens: list[int]
    start: int
    workspace: Workspace
    tap: Tap
    n_logits: int = 0
    split: Split = Split((), {})  # noqa: RUF009
    outputs: dict[int, list[Tensor]] | None = None

    @property
    def first_layer(self) -> int:
        return self.workspace.first_layer if self.start < self.workspace.shared else 0

    @property
    def n_needed(self) -> int:
        """For how many of the last tokens anything reads the last block's output."""
        return self.n_logits if self.outputs is None else len(self.tokens)


@dataclass
class Pass:
    """The pass in progress, which the wrappers of a model's parts read. Each span comes with its rows.

    Those that are `running` have reached their first layer. In the last block, only the `needed` rows are multiplied.
    """

    running: list[tuple[Span, slice]] = field(default_factory=list)
    waiting: list[tuple[Span, slice]] = field(default_factory=list)
    layer: int = 0
    needed: Tensor | None = None
    gauge: Gauge = field(default_factory=Gauge)
