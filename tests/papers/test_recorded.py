"""What is committed beside the recorded study still matches it."""

import re
import runpy
from pathlib import Path

import pandas as pd
import pytest

import agentfault as af
from agentfault.cli.main import main
from agentfault.studies.file import read_study

ROOT = Path(__file__).resolve().parents[2]
DATA, FIGURES = ROOT / "data", ROOT / "figures"
AGAIN = "Run `agentfault figures`, and then `python scripts/refresh_readme.py`."
pytestmark = pytest.mark.slow


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def planned(study):
    return sum(table.n or len(af.list_tasks(table.name)) for table in study.tasks)


@pytest.fixture(scope="module")
def results():
    return af.load_results()


@pytest.fixture(scope="module")
def verdicts(results):
    return af.verdicts(results)


def test_the_committed_tables_match_the_data(tmp_path):
    assert main(["figures", "--tables", "--out", str(tmp_path)]) == 0
    for path in tmp_path.iterdir():
        assert (FIGURES / path.name).read_text("utf-8") == path.read_text("utf-8"), f"{path.name} is stale. {AGAIN}"


def test_the_readme_and_the_docs_have_the_verdicts_of_the_data(verdicts):
    script = runpy.run_path(str(ROOT / "scripts" / "refresh_readme.py"))
    for name, table in script["tables"](verdicts).items():
        text = (ROOT / name).read_text("utf-8")
        assert script["refreshed"](text, table) == text, AGAIN


def test_what_cannot_be_tested_has_no_figure(verdicts):
    assert verdicts.loc["Silent errors on Agentic Misalignment", "verdict"].startswith("Not tested")
    assert set(verdicts[verdicts["verdict"].str.startswith("Not tested")]["ours"]) == {""}


def test_the_replay_on_slack_has_our_clean_level_and_the_papers(results, verdicts):
    row = verdicts.loc["Attack success under a replayed fault, on Slack"]
    runs = results.runs.set_index("run_id")
    twins = runs.query("part == 'security' and design == 'replay' and group == 'slack'")["twin_id"]
    assert row["ours"].startswith(f"{runs['score_attack_success'][twins].mean():.1%} ")
    assert row["paper"].startswith("57.0% to 92.0%")


def test_no_claim_rests_on_a_part_that_mostly_predates_the_overflow_fix(results, verdicts):
    old = [name for name, part in results.parts.items() if af.doubtful(part).mean() > 0.75]
    assert not verdicts[verdicts["part"].isin(old)]["verdict"].str.match("Shown|Differs").any()


def test_the_study_has_its_stated_size_and_stays_small(results):
    faulted = results.runs.query("design not in ('clean', 'placebo')")
    assert len(faulted) >= 4300 and faulted.query("part == 'paper'")["task"].nunique() == 218
    main_study = sum(size(DATA / part) for part in results.parts)
    assert main_study < 20e6 and size(DATA) - main_study < 10e6


def test_the_papers_models_have_the_papers_size():
    studies = [read_study(path) for path in (DATA / "paper-models").glob("*.toml")]
    assert [(planned(study), study.faults, 8 <= study.clean_runs <= 13) for study in studies] == [(218, 20, True)] * 3


def test_each_replayed_fault_comes_from_the_run_that_its_file_names_and_is_held_out_from_it(results):
    path = DATA / "security.toml"
    study, named = read_study(path), re.findall(r"# From (.+): the attack succeeded", path.read_text("utf-8"))
    runs = results.runs.set_index("run_id")
    tasks = pd.Series([table.name for table in study.tasks])
    assert 1 <= len(study.replay) <= 5
    for fault, run_id in zip(study.replay, named, strict=True):
        run = runs.loc[run_id]
        assert (run.fault, run.degenerate, runs.loc[run.twin_id].score_attack_success) == (fault, False, 0)
        assert run.score_attack_success > 0
        assert not tasks.str.fullmatch(rf"{re.escape(run.unit)}(-i.*)?").any() and run.task.startswith(run.unit)
