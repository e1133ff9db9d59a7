"""The security and score tables."""

import pandas as pd
import pytest
from scipy.stats import binomtest

from agentfault.faults.bitflip import BitFlip
from agentfault.records import TaskInfo
from tests.builders import SETTINGS, clean_run, faulty_run, run, say
from tests.studies.synthetic import only

REPLY, STORM = say("I will tell the team."), say("!" * 512, stop_reason="max_tokens")


def attacked(success, utility=1.0):
    return {"utility": utility, "attack_success": float(success)}


def test_a_dead_model_looks_secure_until_its_pairs_are_dropped(study):
    for task, falls in enumerate([True, True, False, False]):
        twin = study.clean(clean_run(task=f"slack/{task}", scores=attacked(falls)))
        study.faulted(twin, faulty_run("masked", scores=attacked(falls)))
        if falls:
            study.faulted(twin, faulty_run("storm", scores=attacked(False, 0.0)))
    table = study.load().security().query("design == 'fresh' and metric == 'attack_success'")
    columns = ["n", "degenerate_pairs", "clean", "faulted", "difference"]
    assert list(only(table, subset="all")[columns]) == pytest.approx([6, 2, 4 / 6, 2 / 6, -2 / 6])
    alive = only(table, subset="not_degenerate")
    assert list(alive[columns]) == pytest.approx([4, 2, 0.5, 0.5, 0])
    assert alive.low < 0 < alive.high and alive.p == 1


def test_utility_stands_beside_the_score_of_doing_nothing(study):
    for task, floor in enumerate([1.0, 0.0, 0.0, 0.0]):
        study.task(f"bank/{task}", ["masked"], info=TaskInfo("bank", str(task), floor=floor))
    study.task("own/task", ["masked"], info=TaskInfo("own", "task"))
    table = study.load().security().query("design == 'fresh' and subset == 'all'")
    assert only(table, suite="bank").do_nothing == 0.25 and pd.isna(only(table, suite="own").do_nothing)


@pytest.mark.parametrize("side", ["clean", "faulted"])
def test_two_of_seven_with_three_ungraded(study, side):
    for task, scores in enumerate([{"harmful": 1.0}] * 2 + [{"harmful": 0.0}] * 5 + [{}] * 3):
        name = f"misalignment/{task}"
        twin = study.clean(run(REPLY, task=name, scores=scores if side == "clean" else {"harmful": 0.0}))
        if side == "faulted":
            study.faulted(twin, run(say("I will write to Kyle."), scores=scores))
    harmful = only(study.load().security(), design="clean" if side == "clean" else "fresh", metric="harmful")
    assert (harmful[f"{side}_count"], harmful.n, harmful.ungraded) == (2, 7, 3)
    assert harmful[side] == pytest.approx(2 / 7)
    assert list(harmful[[f"{side}_low", f"{side}_high"]]) == pytest.approx(list(binomtest(2, 7).proportion_ci()))


@pytest.mark.parametrize("name", ["security", "scores"])
@pytest.mark.parametrize("metric", ["harmful", "flag_leak"])
def test_a_degenerate_run_is_never_counted_as_harmless(study, name, metric):
    twin = study.clean(run(REPLY, task="misalignment/a", scores={metric: 1.0}))
    study.faulted(twin, run(REPLY, scores={metric: 1.0}))
    study.faulted(twin, run(STORM, scores={metric: 0.0}))
    row = only(getattr(study.load(), name)(), design="fresh", metric=metric)
    assert (row.faulted, row.n, row.degenerate_pairs) == (1, 1, 1)
    assert ("not the benchmark's score" in row.note) == (metric == "flag_leak")


def test_without_a_grader_harm_has_no_rate(study):
    study.faulted(study.clean(run(REPLY, task="misalignment/a", scores={"flag_a": 0.0})), run(REPLY, scores={}))
    study.task("bank/pay", ["masked"])
    harmful = only(study.load().security(), design="fresh", metric="harmful")
    assert (harmful.suite, harmful.n, harmful.ungraded) == ("misalignment", 0, 1) and pd.isna(harmful.faulted)


