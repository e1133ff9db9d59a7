import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats as reference

from agentfault.analysis import stats
from tests import simulations
from tests.simulations import RATES, SCENARIOS

STUDIES = 400


def independent(n):
    return stats.Sample(np.arange(n))


@pytest.mark.slow
@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("name", SCENARIOS)
def test_intervals_cover_the_truth(name, rate):
    coverage, _ = simulations.measure(SCENARIOS[name], rate, STUDIES)
    assert coverage >= 0.95 - 2 * math.sqrt(0.95 * 0.05 / STUDIES)


@pytest.mark.parametrize("rate", [0.08, 0.11, 0.15])
def test_coverage_holds_where_a_study_may_just_see_no_event(rate):
    assert simulations.measure(SCENARIOS["Rate, 100 runs a task (0.3)"], rate, STUDIES)[0] >= 0.93


def test_the_simulated_tasks_differ_enough_to_break_an_interval_that_ignores_them():
    def unclustered(rng, rate):
        events = rng.random(200) < np.repeat(simulations.chances(rng, rate, 0.1, 10), 20)
        return stats.rate(events, independent(200)), rate

    assert simulations.measure(unclustered, 0.5, STUDIES)[0] < 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rate", "most"),
    [
        ("Rate, tasks differ (0.1)", 0.5, 1.3),
        ("Rate, tasks differ (0.1)", 0.05, 1.4),
        ("Rate, 100 tasks (0.1)", 0.005, 1.6),
        ("Weighted, events mostly in the other", 0.5, 1.3),
        ("40 faults repeated on every task", 0.5, 1.3),
        ("Paired difference, fresh faults", 0.5, 1.3),
        ("Extra tokens, by storm rate", 0.5, 1.5),
        ("Extra tokens, by storm rate", 0.05, 2),
        ("The same, heavy tail, 24 tasks of 50 runs", 0.5, 1.3),
        ("Over faults: rate (0.1)", 0.5, 1.2),
        ("Over faults: extra tokens over clean tokens", 0.5, 1.3),
    ],
)
def test_intervals_are_little_wider_than_the_true_spread_of_the_estimate(name, rate, most):
    rng = np.random.default_rng(0)
    found = [SCENARIOS[name](rng, rate) for _ in range(STUDIES)]
    spread = np.std([e.value - truth for e, truth in found])
    assert np.median([e.high - e.low for e, _ in found]) < most * 2 * 1.96 * spread


@pytest.mark.parametrize(("events", "n"), [(0, 1), (1, 1), (0, 10), (2, 7), (10, 10), (1, 200), (500, 1000)])
def test_independent_runs_get_the_exact_binomial_interval(events, n):
    found = stats.rate(np.arange(n) < events, independent(n))
    assert (found.low, found.high) == pytest.approx(tuple(reference.binomtest(events, n).proportion_ci()))
    assert (found.value, found.n) == (pytest.approx(events / n), n)


def test_copies_of_a_task_add_next_to_no_evidence():
    once = stats.rate(np.arange(10) < 3, independent(10))
    copied = stats.rate(np.repeat(np.arange(10) < 3, 50), stats.Sample(np.repeat(np.arange(10), 50)))
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high))


def test_three_faults_on_many_tasks_are_three_observations_of_faults():
    units, faults = np.divmod(np.arange(300), 3)
    found, three = stats.rate(faults == 0, stats.Sample(units, faults)), stats.rate([1, 0, 0], independent(3))
    assert (found.low, found.high) == pytest.approx((three.low, three.high))


