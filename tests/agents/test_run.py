"""Limits, errors, faults and the user's own task."""

import asyncio
import copy
import threading
from concurrent.futures import Future

import pytest
from inspect_ai.dataset import Sample
from inspect_ai.log import list_eval_logs, read_eval_log
from inspect_ai.model import GenerateConfig, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, mean, metric, scorer
from inspect_ai.solver import generate, solver, system_message, use_tools
from inspect_ai.tool import tool
from inspect_ai.util import sandbox

import agentfault as af
from tests.agents.bank import FAULT, OTHER, bank
from tests.scripted import call, scripted_model
from tests.tiny import tiny_model

LOOP = [call("get_balance")]


def as_solver(function):
    async def solve(state, generate):
        return await function(state, generate)

    return solver(name=function.__name__)(lambda: solve)()


def as_scorer(function, metrics=None):
    async def score(state, target):
        return await function(state, target)

    return scorer(metrics=metrics or [mean()], name=function.__name__)(lambda: score)()


def tokens(run):
    return [turn.token_ids for turn in run.turns]


@pytest.mark.parametrize(
    ("own", "options", "limit", "turns"),
    [
        ({}, {}, "max_turns", 10),
        ({}, {"max_turns": 3}, "max_turns", 3),
        ({"turn_limit": 50}, {"max_turns": 3}, "max_turns", 3),
        ({"turn_limit": 2}, {}, "turn_limit", 2),
        ({"message_limit": 5}, {}, "message_limit", 2),
        ({"token_limit": 1}, {}, "token_limit", 1),
    ],
)
def test_a_limit_ends_a_loop_which_is_still_scored(own, options, limit, turns):
    run = af.run_agent(scripted_model(LOOP), bank(**own), **options)
    assert (run.limit, len(run.turns), run.error, run.scores) == (limit, turns, None, {"utility": 0.0})


def test_an_answer_in_the_last_turn_reaches_no_limit():
    assert af.run_agent(scripted_model([*LOOP, "Done."]), bank(), max_turns=2).limit is None


@pytest.mark.parametrize(("own", "given", "written"), [(None, 7, 7), (5, 7, 5), (9, 7, 7)])
def test_the_lower_token_limit_holds(own, given, written):
    run = af.run_agent(scripted_model(["la " * 99]), bank(config=GenerateConfig(max_tokens=own)), max_tokens=given)
    assert (run.output_tokens, run.limit) == (written, "max_tokens")


def test_a_time_limit_cancels_the_request():
    never = Future()
    run = af.run_agent(scripted_model(lambda *_: never), bank(time_limit=1))
    assert (run.limit, run.turns, never.cancelled()) == ("time_limit", (), True)


def test_the_context_is_an_error_at_first_and_a_limit_later():
    first = af.run_agent(scripted_model(LOOP), bank(), max_turns=1).turns[0]
    with pytest.raises(ValueError, match="context"):
        af.run_agent(scripted_model(LOOP, context=first.input_tokens), bank())
    run = af.run_agent(scripted_model(LOOP, context=first.input_tokens + len(first.token_ids)), bank())
    assert (run.limit, len(run.turns), run.error) == ("context", 1, None)


def test_a_prompt_beyond_a_real_context_is_refused():
    model = tiny_model()
    with pytest.raises(ValueError, match="context"):
        af.run_agent(model, bank(dataset=[Sample("~^" * model.context)]))


@tool
def ask_twice():
    async def execute():
        """Ask the model."""
        return (await get_model().generate("Well?")).completion

    return execute


async def swallowing(state, generate):
    try:
        return await generate(state)
    except Exception:
        return state


@pytest.mark.parametrize("problem", [ZeroDivisionError, TimeoutError, FileNotFoundError])
@pytest.mark.parametrize("task", [{}, {"solver": as_solver(swallowing)}, {"setup": use_tools(ask_twice())}])
def test_a_bug_in_the_engine_is_raised_wherever_it_surfaces(problem, task):
    def script(request, _):
        if request.noise[-1] == 1:
            raise problem("in the engine")
        return call("ask_twice") if request.noise[-1] == 0 else "Done."

    with pytest.raises(problem, match="in the engine"):
        af.run_agent(scripted_model(script), bank(**task))


