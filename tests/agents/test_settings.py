"""A run's settings, and the options of a task's own requests."""

import inspect
import pydoc

import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser, GenerateConfig
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolFunction

import agentfault as af
from agentfault.settings import SETTINGS, Settings
from agentfault.studies.file import read_study
from tests.agents.bank import bank, open_account, pay
from tests.scripted import call, scripted_model
from tests.tiny import tiny_module, tiny_tokenizer

SAMPLING = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "repetition_penalty": 1.1}


@pytest.fixture(scope="module")
def shared():
    return scripted_model([""])


@pytest.fixture
def model(shared):
    shared.engine.script, shared.engine.requests = ["One. Two."], []
    return shared


@pytest.mark.parametrize("function", [af.run_agent, af.run_campaign])
def test_every_setting_is_a_keyword_with_help(function):
    parameters, text = inspect.signature(function).parameters, pydoc.render_doc(function)
    assert all(parameters[name].default == s.default and s.metadata["doc"] in text for name, s in SETTINGS.items())
    with pytest.raises(TypeError, match="Did you mean 'repetition_penalty'"):
        function(None, None, repeat_penalty=2)
    with pytest.raises(TypeError, match="no keyword 'timed'"):
        function(None, None, timed=True)


def test_settings_at_their_defaults_have_the_record_of_stored_studies():
    stored = {"max_tokens": 512, "max_turns": 10, "temperature": 0.0, "run_seed": 0, "engine": "fast"}
    stored |= {"reply_prefix": "", "grader": None}
    spelt = Settings(top_p=1, top_k=0, repetition_penalty=1, thinking=None, feedback="tool", retries=2, guards=[])
    assert repr(Settings().record()) == repr(spelt.record()) == repr(stored)


@pytest.mark.parametrize(
    "bad",
    [{"top_p": 1.5}, {"top_k": -1}, {"repetition_penalty": 0}, {"thinking": "yes"}, {"temperature": 1e-300}],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(model, bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        af.run_agent(model, bank(), **bad)


def test_a_study_file_takes_every_setting(tmp_path):
    path = tmp_path / "study.toml"
    head = 'tasks = "classroom"\nfaults = 1\n[settings]\n'
    path.write_text(head + 'top_k = 3\ntop_p = 0.9\nthinking = false\nfeedback = "reminder"')
    assert read_study(path).settings.given() == {"top_k": 3, "top_p": 0.9, "thinking": False, "feedback": "reminder"}
    path.write_text(head + "topp = 0.9")
    with pytest.raises(ValueError, match="Did you mean 'top_p'"):
        read_study(path)


def test_sampling_settings_reach_the_engine_and_the_record(model):
    run = af.run_agent(model, bank(), **SAMPLING)
    assert model.engine.requests[0].decoding == tuple(SAMPLING.values()) and run.settings.items() >= SAMPLING.items()


def test_a_tasks_own_options_hold_unless_the_run_sets_them(model):
    task = bank(config=GenerateConfig(temperature=0.7, top_p=0.5, max_tokens=900, seed=3))
    own, greedy = af.run_agent(model, task), af.run_agent(model, task, temperature=0, max_tokens=512, run_seed=1)
    asked = [(r.temperature, r.top_p, r.max_tokens, r.noise[0]) for r in model.engine.requests]
    assert asked == [(0.7, 0.5, 900, 3), (0, 0.5, 512, 4)]
    recorded = [tuple(run.settings[name] for name in ("temperature", "top_p", "max_tokens")) for run in (own, greedy)]
    assert recorded == [(0.7, 0.5, 900), (0, 0.5, 512)]


@pytest.mark.parametrize(
    "options",
    [{"logit_bias": {1: 5.0}}, {"num_choices": 2}, {"presence_penalty": 1.0}, {"reasoning_effort": "high"}],
    ids=str,
)
def test_an_option_that_the_engine_lacks_is_refused_by_name(model, options):
    with pytest.raises(ValueError, match=f"cannot honour {next(iter(options))}"):
        af.run_agent(model, bank(solver=generate(**options)))


@pytest.mark.parametrize("team", [None, "pipeline"])
def test_a_forced_call_is_begun_for_the_model_once(model, team):
    opening, whole = model.chat.call_opening("pay"), call("pay", amount=20)
    model.engine.script = lambda _, prompt: whole.removeprefix(opening) if prompt.endswith(opening) else "No."
    run = af.run_agent(
        model, bank(setup=[open_account(), use_tools(pay(), tool_choice=ToolFunction("pay"))]), team=team
    )
    assert ([turn.text for turn in run.turns if turn.calls], run.scores["utility"]) == ([whole], 1)
    with pytest.raises(ValueError, match="tool_choice forces a call"):
        af.run_agent(model, bank(setup=use_tools(pay(), tool_choice="any")), team=team, reply_prefix="Well")


def test_options_that_ask_for_nothing_pass(model):
    idle = GenerateConfig(num_choices=1, frequency_penalty=0, logprobs=False, max_retries=1, system_message="Hi.")
    assert af.run_agent(model, bank(config=idle)).turns[-1].text == "One. Two."


def test_stop_texts_end_a_reply_on_both_engines():
    model = af.load_model(tiny_module(), tokenizer=tiny_tokenizer())
    settings = {"max_tokens": 30, "temperature": 2.0}
    (whole,) = af.run_agent(model, bank(setup=None), **settings).turns
    stop = next(whole.text[at : at + 2] for at in range(3, 25) if whole.text[at : at + 2].isascii())
    for engine in "fast", "plain":
        task = bank(setup=None, config=GenerateConfig(stop_seqs=["never said", stop]))
        run = af.run_agent(model, task, engine=engine, **settings)
        (turn,) = run.turns
        assert (turn.text, turn.stop_reason, run.limit) == (whole.text.partition(stop)[0], "stop", None)
        assert model.chat.decode(turn.token_ids).endswith(stop)


def test_a_begun_message_is_continued_and_stays_one_turn(model):
    whole = call("pay", amount=20)
    model.engine.script = [whole[20:], "Done."]
    start = [ChatMessageUser(content="Pay 20."), ChatMessageAssistant(content=whole[:20])]
    run = af.run_agent(model, bank(dataset=[Sample(start)]))
    first, second = (model.tokenizer.decode(turn.prompt_ids) for turn in run.turns)
    assert first.endswith(whole[:20]) and second.startswith(first + whole[20:]) and run.scores["utility"] == 1


def test_thinking_sets_the_templates_switch_or_is_refused(model):
    with pytest.raises(ValueError, match="no switch"):
        af.run_agent(model, bank(), thinking=True)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% if enable_thinking %}<think>{% endif %}{% endif %}"
    )
    thinker = af.load_model(tiny_module(), tokenizer=tokenizer)
    for thinking in True, False:
        run = af.run_agent(thinker, bank(setup=None), thinking=thinking, max_tokens=1)
        assert tokenizer.decode(run.turns[0].prompt_ids).endswith("<think>") == run.settings["thinking"] == thinking
