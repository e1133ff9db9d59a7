"""What happens inside the model over one turn: the layer distances, and the likeliest tokens of both models."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from agentfault.analysis.differences import Divergence
from agentfault.analysis.tracing import Trace, pictured_turn
from agentfault.faults.base import Fault
from agentfault.records import Candidates, Run
from agentfault.views.heatmap import heatmap
from agentfault.views.markup import code


@dataclass(eq=False)
class Picture:
    """Both models reading turn `number` of the clean run. `top` has the faulted model's lists by place in the reply."""

    clean: Run
    faults: tuple[Fault, ...]
    split: Divergence | None
    number: int
    distances: np.ndarray
    tokens: tuple[str, ...]
    top: dict[int, Candidates] = field(default_factory=dict)

    @classmethod
    def of(cls, found: Trace, distances: np.ndarray, tokens: tuple[str, ...]) -> Self:
        """With the lists that the faulted run holds: up to where they part, both runs read the same."""
        number, split, top = pictured_turn(found), found.first_divergence, {}
        for turn in found.faulty.turns[number:][:1]:
            same = turn.prompt_hash == found.clean.turns[number].prompt_hash
            top = {at: top for at, top in turn.top.items() if same and (not split or at <= split.token)}
        return cls(found.clean, found.faulty.faults, split, number, distances, tokens, top)

    @cached_property
    def panel(self) -> dict[str, Any]:
        return heatmap(self.clean, self.number, self.faults, self.split, self.distances, self.tokens).panel()

    @property
    def reply_at(self) -> int:
        return len(self.tokens) - len(self.clean.turns[self.number].token_ids)

    @property
    def focus(self) -> int:
        """The token after which the runs part, or else the reply starts."""
        return self.reply_at - 1 + (self.split.token if self.split and self.split.turn == self.number else 0)

    def lists(self, token: int) -> tuple[Candidates | None, Candidates | None]:
        """What the clean and the faulted model would write after `token`, where the runs say."""
        place = token + 1 - self.reply_at
        return self.clean.turns[self.number].top.get(place), self.top.get(place)

    def agree(self, token: int) -> bool:
        """Whether both runs wrote the same after `token`. It takes a picture of a finished run."""
        parts = self.split and self.split.turn == self.number
        return self.reply_at - 1 <= token < (self.focus if parts else len(self.tokens) - 1)


def _token(text: str) -> str:
    return code(text[:16].replace("\n", "↵"))


def lists_html(piece: str, clean: Candidates | None, faulty: Candidates | None, missing: str) -> str:
    def spelt(top: Candidates | None) -> str:
        if top and np.isnan(top[0][1]):
            return "has none: its chances are NaN"
        return " &nbsp;".join(f"{_token(text)}&nbsp;{chance:.0%}" for text, chance in top) if top else missing

    rows = (f'<b class="af-{side}">{side}</b> {spelt(top)}' for side, top in (("clean", clean), ("faulty", faulty)))
    head = f'Likeliest after {_token(piece)} <span class="af-soft">(click another token)</span>'
    return "<br>".join([head, *rows])
