from dataclasses import replace

import pandas as pd
import pytest

import agentfault as af
from agentfault.faults.api import ApiFault
from agentfault.faults.bitflip import BitFlip
from agentfault.studies.parts import recorded_folder
from tests.builders import DONE, PAY, READ, SETTINGS, clean_run, faulty_run, run
from tests.studies.synthetic import StudyBuilder, only
from tests.studies.test_results import TABLES


def flip(layer, module, *bits, row=0):
    return (BitFlip(f"model.layers.{layer}.mlp.{module}.weight", (row, 0), bits),)


@pytest.fixture
def both(tmp_path):
    """Two parts with the same run ids, task and stratum names, and other shares, caps and placebos."""
    for name, share, cap in (("a", 0.25, 512), ("b", 0.5, 1024)):
        part = StudyBuilder(tmp_path / name, high=share, rest=1 - share)
        twin = part.task("bank/pay", ["storm", "masked"], settings=SETTINGS | {"max_tokens": cap})
        part.outcomes(twin, ["storm"], design="stratum", stratum="high")
        part.outcomes(twin, ["masked"], design="stratum", stratum="rest")
        part.outcomes(twin, ["masked"] * (name == "b"), design="placebo")
        part.task("bank/save", ["benign"], settings=SETTINGS | {"max_tokens": cap})
        part.write()
    StudyBuilder(tmp_path / "group" / "nested").write()
    return af.load_results(tmp_path)


@pytest.mark.parametrize("name", TABLES)
def test_each_part_has_the_table_that_it_has_alone(both, name):
    table = getattr(both, name)()
    assert table.columns[0] == "part" and list(both.parts) == list(both.provenance) == ["a", "b"]
    pd.testing.assert_frame_equal(table, getattr(both, name)(by="part"), check_like=True)
    for part in both.parts:
        alone = getattr(af.load_results(both.folder / part), name)()
        rows = table[table["part"] == part].reset_index(drop=True)
        pd.testing.assert_frame_equal(rows[list(alone)], alone, check_dtype=False)
        assert rows.drop(columns=["part", *alone]).isna().all(axis=None)
    for nothing in (both.narrow(part=[]), both.narrow(layer=9)):
        assert getattr(nothing, name)()[["part", "design", "n"]].empty


def test_run_ids_are_unique_and_open_their_own_runs(both):
    assert both.runs["run_id"].is_unique and "part" not in af.load_results(both.folder / "a").runs
    assert [both.run(f"{part}:run-1").settings["max_tokens"] for part in "ab"] == [512, 1024]
    assert both.trace("b:run-1").outcome == both.parts["b"].trace("b:run-1").outcome == "storm"
    assert both.hold_out("bank/pay").runs.groupby("part").size().to_dict() == {"a": 2, "b": 2}
    assert set(both.narrow(part="b").outcomes()["part"]) == {"b"} and "8 b, 7 a" in repr(both)


def test_narrowing_keeps_controls_and_the_weights_of_the_whole_draw(tmp_path):
    study = StudyBuilder(tmp_path, high={"share": 0.1, "include_bits": [14]}, rest={"share": 0.9, "rest": True})
    for task, rest in (("a", flip(1, "up", 0, 3)), ("b", flip(2, "down", 0, 3)), ("unfinished", None)):
        twin = study.clean(clean_run(task=task))
        study.faulted(twin, faulty_run("storm"), "stratum", "high", flip(1, "up", 2, 14, row=len(study.added)))
        study.faulted(twin, faulty_run("masked"), "placebo", None, flip(5, "down", 0, 1))
        if rest:
            study.faulted(twin, faulty_run("masked"), "stratum", "rest", rest)
    results = study.load()
    for narrowed in (results.narrow(layer=1), results.narrow(module="up").narrow(layer=range(2))):
        storms = only(narrowed.outcomes(), design="weighted", outcome="storm")
        assert (storms.n, storms.rate) == (3, pytest.approx(0.2 / 1.1))
    assert only(results.narrow(bit=14).damage(), design="weighted", measure="harmful").placebo_n == 2
    assert list(results.narrow(module="mlp.down", bit=[3, 7]).runs["design"]) == ["clean", "stratum", "placebo"]
    assert results.narrow(layer=5).runs.empty and len(results.runs) == 11


@pytest.mark.parametrize("name", TABLES)
def test_a_runtime_fault_that_did_not_fire_is_left_out_and_counted(study, name):
    twin = study.clean(clean_run())
    fires, idle = (ApiFault("tool_schema_single"),), (ApiFault("llm_error_single"),)
    for faults, fired, outcome in ((fires, fires, "malformed"), (fires, (), "masked"), (idle, (), "masked")):
        study.faulted(twin, faulty_run(outcome), "replay", faults=faults, fired=fired)
    study.faulted(twin, faulty_run("masked"), fired=())
    results = study.load()
    table = getattr(results, name)(by="fault_name").query("design == 'replay'")
    assert set(table["not_fired"]) == {1} and table["n"].max() == 1
    assert set(table.query("fault_name == 'llm_error_single'")["n"]) == {0}
    assert only(results.outcomes(), design="fresh", outcome="masked").n == 1


def test_a_guarded_run_is_compared_with_its_twin_and_pays_for_discarded_replies(study):
    twin = study.clean(clean_run())
    guarded = run(READ, replace(PAY, extra_output=700), DONE)
    study.added.append(("guarded", guarded, {"design": "guarded", "draw": 0, "twin": twin}))
    results = study.load()
    assert only(results.outcomes(), design="guarded", outcome="masked").rate == 1
    extra = results.cost(caps=iter([512, 128])).query("measure == 'extra_output_tokens'")
    assert list(extra["value"]) == [700, 128]


@pytest.mark.slow
def test_the_recorded_study_is_the_studies_directly_in_the_data_folder():
    results = af.load_results()
    assert {"classroom", "paper"} <= set(results.parts) <= {path.stem for path in recorded_folder().glob("*.toml")}
    assert results.runs["run_id"].is_unique
