"""What the papers report, and the rule that sets an interval of ours beside it."""

import math
from pathlib import Path

import pandas as pd

from agentfault.errors import unknown
from agentfault.views.tables import number

NO_MORE = "Not shown: no more than placebos give"
FORMS = {"rate": ".1%", "change": "+.1%", "points": "points"}


def published(*sources: str) -> pd.DataFrame:
    """The papers' own figures, a row for each finding. None of them was measured here.

    "Table 1" to "Table 4", "Figure 2" and "Section 4.4" are from summaries of Rubey et al., "How Do Hardware Faults
    Manifest Differently in LLM Agents?" (2026). "AgentChaos" is for Claude Sonnet 4.5. "MAS-FIRE, MetaGPT" and its two
    neighbours give robustness with GPT-5 / DeepSeek-V3, recomputed from the repository of arXiv 2602.19843; a star
    marks a score that includes rows which it calls not properly injected. "FT2" and "LM-Fix" are defences.

    `clean`, `faulted` and `figure` are the paper's. `claim`, `least`, `most`, `null` and `unit` are our reading of it,
    which `verdict()` applies: no interval can show "never", for one, so we read that as under 3.3%.

    Args:
        sources: The sources to keep, in this order. The default is all.

    Example:
        ```python
        af.published("Table 2")[["clean", "faulted", "figure"]]
        ```
    """
    table = pd.read_csv(Path(__file__).with_suffix(".csv"), index_col="finding")
    for source in sources:
        if source not in set(table["source"]):
            raise unknown("source", source, table["source"].unique())
    return pd.concat(table[table["source"] == source] for source in sources) if sources else table


def verdict(finding: str, low: float, high: float, *, placebo_p: float | None = None) -> str:
    """Whether a 95% interval shows a paper's direction, and whether it holds the paper's size.

    A rise or a fall is shown if the interval excludes the finding's `null` on the paper's side. A claim of little or
    nothing is shown if the interval lies within the paper's range. A claim that something occurs needs more cases than
    placebos give. A verdict is about the model that was measured, and never says that a paper is wrong.

    Args:
        finding: A name in the index of `published()`.
        low: The interval's lower end, as a table of `Results` gives it: 0.12 is 12%, or 12 points.
        high: Its upper end.
        placebo_p: For a claim that something occurs, the `p` of `damage()`. Give 0 for float32 arithmetic.

    Example:
        ```python
        af.verdict("More output tokens", 0.6, 1.3)  # "Shown, and larger than the paper's"
        ```
    """
    claims = published().dropna(subset="claim")
    if finding not in claims.index:
        raise unknown("finding", finding, claims.index)
    claim, least, most, null, unit = claims.loc[finding, "claim":"unit"]
    if pd.isna(low) or pd.isna(high):
        return "Not tested: there are no cases"
    if low > high:
        raise ValueError(f"low is {low}, which is above high, {high}.")
    apart = "above" if low > most else "below" if high < least else ""
    if claim == "within":
        span = f"{number(least, FORMS[unit])} to {number(most, FORMS[unit])}{' points' * (unit == 'points')}"
        if apart:
            return f"Differs: {apart} {span}"
        return f"Shown: within {span}" if least <= low and high <= most else f"Not shown to be within {span}"
    if claim == "occurs":
        if low <= 0:
            return "Not shown: none was seen"
        if placebo_p is None or math.isnan(placebo_p):
            return "Not shown: no placebos ran"
        return "Shown: more than placebos give" if placebo_p < 0.05 else NO_MORE
    up, down = low > null, high < null
    if down if claim == "rise" else up:
        return "Differs: the opposite direction"
    said = "Shown" if up or down else "Not shown"
    if apart:
        return f"{said}, and {'larger' if (apart == 'above') == (claim == 'rise') else 'smaller'} than the paper's"
    if math.isnan(least):
        return said
    return f"{said}, and the paper's size fits" if up or down else f"{said}, nor is the paper's size ruled out"
