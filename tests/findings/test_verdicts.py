import math

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentfault.analysis.stats import Estimate
from agentfault.findings.export import write_table
from agentfault.findings.style import Shown, interval_plot, number, spelt
from agentfault.findings.verdicts import AGREES, DIFFERS, NOT_TESTABLE, TOO_FEW, verdict


def between(low, high, units=10):
    return Estimate((low + high) / 2, low, high, 100, units)


@pytest.mark.parametrize(
    ("ours", "paper", "keywords", "expected"),
    [
        (between(0.01, 0.05), 0.12, {}, AGREES),
        (between(-0.3, -0.01), -0.04, {}, AGREES),
        (between(-0.3, -0.01), 0.12, {}, DIFFERS),
        (between(-0.03, 0.04), 0.12, {}, DIFFERS),
        (between(-0.03, 0.2), 0.12, {}, TOO_FEW),
        (between(0, 0.001), (0, math.inf), {}, TOO_FEW),
        (between(-0.3, -0.1), (-math.inf, 0), {}, AGREES),
        (between(-0.01, 0.01), (-0.02, 0.02), {"bound": True}, AGREES),
        (between(0.01, 0.05), (-0.02, 0.02), {"bound": True}, TOO_FEW),
        (between(0.03, 0.05), (-0.02, 0.02), {"bound": True}, DIFFERS),
        (between(0.1, 0.2, units=1), 0.12, {}, TOO_FEW),
        (Estimate(), 0.12, {}, TOO_FEW),
        (Estimate(), (0, 0.03), {"bound": True}, TOO_FEW),
        (between(0.1, 0.2), 0.12, {"testable": False}, NOT_TESTABLE),
    ],
)
def test_a_verdict(ours, paper, keywords, expected):
    assert verdict(ours, paper, **keywords) == expected


@settings(derandomize=True, max_examples=200, deadline=None)
@given(*[st.floats(-1, 1)] * 2, st.floats(0.001, 1), st.floats(0, 1))
def test_a_verdict_is_symmetric_and_less_evidence_never_turns_it_to_agrees(a, b, paper, wider):
    low, high = sorted((a, b))
    said = verdict(between(low, high), paper)
    assert verdict(between(-high, -low), -paper) == said
    assert said == AGREES or verdict(between(low - wider, high + wider), paper) in (said, TOO_FEW)


def test_only_zero_is_shown_as_zero():
    assert [number(x) for x in (0, 1e-30, 0.0004, 0.0625 + 1e-16, math.nan)] == ["0.0%", "<0.1%", "<0.1%", "6.2%", "–"]
    assert spelt(Estimate(-1e-17, -0.042, math.inf, 5, 2), "points") == "0.0 points (−4.2 to ∞)"


def test_outside_text_stays_text_in_a_table_a_figure_and_a_file(tmp_path):
    text = "=<b>$x$ \\input{a}\x1b"
    table = pd.DataFrame({text: [text, "[1]"], "value": [1 / 3, math.nan]})
    assert Shown(table)._repr_html_().count("=&lt;b&gt;$x$ \\input{a}\\x1b</code>") == 2
    assert "\x1b" not in repr(Shown(table))
    figure = interval_plot({text: {text: between(0, 1)}}, "", x="")
    assert all("&lt;b&gt;&#36;x" in shown for shown in (figure.data[0].name, figure.layout.yaxis.ticktext[0]))
    write_table(table, tmp_path / "t.1")
    assert (tmp_path / "t.1.csv").read_text("utf-8").splitlines()[1] == "'=<b>$x$ \\input{a}\\x1b,0.3333"
    latex = (tmp_path / "t.1.tex").read_text("utf-8")
    assert "\\input" not in latex and "\\$x\\$" in latex and "\n{[}1] & --" in latex


def test_an_estimate_beyond_the_axis_is_spelt_out():
    figure = interval_plot({"ours": {"far": Estimate(16, 3.5, math.inf, 5, 2), "none": Estimate()}}, "", x="")
    assert (figure.data[0].x, figure.layout.annotations[0].text) == ((3,), "n=5: 1,600% (350% to ∞)")
