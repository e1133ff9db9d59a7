"""A study that is stale, unfinished, partly copied or partly discarded says so."""

import json
import re
import shutil
import warnings
from pathlib import Path

import pandas as pd
import pytest

import agentfault as af
from agentfault.cli.main import main
from agentfault.studies import saving as writing
from agentfault.studies.saving import StoreWriter
from tests.builders import clean_run, faulty_run
from tests.campaigns.studies import contents, stored_lines, tasks
from tests.scripted import scripted_model
from tests.studies.synthetic import StudyBuilder, only

pytestmark = pytest.mark.filterwarnings("ignore:Unfinished")
STRATA = [af.Stratum("top", 3, include_bits=14), af.Stratum("rest", 1, rest=True)]
REPLAYS = [af.ApiFault(name) for name in ("llm_empty_single", "llm_error_single", "llm_timeout_single")]


@pytest.fixture(scope="module")
def model():
    return scripted_model(lambda request, _: "No." if request.faults else "Yes.")


def campaign(model, out, task=None, **keywords):
    faults = [4, *STRATA, *REPLAYS, af.sweep(layers=0, modules="o_proj", bits=[13, 14], n=2)]
    return af.run_campaign(model, task or tasks(), out=out, progress=False, **{"faults": faults} | keywords)


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    """32 runs in several files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "MAX_FILE_BYTES", 6_000)
        return campaign(model, tmp_path_factory.mktemp("whole"))


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole.folder, tmp_path / "study")


def as_format_2(folder):
    header = json.loads((folder / "study.json").read_text())
    older = {key: value for key, value in header.items() if key not in ("plan", "tasks", "files")}
    (folder / "study.json").write_text(json.dumps(older | {"format": 2}))


def capital(prompt="Capital of France?", gold="Yes.", **keywords):
    return af.make_task(prompt, name="capital", check=lambda answer: answer == gold, **keywords)


def look(city: str):
    """Look a city up."""


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize(
    ("edit", "part"),
    [({"prompt": "Capital of Peru?"}, "prompt"), ({"gold": "Lyon"}, "check"), ({"tools": [look]}, "tools")],
)
def test_a_finished_study_refuses_an_edited_task(model, tmp_path, edit, part, older):
    campaign(model, tmp_path, capital(), faults=1)
    if older:
        as_format_2(tmp_path)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"'capital' has changed.*{part}"):
            campaign(model, tmp_path, capital(**edit), faults=1)
    assert len(campaign(model, tmp_path, capital(), faults=1).runs) == stored_lines(tmp_path) == 2
    asked = len(model.engine.requests)
    campaign(model, tmp_path, capital(), faults=1)
    assert len(model.engine.requests) == asked


def test_rates_use_only_the_draws_before_a_tasks_first_missing_one(whole, folder):
    replays = whole.runs.query("task == 'say/0' and design == 'replay'").run_id.tolist()
    cell = "say/0:sweep:model.layers.0.self_attn.o_proj.weight"
    results = af.load_results(folder).discard(["say/0:fresh:1", "say/0:stratum:top:1", replays[1], f"{cell}:14:0"])
    late = {"say/0:fresh:2", "say/0:fresh:3", "say/0:stratum:top:2", replays[2], f"{cell}:13:1", f"{cell}:14:1"}
    assert set(results.runs.query("not in_rates").run_id) == late
    with pytest.warns(UserWarning, match="Unfinished: 28 of 32"):
        table = results.outcomes().query("outcome == 'masked'")
    sizes = table.groupby("design").n.sum().to_dict()
    assert sizes == {"fresh": 5, "stratum": 6, "weighted": 6, "replay": 4, "sweep": 5}
    weights = results.runs.query("task == 'say/0'").groupby("stratum").weight.sum()
    assert (weights / weights.sum()).to_dict() == pytest.approx({"top": 1 / 8, "rest": 7 / 8})


def test_it_says_unfinished_wherever_it_is_shown(whole, folder):
    assert whole.unfinished == "" and "Unfinished" not in repr(whole)
    results = af.load_results(folder).discard("say/1:fresh:3")
    parts = af.load_results(folder.parent)
    assert main(["report", str(folder.parent)]) == 0
    pages = [(folder.parent / "report/report.html").read_text(encoding="utf-8")]
    views = [
        repr(results),
        results._repr_html_(),
        repr(results.hold_out("say/0")),
        repr(parts),
        repr(parts.parts["study"]),
    ]
    for view in (*pages, *views, af.explore(results, blocking=True)._status.value):
        assert "Unfinished: 31 of 32" in view


@pytest.mark.parametrize("out", [True, False])
def test_an_interrupt_says_what_is_kept(model, tmp_path, monkeypatch, out):
    add = StoreWriter.add

    def interrupted(writer, *arguments, **place):
        if stored_lines(writer.folder) == 3:
            raise KeyboardInterrupt
        add(writer, *arguments, **place)

    monkeypatch.setattr(StoreWriter, "add", interrupted)
    with pytest.raises(KeyboardInterrupt, match=re.escape(f"kept in {tmp_path}") if out else "no `out`") as stop:
        campaign(model, tmp_path if out else None)
    assert stop.value._render_traceback_() == [str(stop.value)]
    assert not out or af.load_results(tmp_path).unfinished == "Unfinished: 3 of 32 runs"


@pytest.mark.parametrize(("older", "which"), [(False, 0), (False, 1), (False, -1), (True, 0), (True, 1)])
@pytest.mark.parametrize("keep", [None, 0, 50, -1])
def test_a_missing_or_cut_file_is_named(model, folder, older, which, keep):
    if older:
        as_format_2(folder)
    path = sorted(folder.glob("runs-*"))[which]
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    for attempt in (lambda: af.load_results(folder), lambda: campaign(model, folder)):
        with pytest.raises(ValueError, match=f"{re.escape(str(path))} (is missing|ends in mid-line)"):
            attempt()


def test_an_older_study_shows_its_gaps_and_its_torn_end(model, whole, folder):
    af.load_results(folder).discard("say/0:fresh:0")
    as_format_2(folder)
    assert af.load_results(folder).unfinished == "Unfinished: 31 of at least 32 runs"
    assert campaign(model, folder).unfinished == ""
    as_format_2(folder)
    with max(folder.glob("runs-*")).open("ab") as file:
        file.write(b'{"run_id": "half')
    assert af.load_results(folder).unfinished == "Unfinished: 32 of at least 33 runs"
    assert contents(folder) == contents(whole.folder)


@pytest.mark.parametrize("older", [False, True])
def test_discarded_runs_and_no_others_are_recorded_again(model, whole, folder, older):
    if older:
        as_format_2(folder)
    parts = af.load_results(folder.parent)
    twin = parts.runs.run_id[0]
    with pytest.raises(ValueError, match="is the twin of"):
        parts.discard([twin, "study:say/1:fresh:3"])
    with pytest.raises(ValueError, match="Unknown run"):
        parts.discard(["study:say/1:fresh:3", "say/1:fresh:9"])
    left = parts.discard([*parts.runs.query("task == 'say/0'").run_id, "study:say/1:fresh:3"])
    assert left.unfinished == "Unfinished: 15 of 32 runs in study"
    pd.testing.assert_frame_equal(campaign(model, folder).runs, whole.runs)
    assert stored_lines(folder) == 32


def test_a_discard_that_is_stopped_at_any_step_leaves_a_study_that_opens(whole, tmp_path, monkeypatch):
    chosen, replace = set(whole.runs.query("task == 'say/0'").run_id), Path.replace
    for last in range(20):
        folder, steps = shutil.copytree(whole.folder, tmp_path / str(last)), iter(range(last))
        as_format_2(folder)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", lambda *paths, steps=steps: (next(steps), replace(*paths)))
            try:
                af.load_results(folder).discard(chosen)
                break
            except StopIteration:
                left = af.load_results(folder)
        assert set(whole.runs.run_id) - set(left.runs.run_id) <= chosen
        assert bool(left.unfinished) == (len(left.runs) < 32)
    assert last > 2 and len(af.load_results(folder).runs) == 16


def test_the_other_engine_extends_a_study_without_a_warning_and_a_task_counts_once(model, tmp_path):
    campaign(model, tmp_path, faults=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        results = campaign(model, tmp_path, faults=2, engine="plain")
    assert only(results.scores(), design="clean", metric="utility").n == 2


def test_a_fault_of_the_users_own_class_is_refused_before_any_run(model, tmp_path):
    class BitFlip(af.BitFlip):
        pass

    mine = BitFlip(**af.sample_faults(model, 1)[0].arguments())
    for faults in (mine, [1, (REPLAYS[0], mine)]):
        with pytest.raises(TypeError, match="must open without your code"):
            campaign(model, tmp_path / "out", faults=faults)
    assert not (tmp_path / "out").exists()


def test_files_of_several_jobs_open_as_one_study_and_a_search_enters_no_rate(tmp_path):
    study = StudyBuilder(tmp_path)
    twin = study.task("bank/pay", ["masked"])
    study.faulted(twin, faulty_run("storm"), "search", "attack")
    study.faulted(study.clean(clean_run(task="bank/save")), faulty_run("masked"))
    study.write()
    first, *others = (study.folder / "runs-0001.jsonl").read_bytes().splitlines(keepends=True)
    (study.folder / "runs-0001.jsonl").write_bytes(b"".join(others))
    for job in ("a", "b"):
        (study.folder / f"runs-{job}-0001.jsonl").write_bytes(first + b'{"run_id": "half')
    results = af.load_results(study.folder)
    assert list(results.runs.design) == ["clean", "fresh", "search", "clean", "fresh"]
    assert set(results.outcomes().design) == {"fresh"} and only(results.outcomes(), outcome="storm").rate == 0


def test_refreshing_the_explorer_keeps_the_selection(model, folder):
    af.load_results(folder).discard(["say/0:fresh:3", "say/1:fresh:3"])
    chosen = af.load_results(folder.parent).parts["study"].hold_out("say/0").narrow(layer=iter(range(9)))
    browser = af.explore(chosen, blocking=True)
    before = set(browser._runs.run_id)
    campaign(model, folder)
    browser.refresh()
    assert set(browser._runs.run_id) == before | {"study:say/1:fresh:3"} and set(browser._runs.task) == {"say/1"}
