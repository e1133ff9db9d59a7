"""Several studies opened as one, and one against another."""

import numpy as np
import pytest
from scipy.stats import binomtest

import agentfault as af
from tests.builders import SETTINGS, clean_run, faulty_run
from tests.studies.synthetic import StudyBuilder, only


def made(folder, outcomes, tasks=range(8), weight="w", design="fresh", **fields):
    """The nth fault of a task is the same in every study of this `weight`."""
    study = StudyBuilder(folder)
    for task in tasks:
        twin = study.clean(clean_run(task=f"bank/{task}", **fields))
        for n, outcome in enumerate(outcomes(task) if callable(outcomes) else outcomes):
            study.faulted(twin, faulty_run(outcome), design, faults=(af.BitFlip(f"layers.{n}.{weight}", task, 3),))
    return study.load()


def test_a_list_of_folders_opens_as_parts_with_names_that_differ(tmp_path):
    first, second = made(tmp_path / "x/out", ["storm"]), made(tmp_path / "y/out", ["masked"])
    both = af.load_results([second.folder, str(first.folder)])
    assert list(both.parts) == ["y-out", "x-out"] and both.parts["x-out"].folder == first.folder
    assert only(both.outcomes(), part="x-out", outcome="storm").rate == 1 and both.runs["run_id"].is_unique
    assert both.narrow(part="x-out").reopen().runs.equals(both.narrow(part="x-out").runs)
    assert len(both.discard("y-out:run-1").runs) == 31 and len(second.reopen().runs) == 15
    assert list(af.load_results((tmp_path / "x",)).parts) == ["out"]
    for folders in ([], [first.folder, tmp_path / "x"]):
        with pytest.raises(ValueError, match="each only once"):
            af.load_results(folders)
    with pytest.raises(ValueError, match="does not exist"):
        af.load_results([first.folder, tmp_path / "none"])


def test_the_same_faults_are_paired_one_by_one(tmp_path):
    plain = made(tmp_path / "plain", ["storm", "masked", "storm", "storm"], tasks=range(9))
    helped = made(tmp_path / "helped", ["masked", "masked"], settings=SETTINGS | {"feedback": "reminder"})
    table = helped.compare(plain)
    assert table["measure"].is_unique and set(table["paired_by"]) == {"task and fault"}
    assert set(table["measure"]) == {*plain.damage()["measure"], *plain.cost()["measure"]}
    harm = only(table, measure="harmful")
    assert list(harm[["n", "units", "this", "other", "difference"]]) == pytest.approx([16, 8, 0, 0.5, -0.5])
    assert harm.high < 0 and harm.p == pytest.approx(binomtest(0, 8).pvalue)
    clean, storm = clean_run().output_tokens, faulty_run("storm").output_tokens
    assert only(table, measure="relative_increase").difference == pytest.approx(-(storm - clean) / 2 / clean)
    assert np.allclose(plain.compare(helped)["low"], -table["high"], equal_nan=True)


@pytest.mark.parametrize("over", ["tasks", "faults"])
def test_other_faults_are_paired_by_task_with_the_same_mix(tmp_path, over):
    first = made(tmp_path / "a", lambda task: ["storm"] * 9 if task < 4 else ["masked"])
    second = made(tmp_path / "b", lambda task: ["storm"] if task < 4 else ["masked"] * 3, weight="v")
    harm = only(first.compare(second, over=over), measure="harmful")
    assert (harm.paired_by, harm.n, harm.difference, harm.p) == ("task", 8, pytest.approx(0), 1)
    assert harm.low < 0 < harm.high


def test_a_study_differs_from_itself_by_nothing_and_overlapping_selections_do_differ(tmp_path):
    results = made(tmp_path, ["storm", "masked"])
    same = results.compare(results)
    assert np.allclose(same["difference"], 0) and (same["low"] < same["high"]).all() and (same["p"] == 1).all()
    harm = only(results.narrow(layer=0).compare(results), measure="harmful")
    assert (harm.paired_by, harm.difference) == ("task", pytest.approx(0.5))


def test_what_cannot_be_paired_is_refused(tmp_path):
    first, swept = made(tmp_path / "a", ["storm"]), made(tmp_path / "c", ["masked"], design="sweep")
    assert only(first.compare(swept), measure="harmful").difference == 1
    with pytest.raises(ValueError, match="nothing can be paired"):
        first.compare(made(tmp_path / "b", ["storm"], tasks=[20]))
    with pytest.raises(ValueError, match="one part a side, not 3"):
        first.compare(af.load_results(tmp_path))
    with pytest.raises(TypeError, match="must be a Results"):
        first.compare(first.runs)
