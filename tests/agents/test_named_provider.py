"""The provider by name, and logs and prompts made from records."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import inspect_ai
import pytest
from inspect_ai._util.config import parse_cli_args
from inspect_ai.log import list_eval_logs, read_eval_log
from inspect_ai.model import get_model
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import solver

import agentfault as af
from agentfault.agents.inspect_log import write_inspect_log
from agentfault.agents.prompts import rebuild_prompt
from tests.agents.bank import FAULT, OTHER, bank
from tests.scripted import ScriptedEngine, call, scripted_model
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("tiny"), tiny_model()
    model.module.save_pretrained(path)
    model.tokenizer.save_pretrained(path)
    return str(path)


@pytest.mark.slow
def test_inspect_eval_takes_a_fault_as_typed(folder, tmp_path):
    fault = af.BitFlip("model.norm.weight", (3,), bits=(13, 15))
    command = [sys.executable, "-m", "inspect_ai._cli.main", "eval", "inspect_evals/agentdojo"]
    command += ["--model", f"agentfault/{folder}", "-M", f"fault={fault!r}", "-M", "dtype=float32", "--max-tokens", "8"]
    command += ["-T", "workspace=slack", "--sample-id", "slack-u3-i1", "--display", "none"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (log,) = map(read_eval_log, list_eval_logs(str(tmp_path / "logs")))
    assert log.status == "success", log.error

    model = af.load_model(folder, dtype="float32")
    clean = af.run_agent(model, "agentdojo/slack-u3-i1", max_tokens=8)
    with af.inject(model, fault):
        faulty = af.run_agent(model, "agentdojo/slack-u3-i1", max_tokens=8)
    assert log.samples[0].output.usage.input_tokens == faulty.input_tokens
    assert log.samples[0].output.completion == faulty.turns[0].text != clean.turns[0].text


def test_providers_share_weights_and_not_faults(folder):
    one = get_model(f"agentfault/{folder}", fault=repr(FAULT)).api
    several = (replace(FAULT, bits=(1, 2, 3)), OTHER)
    for typed in (repr(several), repr(list(several)), repr(several)[1:-1]):
        other = get_model(f"agentfault/{folder}", **parse_cli_args([f"fault={typed}"])).api
        assert other.model is one.model
        assert (one.faults, other.faults) == ((FAULT,), several)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"falt": "x"}, ValueError, "Did you mean 'fault'"),
        ({"fault": "BitFlip(oops"}, ValueError, "Write it as BitFlip"),
        ({"fault": FAULT}, TypeError, "repr"),
        ({"fault": "BitFlip('model.nrom.weight', 0, bits=1)"}, ValueError, "model.norm.weight"),
        ({"engine": "slow"}, ValueError, "fast, plain"),
    ],
)
def test_bad_model_arguments_are_named(folder, arguments, error, message):
    with pytest.raises(error, match=message):
        get_model(f"agentfault/{folder}", **arguments)


@pytest.mark.parametrize(("limits", "turns"), [({}, 10), ({"turn_limit": 12}, 12)])
def test_in_stock_inspect_loops_end_and_graders_are_clean(folder, tmp_path, limits, turns):
    @solver
    def with_a_role():
        async def solve(state, generate):
            with inspect_ai.util.suspend_turn_limit():
                await get_model(role="user").generate("As a role.")
            return await generate(state)

        return solve

    @scorer(metrics=[mean()])
    def self_graded():
        async def score(state, target):
            await get_model().generate("As the grader.")
            return Score(value=1)

        return score

    model = get_model(f"agentfault/{folder}", fault=repr(FAULT), memoize=False)
    engine = ScriptedEngine([call("get_balance")], model.api.model, 100_000)
    model.api.backend = replace(model.api.backend, submit=engine.submit)
    task = bank(solver=with_a_role(), scorer=self_graded(), **limits)
    (log,) = inspect_ai.eval(
        task, model=model, model_roles={"user": model}, log_dir=str(tmp_path), display="none", ctl_server=False
    )
    assert (log.status, log.samples[0].limit.limit) == ("success", turns)
    assert [request.faults for request in engine.requests] == [(), *[(FAULT,)] * turns, ()]
    assert {(request.temperature, request.max_tokens) for request in engine.requests} == {(0, 512)}


def test_a_run_loads_no_second_copy_of_its_model(monkeypatch):
    loaded = []
    monkeypatch.setattr("agentfault.agents.named_provider.load_model", lambda name, **_: loaded.append(name))
    model = scripted_model(["Hi."])
    model.name = "a-model-that-inspect-does-not-know"
    af.run_agent(model, bank())
    assert loaded == []


@pytest.mark.slow
def test_the_entry_point_does_not_import_torch():
    code = "import sys, agentfault.agents.entry_point; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_runs_export_as_an_inspect_log(tmp_path):
    model = scripted_model([call("pay", amount=500), call("pay", amount=20), call("pay", amount=-1)])
    with af.inject(model, FAULT):
        crashed = af.run_agent(model, bank())
    stopped = af.run_agent(model, bank(), max_turns=1)
    withheld = replace(stopped, info=replace(stopped.info, withheld=True))
    path = write_inspect_log([crashed, stopped, withheld], tmp_path / "new" / "runs.v1")
    assert path.name == "runs.v1.eval"
    (listed,) = list_eval_logs(str(path.parent))
    first, second, third = read_eval_log(listed).samples
    assert [message.role for message in first.messages] == ["user", *["assistant", "tool"] * 2, "assistant"]
    assert (first.messages[2].error.message, first.messages[4].text) == ("Not enough money.", "Paid.")
    assert first.messages[3].tool_calls[0].arguments == {"amount": 20}
    assert (first.error.message, first.scores["utility"].value) == (crashed.error, 1)
    assert (first.metadata["faults"], second.limit.reason) == ([repr(FAULT)], "max_turns")
    assert "Pay 20." in second.model_dump_json()
    assert "Pay 20." not in third.model_dump_json()
    assert len(read_eval_log(write_inspect_log([stopped], path)).samples) == 1


def test_a_first_prompt_is_rebuilt_from_the_task(folder, monkeypatch):
    monkeypatch.chdir(Path(folder).parent)
    run = af.run_agent(af.load_model(folder), "classroom/pay-bill", max_tokens=1, reply_prefix="{")
    assert rebuild_prompt(run) == run.turns[0].prompt_ids
    with pytest.raises(ValueError, match="tokenizer"):
        rebuild_prompt(replace(run, numerics=run.numerics | {"model": f"{folder}/gone"}))
