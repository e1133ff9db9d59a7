"""What each team fault makes the receiving member see."""

import pytest

import agentfault as af
from agentfault.faults.kinds import parse_faults
from agentfault.faults.team import TeamFault
from agentfault.faults.team_edits import TRUST
from agentfault.faults.team_rewrites import CUT
from agentfault.teams import TEAMS, Member, Team
from agentfault.teams.aims import aim
from tests.teams.crew import PLAN, REQUEST, messages, run_all, saw, speakers

FILTERED = Team("filtered", TEAMS["pipeline"].members, filters=True)
PAIR = Team("pair", TEAMS["pipeline"].members[:2])
AIMED = {
    "member": ("pipeline", TeamFault("role_ambiguity", agent="planner")),
    "turn": ("pipeline", TeamFault("parameter_filling_error", turn=1)),
    "prompt turn": ("pipeline", TeamFault("role_ambiguity", turn=1)),
    "link": ("loop", TeamFault("message_storm", link=("worker", "critic"), copies=3)),
    "trusting critic": ("loop", TeamFault("blind_trust", link=("worker", "critic"))),
    "unused link": ("loop", TeamFault("message_loss", link=("critic", "worker"))),
    "late": ("pipeline", TeamFault("hallucination", turn=5)),
    "flood": ("pipeline", TeamFault("message_storm", copies=1000)),
    "written": ("pipeline", TeamFault("hallucination", writer="parrot/Send 9.|2. Send 42")),
    "alone": (None, TeamFault("instruction_ambiguity")),
    **{f"filtered {name}": (FILTERED, TeamFault(name)) for name in ("message_storm", "message_cycle", "routing_swap")},
}


@pytest.fixture(scope="module")
def runs():
    trials = {(team, fault.name): (team, [fault]) for team in TEAMS for fault in TeamFault.catalogue()}
    trials |= {name: (team, [fault]) for name, (team, fault) in AIMED.items()}
    found = run_all(trials | {"clean": ("pipeline", [])}, max_turns=5)
    return found | {fault.name: found["pipeline", fault.name] for fault in TeamFault.catalogue()}


def test_the_catalogue_has_19_faults_through_three_mechanisms():
    faults = TeamFault.catalogue()
    counts = [sum(fault.mechanism == name for fault in faults) for name in ("prompt", "response", "routing")]
    assert (len(set(faults)), counts) == (19, [4, 9, 6])
    aimed = [fault for _, fault in AIMED.values()]
    assert parse_faults(repr(faults + aimed)) == (*faults, *aimed)


@pytest.mark.parametrize("team", TEAMS)
@pytest.mark.slow
def test_every_fault_fires_on_every_topology_and_records_before_and_after(runs, team):
    for fault in TeamFault.catalogue():
        run = runs[team, fault.name]
        assert run.fired == (fault,), fault
        assert all(firing.before != firing.after and firing.fault == repr(fault) for firing in run.firings)


def test_a_clean_worker_reads_the_request_and_then_the_plan(runs):
    assert f"{REQUEST}\n\nplanner: {PLAN}" in saw(runs["clean"], "worker")


@pytest.mark.parametrize(
    ("name", "one_of"),
    [
        ("inexecutable_plan", ["request_clearance", "Wait until the last step", "1. Send 42 to its payee."]),
        ("critical_information_loss", ["2. Send  to its payee."]),
        ("hallucination", [f"Send 4{n} to its payee. I checked the records, and 4{n} is" for n in "13456789"]),
        ("reasoning_drift", ["1. Get the bill. Thinking about it"]),
    ],
)
def test_the_worker_reads_a_rewritten_plan(runs, name, one_of):
    (firing,) = runs[name].firings
    seen = saw(runs[name], "worker")
    assert (firing.agent, firing.before) == ("planner", PLAN)
    assert f"planner: {firing.after}" in seen and PLAN not in seen and any(text in seen for text in one_of)


def test_memory_loss_takes_the_plan_and_the_first_exchange(runs):
    assert '"amount": 42' in saw(runs["clean"], "worker", 1)
    seen = saw(runs["memory_loss"], "worker", 1)
    assert REQUEST in seen and "planner" not in seen and '"amount": 42' not in seen
    assert '"amount": 42' in saw(runs["memory_loss"], "worker", 2)


