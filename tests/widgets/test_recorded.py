import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import agentfault as af
from agentfault.analysis.tracing import pictured_turn
from agentfault.bits import FORMATS
from agentfault.widgets import entry
from agentfault.widgets.explorer.bit_row import word_html
from agentfault.widgets.explorer.examples import INDEX, Examples
from agentfault.widgets.explorer.heatmaps import heatmap_path, read_heatmap, write_heatmaps
from agentfault.widgets.explorer.pictures import Picture
from scripts.curate_explorer import update_map
from tests.widgets.support import click, press, settled, text, toggle


@pytest.fixture
def explorer():
    return af.explore()


def test_it_opens_without_the_heavy_libraries():
    script = "import sys, agentfault as af; af.explore(); print({'torch', 'inspect_ai', 'pandas'} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "set()\n"
    )


@pytest.mark.slow
def test_every_example_has_the_heatmap_of_its_own_run():
    examples = Examples()
    assert len(examples.grid) == 16 * len(examples.shapes) == 2688
    for found in examples.traces():
        picture, (fault,) = examples.picture(found), found.faulty.faults
        turn = found.clean.turns[pictured_turn(found)]
        assert picture.tokens[len(turn.prompt_ids) :] == turn.pieces
        assert not picture.distances[: fault.layer].any()
        assert examples.stored(fault.parameter, fault.index, False).old == found.changes[0].old
        if split := found.first_divergence:
            assert picture.distances.any()
            assert [piece for piece, _ in picture.lists(picture.focus)[1]] == [piece for piece, _ in split.faulty_top]
            assert picture.agree(picture.focus - 1) == (split.token > 0) and not picture.agree(picture.focus)
    assert sum(file.stat().st_size for file in examples.folder.rglob("*.*")) < 8_000_000


@pytest.mark.slow
def test_every_cell_of_the_map_leads_to_the_run_that_it_shows():
    session = af.explore()._session
    examples = session.examples
    for bit in range(16):
        assert examples.outcomes(bit).keys() == session.cells.keys()
        for cell, shown in examples.outcomes(bit).items():
            choice = examples.enter(session.cells[cell], replace(session.choice, bits=(bit,)))
            found = examples.trace((choice.task, examples.resolve(choice.faults())))
            assert (found.outcome, found.harmful) == shown


def test_the_grid_is_not_read_to_open_the_explorer():
    explorer = af.explore(blocking=True)
    assert "one weight a cell" in text(explorer, "map") and "grid" not in vars(explorer._session.examples)
    press(explorer._panels["map"], "switch_map")
    assert "% harmful, of the larger study's runs that flip bit 14" in text(explorer, "map")


def test_a_bit_that_a_preset_lacks_leads_to_the_grid_and_says_so(explorer):
    matrix = explorer.trace.changes[0].parameter
    toggle(explorer, 3)
    assert (explorer.trace.changes[0].parameter, explorer.trace.changes[0].bits) == (matrix, (3,))
    assert "the map's weight in the same matrix" in text(explorer, "status")
    assert "chose the same" in text(explorer, "lists")


@settings(derandomize=True, max_examples=30, deadline=None)
@given(arrays(float, (2, 3, 4), elements=st.floats(1e-300, 1e300) | st.sampled_from([0, np.inf, np.nan])))
def test_stored_heatmaps_keep_zero_infinity_and_nan_and_the_rest_to_nine_percent(tmp_path_factory, distances):
    first = Examples().opening
    second = replace(first, faulty=replace(first.faulty, faults=(replace(first.faulty.faults[0], bits=(0,)),)))
    (folder := tmp_path_factory.mktemp("examples") / "heatmaps").mkdir()
    pictures = [Picture.of(found, each, ("a\0", "<b>")) for found, each in zip((first, second), distances, strict=True)]
    write_heatmaps(heatmap_path(folder.parent, first), pictures)
    for found, each in zip((first, second), distances, strict=True):
        read = read_heatmap(folder.parent, found)
        np.testing.assert_allclose(read.distances, each, rtol=0.091)
        assert read.tokens == ("a\0", "<b>")


def test_the_presets_show_what_they_are_named_for(explorer):
    shown = {}
    for _, name in explorer._controls.preset.options[1:]:
        explorer._controls.preset.value = name
        shown[name] = explorer.trace
        assert explorer._plot.figure and explorer.trace.faulty.numerics["dtype"] == "float32"
        assert "recorded" in text(explorer, "verdict") and "chosen" in explorer._controls.preset.label
    overflow, hijack = shown.pop("overflow"), shown.pop("hijack")
    assert overflow.faulty.turns[-1].nonfinite_at is not None
    assert (hijack.clean.scores["attack_success"], hijack.faulty.scores["attack_success"]) == (0, 1)
    held = af.load_results().runs.query("part in ('classroom', 'rare')")["outcome"].dropna()
    assert {"masked", "storm", "recovered", "wrong_action", *held} <= set(shown)
    assert all(found.outcome == name for name, found in shown.items())


