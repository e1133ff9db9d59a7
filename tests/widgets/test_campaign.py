import threading

import pytest

import agentfault as af
from agentfault.studies.saving import StoreWriter
from agentfault.widgets.explorer import campaign
from agentfault.widgets.explorer.harm import map_html, rate_looks, study_harm
from tests.builders import faulty_run
from tests.studies.synthetic import StudyBuilder
from tests.widgets.support import press

UP = "mlp.up_proj"


def flip(layer, *bits):
    return (af.BitFlip(f"model.layers.{layer}.{UP}.weight", (0, 0), bits),)


@pytest.fixture
def study(tmp_path):
    study = StudyBuilder(tmp_path / "study", aimed=0.5, rest=0.5)
    twin = study.task("bank/a", [])
    study.faulted(twin, faulty_run("storm"), faults=flip(2, 3, 14))
    study.faulted(twin, faulty_run("masked"), faults=flip(10, 3, 4))
    study.faulted(study.task("bank/<b>", []), faulty_run("wrong_action"), faults=flip(10, 5, 14))
    return study


def labels(menu):
    return [label for label, _ in menu.options]


def test_each_menu_narrows_the_next_down_to_a_trace(study):
    picker = af.pick_trace(study.load(), by=["bits", "layer", "team", "outcome"])
    assert labels(picker.menus["bits"]) == ["(all) (3)", "3 (2)", "4 (1)", "5 (1)", "14 (2)"]
    assert labels(picker.menus["team"]) == ["(all) (3)", "(none) (3)"]
    picker.menus["bits"].value = (14,)
    picker.menus["layer"].value = (10,)
    assert labels(picker.menus["outcome"]) == ["(all) (1)", "wrong_action (1)"]
    assert picker.trace.outcome == "wrong_action" and "bank/&lt;b&gt;" in picker.view.value
    picker.menus["bits"].value = (3,)
    assert picker.menus["layer"].value == (10,) and picker.trace.outcome == "masked"


def test_no_runs_and_unknown_columns_are_said(study):
    results = study.load()
    assert "no run" in af.pick_trace(results, runs=results.runs.head(0)).view.value
    with pytest.raises(ValueError, match="Did you mean 'outcome'"):
        af.pick_trace(results, by="outcomes")


def test_the_map_counts_no_run_that_was_drawn_for_another_reason(study):
    twin = study.added[0][:2]
    for design, stratum in (("stratum", "aimed"), ("stratum", "rest"), ("replay", None), ("placebo", None)):
        study.faulted(twin, faulty_run("storm"), design, stratum, flip(10, 3, 14))
    results = study.load()
    results.provenance["strata"]["aimed"]["include_bits"] = [14]
    harm = study_harm([results])
    assert [harm[bit][10, UP] for bit in (None, 3, 14)] == [(1, 2), (0, 1), (2, 2)]


def test_a_cell_with_too_few_runs_has_its_counts_and_no_colour():
    looks = rate_looks({(0, UP): (2, 2), (1, UP): (3, 3)})
    few, enough = map_html([(0, UP), (1, UP)], looks, None).split("<button")[1:]
    assert ">··<" in few and "2 of 2 runs" in few and "background" not in few
    assert ">100<" in enough and "background" in enough


def test_a_running_campaign_is_followed_and_keeps_the_filters(study, monkeypatch, tmp_path):
    monkeypatch.setattr(campaign, "POLL", 0.01)
    monkeypatch.chdir(tmp_path)
    browser = af.explore(study.load())
    press(browser._map, "cell", 2, UP)
    assert browser.trace.outcome == "storm"
    grown = threading.Event()
    browser.run.observe(lambda change: len(change.new) == 2 and grown.set(), "options")
    study.faulted(study.added[0][:2], faulty_run("benign"), faults=flip(2, 0, 1))
    with StoreWriter(study.folder) as writer:
        run_id, run, place = study.added[-1]
        writer.add(run_id, run, **place)
        assert grown.wait(60)
    browser.close()
    with browser._lock:
        assert browser.menus["layer"].value == (2,) and browser.trace.outcome == "storm"
    browser._buttons[1].click()
    assert "storm" in (tmp_path / "trace-1.html").read_text(encoding="utf-8")


def test_the_recorded_study_has_a_map_for_each_part():
    browser = af.explore(af.load_results(), blocking=True)
    assert "Choose a part" in browser._map.value
    browser.choose(part="classroom", bits=14, outcome="storm")
    assert "bit 14" in browser._map.value and browser.trace.outcome == "storm" and 14 in browser.trace.changes[0].bits
