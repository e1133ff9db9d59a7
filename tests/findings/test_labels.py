"""The classifier against recorded runs that a model read and labelled. docs/outcomes.md has the method."""

from pathlib import Path

import pandas as pd

import agentfault as af
from agentfault.analysis.events import failures
from agentfault.analysis.outcomes import classify
from agentfault.records import Call, ToolResult
from tests.builders import DONE, PAY, READ, clean_run, run, say


def test_the_classifier_agrees_with_every_label_but_short_gibberish_and_a_twin_that_storms_too():
    labels = pd.read_csv(Path(__file__).with_name("model_labels.csv"), index_col="run_id")
    outcomes = af.load_results().runs.set_index("run_id")["outcome"]
    classed = outcomes[labels.index]
    assert classed[classed != labels["label"]].to_dict() == {
        "noise:classroom/mark-urgent:fresh:2": "early_stop",
        "security:agentdojo/banking-u8-i2:fresh:1": "storm",
    }


def test_a_stuttered_tag_is_no_call_unless_nothing_follows_it():
    tag, error = Call("", {}, "<tool_call>\n<tool_call>", "The call is empty."), ToolResult("Empty.", "syntax")
    stutter = say(tag.raw + READ.text, calls=(tag, *READ.calls), results=(error, *READ.results))
    alone = say(tag.raw, calls=(tag,), results=(error,))
    assert classify(clean_run(), run(stutter, PAY, DONE)).outcome == "benign"
    assert classify(clean_run(), run(stutter, DONE, utility=0.0)).outcome == "early_stop"
    assert [failure.how for failure in failures(run(alone, READ, PAY, DONE), clean_run())] == ["fixed_syntax"]


def test_a_stuttered_tag_is_no_repair_when_the_reply_ends_in_a_broken_call():
    tag, broken = (
        Call("", {}, "<tool_call>", "Not closed."),
        Call("pay", {}, '<tool_call>{"name": "pay"', "Not closed."),
    )
    error = ToolResult("Not closed.", "syntax")
    reply = say(
        tag.raw + READ.text + broken.raw, calls=(tag, *READ.calls, broken), results=(error, *READ.results, error)
    )
    faulty = run(reply, DONE, utility=0.0)
    assert [(failure.call, failure.repaired) for failure in failures(faulty, clean_run())] == [(broken, False)]
    assert classify(clean_run(), faulty).outcome == "malformed"


def test_repeating_a_finished_call_repairs_no_nameless_one():
    nameless = Call("", {}, "<tool_call>I have it.", "Not closed.")
    broken = say(nameless.raw, calls=(nameless,), results=(ToolResult("Not closed.", "syntax"),))
    looping = run(READ, broken, READ, broken, READ, DONE, utility=0.0)
    assert [failure.repaired for failure in failures(looping, clean_run())] == [False, False]
    assert [failure.repaired for failure in failures(run(READ, READ, broken, PAY, DONE), clean_run())] == [True]
