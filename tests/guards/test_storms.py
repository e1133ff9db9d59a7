"""The rule of storm_cutoff, on token ids alone."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agentfault as af
from agentfault.guards.storms import StormCutoff
from tests.benchmarks.guard_tuning import tokens_with_cutoff


def cut_at(tokens, **options):
    guard = StormCutoff(**options)
    return next((n for n in range(1, len(tokens) + 1) if guard.symptom(tokens[:n])), None)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 50), st.integers(1, 64))
def test_any_cycle_is_cut_once_it_has_filled_the_span_and_come_four_times(lead, period):
    tokens = list(range(1000, 1000 + lead)) + list(range(period)) * 20
    assert cut_at(tokens, distinct=0) == lead + max(16, 4 * period)


def test_a_jumble_of_few_tokens_is_cut_though_it_never_cycles():
    jumble = [n.bit_count() % 2 for n in range(200)]  # Thue and Morse's sequence repeats nothing three times.
    assert (cut_at(jumble), cut_at(jumble, distinct=1)) == (32, None)


def test_a_list_with_a_common_frame_is_not_cut():
    assert cut_at([token for item in range(100) for token in (1, 2, 100 + item)]) is None


@pytest.mark.slow
def test_no_sound_recorded_clean_run_would_be_stopped():
    results = af.load_results()
    clean = results.runs[(results.runs.design == "clean") & ~results.runs.degenerate].run_id
    assert len(clean) >= 32
    assert [run.task for run in map(results.run, clean) if tokens_with_cutoff(run, 512)[1]] == []
