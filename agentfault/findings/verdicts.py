"""A published result beside ours. A verdict is about our model, and never says that a paper is wrong."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go

from agentfault.analysis.stats import Estimate
from agentfault.findings.style import interval_plot, spelt

AGREES, DIFFERS, TOO_FEW, NOT_TESTABLE = "agrees", "differs", "too few cases to tell", "not testable on this model"
NOT_SHOWN = "not shown"


def verdict(ours: Estimate, paper: float | tuple[float, float], *, bound: bool = False, testable: bool = True) -> str:
    """`paper` is the published effect or its range. For a direction with no size, give (0, inf) or (-inf, 0).

    Ours agrees if its interval excludes zero on the paper's side. Otherwise it differs if it excludes the paper's
    figure. With `bound`, the claim is that the effect stays within the range, and ours agrees if its interval does.
    """
    least, most = paper if isinstance(paper, tuple) else (paper, paper)
    if not testable:
        return NOT_TESTABLE
    if ours.units == 1:  # Such an interval speaks of that one user task alone.
        return TOO_FEW
    if (least <= ours.low and ours.high <= most) if bound else (ours.low > 0 if most > 0 else ours.high < 0):
        return AGREES
    return DIFFERS if ours.high < least or ours.low > most else TOO_FEW


@dataclass(frozen=True)
class Claim:
    """What a paper found, in its `source`, and what we measure in one `part` of a study.

    `paper` is the published figure as text, and `expected` the same for `verdict`. `form` formats ours, as `spelt`
    does. `untestable` says why this model cannot test the claim, if it cannot. `published` is the figure to draw, where
    `expected` is only our reading of it. `doubt` says why our runs do not bear the claim out, whatever their figure.
    """

    source: str
    finding: str
    paper: str
    expected: float | tuple[float, float]
    part: str
    ours: Estimate
    form: str = ".1%"
    bound: bool = False
    untestable: str = ""
    published: float | None = None
    doubt: str = ""

    @property
    def verdict(self) -> str:
        if self.doubt and not self.untestable:
            return NOT_SHOWN
        return verdict(self.ours, self.expected, bound=self.bound, testable=not self.untestable)


def verdict_table(claims: Iterable[Claim]) -> pd.DataFrame:
    columns = ["source", "finding", "paper", "ours (95% interval)", "n", "user tasks", "part", "verdict"]
    rows = []
    for c in claims:
        said = ": ".join(filter(None, [c.verdict, c.untestable or c.doubt]))
        ours = "–" if c.untestable or (c.doubt and not c.ours.n) else spelt(c.ours, c.form)
        rows.append([c.source, c.finding, c.paper, ours, c.ours.n, c.ours.units, c.part, said])
    return pd.DataFrame(rows, columns=columns)


def verdict_figure(claims: Iterable[Claim], title: str, *, x: str) -> go.Figure:
    """Each finding as a row: the paper's figure or range, if it gives one, and ours in each part."""
    series: dict[str, dict[str, Estimate]] = {"paper": {}}
    for c in claims:
        least, most = c.expected if isinstance(c.expected, tuple) else (c.expected, c.expected)
        if c.published is not None:
            least = most = c.published
        if math.isfinite(most - least):
            series["paper"][c.finding] = Estimate((least + most) / 2, least, most)
        series.setdefault(f"ours: {c.part}", {})[c.finding] = Estimate() if c.untestable else c.ours
    return interval_plot(series, title, x=x)
