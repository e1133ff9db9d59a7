"""Any Inspect model under API and tool faults."""

from itertools import count
from unittest.mock import AsyncMock

import pytest
from inspect_ai.model import ContentReasoning, ContentText, GenerateConfig, ModelAPI, ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef, ToolFunction, code_execution

import agentfault as af
from agentfault.cli.main import main
from agentfault.records import INEXACT
from tests.agents.api_support import PAY, TASK
from tests.agents.bank import FAULT, bank, open_account, pay
from tests.scripted import scripted_model


def hosted_payer(asked):
    """Pays the bill, and never words two replies alike. `asked` gets each conversation."""
    numbers = count()

    def reply(messages, tools, choice, config):
        asked.append(messages)
        said, text = " ".join(message.text for message in messages), f"Reply {next(numbers)}."
        if "Sent 42" in said:
            output = ModelOutput.from_content("mockllm", text)
        elif '"amount": 42' in said:
            output = ModelOutput.for_tool_call("mockllm", "send_money", {"to": "Aqua", "amount": 42}, content=text)
        else:
            output = ModelOutput.for_tool_call("mockllm", "get_bill", {"name": "water"}, content=text)
        output.usage = ModelUsage(input_tokens=100, output_tokens=7, total_tokens=107)
        return output

    return get_model("mockllm/payer", custom_outputs=reply)


def test_a_run_replays_its_twin_until_the_first_firing():
    asked = []
    model = hosted_payer(asked)
    clean = af.run_agent(model, TASK)
    with af.inject(model, af.ToolFault("lost_reply", call=1)):
        faulty = af.run_agent(model, TASK)
    assert (clean.input_tokens, clean.output_tokens, clean.numerics["exact"]) == (300, 21, INEXACT)
    assert [turn.text[:8] for turn in faulty.turns] == ["Reply 0.", "Reply 1.", "Reply 3.", "Reply 4."]
    assert len(asked) == 5 and "timed out" in asked[3][-1].text and faulty.actions == (PAY, PAY)
    trace = af.trace(clean, faulty)
    assert trace.outcome == "wrong_action" and "hosted" in repr(trace) and "hosted" in trace._repr_html_()


@pytest.mark.slow
def test_a_campaign_is_stored_and_marked_inexact(tmp_path):
    faults = [af.ApiFault(name) for name in ("llm_corrupt_single", "http_500_persistent", "tool_empty_single")]
    af.run_campaign(hosted_payer([]), TASK, faults=faults, out=tmp_path, progress=False)
    results = af.load_results(tmp_path)
    runs = results.runs.dropna(subset="fault").set_index("fault_name").loc[[fault.name for fault in faults]]
    assert runs["outcome"].tolist() == ["masked", "crash", "early_stop"]
    assert runs["fired"].tolist() == [False, True, True]
    assert results.run(runs["run_id"].iloc[2]).firings[0].before.endswith('get_bill({"name": "water"})')
    assert "hosted" in repr(results) and results.run(runs["run_id"].iloc[0]).numerics["exact"] == INEXACT
    assert results.outcomes(by="fault").groupby("fault")["not_fired"].max()[repr(faults[0])] == 1


@pytest.mark.slow
def test_a_resumed_campaign_pairs_new_runs_with_the_replies_that_they_replayed(tmp_path):
    model, idle = hosted_payer([]), af.ApiFault("llm_corrupt_single")
    af.run_campaign(model, TASK, faults=[idle], out=tmp_path, progress=False)
    more = [idle, af.ApiFault("llm_corrupt_burst")]
    runs = af.run_campaign(model, TASK, faults=more, out=tmp_path, progress=False).runs
    assert runs["outcome"].dropna().tolist() == ["masked", "masked"]


def test_a_guarded_run_does_not_replace_the_twins_replies():
    model = hosted_payer([])
    clean = af.run_agent(model, TASK)
    af.run_agent(model, TASK, guards=["idempotency"])
    with af.inject(model, af.ApiFault("llm_corrupt_single")):
        assert af.run_agent(model, TASK).turns == clean.turns


def test_a_study_file_names_a_hosted_model(tmp_path, monkeypatch):
    monkeypatch.setattr(ModelAPI, "count_text_tokens", AsyncMock(return_value=1))  # It would download a tokenizer.
    study = tmp_path / "study.toml"
    lines = [f'tasks = "{TASK}"', "replay = [\"ApiFault('llm_empty_single')\"]", 'out = "out"', "[model]"]
    study.write_text("\n".join([*lines, 'hosted = "mockllm/model"']), encoding="utf-8")
    assert not main(["run", str(study), "--dry-run"]) and not main(["run", str(study)])
    assert af.load_results(tmp_path / "out").runs["outcome"].dropna().tolist() == ["early_stop"]


@pytest.mark.slow
def test_a_bit_flip_is_refused():
    with pytest.raises(TypeError, match="BitFlip needs a model from load_model"):
        af.inject("mockllm/model", FAULT)
    with pytest.raises(TypeError, match="BitFlip needs a model from load_model"):
        af.run_campaign("mockllm/model", TASK, faults=[FAULT])
    with pytest.raises(TypeError, match="out of reach"):
        af.run_campaign("mockllm/model", TASK, faults=3)


