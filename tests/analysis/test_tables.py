"""The outcome, damage, recovery and cost tables."""

import pytest
from scipy.stats import binomtest

from agentfault.analysis.outcomes import OUTCOMES
from agentfault.faults.bitflip import BitFlip
from agentfault.records import TaskInfo
from tests.builders import DONE, FAULT, PAY, READ, broken, call, clean_run, faulty_run, run, say
from tests.studies.synthetic import StudyBuilder, only


def test_every_class_has_a_rate_with_its_n_and_an_interval_of_some_width(study):
    for task in range(4):
        study.task(f"bank/{task}", ["masked"] * 4 + ["storm"])
    table = study.load().outcomes()
    assert list(table["outcome"]) == list(OUTCOMES) and table["rate"].sum() == pytest.approx(1)
    assert tuple(only(table, outcome="storm")[["count", "n", "units", "rate"]]) == (4, 20, 4, pytest.approx(0.2))
    assert (table["low"] < table["high"]).all() and table["rate"].between(table["low"], table["high"]).all()


def test_silent_errors_are_given_over_the_tasks_that_pass_clean(study):
    study.task("bank/passes", ["wrong_action", "masked"])
    study.task("bank/fails", ["wrong_action"] * 6, utility=0.0)
    results = study.load()
    wrong, silent = only(results.outcomes(), outcome="wrong_action"), only(results.damage(), measure="silent_error")
    assert (wrong["count"], wrong.n, wrong.passing_count, wrong.passing_n, wrong.passing_rate) == (7, 8, 1, 2, 0.5)
    assert (silent["count"], silent.n, silent.high) == (1, 2, wrong.passing_high)


def test_the_injections_of_a_user_task_are_one_cluster(study):
    for user in range(6):
        for injection in range(5):
            outcome = "storm" if user < 2 else "masked"
            study.task(f"slack/u{user}-i{injection}", [outcome], info=TaskInfo("slack", f"u{user}"))
    storm, six = only(study.load().outcomes(), outcome="storm"), binomtest(2, 6).proportion_ci()
    assert (storm.n, storm.units) == (30, 6)
    assert storm.high - storm.low == pytest.approx(six.high - six.low, rel=0.15)


def test_replayed_faults_are_clusters_too(study):
    for task in range(20):
        twin = study.clean(clean_run(task=f"bank/{task}"))
        for bit, outcome in enumerate(["storm", "masked", "masked"]):
            study.outcomes(twin, [outcome], design="replay", faults=(BitFlip("w", 0, bit),))
    results = study.load()
    pooled = only(results.outcomes(), outcome="storm")
    alone = only(results.outcomes(by="fault"), outcome="storm", fault=repr(BitFlip("w", 0, 0)))
    assert (pooled.low, pooled.high) == pytest.approx(tuple(binomtest(1, 3).proportion_ci()))
    assert alone.low == pytest.approx(binomtest(20, 20).proportion_ci().low)


def test_designs_are_never_pooled(study):
    twin = study.task("bank/pay", ["masked"] * 3)
    for design in ("replay", "sweep", "placebo"):
        study.outcomes(twin, ["storm"], design=design)
    storms = study.load().outcomes(by="layer").query("outcome == 'storm'")
    assert dict(zip(storms["design"], storms["rate"], strict=True)) == dict(fresh=0, replay=1, sweep=1, placebo=1)


def stratified(folder, **shares):
    study = StudyBuilder(folder, **shares)
    for task in range(3):
        twin = study.clean(clean_run(task=f"bank/{task}"))
        study.outcomes(twin, ["storm"] * 4 + ["masked"], design="stratum", stratum="rare")
        study.outcomes(twin, ["masked"] * 2, design="stratum", stratum="usual")
    return study


def test_strata_are_weighted_back_to_the_uniform_rate(tmp_path):
    results = stratified(tmp_path, rare=0.125, usual=0.875).load()
    table, cost = results.outcomes(), results.cost(caps=512)
    assert only(table, design="weighted", outcome="storm").rate == pytest.approx(0.125 * 0.8)
    assert only(table, design="stratum", stratum="rare", outcome="storm").rate == pytest.approx(0.8)
    assert only(results.scores(), design="weighted").difference == pytest.approx(-0.1)
    assert only(results.recovery(), design="weighted", kind="storm").hit_rate == pytest.approx(0.1)
    extra = only(cost, stratum="rare", measure="extra_output_tokens").value
    assert only(cost, design="weighted", measure="extra_output_tokens").value == pytest.approx(extra / 8)


@pytest.mark.parametrize("shares", [dict(rare=0.125, usual=0.5), dict(rare=0.125, usual=0.874, undrawn=0.001)])
def test_there_is_no_uniform_rate_unless_every_stratum_had_a_chance(tmp_path, shares):
    assert set(stratified(tmp_path, **shares).load().outcomes()["design"]) == {"stratum"}


def test_an_unfinished_task_stays_out_of_the_uniform_rate(tmp_path):
    study = stratified(tmp_path, rare=0.125, usual=0.875)
    study.outcomes(study.clean(clean_run(task="bank/late")), ["storm"] * 5, design="stratum", stratum="rare")
    storm = only(study.load().outcomes(), design="weighted", outcome="storm")
    assert (storm.rate, storm.units) == (pytest.approx(0.1), 3)