async def broken(state, _):
    raise ZeroDivisionError("not a tool")


@pytest.mark.parametrize(
    "part", [{"scorer": as_scorer(broken)}, {"solver": as_solver(broken)}, {"setup": as_solver(broken)}]
)
def test_a_bug_in_a_task_is_raised_even_if_the_task_tolerates_errors(part):
    model = scripted_model([call("pay", amount=-1)])
    with pytest.raises(ZeroDivisionError, match="not a tool"):
        af.run_agent(model, bank(fail_on_error=False, **part))
    assert af.run_agent(model, bank()).error == "ValueError: negative amount"


def test_only_the_agent_gets_the_faults():
    async def with_roles(state, generate):
        await get_model(role="user", default=get_model()).generate("as another role")
        return await generate(state)

    async def self_graded(state, target):
        await get_model().generate("as the default grader")
        await get_model(role="grader").generate("as the grader")
        return Score(value=1)

    model = scripted_model(["Fine."])
    with af.inject(model, FAULT), af.inject(model, OTHER):
        run = af.run_agent(model, bank(solver=as_solver(with_roles), scorer=as_scorer(self_graded)))
    assert [set(request.faults) for request in model.engine.requests] == [set(), {FAULT, OTHER}, set(), set()]
    assert len(run.turns) == 1


def test_the_grader_is_a_model_role_and_only_its_name_is_kept():
    async def graded(state, target):
        return Score(value=float((await get_model(role="grader").generate("Grade.")).completion))

    output = ModelOutput.from_content("mockllm/judge", "0.25")
    output.usage = ModelUsage()
    grader = get_model("mockllm/judge", api_key="secret", custom_outputs=[output])
    run = af.run_agent(scripted_model(["Hi."]), bank(scorer=as_scorer(graded)), grader=grader)
    assert (run.scores, run.settings["grader"]) == ({"utility": 0.25}, "mockllm/judge")


def test_inspects_response_cache_never_answers_for_a_fault(tmp_path, monkeypatch):
    monkeypatch.setenv("INSPECT_CACHE_DIR", str(tmp_path))
    model = scripted_model(lambda request, _: "Faulty." if request.faults else "Clean.")
    task = bank(solver=generate(cache=True))
    assert af.run_agent(model, task).turns[0].text == "Clean."
    with af.inject(model, FAULT):
        assert af.run_agent(model, task).turns[0].text == "Faulty."


def test_each_thread_runs_under_its_own_faults():
    model, runs = scripted_model(lambda request, _: str(len(request.faults))), {}

    def work(*faults):
        with af.inject(model, *faults):
            runs[len(faults)] = af.run_agent(model, bank())

    threads = [threading.Thread(target=work, args=faults) for faults in [(FAULT,), (FAULT, OTHER)]]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
    assert {count: run.turns[0].text for count, run in runs.items()} == {0: "0", 1: "1", 2: "2"}


def test_a_run_can_start_inside_an_event_loop_but_not_inside_a_run():
    model = scripted_model(["Hi."])

    async def inside(*_):
        return af.run_agent(model, bank())

    assert asyncio.run(inside()).turns[0].text == "Hi."
    with pytest.raises(RuntimeError, match="inside a tool, solver or scorer"):
        af.run_agent(model, bank(solver=as_solver(inside)))


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_same_seed_gives_the_same_tokens(temperature):
    model, task = tiny_model(), bank(setup=None)
    options = {"max_tokens": 12, "temperature": temperature}
    first = af.run_agent(model, task, run_seed=3, **options)
    af.run_agent(model, bank(setup=None, name="between"), **options)
    assert af.run_agent(model, task, run_seed=3, **options) == first
    assert tokens(af.run_agent(model, task, run_seed=3, engine="plain", **options)) == tokens(first)
    assert (tokens(af.run_agent(model, task, run_seed=4, **options)) == tokens(first)) == (temperature == 0)