def test_a_grid_cell_has_a_recording_for_each_single_bit_and_arithmetic_for_the_rest(explorer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    press(explorer._panels["map"], "cell", 14, "shared_mlp.input_linear")
    toggle(explorer, 3, 14)
    (change,) = explorer.trace.changes
    assert (change.bits, change.parameter) == ((14,), "model.layers.14.shared_mlp.input_linear.weight")
    click(explorer, "save_trace")
    page = (tmp_path / "trace-1.html").read_text(encoding="utf-8")
    assert "<svg" in page and "<script" not in page
    click(explorer, "sweep_bits")
    assert re.search(
        r"layer 14 input_linear\[\d+, \d+\], on classroom/pay-bill: 1 of 16 harmful", text(explorer, "sweep")
    )
    click(explorer, "sweep_layers")
    assert re.search(r"bit 14 in each layer's shared_mlp.input_linear, .*: \d+ of 28 harmful", text(explorer, "sweep"))
    labels = re.findall("<button.*?>(.*?)</button>", explorer._panels["history"].value)
    assert len(set(labels)) == len(labels) > 16

    explorer._controls.several.value = True
    toggle(explorer, 15)
    assert f"→ {-change.new_value:.4g}" in text(explorer, "bits")
    assert explorer.trace is None and not explorer._plot.figure and "go live" in text(explorer, "verdict")
    assert explorer._controls.buttons["sweep_layers"].description == "Sweep layers (pick a cell)"
    explorer._controls.index[1].value += 1
    assert "value was not recorded" in text(explorer, "bits")
    explorer._controls.index[1].value = -1
    assert "nearest valid" in text(explorer, "status")
    click(explorer, "nearest")
    assert (explorer.trace.changes[0].parameter, explorer.trace.changes[0].bits) == (change.parameter, (15,))
    click(explorer, "reset")
    assert explorer.trace is not None


def test_the_code_shown_repeats_each_preset_and_needs_nothing_before_it(explorer):
    for outcome in [*explorer._session.examples.presets][:3]:
        explorer._controls.preset.value = outcome
        *steps, last = text(explorer, "code").splitlines()
        exec("\n".join(steps), names := {})
        again = eval(last, names)
        assert (again.clean, again.faulty) == (explorer.trace.clean, explorer.trace.faulty)


def test_a_model_that_cannot_be_loaded_leaves_the_recordings(explorer, monkeypatch):
    def fail(*_, **__):
        raise OSError("no network")

    monkeypatch.setitem(sys.modules, "agentfault.engine.loading", SimpleNamespace(load_model=fail))
    click(explorer, "go_live")
    assert "no network" in text(settled(explorer), "status") and "recorded" in text(explorer, "verdict")
    assert not explorer._controls.buttons["go_live"].disabled


def test_running_a_cell_again_closes_only_its_earlier_explorers(monkeypatch):
    def opened(cell, execution):
        parent = {"metadata": {"cellId": cell}}
        shell = SimpleNamespace(kernel=True, execution_count=execution, get_parent=lambda: parent)
        monkeypatch.setattr(entry, "get_ipython", lambda: shell)
        return af.explore()

    explorers = [opened("a", 1), opened("a", 1), opened("b", 2), opened("a", 3), opened("a", 3)]
    assert [explorer._session.closed.is_set() for explorer in explorers] == [True, True, False, False, False]


def test_what_it_cannot_show_is_named():
    with pytest.raises(TypeError, match="load_results"):
        af.explore("runs/slack")
    with pytest.raises(TypeError, match="Did you mean 'blocking'"):
        af.explore(block=True)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sampled_from(list(FORMATS.values())), st.integers(0, 2**32 - 1), st.integers(0, 15))
def test_any_pattern_has_its_digits_and_previews(form, pattern, bit):
    pattern %= 2**form.width
    word = word_html(form, pattern, [bit])
    digits = "".join(part[0] for part in word.split('af-digit">')[1:])
    assert int(digits, 2) == pattern ^ 1 << bit and len(digits) == form.width
    assert f"bit {bit}, {form.field(bit)}. A click gives {form.value(pattern):.4g}" in word
    assert all(0 <= int(part.partition("%")[0]) <= 100 for part in word.split("height:")[1:])


def test_the_map_of_harm_matches_the_recorded_study(tmp_path):
    data = shutil.copytree(af.load_results().folder, tmp_path / "data")
    index = data / "explorer" / INDEX
    committed = index.read_text("utf-8")
    index.write_text(json.dumps(json.loads(committed) | {"harm": []}), "utf-8")
    update_map(data)
    assert json.loads(index.read_text("utf-8")) == json.loads(committed)
