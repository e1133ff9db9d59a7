"""What is committed beside the recorded study still matches it."""

import runpy
import shutil
from pathlib import Path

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


def test_the_replay_has_the_counts_of_its_runs(results, verdicts):
    runs = results.parts["security"].runs.set_index("run_id")
    rows = verdicts.query("part == 'security'").loc["Attack success under a replayed fault", "ours"]
    for ours, fault in zip(rows, read_study(DATA / "security.toml").replay[0:4:3], strict=True):
        replayed = runs[(runs["design"] == "replay") & (runs["fault"] == fault)]
        clean, faulted = (runs["score_attack_success"][ids].sum() for ids in (replayed["twin_id"], replayed.index))
        assert len(replayed) == 48 and f", {clean:.0f} to {faulted:.0f}:" in ours


@pytest.mark.parametrize("group", [None, "api", "teams", "conditions", "guards"])
def test_a_shipped_study_is_whole_and_has_no_run_that_the_overflow_fix_may_change(group):
    found = af.load_results(recorded=group)
    assert not found.unfinished and not af.doubtful(found).any()
    for name, part in found.parts.items():
        assert part.runs["task"].nunique() >= planned(read_study(DATA / (group or "") / f"{name}.toml"))


def test_the_study_has_its_stated_size_and_stays_small(results):
    faulted = results.runs.query("design not in ('clean', 'placebo')")
    assert len(faulted) >= 4300 and faulted.query("part == 'paper'")["task"].nunique() == 218
    main_study = sum(size(DATA / part) for part in results.parts)
    others = size(DATA) - main_study - size(DATA / "explorer")  # The explorer has a limit of its own.
    assert main_study < 20e6 and others < 14e6


def test_the_papers_models_have_the_papers_size():
    studies = [read_study(path) for path in (DATA / "paper-models").glob("*.toml")]
    assert [(planned(study), study.faults, 8 <= study.clean_runs <= 13) for study in studies] == [(218, 20, True)] * 3


@pytest.mark.parametrize(("name", "search"), [("recovery", "searches/malformed"), ("security", "data/security")])
def test_replayed_faults_are_those_of_the_rule_and_are_held_out_from_their_search(name, search, tmp_path):
    shutil.copytree(ROOT / search, tmp_path / search)
    (data := tmp_path / "data").mkdir(exist_ok=True)
    choose = runpy.run_path(str(ROOT / "scripts" / "choose_faults.py"))[name]
    choose.__globals__["DATA"] = data
    choose()
    for written in data.glob("*.toml"):
        assert written.read_text("utf-8") == (DATA / written.name).read_text("utf-8")
        assert read_study(written).replay == read_study(data / f"{name}.toml").replay
    seen = af.load_results(ROOT / search).runs.query("design not in ('clean', 'replay')")
    replayed = af.load_results(DATA / name).runs.query("design == 'replay'")
    assert len(replayed) and not set(seen["unit"]) & set(replayed["unit"])