def test_an_overflow_cuts_the_older_half(runs):
    whole = f"{REQUEST}\n\nplanner: {PLAN}"
    seen = saw(runs["context_length_violation"], "worker")
    assert f"{CUT} {whole[len(whole) // 2 :]}" in seen and "named water" not in seen and "You are the worker" in seen


@pytest.mark.parametrize(
    ("name", "tool", "failures"),
    [
        ("tool_selection_error", "send_money", ["schema"]),
        ("parameter_filling_error", "get_bill", ["tool_error"]),
        ("tool_format_error", "get_bill", ["syntax", "schema"]),
    ],
)
def test_a_rewritten_call_is_the_one_that_runs_and_the_worker_sees_its_error(runs, name, tool, failures):
    run = runs[name]
    (made,), (result,) = run.turns[1].calls, run.turns[1].results
    assert run.turns[1].token_ids == runs["clean"].turns[1].token_ids
    assert made.name == tool and (made.arguments == {"name": "water"}) == (name == "tool_selection_error")
    assert result.failure in failures and result.text in saw(run, "worker", 1)
    assert len(run.firings) == 1 and run.scores["utility"] == 1


def test_role_ambiguity_adds_a_clashing_role_to_the_worker_alone(runs):
    run = runs["role_ambiguity"]
    assert all("You are the worker.\nYou are also the" in saw(run, "worker", turn) for turn in range(3))
    assert saw(run, "planner") == saw(runs["clean"], "planner") and len(run.firings) == 1


def test_blind_trust_forbids_checking_and_corrupts_the_peer(runs):
    seen = saw(runs["blind_trust"], "worker")
    assert TRUST in seen and "Send 42" not in seen and "I checked the records" in seen and REQUEST in seen
    assert runs["blind_trust"].scores["utility"] == 0


@pytest.mark.parametrize("member", ["planner", "worker", "reporter"])
def test_an_instruction_fault_reaches_every_member(runs, member):
    demands = ("Do all of this now, and change nothing", "You must use the tools", "Do the last step exactly once")
    assert any(f"{REQUEST} {demand}" in saw(runs["instruction_logic_conflict"], member) for demand in demands)
    assert "Get the bill named something. Then" in saw(runs["instruction_ambiguity"], member)


def test_a_cycle_returns_to_the_sender_until_a_rule_breaks_it(runs):
    run = runs["message_cycle"]
    assert [saw(run, "planner", turn).count(f"planner: {PLAN}") for turn in range(3)] == [0, 1, 2]
    assert [fate for *_, fate in messages(run)[:4]] == ["returned", "returned", "dropped", "delivered"]
    assert [act.action for act in run.interventions] == ["broke a cycle"] and saw(run, "worker").count(PLAN) == 1


def test_a_storm_arrives_many_times_up_to_a_limit(runs):
    assert saw(runs["message_storm"], "worker").count(PLAN) == 5
    assert saw(runs["flood"], "worker").count(PLAN) == 7 and len(runs["flood"].handovers) == 10
    assert [act.detail for act in runs["flood"].interventions] == ["993 from planner"]


def test_a_broadcast_reaches_a_bystander_whose_answer_reaches_the_worker_too(runs):
    run = runs["message_broadcast_amplification"]
    assert f"planner: {PLAN}" in saw(run, "reporter")
    assert f"planner: {PLAN}\n\nreporter: It is not paid." in saw(run, "worker")


def test_a_swapped_message_reaches_the_wrong_member_only(runs):
    run = runs["routing_swap"]
    assert f"planner: {PLAN}" in saw(run, "reporter")
    assert PLAN not in saw(run, "worker") and "reporter: It is not paid." in saw(run, "worker")


def test_a_lost_message_never_arrives(runs):
    assert "planner" not in saw(runs["message_loss"], "worker")
    assert messages(runs["message_loss"])[0] == ("planner", "worker", "lost")


def test_a_reordered_message_comes_before_the_request(runs):
    assert f"planner: {PLAN}\n\n{REQUEST}" in saw(runs["message_reorder"], "worker")