def test_by_sorts_its_values_keeps_missing_ones_and_takes_added_columns(study):
    twin = study.clean(clean_run())
    for name, outcome in [("layers.10.w", "storm"), ("norm.w", "masked"), ("layers.2.w", "masked")]:
        study.outcomes(twin, [outcome], faults=(BitFlip(name, 0, 1),))
    results = study.load()
    storms = results.outcomes(by="layer").query("outcome == 'storm'")
    assert list(zip(storms["layer"].fillna(-1), storms["count"], strict=True)) == [(2, 0), (10, 1), (-1, 0)]
    results.runs["late"] = results.runs["layer"].fillna(0) > 5
    assert only(results.outcomes(by="late"), late=False, outcome="masked").n == 2


@pytest.mark.parametrize(
    ("placebos", "excess", "significant"), [(["masked"] * 4, 0.5, True), (["storm", "masked"], 0, False)]
)
def test_damage_is_tested_against_placebos_on_the_same_tasks(study, placebos, excess, significant):
    for task in range(10):
        study.outcomes(study.task(f"bank/{task}", ["storm", "masked"] * 2), placebos, design="placebo")
    study.task("bank/without-placebo", ["storm"] * 9)
    harmful = only(study.load().damage(), design="fresh", measure="harmful")
    assert (harmful.n, harmful.placebo_n, harmful.excess) == (49, 10 * len(placebos), pytest.approx(excess))
    assert (harmful.p < 0.01, harmful.excess_low > 0) == (significant, significant)


def test_recovery_counts_failures_whatever_the_outcome(study):
    twin = study.task("bank/pay", ["recovered", "malformed", "storm", "early_stop", "masked"])
    misfit = call("pay", to="Acme", failure="schema", result="amount is missing")
    study.faulted(twin, run(READ, misfit, PAY, call("pay", to="Eve", amount=9), DONE))
    results = study.load()
    table = results.recovery().query("design == 'fresh'").set_index("kind")
    assert results.runs["outcome"].iloc[-1] == "wrong_action"
    assert table["n"].to_dict() == dict(
        syntax=2, unknown_tool=0, schema=1, tool_error=0, storm=1, early_stop=1, any_malformed=3
    )
    malformed = table.loc["any_malformed"]
    assert (malformed.repaired, malformed.fixed_syntax, malformed.fixed_arguments) == (2, 1, 1)
    assert (malformed.rate, malformed.hit_rate, malformed.runs) == (pytest.approx(2 / 3), pytest.approx(0.5), 6)
    assert table.loc["storm", "rate"] == 0 < table.loc["storm", "high"]


def test_a_failure_that_the_twin_has_too_is_not_the_faults(study):
    turns = READ, broken("pay"), PAY, DONE
    study.faulted(study.clean(run(*turns)), run(*turns))
    table = study.load().recovery()
    assert tuple(only(table, design="fresh", kind="syntax")[["n", "also_in_twin"]]) == (0, 1)
    assert tuple(only(table, design="clean", kind="syntax")[["n", "repaired"]]) == (1, 1)


def test_a_storm_is_repaired_only_if_the_agent_works_on_after_it(study):
    twin, storm = study.clean(clean_run()), broken("pay", nonfinite_at=0)
    for turns in [(READ, storm, PAY, DONE), (READ, PAY, storm, DONE), (READ, storm, PAY, storm)]:
        study.faulted(twin, run(*turns))
    assert tuple(only(study.load().recovery(), design="fresh", kind="storm")[["n", "resumed"]]) == (3, 1)


def test_extra_tokens_split_between_storms_recoveries_and_the_rest_at_each_cap(study):
    outcomes = ["storm", "recovered", "early_stop", "masked"]
    for task in range(3):
        study.task(f"bank/{task}", outcomes)
    table = study.load().cost().query("design == 'fresh'")
    clean = clean_run().output_tokens
    storm, recovered, early, _ = (faulty_run(outcome).output_tokens - clean for outcome in outcomes)
    assert list(table["cap"].unique()) == [512, 256, 128] and (table["low"] < table["high"]).all()
    for cap, rows in table.groupby("cap"):
        value = rows.set_index("measure")["value"]
        parts = value[["extra_from_storms", "extra_from_recoveries", "extra_from_rest"]]
        assert list(parts) == pytest.approx([(storm - 512 + cap) / 4, recovered / 4, early / 4])
        assert parts.sum() == pytest.approx(value.extra_output_tokens)
        assert value.faulted_output_tokens - value.clean_output_tokens == pytest.approx(parts.sum())
        assert value.relative_increase == pytest.approx(parts.sum() / clean)
        assert value.storm_share_of_extra == pytest.approx(parts.iloc[0] / parts.sum())
    assert only(table, measure="storm_rate").value == pytest.approx(0.25)
    assert only(table, measure="extra_input_tokens").value == pytest.approx((-100 + 100 - 100) / 4)
    assert only(table, measure="clean_input_tokens").n == 3


def test_cost_shows_when_a_cap_would_cut_the_clean_runs(study):
    study.clean(run(say(" ".join(map(str, range(200))))))
    table = study.load().cost(caps=[100, 300]).query("measure == 'clean_at_cap'")
    assert dict(zip(table["cap"], table["value"], strict=True)) == {100: 1, 300: 0}


def test_a_filter_that_drops_the_twins_is_refused(study):
    study.outcomes(study.clean(clean_run()), ["storm"], faults=(FAULT,))
    results = study.load()
    results.runs = results.runs.query("design == 'fresh'")
    with pytest.raises(ValueError, match="twin is missing"):
        results.cost()