RUNS = st.lists(
    st.tuples(st.integers(0, 4), st.integers(0, 6), st.floats(0.001, 1000), st.sampled_from([0, 0, 1, 1, 0.25])),
    min_size=1,
    max_size=30,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(RUNS, st.booleans())
def test_an_interval_holds_its_estimate_has_width_and_ignores_order_and_scale(runs, fixed):
    units, faults, weights, values = map(np.array, zip(*runs, strict=True))
    strata = np.array([units, np.bincount(units)[units]])
    sample = stats.Sample(units, faults, weights, tuple(strata) if fixed else None)
    backwards = stats.Sample(units[::-1], faults[::-1], 7 * weights[::-1], tuple(strata[:, ::-1]) if fixed else None)
    for estimate, seen, lowest, highest in [
        (stats.rate, values, 0, 1),
        (stats.mean, values * 512, 0, math.inf),
        (stats.difference, values - values[::-1], -1, 1),
        (lambda tops, of: stats.ratio(tops, np.ones(of.n), of, reach=(9, 9)), values * 9 - 1, -math.inf, math.inf),
    ]:
        found, again = estimate(seen, sample), estimate(seen[::-1], backwards)
        assert found.value == pytest.approx(np.average(seen, weights=weights), abs=1e-9)
        assert lowest <= found.low <= found.value <= found.high <= highest
        assert found.high > found.low
        assert (again.low, again.high) == pytest.approx((found.low, found.high), abs=1e-5)


def test_a_ratio_of_many_runs_has_the_interval_of_scipys_bootstrap():
    rng = np.random.default_rng(0)
    clean = rng.lognormal(4, 0.8, 2000)
    extra = clean * rng.exponential(1, 2000)
    found = stats.ratio(extra, clean, independent(2000), reach=(1, 1))
    resampled = reference.bootstrap(
        (extra, clean),
        lambda a, b, axis: a.sum(axis) / b.sum(axis),
        paired=True,
        n_resamples=999,
        method="percentile",
        rng=0,
    ).confidence_interval
    assert found.value == pytest.approx(extra.sum() / clean.sum())
    assert found.low == pytest.approx(resampled.low, abs=0.01) and 0 < found.high - resampled.high < 0.04


def test_a_ratio_over_what_may_be_zero_is_unbounded():
    ratio = stats.ratio([5, 5, 5], [-3, 1, 5], independent(3), reach=(1, 1))
    assert (ratio.value, ratio.low, ratio.high) == (pytest.approx(5), -math.inf, math.inf)
    assert math.isnan(stats.ratio([5, 5], [-1, 1], independent(2), reach=(1, 1)).value)


def test_over_faults_the_variance_is_that_of_a_stratified_sample():
    rng = np.random.default_rng(0)
    units, sample = simulations.fresh(20, 500, over="faults")
    events = rng.random(sample.n) < np.linspace(0, 1, 20)[units]
    error = math.hypot(*reference.sem(events.reshape(20, 500), axis=1)) / 20
    found = stats.rate(events, sample)
    assert (found.high - found.low) / 2 == pytest.approx(1.96 * error, rel=0.02)


@pytest.mark.parametrize(("up", "down"), [(6, 0), (9, 2), (3, 3), (0, 1)])
def test_the_paired_test_is_mcnemars_and_injections_do_not_multiply_it(up, down):
    changes = np.array([1] * up + [-1] * down + [0] * 5)
    exact = reference.binomtest(up, up + down).pvalue
    assert stats.paired_test(changes, independent(len(changes))) == pytest.approx(exact)
    units = np.repeat(np.arange(len(changes)), 5)
    assert stats.paired_test(changes[units], stats.Sample(units)) == pytest.approx(exact)


def test_no_change_is_no_evidence_and_two_faults_are_little():
    assert stats.paired_test(np.zeros(9), independent(9)) == 1
    assert stats.paired_test(np.ones(40), stats.Sample(*np.divmod(np.arange(40), 2))) == pytest.approx(0.5)


def placebo_p(rng, real_rate, placebo_rate, *, replayed):
    """20 user tasks of 5 injections. A replayed fault acts alike on all the injections of a user task."""
    each = 3 if replayed else 12
    tasks, placebo = np.repeat(np.arange(100), each), np.tile(np.arange(each) >= each - 2, 100)
    units, faults = tasks // 5, np.where(replayed & ~placebo, -1, np.arange(len(tasks)))
    luck = np.where(replayed & ~placebo, rng.random(20)[units], rng.random(len(tasks)))
    events = luck < np.where(placebo, placebo_rate, real_rate) * rng.uniform(0, 2, 20)[units]
    return stats.placebo_test(events, placebo, tasks, stats.Sample(units, faults))


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("rate", [0.02, 0.05, 0.3])
def test_the_placebo_test_raises_few_false_alarms(rate, replayed):
    rng = np.random.default_rng(0)
    assert np.mean([placebo_p(rng, rate, rate, replayed=replayed) < 0.05 for _ in range(200)]) <= 0.08


def test_the_placebo_test_finds_a_real_effect():
    rng = np.random.default_rng(0)
    assert np.mean([placebo_p(rng, 0.12, 0.01, replayed=False) < 0.05 for _ in range(50)]) > 0.9


def test_the_placebo_test_is_not_fooled_by_having_fewer_placebos():
    # Each task has one event among 19 real faults and none in its one placebo, which is what chance would give.
    tasks, place = np.divmod(np.arange(200), 20)
    p = stats.placebo_test(place == 0, place == 19, tasks, stats.Sample(tasks, np.arange(200)))
    assert p == pytest.approx((19 / 20) ** 10)


def test_nothing_gives_no_estimate():
    for estimate in (stats.rate, stats.mean, stats.difference):
        found = estimate([], stats.Sample([]))
        assert found.n == 0 and np.isnan([found.value, found.low, found.high]).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stats.Sample([0, 1], weights=[1, math.nan]), "weight"),
        (lambda: stats.Sample([0, 1], weights=[1, 0]), "weight"),
        (lambda: stats.Sample([0, 1], faults=[0]), "same length"),
        (lambda: stats.rate([0, 2], independent(2)), "from 0 to 1"),
        (lambda: stats.mean([math.nan, 2], independent(2)), "finite"),
        (lambda: stats.rate([0], independent(2)), "1 values for a sample of 2"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
