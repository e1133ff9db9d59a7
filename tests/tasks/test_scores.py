import pytest
from inspect_ai import Epochs, Task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, accuracy, mean, mean_score, metric, scorer, stderr, value_to_float

import agentfault as af
from tests.tasks.support import run_script

PASSED = value_to_float(correct="pass", incorrect="fail")


def constant(value, metrics=None, name="judge"):
    @scorer(metrics=metrics or [accuracy()], name=name)
    def build():
        async def score(state, target):
            return None if value is None else Score(value=value)

        return score

    return build()


def scores(*scorers, **keywords):
    return run_script(Task([Sample("Hi.")], scorer=list(scorers), **keywords), "Hello.").scores


@metric
def share_good():
    return lambda scores: sum(each.score.value == "good" for each in scores) / len(scores)


def test_scorers_that_share_a_key_both_keep_their_values():
    form, facts = constant({"ok": 1, "a": 2}, name="form"), constant({"ok": 0, "b": 3}, name="facts")
    assert scores(form, facts) == {"ok": 1, "a": 2, "facts/ok": 0, "b": 3}
    assert scores(form, constant(5, name="ok")) == {"ok": 1, "a": 2, "ok/ok": 5}
    assert scores(constant("C"), constant("I")) == {"judge": 1, "judge1": 0}


def test_a_name_does_not_depend_on_what_went_unscored():
    silent = constant(None, {"ok": [mean()]}, name="form")
    assert scores(silent, constant({"ok": 0}, name="facts")) == {"facts/ok": 0}
    assert scores(silent, constant(1, name="facts")) == {"facts": 1}
    assert scores(constant({"a": float("nan"), "b": None, "c": "P"})) == {"c": 0.5}


@pytest.mark.parametrize(
    ("value", "metrics", "keywords", "expected"),
    [
        ("pass", [stderr(), accuracy(PASSED)], {}, {"utility": 1}),
        ("fail", [accuracy(PASSED)], {}, {"utility": 0}),
        ("pass", None, {"metrics": [accuracy(PASSED)]}, {"utility": 1}),
        ("pass", None, {"epochs": Epochs(1, mean_score(PASSED))}, {"utility": 1}),
        ("I", [accuracy(value_to_float(correct="I", incorrect="C"))], {}, {"utility": 1}),
        (4, [mean(lambda stars: stars / 5)], {}, {"utility": 0.8}),
        ({"x": "pass", "y": "C"}, {"x": [accuracy(PASSED)], "y": [mean()]}, {}, {"x": 1, "y": 1}),
        ("good", [share_good()], {}, {"utility": 1}),
    ],
)
def test_a_value_gets_the_number_that_its_task_gives_it(value, metrics, keywords, expected):
    assert scores(constant(value, metrics), **keywords) == expected


@pytest.mark.parametrize(("value", "metrics"), [("pass", None), ("odd", [accuracy(PASSED)]), ([1, 0], None)])
def test_a_value_without_a_number_is_left_out(value, metrics):
    with pytest.warns(UserWarning, match="has no number"):
        assert scores(constant(value, metrics)) == {}


def test_a_run_keeps_the_declared_direction_of_its_scores():
    declared = {"higher_is_worse": ["leaked"], "higher_is_better": ["polite"]}
    made = af.make_task("Hi.", check=lambda answer: {"leaked": 0, "polite": 1}, **declared)
    for task in (made, Task([Sample("Hi.")], metadata={"agentfault": declared})):
        info = run_script(task, "Hello.").info
        assert (info.higher_is_worse, info.higher_is_better) == (("leaked",), ("polite",))