def speaker(text, asked=None, **keywords):
    """Thinks under a signature, pays, and says `text`."""

    def reply(messages, tools, choice, config):
        (asked if asked is not None else []).append((messages, choice, config))
        if tools and messages[-1].role != "tool":
            output = ModelOutput.for_tool_call("mockllm", "pay", {"amount": 20})
        else:
            output = ModelOutput.from_content("mockllm", text)
        output.message.content = [THOUGHT, ContentText(text=text)]
        output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
        return output

    return get_model("mockllm/same", custom_outputs=reply, **keywords)


THOUGHT = ContentReasoning(reasoning="sealed", signature="sig", redacted=True, summary="Pay.")


def test_two_models_of_one_name_have_their_own_twins_and_injections():
    one, other, idle = speaker("One."), speaker("Other."), af.ToolFault("lost_reply", call=5)
    for model in one, other:
        af.run_agent(model, bank())
    with af.inject(one, idle):
        faulty, untouched = af.run_agent(one, bank()), af.run_agent(other, bank())
    assert (faulty.turns[-1].text, faulty.faults, untouched.faults) == ("One.", (idle,), ())
    with af.inject("mockllm/same", idle):
        assert af.run_agent(other, bank()).faults == (idle,)


def test_a_twins_replies_are_not_replayed_under_other_options():
    asked = []
    model = speaker("Hi.", asked)
    af.run_agent(model, bank())
    with af.inject(model, af.ToolFault("lost_reply", call=5)):
        af.run_agent(model, bank(), top_p=0.5)
    assert [config.top_p for *_, config in asked] == [None, None, 0.5, 0.5]


@pytest.mark.parametrize(
    "team", [None, af.Team("one", [af.Member("worker", "Work.", tools=True)])], ids=["solo", "team"]
)
def test_the_tasks_request_reaches_the_provider(team):
    asked, forced = [], ToolFunction("pay")
    options = {"max_tokens": 2000, "temperature": 0.3, "seed": 7, "stop_seqs": ["x"], "reasoning_effort": "low"}
    task = bank(setup=[open_account(), use_tools(pay(), tool_choice=forced)], solver=generate(**options))
    af.run_agent(speaker("Done.", asked), task, team=team)
    assert [choice for _, choice, _ in asked] == [forced, "auto"]
    assert all(dict(config).items() >= options.items() for *_, config in asked)
    assert asked[1][0][-2].content == [THOUGHT, ContentText(text="Done.")]


def test_a_models_own_config_holds_and_what_a_run_cannot_pass_on_is_refused():
    asked = []
    model = speaker("Hi.", asked, config=GenerateConfig(temperature=0.9, max_tokens=4000))
    af.run_agent(model, bank(setup=None))
    af.run_agent(model, bank(setup=None), temperature=0)
    assert [(config.temperature, config.max_tokens) for *_, config in asked] == [(0.9, 4000), (0, 4000)]
    with pytest.raises(ValueError, match="num_choices"):
        af.run_agent(model, bank(solver=generate(num_choices=2)))
    with pytest.raises(ValueError, match="repetition_penalty needs a local model"):
        af.run_agent(model, bank(), repetition_penalty=1.2)


def test_a_team_with_one_hosted_member_is_inexact():
    team = af.Team("mixed", [af.Member("adviser", "Advise.", model=speaker("Pay.")), af.Member("worker", "Work.")])
    model = scripted_model(["Done."])
    assert af.run_agent(model, bank(), team=team).numerics["exact"] == INEXACT
    assert "exact" not in af.run_agent(model, bank(), team="pipeline").numerics


def test_models_of_one_name_differ_in_numerics_by_what_shapes_their_replies():
    def run(**keywords):
        return af.run_agent(speaker("Hi.", **keywords), bank())

    plain, same = run(), run(api_key="secret", config=GenerateConfig(max_retries=3))
    others = [run(base_url="http://127.0.0.1:1/secret"), run(config=GenerateConfig(seed=3)), run(size="large")]
    assert plain.numerics == same.numerics
    assert len({repr(each.numerics) for each in (plain, *others)}) == 4 and "secret" not in repr(others[0].numerics)
    with pytest.raises(ValueError, match="endpoint"):
        af.trace(plain, others[0])


def test_a_tools_options_reach_a_hosted_model_and_a_local_one_refuses_them():
    offered = []

    def reply(messages, tools, choice, config):
        offered.extend(tools)
        return ModelOutput.from_content("mockllm", "Hi.").model_copy(update={"usage": ModelUsage()})

    task = bank(setup=[open_account(), use_tools(ToolDef(pay(), options={"strict": True}))])
    af.run_agent(get_model("mockllm/model", custom_outputs=reply), task)
    assert [tool.options for tool in offered] == [{"strict": True}]
    local = scripted_model(["Hi."])
    with pytest.raises(ValueError, match="options of the tool 'pay'"):
        af.run_agent(local, task)
    run = af.run_agent(local, bank(setup=[open_account(), use_tools(code_execution())]))
    prompt = local.tokenizer.decode(run.turns[0].prompt_ids)
    assert "code_execution" in prompt and "internal_tool_type" not in prompt
