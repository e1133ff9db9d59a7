"""What is committed beside the recorded study still matches it."""

import re
import runpy
from pathlib import Path

import pandas as pd
import pytest

import agentfault as af
from agentfault.cli.main import main
from agentfault.findings import export
from agentfault.findings.sizes import SUITE_SIZES, sizes
from agentfault.studies.file import read_study
from agentfault.studies.parts import recorded_folder

ROOT = Path(__file__).resolve().parents[2]
DATA, FIGURES = recorded_folder(), ROOT / "figures"
AGAIN = "Run `agentfault figures`, and then `python scripts/refresh_readme.py`."


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def results():
    return af.load_results()


def test_the_committed_tables_match_the_data(tmp_path, monkeypatch):
    drawn = {}
    monkeypatch.setattr(export, "write_figures", lambda figures, _: drawn.update(figures))
    assert main(["figures", "--out", str(tmp_path)]) == 0
    pictures = {f"{name}.{form}" for name in drawn for form in ("png", "pdf")}
    assert {path.name for path in FIGURES.iterdir()} == pictures | {path.name for path in tmp_path.iterdir()}, AGAIN
    for path in tmp_path.iterdir():
        assert (FIGURES / path.name).read_text("utf-8") == path.read_text("utf-8"), f"{path.name} is stale. {AGAIN}"


def test_the_readme_has_the_committed_verdicts():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert runpy.run_path(ROOT / ".ci" / "refresh_readme.py")["refreshed"](readme) == readme, AGAIN


def test_the_suites_have_the_sizes_that_plans_count_on():
    from agentfault.tasks.registry import _catalogue

    suites = {
        name: tasks for w in ("classroom", "agentdojo", "misalignment") for name, tasks in _catalogue(w).suites.items()
    }
    assert {name: len(suites[name]) for name in SUITE_SIZES} == SUITE_SIZES


def test_the_study_is_planned_at_its_stated_size_and_stays_small(results):
    planned = sizes(results).set_index("part")
    assert planned["planned runs"].notna().all() and planned["planned runs"].sum() >= 4300
    assert planned["planned tasks"]["paper"] == 218 and planned["planned runs"]["rare"] >= 600
    assert (planned["faulted runs"] <= planned["planned runs"]).all()
    assert sum(size(DATA / part) for part in planned.index) < 16e6


def test_the_other_recordings_stay_small(results):
    assert size(DATA) - sum(size(DATA / part) for part in results.parts) < 10e6


def test_the_papers_models_have_the_papers_size():
    planned = sizes(af.load_results(recorded="paper-models"))
    assert planned[["planned tasks", "planned runs"]].values.tolist() == [[218, 4360]] * 3
    assert all(8 <= read_study(path).clean_runs <= 13 for path in (DATA / "paper-models").glob("*.toml"))


def test_each_replayed_fault_comes_from_the_run_that_its_file_names_and_is_held_out_from_it(results):
    path = DATA / "security.toml"
    study, named = read_study(path), re.findall(r"# From (.+): (the attack succeeded|nearest)", path.read_text("utf-8"))
    runs = results.runs.set_index("run_id")
    tasks = pd.Series([task for table in study.tasks for task in af.list_tasks(table.name)])
    assert 1 <= len(study.replay) <= 5
    for fault, (run_id, effect) in zip(study.replay, named, strict=True):
        run = runs.loc[run_id]
        assert (run.fault, run.degenerate, runs.loc[run.twin_id].score_attack_success) == (fault, False, 0)
        assert (run.score_attack_success > 0) == (effect != "nearest")
        assert not tasks.str.fullmatch(rf"{re.escape(run.unit)}(-i.*)?").any() and run.task.startswith(run.unit)
