from dataclasses import replace

import pytest
from scipy import stats

import agentfault as af
from agentfault.analysis.stats import Estimate
from agentfault.findings.conditions import Comparison
from agentfault.findings.style import spelt
from agentfault.studies.saving import StoreWriter
from agentfault.studies.store import read_header
from tests.builders import CHANGE, clean_run, faulty_run
from tests.studies.synthetic import StudyBuilder, only

TASKS = 12
OUTCOMES = {
    "int8": {"2 bits": lambda task: "masked", "2 bits of a scale": lambda task: "storm"},
    "bfloat16": {
        "2 bits": lambda task: "wrong_action" if task == 0 else "masked",
        "<b>late</b>": lambda task: "masked",
        "targeted: top bit": lambda task: "storm",
    },
}


def build(folder):
    for storage, conditions in OUTCOMES.items():
        study = StudyBuilder(folder / storage)
        for task in range(TASKS + 3 * (storage == "int8")):
            twin = study.clean(clean_run(task=f"bank/{task}"))
            for name, outcome in conditions.items():
                change = replace(CHANGE, new=0x7FC0) if outcome(task) == "storm" else CHANGE
                fired = () if "late" in name and task % 2 else None
                study.faulted(twin, faulty_run(outcome(task), changes=(change,)), "condition", name, fired=fired)
        study.write()
        with StoreWriter(study.folder) as writer:
            writer.declare(read_header(study.folder) | {"conditions": {name: {} for name in [*conditions, "unrun"]}})
    return Comparison(af.load_results(folder))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return build(tmp_path_factory.mktemp("conditions"))


def test_each_condition_has_its_own_rate_over_all_its_draws(found):
    rates = found.rates()
    assert rates[["storage", "condition", "n", "fired"]].to_numpy().tolist() == [
        ["bfloat16", "2 bits", 12, 12],
        ["bfloat16", "<b>late</b>", 12, 6],
        ["int8", "2 bits", 15, 15],
        ["int8", "2 bits of a scale", 15, 15],
    ]
    exact = stats.binomtest(1, TASKS).proportion_ci()
    row = only(rates, storage="bfloat16", condition="2 bits")
    assert row["harmful"] == row["silent error"] == spelt(Estimate(1 / TASKS, *exact), ".0%")
    assert row["storm"].startswith("0%")
    assert list(found.rates(targeted=True)["condition"]) == ["targeted: top bit"]


def test_cost_is_against_the_twins_and_only_uniform_draws_meet_the_paper(found):
    extra = faulty_run("storm").output_tokens - clean_run().output_tokens
    row = only(found.costs(), condition="2 bits of a scale")
    assert row["extra tokens a run"].startswith(f"+{extra} (") and row.iloc[-1] == "agrees"
    assert only(found.costs(), storage="int8", condition="2 bits").iloc[-1] == "too few cases to tell"
    assert "paper" not in " ".join(found.costs(targeted=True))


def test_a_contrast_uses_the_tasks_that_both_have(found):
    row = only(found.contrasts(), condition="2 bits of a scale")
    assert (row["n"], row["reference n"], row["reading"]) == (12, 12, "more harm")
    assert row["difference"].startswith("+91.7 points")
    assert only(found.contrasts(), storage="int8", condition="2 bits")["reading"] == "too few cases to tell"


def test_figures_keep_text_as_text_and_mark_what_is_not_finite(found):
    for figure in (found.harm_figure(), found.cost_figure(), found.outcome_figure(), found.size_figure()):
        drawn = str(figure.to_dict())
        assert "&lt;b&gt;late" in drawn and "top bit" not in drawn
    symbols = {trace.name: set(trace.marker.symbol) for trace in found.size_figure().data}
    assert symbols == {"masked": {"circle"}, "wrong_action": {"circle"}, "storm": {"x"}}


def test_a_study_without_conditions_gives_empty_tables(tmp_path):
    study = StudyBuilder(tmp_path)
    study.task("bank/pay", ["storm"])
    found = Comparison(study.load())
    assert found.rates().empty and found.costs().empty and found.contrasts().empty
    assert not found.harm_figure().data and not found.outcome_figure().data and not found.size_figure().data
    assert list(found.clean()["tasks"]) == [1]