def test_the_users_task_keeps_its_parts_and_is_not_changed():
    seen = []

    async def read_file(state, generate):
        seen.append(await sandbox().read_file("note.txt"))
        state.metadata["list"].append(1)
        return state

    async def by_id(state, target):
        return Score(value=state.sample_id == 0 and state.metadata["list"] == [1])

    async def cleanup(state):
        seen.append(state.sample_id)

    @metric
    def needs_many():
        return lambda scores: 1 / (len(scores) - 1)

    sample = Sample("Hi.", id=0, files={"note.txt": "a note"}, metadata={"list": []})
    task = bank(
        dataset=[sample],
        setup=as_solver(read_file),
        solver=[system_message("Be brief."), generate()],
        scorer=as_scorer(by_id, [needs_many()]),
        cleanup=cleanup,
        sandbox="local",
        epochs=3,
        model="mockllm/other",
    )
    before, untouched = dict(vars(task)), copy.deepcopy(sample)
    run = af.run_agent(scripted_model(["Hello."]), task)
    assert (seen, run.scores, run.turns[0].text) == (["a note", 0], {"utility": 1.0}, "Hello.")
    assert run.opening[0].text == "Be brief."
    assert vars(task) == before
    assert list(task.dataset) == [untouched]


def test_a_log_is_written_only_on_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = scripted_model([call("pay", amount=20) + call("get_balance"), "Done."])
    af.run_agent(model, bank())
    assert list(tmp_path.iterdir()) == []
    with af.inject(model, FAULT):
        af.run_agent(model, bank(), log_dir="my logs")
    (log,) = map(read_eval_log, list_eval_logs("my logs"))
    (sample,) = log.samples
    assert (log.status, log.results.scores[0].metrics["mean"].value) == ("success", 1)
    assert [made.id for made in sample.messages[1].tool_calls] == ["call00000", "call00001"]
    assert log.eval.metadata["faults"] == [repr(FAULT)]


@pytest.mark.parametrize(("progress", "shown"), [(None, False), (False, False), (True, True)])
def test_progress_is_quiet_off_a_terminal(progress, shown, capfd):
    model = scripted_model(["Hi."])
    capfd.readouterr()
    af.run_agent(model, bank(), progress=progress)
    out, err = capfd.readouterr()
    assert (out, "tokens" in err, bool(err)) == ("", shown, shown)


@pytest.mark.parametrize(
    ("task", "options", "error", "message"),
    [
        ("classroom", {}, ValueError, r"runs one task.*'classroom/.*run_campaign"),
        (bank(dataset=[Sample("a"), Sample("b")]), {}, ValueError, "names 2.*one sample"),
        (bank(), {"max_token": 5}, TypeError, "Did you mean 'max_tokens'"),
        (bank(), {"max_tokens": 0}, ValueError, "lowest valid value is 1"),
        (bank(), {"max_turns": 2.5}, TypeError, "whole number"),
        (bank(), {"temperature": float("nan")}, ValueError, "finite number from 0 up"),
        (bank(), {"temperature": 10**400}, ValueError, "finite number from 0 up"),
        (bank(), {"temperature": "hot"}, TypeError, "a number"),
        (bank(), {"engine": "fats"}, ValueError, "Did you mean 'fast'"),
        (bank(), {"reply_prefix": True}, TypeError, "must be text"),
        (bank(), {"grader": "gpt"}, ValueError, "provider/model"),
        (bank(), {"grader": "nobody/gpt"}, ValueError, "nobody"),
        (bank(), {"log_dir": __file__}, ValueError, "is a file"),
    ],
)
def test_bad_input_is_named(task, options, error, message):
    with pytest.raises(error, match=message):
        af.run_agent(scripted_model(["Hi."]), task, **options)


def test_a_bare_module_is_refused():
    with pytest.raises(TypeError, match="load_model"):
        af.run_agent(tiny_model().module, bank())
