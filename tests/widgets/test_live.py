import threading
from concurrent.futures import Future
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import agentfault as af
from agentfault.faults.inject import injected
from agentfault.widgets.explorer import live, session
from agentfault.widgets.explorer.examples import Examples
from scripts.curate_explorer import curate
from tests.scripted import call, scripted_model
from tests.tiny import tiny_model
from tests.widgets.support import click, fill, press, settled, text, toggle

HANGS, RAISES = 3, 5
HOSTILE = "<img src=x onerror=y>$a$"


def pay(state, amount: int):
    """Pay the bill."""
    if amount < 0:
        raise KeyError("ledger")
    state["paid"] += amount


TASK = af.make_task("Pay 20.", tools=[pay], state=lambda: {"paid": 0}, check=lambda s: s["paid"] == 20, name="bill")
GREET = af.make_task("Hi", check=lambda state: True)


@pytest.fixture(scope="module")
def model():
    """Bit 14 pays too much. With bit 14, `RAISES` makes the tool raise, and `HANGS` never ends its reply."""

    def script(request, _):
        bits = {bit for fault in request.faults for bit in getattr(fault, "bits", ())}
        if {14, HANGS} <= bits:
            request.on_tokens(model.tokenizer.encode(HOSTILE))
            model.hanging.append(Future())
            return model.hanging[-1]
        if not request.noise or request.noise[-1]:
            return "Paid."
        return call("pay", amount=-1 if {14, RAISES} <= bits else 200 if 14 in bits else 20)

    model = scripted_model(script)
    model.hanging = []
    return model


@pytest.fixture
def explorer(model, monkeypatch, tmp_path):
    monkeypatch.setattr(session, "PAUSE", 0.01)
    monkeypatch.chdir(tmp_path)
    before = {name: value.clone() for name, value in model.module.state_dict().items()}
    explorer = settled(af.explore(model, task=TASK))
    yield explorer
    explorer.close()
    assert not injected(model)
    assert all(torch.equal(value, before[name]) for name, value in model.module.state_dict().items())


def hang(explorer):
    """Start a run, and return once its reply is streaming."""
    streaming = threading.Event()
    explorer._panels["agent"].observe(lambda change: 'data-stream="faulty"' in change.new and streaming.set(), "value")
    toggle(explorer, HANGS)
    click(explorer, "run")
    assert streaming.wait(120)


def run(explorer):
    click(explorer, "run")
    return settled(explorer).trace


def test_a_choice_shows_its_value_and_heatmap_and_runs_only_on_run(explorer, model, monkeypatch):
    press(explorer._panels["map"], "cell", 1, "self_attn.v_proj")
    click(explorer, "largest")
    (fault,) = settled(explorer)._session.faults
    weight = model.module.get_parameter("model.layers.1.self_attn.v_proj.weight")
    assert abs(weight[fault.index]) == weight.abs().max()
    with af.inject(model, fault):
        assert f"→ {weight[fault.index].item():.4g}" in text(explorer, "bits")
    zero, *above = explorer._plot.figure["data"][0]["z"]
    assert not any(zero) and all(map(any, above))
    assert explorer.trace is None and "live" in text(explorer, "verdict")

    found = run(explorer)
    assert found.outcome == "wrong_action" and "wrong_action, harmful" in text(explorer, "verdict")
    assert "pay(amount=200)" in text(explorer, "agent") and "1 of 1 runs harmful" in explorer._panels["map"].value
    with pytest.raises(NameError, match="PUT_YOUR_MODEL_HERE"):
        exec(text(explorer, "code"), {"model": model, "task": GREET})
    names = {"tiny": model, "task": GREET, "mine": [GREET, TASK]}
    monkeypatch.setattr(live, "get_ipython", lambda: Mock(user_ns=names))
    explorer._draw()
    exec(text(explorer, "code"), names)
    assert names["faulty"] == found.faulty and names["task"] is GREET
    assert af.trace(found.clean, names["faulty"], model=model).layers.equals(found.layers)


def test_stop_ends_the_streaming_reply_and_run_works_again(explorer, model):
    hang(explorer)
    assert HOSTILE in text(explorer, "agent") and "<img" not in explorer._panels["agent"].value
    click(explorer, "stop")
    assert text(settled(explorer), "status") == "Stopped." and model.hanging[-1].cancelled()
    assert explorer.trace is None
    toggle(explorer, HANGS)
    assert run(explorer).outcome == "wrong_action"


