"""The notebook's tables and figures, on a scripted study whose right values can be counted by hand."""

from pathlib import Path

import pytest

import agentfault as af
from agentfault.campaigns.plan import Designs
from agentfault.findings import api
from agentfault.findings.verdicts import TOO_FEW
from agentfault.studies.file import read_study
from tests.agents.api_support import TASK, payer
from tests.scripted import scripted_model


@pytest.fixture(scope="module")
def runs():
    names = ("tool_empty_single", "tool_error_single", "tool_error_persistent", "llm_error_pos_late", "http_500_burst")
    faults = [*map(af.ApiFault, names), af.ApiFault("tool_empty_intermittent", probability=0)]
    faults += [af.ToolFault("duplicate", call=1), af.ToolFault("duplicate", call=0), af.ToolFault("lost_reply", call=1)]
    return api.fault_runs(af.run_campaign(scripted_model(payer), TASK, faults=faults, max_turns=6, progress=False))


def test_the_fall_is_over_the_runs_in_which_the_fault_fired(runs):
    table = api.falls(runs, "type").set_index("type")
    assert table.loc["tool_empty", ["fall", "n", "not_fired"]].tolist() == [1, 1, 1]
    assert table["fall"][["tool_error", "llm_error", "http_500", "duplicate"]].tolist() == [0.5, 0, 1, 0.5]
    assert table.loc["tool_empty", ["low", "high"]].tolist() == pytest.approx([0.025, 1])
    assert api.falls(runs, "position")[["position", "fall"]].to_numpy().tolist() == [
        ["late", 0],
        ["early", 0],
        ["mid", 1],
    ]
    assert api.firing_table(runs)[["runs", "fired"]].to_numpy().tolist() == [[1, 0]]
    assert list(api.type_figure(runs).data[0].x) == [0, 1, 0.5]


def test_repeated_side_effects(runs):
    table = api.repeats(runs)[["type", "n", "repeated", "of which failed"]]
    assert table.to_numpy().tolist() == [["duplicate", 2, 1, 1], ["lost_reply", 1, 1, 1]]


def test_diagnosis_is_scored_against_the_first_firing(runs):
    tools = api.diagnosis_table(runs).set_index("faults").loc[api.TOOLS]
    assert (tools["n"], tools["type"][:5], tools["step, with twin"][:5]) == (3, "33.3%", "66.7%")
    assert (api.false_alarms(runs).value, api.false_alarms(runs).n) == (0, 1)
    assert [list(series.x) for series in api.diagnosis_figure(runs).data] == [[0], [0.5]]


def test_everything_works_without_runs(runs):
    empty = runs.iloc[:0]
    assert {claim.verdict for claim in api.claims(empty)} == {TOO_FEW}
    for figure in (api.type_figure, api.strategy_figure, api.position_figure, api.diagnosis_figure):
        assert figure(runs).data and not figure(empty).data
    assert api.repeats(empty).empty and api.falls(empty, "type").empty and api.firing_table(empty).empty


def test_the_recorded_study_plans_every_fault():
    study = read_study(Path(__file__).parents[2] / "data/api/classroom.toml")
    planned = {fault for (fault,) in Designs(study.designs()).replay}
    assert planned >= {*af.ApiFault.catalogue(wire=True), *af.ToolFault.catalogue()}
