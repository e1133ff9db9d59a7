"""Diagnosis, on the scripted runs for which its rules were written."""

from dataclasses import replace

import pytest

from agentfault.analysis.diagnosis import diagnose
from agentfault.faults.api import ApiFault
from tests.agents.api_support import STUDY, run_under, study_runs
from tests.builders import clean_run

UNSEEN = {"delay", "compound_slow_response"}
NEED_THE_TWIN = {"duplicate": None, "wrong_value": None, "compound_max_tokens": "llm_truncate"}


def fired():
    runs = ((fault, study_runs()[fault]) for fault in STUDY)
    return [(f.config.type if isinstance(f, ApiFault) else f.name, run) for f, run in runs if run.fired]


def test_a_fault_is_named_with_its_turn():
    for kind, run in fired():
        alone, beside = diagnose(run), diagnose(run, twin=study_runs()[()])
        assert alone.type == (None if kind in UNSEEN else NEED_THE_TWIN.get(kind, kind))
        assert alone.turn == (alone.type and run.firings[0].turn)
        if kind != "duplicate":
            assert (beside.type, beside.turn) == ((None, None) if kind in UNSEEN else (kind, run.firings[0].turn))


def test_a_duplicate_shows_only_in_the_environment():
    clean = study_runs()[()]
    found = diagnose(run_under("duplicate", call=1), twin=clean)
    assert (found.type, found.turn) == ("duplicate", 1)
    assert diagnose(run_under("duplicate", call=0), twin=clean).type is None


def test_a_clean_run_has_no_fault():
    for run in (study_runs()[()], clean_run()):
        assert diagnose(run).type is None and diagnose(run, twin=run).type is None


def test_a_crash_without_retries_is_read_from_its_error():
    found = diagnose(replace(run_under("http_reset_persistent"), interventions=()))
    assert (found.type, found.turn) == ("http_reset", 0)


class Hidden:
    """Fails on any use."""

    def _refuse(self, *_):
        raise AssertionError("Diagnosis read what only the injector knows.")

    __getattr__ = __bool__ = __eq__ = __ne__ = __iter__ = __len__ = __repr__ = __gt__ = _refuse


def blinded(run):
    """The run without all that the injector alone knows, and with every call spelt as a model writes one."""

    def hide(record, names, **kept):
        return replace(record, **dict.fromkeys(names.split(), Hidden()), **kept)

    def turn(old):
        text = old.text
        if old.calls and "<tool_call>" not in text:
            text = text.replace('{"name"', '<tool_call>\n{"name"', 1) + "\n</tool_call>"
        calls = tuple(hide(call, "raw") for call in old.calls)
        results = tuple(hide(result, "action executions") for result in old.results)
        names = "token_ids pieces top prompt prompt_hash input_tokens extra_input extra_output"
        return hide(old, names, text=text, calls=calls, results=results)

    return hide(run, "faults fired firings changes actions scores handovers", turns=tuple(map(turn, run.turns)))


def test_it_reads_nothing_that_only_the_injector_knows():
    clean = study_runs()[()]
    for _, run in fired():
        assert diagnose(blinded(run)) == diagnose(run)
        assert diagnose(blinded(run), twin=blinded(clean)) == diagnose(run, twin=clean)


def test_bad_input():
    with pytest.raises(TypeError, match="reads runs"):
        diagnose("a trace")
    with pytest.raises(ValueError, match="must have the run's task"):
        diagnose(clean_run(), twin=clean_run(task="bank/other"))
