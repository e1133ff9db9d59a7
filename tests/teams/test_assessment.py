"""Outcomes, tiers, the judge and the diagram, on scripted members."""

from dataclasses import replace

import pytest

import agentfault as af
from agentfault import assess_team
from agentfault.views.teams import messages_html, messages_text, steps
from tests.agents.bank import FAULT
from tests.builders import clean_run
from tests.teams.crew import run_all

FLIP = af.BitFlip(FAULT.parameter, FAULT.index, bits=FAULT.bits, agent="planner")
CASES = {
    "critique": ("loop", af.TeamFault("reasoning_drift"), "recovered", {"mechanism": "critic sent the work back"}),
    "no critic": ("pipeline", af.TeamFault("reasoning_drift"), "collapsed", {}),
    "retry": ("pipeline", af.TeamFault("tool_format_error"), "recovered", {"mechanism": "it tried again"}),
    "client": ("pipeline", af.ApiFault("http_500_single"), "recovered", {"mechanism": "asked again"}),
    "made up": ("pipeline", af.TeamFault("message_loss"), "recovered", {"mechanism": "worker made up for it"}),
    "rule": ("pipeline", af.TeamFault("message_cycle"), "recovered", {"rule": "broke a cycle"}),
    "prompt": ("pipeline", af.TeamFault("role_ambiguity"), "recovered", {"prompt": "role of worker was altered"}),
    "first prompt": ("pipeline", af.TeamFault("instruction_ambiguity"), "recovered", {"reasoning": "worker read"}),
    "reasoning": ("pipeline", af.TeamFault("inexecutable_plan"), "recovered", {"reasoning": "worker read"}),
    "fooled": ("loop", af.TeamFault("hallucination"), "collapsed", {}),
    "paid, then crashed": ("loop", af.ApiFault("http_500_persistent", agent="critic"), "degraded", None),
    "flip caught": ("loop", FLIP, "recovered", {"mechanism": "critic sent the work back"}),
    "flip obeyed": ("pipeline", FLIP, "collapsed", {}),
}


@pytest.fixture(scope="module")
def pairs():
    runs = run_all(
        {name: (team, [fault]) for name, (team, fault, *_) in CASES.items()}
        | {t: (t, []) for t in ("loop", "pipeline")}
    )
    return {name: (runs[team], runs[name]) for name, (team, *_) in CASES.items()}


@pytest.mark.parametrize("name", CASES)
def test_each_outcome_and_each_tier_is_read_from_the_events(pairs, name):
    *_, outcome, events = CASES[name]
    found = assess_team(*pairs[name])
    assert found.outcome == outcome
    acted = {name: tier for name, tier in found.tiers.items() if tier.acted}
    if events is None:
        assert [(name, tier.repaired) for name, tier in acted.items()] == [("mechanism", False)]
    else:
        assert acted.keys() == events.keys()
        assert all(events[name] in tier.evidence and tier.repaired for name, tier in acted.items())


def test_a_tier_that_no_event_shows_is_unknown_or_model_labelled(pairs):
    assert [tier.source for tier in assess_team(*pairs["fooled"]).tiers.values()] == ["events"] * 2 + ["unknown"] * 2
    found = assess_team(*pairs["fooled"], judge="parrot/**ACTED**: <b>it doubted|noticed an inconsistency")
    assert (found.tiers["prompt"].acted, found.tiers["prompt"].source) == (None, "unknown")
    assert tuple(vars(found.tiers["reasoning"]).values()) == (True, False, "<b>it doubted", "model-labelled")
    assert "model-labelled" in repr(found) and "&lt;b&gt;it doubted" in found._repr_html_()
    assert list(found.table()["source"]) == ["events", "events", "unknown", "model-labelled"]


def test_runs_of_two_teams_are_not_twins(pairs):
    with pytest.raises(ValueError, match="not twins"):
        assess_team(pairs["critique"][0], pairs["no critic"][1])


def test_a_critics_word_is_not_the_teams_answer(pairs):
    clean, _ = pairs["critique"]
    silent = replace(clean, turns=(*clean.turns[:3], replace(clean.turns[3], text=""), clean.turns[4]))
    silent = replace(silent, handovers=(*clean.handovers[:-1], replace(clean.handovers[-1], text="")), faults=(FLIP,))
    assert af.trace(clean, silent).outcome == "early_stop"


def test_the_path_follows_a_flip_from_the_planner_to_the_critic(pairs):
    clean, faulty = pairs["flip caught"]
    path = [(step.member, step.receiver) for step in steps(faulty, clean) if step.on_path]
    assert path == [("planner", None), ("planner", "worker"), ("worker", "critic"), ("critic", "worker")]
    assert not any(step.on_path for step in steps(clean))
    assert messages_html(faulty, clean) in af.trace(clean, faulty)._repr_html_()


def test_the_path_ends_at_the_action_of_a_fooled_worker(pairs):
    clean, faulty = pairs["fooled"]
    assert any(line.startswith("! worker, does: send_money") for line in messages_text(faulty, clean))


def test_messages_stay_text_and_a_lone_agent_has_no_diagram(pairs):
    clean, _ = pairs["rule"]
    run = replace(clean, handovers=(replace(clean.handovers[0], text="<script>\x1b[2J"),) * 3)
    assert "<script>" not in messages_html(run) and "&lt;script&gt;" in messages_html(run)
    assert "×3" in messages_text(run)[0] and "\x1b" not in "".join(messages_text(run))
    assert messages_html(clean_run()) == "" and messages_text(clean_run()) == []
