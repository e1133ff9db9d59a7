import re
from pathlib import Path

import nbformat
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentfault.bits import FORMATS
from agentfault.cli.main import main
from agentfault.widgets import lesson
from agentfault.widgets.explorer.examples import Examples
from agentfault.widgets.lesson.cases import grid_runs
from agentfault.widgets.lesson.exercises import _EXERCISES
from agentfault.widgets.lesson.numbers import nearest_pattern
from tests.widgets.support import press

NOTEBOOK = nbformat.read(Path(__file__).resolve().parents[2] / "notebooks" / "08-lesson.ipynb", as_version=4)


def test_every_exercise_has_a_folded_solution_that_its_check_accepts():
    text = "\n".join(cell.source for cell in NOTEBOOK.cells if cell.cell_type == "markdown")
    solved = []
    for code in re.findall(r"```python\n(.*?)\n```\s*</details>", text, re.DOTALL):
        *steps, last = code.splitlines()
        names = {"lesson": lesson}
        exec("\n".join(steps), names)
        assert eval(last, names).right
        solved.append(last.split('"')[1])
    asked = re.findall(r'check\("(\w+)"', "\n".join(cell.source for cell in NOTEBOOK.cells if cell.cell_type == "code"))
    assert solved == asked == list(_EXERCISES)


@pytest.mark.parametrize("exercise", _EXERCISES)
def test_a_wrong_answer_gets_a_hint_and_no_answer_gets_no_mark(exercise):
    assert lesson.check(exercise, ...).right is None
    for answer in (-1, "<b>", [0], [[14]], lambda pattern, bit: pattern | 1 << bit, lambda pattern: 1 / 0):
        mark = lesson.check(exercise, answer)
        assert mark.right is False and mark.remark


def test_an_answer_counts_in_any_form_and_to_the_stated_precision():
    storm = lesson.example("storm")
    right = {"harmful_bits": [14, np.array([14]), iter([14])], "pairs": [0.12, 0.13], "float16": [np.float16(32768)]}
    right["storm"] = [round(storm.faulty.output_tokens / storm.clean.output_tokens, 1)]
    assert all(lesson.check(exercise, answer).right for exercise, answers in right.items() for answer in answers)
    assert lesson.check("float16", 32700).right is lesson.check("pairs", 0.14).right is False
    assert lesson.check("flip_bit", lambda pattern, bit: ...).right is None


def test_the_recordings_show_what_the_text_says():
    small, large = (lesson.flip(14, "input_linear", bit) for bit in (15, 14))
    assert (small.outcome, large.outcome) == ("masked", "storm")
    for found in (small, large):
        assert not found.layers[:14].to_numpy().any() and found.layers[14:].to_numpy().any(axis=1).all()
    assert small.layers.to_numpy().max() < 0.1
    assert grid_runs().query("bit == 14")["harmful"].value_counts().to_dict() == {True: 160, False: 8}
    assert any(result.failure for turn in lesson.example("malformed").faulty.turns for result in turn.results)
    repaired = lesson.example("recovered")
    assert repaired.faulty.scores["utility"] == 1 and len(repaired.faulty.turns) == len(repaired.clean.turns) + 1
    silent = lesson.example("wrong_action")
    assert silent.environment and "attack_success" not in silent.faulty.scores
    assert not any(result.failure for turn in silent.faulty.turns for result in turn.results)
    claimed = lesson.example("early_stop").faulty
    assert "I forwarded" in claimed.turns[-1].text and claimed.scores["utility"] == 0
    assert "forward_message" not in [call.name for turn in claimed.turns for call in turn.calls]
    assert lesson.example("storm").faulty.turns[-1].stop_reason == "max_tokens"
    with pytest.raises(ValueError, match="q_proj"):
        lesson.flip(3, "q", 14)


def test_a_click_flips_a_bit_of_any_number():
    panel = lesson.bits(1.5)
    press(panel, "toggle", 14)
    assert ">nan</b>" in panel.value
    with pytest.raises(ValueError, match="at most 65504"):
        lesson.bits(1e6, "float16")


@settings(derandomize=True, deadline=None)
@given(st.floats(-65504, 65504))
def test_a_number_is_rounded_as_hardware_rounds_it(number):
    assert nearest_pattern(FORMATS["float16"], number) == np.float16(number).view(np.uint16)


def test_prepare_checks_the_recordings(capsys, monkeypatch):
    assert main(["prepare", "--no-model"]) == 0 and "recordings are ready" in capsys.readouterr().out
    monkeypatch.setattr(Examples, "picture", lambda *_: None)
    assert main(["prepare", "--no-model"]) == 1 and "no heatmap" in capsys.readouterr().err


@pytest.mark.real
def test_prepare_runs_the_opening_example_live(capsys):
    assert main(["prepare"]) == 0 and "Its outcome here is" in capsys.readouterr().out
