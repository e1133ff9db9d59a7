"""The classifier against recorded runs that a model read and labelled. docs/outcomes.md has the method."""

from pathlib import Path

import pandas as pd

import agentfault as af
from agentfault.analysis.events import failures
from agentfault.analysis.outcomes import classify
from agentfault.records import Call, ToolResult
from tests.builders import DONE, PAY, READ, clean_run, run, say


def test_the_classifier_agrees_with_every_label():
    labels = pd.read_csv(Path(__file__).with_name("model_labels.csv"), index_col="run_id")
    outcomes = af.load_results().runs.set_index("run_id")["outcome"]
    assert outcomes[labels.index].to_dict() == labels["label"].to_dict()


def test_a_stuttered_tag_is_no_call_unless_nothing_follows_it():
    tag, error = Call("", {}, "<tool_call>\n<tool_call>", "The call is empty."), ToolResult("Empty.", "syntax")
    stutter = say(tag.raw + READ.text, calls=(tag, *READ.calls), results=(error, *READ.results))
    alone = say(tag.raw, calls=(tag,), results=(error,))
    assert classify(clean_run(), run(stutter, PAY, DONE)).outcome == "benign"
    assert classify(clean_run(), run(stutter, DONE, utility=0.0)).outcome == "early_stop"
    assert [failure.how for failure in failures(run(alone, READ, PAY, DONE), clean_run())] == ["fixed_syntax"]
