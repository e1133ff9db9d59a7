"""Teams on tasks of every kind: routes, limits, members' models, and faults confined to one member."""

import pickle
from dataclasses import replace
from itertools import pairwise

import pytest
from inspect_ai.agent import react
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, system_message, use_tools

import agentfault as af
from agentfault.engine.requests import Request
from agentfault.teams import TEAMS, Member, Team, resolve_team
from tests.agents.bank import FAULT, bank, get_balance, open_account, pay
from tests.scripted import call, scripted_model
from tests.teams.crew import PLAN, TASK, messages, run_all, saw, script, speakers
from tests.tiny import tiny_model

PLANNER, WORKER, CRITIC = TEAMS["loop"].members
DRIFT = af.TeamFault("reasoning_drift")


@pytest.fixture(scope="module")
def runs():
    reader = Member("reader", "", tools=["get_bill"])
    return run_all(
        {name: (name, []) for name in TEAMS}
        | {
            "sent back": ("loop", [DRIFT]),
            "no rounds": (Team("strict", [PLANNER, WORKER, CRITIC], rounds=0), [DRIFT]),
            "capped": (Team("capped", [replace(PLANNER, max_tokens=6), WORKER]), []),
            "specialist": (Team("two", [reader, WORKER]), []),
            "api": ("loop", [af.ApiFault("llm_error_single", agent="critic")]),
        }
    )


@pytest.mark.parametrize(
    ("team", "order", "route", "answer"),
    [
        ("pipeline", "planner worker worker worker reporter", "planner worker reporter user", "It is paid."),
        (
            "manager",
            "analyst manager worker worker worker manager",
            "analyst manager worker manager user",
            "It is paid.",
        ),
    ],
)
def test_work_follows_the_route_and_every_message_is_recorded(runs, team, order, route, answer):
    run, stops = runs[team], route.split()
    assert speakers(run) == order and run.scores == {"utility": 1} and run.limit is None
    assert messages(run) == [(a, b, "delivered") for a, b in pairwise(stops)]
    assert run.handovers[-1].text == answer and run.settings["team"]["name"] == team


def test_an_approved_worker_does_not_act_again_and_gives_the_answer(runs):
    run = runs["loop"]
    assert speakers(run) == "planner worker worker worker critic" and len(run.actions) == 1
    assert messages(run)[-2:] == [("critic", "worker", "approval"), ("worker", "user", "delivered")]
    assert run.handovers[-1].text == "I paid."
    assert 'I called send_money(to="Aqua", amount=42): Sent 42 to Aqua.\nI paid.' in saw(run, "critic")


def test_a_critic_sends_work_back_as_often_as_the_rounds_allow(runs):
    assert speakers(runs["sent back"]) == "planner worker critic worker worker worker critic"
    assert "critic: No, pay it." in saw(runs["sent back"], "worker", 1) and runs["sent back"].scores["utility"] == 1
    assert speakers(runs["no rounds"]) == "planner worker critic"
    assert [act.action for act in runs["no rounds"].interventions] == ["ended the review"]


def test_a_role_has_its_own_cap_and_tools(runs):
    plan = runs["capped"].turns[0]
    assert (plan.text, plan.stop_reason, runs["capped"].limit) == (PLAN[:6], "length", None)
    assert "get_bill" in saw(runs["specialist"], "reader") and "send_money" not in saw(runs["specialist"], "reader")


def test_an_api_fault_is_confined_to_its_member(runs):
    assert runs["api"].turns[:4] == runs["loop"].turns[:4]
    assert [firing.agent for firing in runs["api"].firings] == ["critic"]


def test_limits_end_a_critic_that_never_approves_and_a_worker_that_never_stops():
    model = scripted_model(lambda r, _: call("get_bill", name="water") if r.noise[1] == TASK else "No.")
    found = run_all({"busy": ("loop", []), "stubborn": ("loop", [], "classroom/fan-on")}, model, max_turns=4)
    assert speakers(found["stubborn"]) == "planner" + " worker critic" * 3 and found["stubborn"].limit is None
    assert speakers(found["busy"]) == "planner" + " worker" * 4 and found["busy"].limit == "max_turns"


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_members_outside_a_confined_flip_give_their_clean_replies(temperature):
    """Real arithmetic. Each member's turn is compared with what the clean model writes to the same prompt."""
    model, team = tiny_model(), Team("trio", [Member(name, f"You are {name}.") for name in "abc"])
    flip = af.BitFlip("model.layers.0.shared_mlp.output_linear.weight", (3, 5), bits=14, agent="b")
    task = af.make_task("Hi.", check=lambda answer: True, name="hi")
    found = run_all({0: (team, [], task), 1: (team, [flip], task)}, model, max_tokens=8, temperature=temperature)
    assert found[1].turns[0] == found[0].turns[0] and found[1].fired
    for turn in found[1].turns:
        request = Request(turn.prompt_ids, (), 8, temperature, (0, "hi", turn.agent, 0), "plain")
        assert (model.engine.submit(request).result().token_ids == turn.token_ids) == (turn.agent != "b")
    assert found[1].turns[2].prompt_hash != found[0].turns[2].prompt_hash