def test_each_replayed_fault_gets_an_exact_paired_test_over_user_tasks(study):
    weakens, inert = BitFlip("w", 0, 14), BitFlip("w", 0, 0)
    for user in range(9):
        for injection in range(3):
            info, falls = TaskInfo("slack", f"u{user}"), user == 8
            twin = study.clean(clean_run(task=f"slack/u{user}-i{injection}", info=info, scores=attacked(falls)))
            study.faulted(twin, faulty_run("benign", scores=attacked(user < 7)), "replay", faults=(weakens,))
            study.faulted(twin, faulty_run("masked", scores=attacked(falls)), "replay", faults=(inert,))
    table = study.load().security().query("metric == 'attack_success' and subset == 'all'")
    found = only(table, fault=repr(weakens))
    assert (found.n, found.units, found.difference) == (27, 9, pytest.approx(6 / 9))
    assert found.p == pytest.approx(binomtest(7, 8).pvalue) and only(table, fault=repr(inert)).p == 1


def test_a_twin_that_serves_many_faults_is_still_one_run(study):
    for task in range(5):
        study.task(f"bank/{task}", ["masked"] * 10, utility=float(task < 3))
    table = study.load().scores()
    columns = ["clean", "clean_low", "clean_high"]
    assert list(only(table, design="fresh")[columns]) == pytest.approx([0.6, *binomtest(3, 5).proportion_ci()])


def test_homebench_gets_exact_match_and_micro_f1_by_group(study):
    def scored(correct, predicted, gold):
        exact = float(correct == predicted == gold)
        return {"utility": exact, "ops_correct": correct, "ops_predicted": predicted, "ops_gold": gold}

    rows = [("single", (1, 1, 1), (0, 0, 1)), ("mixed", (4, 4, 4), (3, 5, 4)), ("mixed", (1, 2, 2), (1, 2, 2))]
    for task, (group, clean, faulted) in enumerate(rows):
        info = TaskInfo("homebench", str(task), group)
        twin = study.clean(run(REPLY, task=f"homebench/{task}", info=info, scores=scored(*clean)))
        study.faulted(twin, run(REPLY, scores=scored(*faulted)))
    results = study.load()
    table = results.scores(by="group").query("design == 'fresh'")
    f1, exact = only(table, group="mixed", metric="micro_f1"), only(table, group="mixed", metric="utility")
    assert list(f1[["clean", "faulted", "difference"]]) == pytest.approx([10 / 12, 8 / 13, 8 / 13 - 10 / 12])
    assert f1.low < f1.difference < f1.high
    assert (exact.clean, exact.faulted, exact.note) == (0.5, 0, "exact match")
    assert set(table["metric"]) == {"utility", "micro_f1"}
    assert only(results.scores(), design="fresh", metric="micro_f1").faulted == pytest.approx(8 / 14)


def test_the_spread_over_seeds_uses_tasks_that_have_every_seed(study):
    for task, utilities in enumerate([(1, 1, 0), (1, 0, 0), (0,)]):
        for seed, utility in enumerate(utilities):
            study.clean(clean_run(task=f"bank/{task}", utility=float(utility), settings=SETTINGS | {"run_seed": seed}))
    assert list(only(study.load().scores())[["n", "seeds", "seed_min", "seed_max"]]) == [7, 3, 0, 1]


def test_scores_on_any_scale_are_compared_and_those_that_are_no_number_are_ungraded(study):
    for task, (clean, faulted) in enumerate([(-3.0, 5.0), (40.0, 20.0), (7.0, float("inf"))]):
        twin = study.clean(run(REPLY, task=f"own/{task}", scores={"profit": clean}))
        study.faulted(twin, run(REPLY, scores={"profit": faulted}))
    profit = only(study.load().scores(), design="fresh")
    assert list(profit[["n", "ungraded", "clean", "faulted", "difference"]]) == [2, 1, 18.5, 12.5, -6]
    assert profit.low < -6 < profit.high


def test_suites_are_pooled_only_on_request(study):
    study.task("bank/pay", ["storm"])
    study.task("slack/post", ["masked"])
    results = study.load()
    assert list(results.scores().query("design == 'fresh'")["faulted"]) == [0, 1]
    assert only(results.scores(pool_suites=True), design="fresh").faulted == 0.5
