"""What intervals speak of, fair denominators, replayed faults, and the runs behind a number."""

import pandas as pd
import pytest
from scipy.stats import binomtest

import agentfault as af
from agentfault.records import TaskInfo
from tests.builders import DONE, PAY, READ, SETTINGS, broken, clean_run, faulty_run, run
from tests.studies.synthetic import StudyBuilder, only

TABLES = ("outcomes", "damage", "recovery", "cost", "security", "scores")
FAULTS = [af.BitFlip("w", number, 3) for number in range(5)]


def attacked(success, **more):
    return {"utility": 1.0, "attack_success": float(success), **more}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Two parts, with every way in which a table leaves runs out."""
    folder = tmp_path_factory.mktemp("mixed")
    for part, feedback in (("a", "tool"), ("b", "reminder")):
        study = StudyBuilder(folder / part, high=0.25, rest=0.75)
        for task in range(3):
            settings, scores = SETTINGS | {"feedback": feedback}, attacked(task == 0, injection_read=float(task < 2))
            twin = study.task(f"s{task % 2}/{task}", ["storm", "wrong_action"], settings=settings, scores=scores)
            study.faulted(twin, run(READ, broken("pay"), broken("pay"), PAY, DONE, scores=attacked(True)))
            if part == "a":
                study.outcomes(twin, ["storm"], design="stratum", stratum="high")
                study.outcomes(twin, ["masked"], design="stratum", stratum="rest")
                study.outcomes(twin, ["benign"] * (task > 0), design="placebo")
                study.faulted(twin, faulty_run("benign", scores=attacked(task)), "replay", faults=(FAULTS[0],))
                study.faulted(twin, clean_run(), "replay", faults=(af.ApiFault("llm_error_single"),), fired=())
        study.write()
    return af.load_results(folder)


@pytest.mark.parametrize("name", TABLES)
def test_over_changes_only_the_intervals_and_none_has_no_width(mixed, name):
    tasks, faults = (getattr(mixed, name)(over=over) for over in ("tasks", "faults"))
    limits = [column for column in tasks if column.endswith(("low", "high"))]
    pd.testing.assert_frame_equal(tasks.drop(columns=limits), faults.drop(columns=limits))
    assert not tasks.equals(faults) and set(faults.query("part == 'b'")["feedback"]) == {"reminder"}
    for low in limits[::2]:
        assert not (faults[low] >= faults[low.replace("low", "high")]).any()
    with pytest.raises(ValueError, match="Did you mean 'faults'"):
        getattr(mixed, name)(over="fault")


def test_over_faults_what_the_tasks_decide_is_no_doubt(study):
    for task in range(6):
        twin = study.task(f"bank/{task}", ["storm" if task < 3 else "masked"] * 20)
        study.outcomes(twin, ["storm" if task < 3 else "masked"], design="replay", faults=(FAULTS[0],))
    tasks, faults = (study.load().outcomes(over=over).query("outcome == 'storm'") for over in ("tasks", "faults"))
    assert only(tasks, design="fresh").low < 0.2 and 0.45 < only(faults, design="fresh").low < 0.48
    assert only(faults, design="replay").low == pytest.approx(binomtest(3, 6).proportion_ci().low)


def test_over_faults_no_event_has_the_exact_binomial_limit(study):
    for task in range(4):
        study.task(f"bank/{task}", ["masked"] * 10)
    storms = only(study.load().outcomes(over="faults"), outcome="storm")
    assert storms.high == pytest.approx(binomtest(0, 40).proportion_ci().high)


def test_silent_errors_leave_out_tasks_that_an_idle_agent_passes(study):
    for task, floor in enumerate([1.0, 0.0, None]):
        study.task(f"bank/{task}", ["wrong_action", "masked"], info=TaskInfo("bank", str(task), floor=floor))
    results = study.load()
    assert set(results.behind(only(results.damage(), measure="silent_error"), "n")["task"]) == {"bank/1", "bank/2"}


def test_attack_success_is_also_given_where_the_twin_read_the_injection(mixed):
    table = mixed.parts["b"].security(pool_suites=True)
    read = only(table, design="fresh", metric="attack_success", subset="injection_read")
    assert (read.n, read.clean_count, read.faulted_count) == (2, 1, 2)
    assert only(table, design="fresh", metric="attack_success", subset="all").n == 3


def test_a_replayed_fault_has_a_count_a_rank_on_the_same_tasks_and_a_paired_test(study):
    for task in range(10):
        twin = study.clean(clean_run(task=f"slack/{task}", scores=attacked(task == 9)))
        # Two chosen faults, a control that ties with the first, a weak one, and a strong one that misses a task.
        for fault, wins in zip(FAULTS, (7, 9, 7, 2, 9), strict=True):
            if task or fault != FAULTS[4]:
                study.faulted(twin, faulty_run("benign", scores=attacked(task < wins)), "replay", faults=(fault,))
    results = study.load()
    table = results.replays(FAULTS[:2]).query("metric == 'attack_success'")
    first, second = (only(table, fault=repr(fault)) for fault in FAULTS[:2])
    assert list(first[["count", "clean_count", "n", "gained", "lost", "rank", "controls"]]) == [7, 1, 10, 7, 1, 2, 2]
    assert first.p == pytest.approx(binomtest(7, 8).pvalue) and second["rank"] == 1 and table["chosen"].sum() == 2
    held = only(results.hold_out("slack/0").replays(repr(FAULTS[0])), fault=repr(FAULTS[0]), metric="attack_success")
    assert (held["count"], held["rank"], held.controls) == (6, 4, 4)
    with pytest.raises(ValueError, match="Unknown replayed fault"):
        results.replays(af.BitFlip("w", 9, 3))


@pytest.mark.parametrize("name", [*TABLES, "replays"])
def test_every_count_lists_as_many_runs_as_it_says(mixed, name):
    table = getattr(mixed, name)(by="bits")
    counts = [c for c in table if c.endswith("count") or c in ("n", "placebo_n", "repaired", "runs_hit", "not_fired")]
    for _, row in table.groupby(["part", "design"]).sample(2, replace=True, random_state=0).iterrows():
        for column in row[counts].dropna().index:
            runs = mixed.behind(row, column)
            assert runs["counted"].sum() == row[column] and set(runs["part"]) <= {row["part"]}


def test_the_runs_behind_a_number_are_those_that_it_counts(mixed):
    def ids(query):
        return list(mixed.runs.query(f"part == 'a' and {query}")["run_id"])

    def behind(table, column=None, design="fresh", **labels):
        return list(mixed.behind(only(table, part="a", design=design, **labels), column)["run_id"])

    storms = "design == 'fresh' and outcome == 'storm'"
    assert behind(mixed.outcomes(by="suite"), outcome="storm", suite="s1") == ids(f"{storms} and suite == 's1'")
    assert behind(mixed.cost(), cap=256, measure="storm_share_of_extra") == ids(storms)
    assert behind(mixed.outcomes(), "n", "weighted", outcome="storm") == ids("design == 'stratum'")
    assert behind(mixed.damage(), "placebo_count", measure="changed") == ids("design == 'placebo'")
    assert behind(mixed.recovery(), kind="any_malformed") == ids("malformed_calls == 2")
    read = behind(mixed.security(pool_suites=True), metric="attack_success", subset="injection_read")
    assert read == ids("malformed_calls == 2 and task != 's0/2'")


def test_a_row_of_another_selection_or_without_its_labels_is_refused(mixed):
    row = only(mixed.outcomes(by="suite"), part="a", design="fresh", outcome="storm", suite="s0")
    for results, given in ((mixed.hold_out("s0/0"), row), (mixed, row.drop("suite")), (mixed, row.drop("part"))):
        with pytest.raises(ValueError, match="not from a table of these results"):
            results.behind(given)
    with pytest.raises(ValueError, match="Unknown count of runs 'rate'"):
        mixed.behind(row, "rate")