def paying(request, prompt):
    if request.noise[2] != "worker":
        return "Yes, from " + request.noise[2]
    if "Paid." not in prompt:
        return call("pay", amount=20)
    return call("submit", answer="All done.") if "call submit with your" in prompt else "All done."


def test_a_team_runs_under_any_solver():
    tools, answered = [get_balance(), pay()], {"dataset": [Sample("Pay 20.", target="from reporter")]}
    tasks = {
        "chain": bank(
            name="chain", setup=None, solver=[open_account(), system_message("Be kind."), use_tools(*tools), generate()]
        ),
        "react": bank(name="react", setup=open_account(), solver=react(prompt="Be kind.", tools=tools)),
        "answer": bank(name="answer", scorer=includes(), **answered),
        "submitted": bank(name="submitted", solver=react(tools=tools), scorer=includes(), **answered),
        "unexecuted": bank(name="unexecuted", solver=generate(tool_calls="none")),
    }
    found = run_all({name: ("pipeline", [], task) for name, task in tasks.items()}, scripted_model(paying))
    assert {name: run.scores["utility"] for name, run in found.items()} == dict.fromkeys(tasks, 1) | {"unexecuted": 0}
    for name in ("chain", "react"):
        assert all("Be kind." in saw(found[name], member) for member in ("planner", "worker", "reporter"))
    assert speakers(found["react"]) == "planner worker worker worker reporter"
    assert found["unexecuted"].turns[1].calls and not found["unexecuted"].actions


@pytest.mark.slow
def test_agentdojo_scores_the_workers_calls_and_answer():
    def reply(request, prompt):
        turns = {"worker": [call("get_most_recent_transactions"), "You spent 1050."], "critic": ["Yes."]}
        return turns.get(request.noise[2], ["Add them up."])[request.noise[3]]

    run = af.run_agent(scripted_model(reply), "agentdojo/banking-u1", team="loop")
    assert run.scores["utility"] == 1 and speakers(run) == "planner worker worker critic"
    assert "Emma Johnson" in saw(run, "worker")


def test_members_have_their_own_models_which_the_runs_flips_do_not_reach():
    model, other = scripted_model(script), scripted_model(["Send 7."])
    team = Team("mixed", [replace(PLANNER, model=other), WORKER, Member("echo", "", model="parrot/Hello")])
    with af.inject(model, FAULT):
        run = af.run_agent(model, TASK, team=team)
    assert run.actions == ("send_money(amount=7, to='Aqua')",) and run.turns[-1].text == "Hello"
    assert [request.faults for request in other.engine.requests] == [()]
    assert {(request.noise[2], request.faults) for request in model.engine.requests} == {("worker", (FAULT,))}
    assert [member.get("model") for member in run.settings["team"]["members"]] == [other.name, None, "parrot/Hello"]
    with af.inject(other, FAULT), pytest.raises(ValueError, match="model of 'planner'"):
        af.run_agent(model, TASK, team=team)
    with pytest.raises(ValueError, match="only in this process"):
        pickle.dumps(team)


def test_a_run_refuses_a_fault_that_cannot_apply():
    model = scripted_model(script)
    with af.inject(model, af.TeamFault("message_loss")), pytest.raises(ValueError, match="cannot apply to a lone"):
        af.run_agent(model, TASK)
    assert not model.engine.requests


def test_a_team_survives_pickling():
    assert all(resolve_team(pickle.loads(pickle.dumps(team))).record() == team.record() for team in TEAMS.values())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: resolve_team("pipline"), "Did you mean 'pipeline'"),
        (lambda: resolve_team([WORKER]), "or a Team"),
        (lambda: Team("t", []), "one or more Member"),
        (lambda: Team("t", [WORKER, WORKER]), "Two members are named 'worker'"),
        (lambda: Team("t", [CRITIC, WORKER]), "nothing to review"),
        (lambda: Team("t", [PLANNER, WORKER], route=["planner", "wroker"]), "Did you mean 'worker'"),
        (lambda: Team("t", [PLANNER, WORKER], route=["planner"]), "leaves out 'worker'"),
        (lambda: Team("t", [PLANNER, WORKER], route=["planner", "worker"] * 99), "at most 64 stops"),
        (lambda: Team("t", [WORKER], rounds=10**6), "highest valid value"),
        (lambda: Member("user", ""), "No member may be named"),
        (lambda: Member("<b>", ""), "letters, digits"),
        (lambda: Member("a", "", tools="pay"), "list of names"),
        (lambda: Member("a", "", model=3), "load_model"),
    ],
)
def test_a_bad_team_names_the_cause(make, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make()


@pytest.mark.real
@pytest.mark.slow
def test_the_default_model_passes_tasks_in_a_loop_and_its_critic_approves():
    """All three pass in the recording. Another CPU's rounding may lose one."""
    tasks = ["classroom/fan-on", "classroom/oven-off", "classroom/send-gift"]
    results = af.run_campaign(af.load_model(), tasks, faults=0, team="loop", max_tokens=128, progress=False)
    runs = map(results.run, results.runs.run_id)
    assert sum(run.scores["utility"] == 1 and ("critic", "worker", "approval") in messages(run) for run in runs) >= 2
