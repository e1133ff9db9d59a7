import pytest

import agentfault as af
from tests.builders import faulty_run
from tests.studies.synthetic import StudyBuilder


def flip(layer):
    return (af.BitFlip(f"model.layers.{layer}.mlp.up_proj.weight", (0, 0), (layer, 14)),)


@pytest.fixture
def results(tmp_path):
    """run-1 and run-2 are silent errors. run-3 is a placebo's, and run-5 is on a task that fails clean."""
    study = StudyBuilder(tmp_path)
    twin = study.task("bank/<b>", [])
    for layer, design in ((2, "fresh"), (3, "fresh"), (4, "placebo")):
        study.faulted(twin, faulty_run("wrong_action"), design, faults=flip(layer))
    study.faulted(study.task("bank/fails", [], utility=0.0), faulty_run("wrong_action"), faults=flip(2))
    study.faulted(twin, faulty_run("masked"), faults=flip(3))
    return study.load()


def listed(browser):
    return [label.partition(":")[0] for label, _ in browser.run.options]


def test_a_count_lists_exactly_its_runs_and_the_menus_narrow_it(results):
    browser = af.browse(results, lambda study: study.damage().query("measure == 'silent_error'"))
    assert browser.count.label == "count = 2: fresh, silent_error" and listed(browser) == ["run-1", "run-2"]
    assert "bank/&lt;b&gt;" in browser.view.value
    browser.count.label = "n = 3: fresh, silent_error"
    assert listed(browser) == ["run-1", "run-2", "run-6"]
    browser.run.index = 2
    assert "masked" in browser.view.value
    browser.menus["layer"].value = 3
    assert browser.count.label == "count = 1: fresh, silent_error" and listed(browser) == ["run-2"]
    browser.menus["bit"].value = 2
    assert not listed(browser) and "counts no run" in browser.view.value
    for menu in browser.menus.values():
        menu.label = "(all)"
    assert listed(browser) == ["run-1", "run-2"]


def test_a_twin_that_counts_for_several_runs_says_so_and_opens_alone(results):
    browser = af.browse(results, lambda study: study.scores().query("design == 'fresh'"), "clean_count")
    assert browser.run.label == "run-0: clean, counted 3 times" and "Trace" not in browser.view.value


def test_a_column_that_is_no_count_is_refused(results):
    with pytest.raises(ValueError, match="Did you mean 'count'"):
        af.browse(results, af.Results.damage, "counts")
    with pytest.raises(ValueError, match="count of runs"):
        af.browse(results, af.Results.damage, "rate")
