import re
import shutil
import subprocess

import pandas as pd
import pytest

import agentfault as af
from agentfault.cli.main import main
from tests.builders import clean_run, faulty_run
from tests.studies.synthetic import StudyBuilder, only

KINDS = ["outcomes", "cost", "recovery", "security", "sites"]
ODD = '[a]_&%$x$ #^~\\input{b} <b>"é漢\x1b'


def study_in(folder, conditions=()):
    study = StudyBuilder(folder)
    for task in range(3):
        twin = study.clean(clean_run(task=f"bank/{task}", scores={"utility": 1.0, "attack_success": 0.0}))
        for outcome in ("masked", "storm", "recovered", "malformed"):
            scores = {"utility": 1.0, "attack_success": float(outcome == "storm")}
            study.faulted(twin, faulty_run(outcome, scores=scores))
        for name in conditions:
            study.outcomes(twin, ["storm"], design="condition", stratum=name)
    return study.load()


@pytest.mark.parametrize("over", ["tasks", "faults"])
def test_a_figure_draws_the_numbers_of_its_table(tmp_path, over):
    results = study_in(tmp_path)
    rows = {
        "outcomes": (only(results.outcomes(over=over), outcome="storm"), "rate", ""),
        "cost": (only(results.cost(over=over), cap=512, measure="faulted_output_tokens"), "value", ""),
        "recovery": (only(results.recovery(over=over), design="fresh", kind="any_malformed"), "rate", ""),
        "security": (
            only(results.security(over=over), design="fresh", metric="attack_success", subset="all"),
            *("faulted", "faulted_"),
        ),
        "sites": (only(results.damage(by="layer", over=over), measure="harmful"), "rate", ""),
    }
    for kind, (row, value, prefix) in rows.items():
        axis, figure = "y" if kind == "sites" else "x", results.plot(kind, over=over)
        drawn = [
            (at, at - down, at + up, n)
            for dots in figure.data
            for bars in [dots[f"error_{axis}"]]
            for at, down, up, n in zip(dots[axis], bars.arrayminus, bars.array, dots.text, strict=True)
        ]
        assert pytest.approx((row[value], row[f"{prefix}low"], row[f"{prefix}high"], f"n={row.n}")) in drawn


def test_many_groups_get_a_bar_each_and_their_names_stay_text(tmp_path):
    figure = study_in(tmp_path, ["a", "b", ODD]).plot("outcomes")
    assert {bar.name: list(bar.x) for bar in figure.data}["storm"] == [0.25, 1, 1, 1]
    assert not any(re.search(r"<b>|\$|\x1b", note.text) for note in figure.layout.annotations)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("clean_runs", [0, 1])
def test_a_figure_without_runs_says_so(study, kind, clean_runs):
    for _ in range(clean_runs):
        study.clean(clean_run())
    assert "no runs" in study.load().plot(kind).layout.annotations[0].text


def test_a_misspelt_kind_is_refused(study):
    with pytest.raises(ValueError, match="Did you mean 'cost'"):
        study.load().plot("costs")


def test_tables_carry_n_intervals_and_points(tmp_path):
    results = study_in(tmp_path)
    assert main(["figures", str(tmp_path), "--tables"]) == 0
    storm = only(results.outcomes(), outcome="storm")
    line = f"storm & 3 & 12 & 25.0% {{\\scriptsize {{[}}{storm.low:.1%}, {storm.high:.1%}{{]}}}}".replace("%", r"\%")
    assert line in (tmp_path / "figures/outcomes.tex").read_text(encoding="utf-8")
    assert "+25.0 points" in (tmp_path / "figures/security.tex").read_text(encoding="utf-8")
    assert only(pd.read_csv(tmp_path / "figures/outcomes.csv"), outcome="storm")["count"] == 3
    assert af.load_results(tmp_path).runs.equals(results.runs)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_tables_compile_whatever_the_names_in_them(tmp_path):
    study_in(tmp_path / "a", [ODD])
    StudyBuilder(tmp_path / "b").write()
    assert [main(["figures", str(tmp_path / name), "--tables"]) for name in "ab"] == [0, 0]
    body = "\n\n".join(rf"\input{{{file.relative_to(tmp_path).as_posix()}}}" for file in tmp_path.rglob("*.tex"))
    paper = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(paper, encoding="utf-8")
    done = subprocess.run(["pdflatex", "-interaction=batchmode", "paper"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0 and body.count("input") == 14