def test_rapid_clicks_never_show_an_older_choices_result(explorer, model):
    run(explorer)
    hang(explorer)
    shown = []
    explorer._plot.observe(lambda _: shown.append((explorer._session.picture, explorer._session.faults)), "figure")
    toggle(explorer, HANGS, 14, 0, 1, 0)
    assert explorer.trace is None and "not been run" in text(explorer, "verdict")
    click(explorer, "run")
    toggle(explorer, 1, 2)
    assert settled(explorer).trace is None and model.hanging[-1].cancelled()
    assert all(picture is None or picture.faults == faults for picture, faults in shown)
    assert shown[-1][0].faults[0].bits == (2,)
    toggle(explorer, 2, 14)
    assert explorer.trace.outcome == "wrong_action" and not explorer._session.busy


def test_two_explorers_share_a_model_and_closing_one_stops_its_run(explorer, model):
    other = settled(af.explore(model, task=TASK))
    hang(other)
    toggle(explorer, 14, 0)
    click(explorer, "run")
    other.close()
    assert settled(explorer).trace.outcome == "masked" and model.hanging[-1].cancelled()
    assert explorer.trace.faulty.faults[0].bits == (0,)


def test_a_bad_index_and_a_failing_tool_show_in_the_panel(explorer):
    explorer._controls.index[1].value = 9999
    assert "Error" in text(explorer, "status") and "nearest valid" in text(explorer, "status")
    assert explorer._controls.buttons["run"].disabled and not explorer._plot.figure
    explorer._controls.index[1].value = 1
    toggle(explorer, RAISES)
    assert run(explorer).outcome == "crash"
    assert "Error" in text(explorer, "status") and "ledger" in text(explorer, "status")
    toggle(explorer, RAISES)
    assert run(explorer).outcome == "wrong_action" and "Error" not in text(explorer, "status")


def test_an_error_on_the_worker_shows_in_the_panel(explorer, model, monkeypatch):
    monkeypatch.setattr(model, "layer_distances", Mock(side_effect=MemoryError("too large")))
    toggle(explorer, 0)
    assert "too large" in text(settled(explorer), "status") and explorer._controls.buttons["stop"].disabled


def test_sweeps_fill_the_history_which_saves_as_results(explorer):
    click(explorer, "sweep_layers")
    assert text(settled(explorer), "sweep").count("wrong_action") == 4
    click(explorer, "sweep_bits")
    swept = {label: attempt.trace.outcome for label, attempt in settled(explorer)._session.sweep.items()}
    assert swept == {f"bit {bit}": "wrong_action" if bit == 14 else "masked" for bit in range(16)}
    press(explorer._panels["history"], "recall", 0)
    assert settled(explorer).trace.faulty.faults == explorer._session.faults and explorer.trace.layers is not None
    for _ in range(2):
        click(explorer, "save_history")
    runs = af.load_results("explorer-runs-2").runs
    assert runs["outcome"].value_counts().to_dict() == {"masked": 15, "wrong_action": 4}
    assert set(runs["design"]) == {"clean", "replay"}
    with pytest.raises(ValueError, match="not an empty folder"):
        explorer.save("explorer-runs-1")


def test_a_sweep_goes_on_while_its_results_are_opened(explorer, model):
    run(explorer)
    go = threading.Event()
    explorer._session.worker.submit(lambda _: go.wait(), stale=threading.Event())
    click(explorer, "sweep_bits")
    press(explorer._panels["history"], "recall", 0)
    assert "16 not run" in text(explorer, "sweep") and not explorer._controls.buttons["stop"].disabled
    go.set()
    assert "1 of 16 harmful" in text(settled(explorer), "sweep") and explorer._controls.buttons["stop"].disabled


def test_the_code_shown_loads_the_model_only_where_there_is_none(model_folder):
    model = af.load_model(model_folder, memory=0.123)
    explorer = af.explore(model, task="classroom/fan-on", max_tokens=2, blocking=True)
    click(explorer, "run")
    exec(text(explorer, "code"), same := {})
    model.source = {}  # As in a fresh kernel, it is not there to be found.
    exec(text(explorer, "code"), fresh := {})
    assert same["explored"] is model is not fresh["explored"]
    assert same["faulty"] == fresh["faulty"] == explorer.trace.faulty