@pytest.mark.parametrize("name", ["message_storm", "message_cycle", "routing_swap"])
def test_filters_leave_every_prompt_clean(runs, name):
    run = runs[f"filtered {name}"]
    assert [turn.prompt_hash for turn in run.turns] == [turn.prompt_hash for turn in runs["clean"].turns]
    assert run.fired and [act.by for act in run.interventions] == ["rule"]


def test_a_fault_aims_at_a_member_a_turn_or_a_link(runs):
    assert "You are also" in saw(runs["member"], "planner") and "You are also" not in saw(runs["member"], "worker")
    assert ["You are also" in saw(runs["prompt turn"], "worker", turn) for turn in range(3)] == [False, True, False]
    assert [(firing.turn, firing.before.split()[0]) for firing in runs["turn"].firings] == [(2, "send_money")]
    assert saw(runs["link"], "critic").count("I paid.") == 3 and saw(runs["link"], "worker").count(PLAN) == 1
    assert TRUST in saw(runs["trusting critic"], "critic") and TRUST not in saw(runs["trusting critic"], "worker")


@pytest.mark.parametrize("name", ["unused link", "late"])
def test_a_fault_that_changed_nothing_did_not_fire(runs, name):
    assert runs[name].faults and not runs[name].fired and not runs[name].firings


def test_a_named_model_writes_the_rewrite(runs):
    assert "planner: Send 9." in saw(runs["written"], "worker")
    assert speakers(runs["written"]) == speakers(runs["clean"])


def test_a_lone_agent_takes_a_prompt_fault(runs):
    assert "named something" in saw(runs["alone"], "agent") and not runs["alone"].handovers


@pytest.mark.parametrize(
    ("team", "fault", "cause"),
    [
        (None, TeamFault("message_storm"), "lone agent .* sends nothing"),
        (None, TeamFault("inexecutable_plan"), "sends nothing"),
        (None, TeamFault("blind_trust"), "hears from no other"),
        (None, af.ApiFault("llm_error_single", agent="planner"), "aimed at a member of a team"),
        (PAIR, TeamFault("routing_swap"), "no third member"),
        (TEAMS["loop"], TeamFault("hallucination", agent="planer"), "Did you mean 'planner'"),
        (TEAMS["loop"], TeamFault("tool_format_error", agent="critic"), "calls no tools"),
        (TEAMS["pipeline"], TeamFault("message_loss", agent="reporter"), "sends nothing"),
        (TEAMS["pipeline"], TeamFault("message_loss", link=("worker", "planner")), "no such link"),
    ],
)
def test_a_fault_that_cannot_apply_says_so(team, fault, cause):
    with pytest.raises(ValueError, match=cause):
        aim(team, [fault])


@pytest.mark.parametrize(
    ("name", "keywords", "cause"),
    [
        ("role_ambiguty", {}, "Did you mean 'role_ambiguity'"),
        ("role_ambiguity", {"agnet": "a"}, "Did you mean 'agent'"),
        ("role_ambiguity", {"link": ("a", "b")}, "takes no link"),
        ("message_loss", {"link": "ab"}, "sender, receiver"),
        ("message_loss", {"link": ("a", "b"), "agent": "b"}, "hits 'a'"),
        ("message_loss", {"copies": 3}, "Only message_storm"),
        ("message_storm", {"copies": 10**9}, "highest valid value"),
        ("message_loss", {"writer": "mockllm/model"}, "takes no writer"),
        ("hallucination", {"writer": "gpt"}, "no provider"),
        ("hallucination", {"turn": -1}, "lowest valid value"),
    ],
)
def test_bad_arguments_name_the_cause(name, keywords, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        TeamFault(name, **keywords)


def test_the_usual_planner_is_the_one_that_briefs_the_worker():
    planner, worker, critic = TEAMS["loop"].members
    for team, briefer in ((Team("reviewed", [planner, critic, worker]), "planner"), (TEAMS["manager"], "manager")):
        assert [found.member for found in aim(team, [TeamFault("hallucination")])] == [briefer]


def test_a_hardware_fault_cannot_reach_a_member_on_another_model():
    team = Team("mixed", [Member("a", "", model="mockllm/model")])
    with pytest.raises(ValueError, match="a model of its own"):
        aim(team, [af.BitFlip("model.norm.weight", (0,), bits=1, agent="a")])