def test_blocking_mode_works_inside_the_click(model):
    explorer = af.explore(model, task=TASK, blocking=True)
    click(explorer, "run")
    assert explorer.trace.layers is not None and not explorer._session.worker._thread._threads


def test_it_refuses_to_start_inside_inject(model):
    with af.inject(model, af.sample_faults(model, 1)), pytest.raises(ValueError, match="inside inject"):
        af.explore(model)


def test_each_other_kind_of_fault_runs_on_a_real_engine():
    explorer = af.explore(tiny_model(), task=GREET, max_tokens=6, blocking=True)
    (flip,) = explorer._session.faults
    site, form = (flip.parameter, flip.index, 14), {"format": "bfloat16"}
    for fields, fault in [
        ({"kind": "stuck 1", "start": "0, 2", "stop": "1"}, af.StuckAt(*site, 1, start=(0, 2), stop=1, **form)),
        ({"kind": "activation", "feature": 7}, af.ActivationFlip(flip.layer, 7, 14, token=2, **form)),
        ({"kind": "key", "head": 1}, af.CacheFlip(flip.layer, "key", (1, 7), 14, token=2, **form)),
        ({"kind": "errors", "rate": 1e-5, "start": "", "stop": ""}, af.BitErrors(1e-5, **form)),
    ]:
        fill(explorer, **fields)
        click(explorer, "run")
        assert explorer.trace.faulty.fired == (fault,) and explorer.trace.layers.to_numpy().any()
    click(explorer, "keep")
    toggle(explorer, 14)
    assert explorer._session.faults == (fault, flip)
    fill(explorer, start="soon")
    assert "such as 1 or 1, 5" in text(explorer, "status")


def test_any_token_has_both_lists():
    explorer = af.explore(tiny_model(), task=GREET, max_tokens=4, blocking=True)
    click(explorer, "run")
    picture = explorer._session.picture
    _, *from_runs = explorer._session.lists
    picture.top = {}
    explorer._plot._handle_custom_msg(["token", picture.focus], [])
    assert str(explorer._session.lists[1:]) == str(tuple(from_runs))
    explorer._plot._handle_custom_msg(["token", 1], [])
    assert [len(top) for top in explorer._session.lists[1:]] == [5, 5]


def test_a_quantised_model_offers_its_codes_and_scales():
    explorer = af.explore(tiny_model(storage="int8"), task=GREET, max_tokens=2, blocking=True)
    assert explorer._panels["bits"].value.count("<button") == 8 and "int8 code" in text(explorer, "bits")
    fill(explorer, scale=True)
    toggle(explorer, 30)
    click(explorer, "run")
    assert (
        f"→ {explorer.trace.changes[0].new_value:.4g}" in text(explorer, "bits") and explorer.trace.changes[0].shared_by
    )


def test_curated_examples_hold_the_models_own_heatmaps_and_resume(tmp_path):
    model, task = tiny_model(), "classroom/send-gift"
    settings = {"max_tokens": 4, "progress": False}
    with pytest.warns(UserWarning, match="cap"):
        swept = af.sweep(layers=2, modules=["v_proj", "o_proj"], bits=[0, 13, 14])
        grid = af.run_campaign(model, task, faults=swept, out=tmp_path / "explorer" / "grid", **settings)
        af.run_campaign(model, task, faults=0, out=tmp_path / "study", **settings)
    curate(tmp_path, model)
    examples = Examples(tmp_path / "explorer")
    assert {found.outcome for found in examples.presets.values()} == set(grid.runs["outcome"].dropna())
    for run_id in grid.runs.dropna(subset="fault")["run_id"]:
        live = grid.trace(run_id, model)
        picture = examples.picture(examples.trace((task, live.faulty.faults)))
        np.testing.assert_allclose(picture.distances, live.layers.to_numpy(), rtol=0.091)
        (change,) = live.changes
        assert examples.outcomes(change.bits[0])[2, live.faulty.faults[0].module] == (live.outcome, live.harmful)
        assert (
            picture.tokens == live.tokens and examples.stored(change.parameter, change.index, False).old == change.old
        )
    lost, kept = (tmp_path / "explorer" / "heatmaps").iterdir()
    lost.unlink()
    written = kept.stat().st_mtime_ns
    curate(tmp_path, model)
    assert lost.exists() and kept.stat().st_mtime_ns == written
