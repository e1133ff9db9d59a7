import getpass
import inspect
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

import agentfault as af
from agentfault.campaigns import local
from agentfault.settings import SETTINGS, Settings
from agentfault.studies import saving as writing
from agentfault.studies.store import read_store
from tests.campaigns.studies import contents, stored_lines, tasks
from tests.scripted import scripted_model
from tests.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:The clean run of .* reaches the cap")
TOP = af.Stratum("top", 3, include_bits=14)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def campaign(model, out, n_tasks=2, **keywords):
    return af.run_campaign(
        model, tasks(n_tasks), out=out, **{"faults": 3, "max_tokens": 6, "progress": False} | keywords
    )


def test_every_stored_run_is_what_run_agent_gives(model, tmp_path):
    a, b = af.sample_faults(model, 2, include_bits=14)
    faults = [2, a, (a, b), TOP, af.placebo(1), af.sweep(layers=1, modules="o_proj", bits=14)]
    results = campaign(model, tmp_path, 1, faults=faults, clean_runs=2, temperature=0.7, run_seed=4)
    designs = {"clean": 2, "fresh": 2, "replay": 2, "stratum": 3, "placebo": 1, "sweep": 1}
    assert results.runs.design.value_counts().to_dict() == designs
    assert results.runs.outcome.nunique() > 1
    entries = read_store(tmp_path).entries
    for entry in entries:
        with af.inject(model, *entry.run.faults):
            live = af.run_agent(model, tasks(1), **entry.run.settings)
        assert entry.run == live
        assert entry.run.turns[0].prompt_ids == live.turns[0].prompt_ids
        if entry.twin_id:
            assert af.trace(results.run(entry.twin_id), entry.run).outcome in set(results.runs.outcome)


def seeds(results):
    """The run seed of each faulted run of the first task, which must be its twin's too."""
    runs = results.runs.set_index("run_id")
    faulted = runs[runs.twin_id.notna()]
    assert list(faulted.run_seed) == list(runs.run_seed[faulted.twin_id])
    return list(faulted.run_seed[faulted.task == "say/0"])


def test_faults_are_spread_over_the_run_seeds_at_a_temperature(model, tmp_path):
    warm = {"temperature": 0.7, "run_seed": 4}
    first = campaign(model, tmp_path, faults=2, **warm)
    grown = campaign(model, tmp_path, faults=6, clean_runs=3, **warm)
    assert seeds(first) == [4, 4]
    assert seeds(grown) == [4, 4, 6, 4, 5, 6]
    assert len(grown.runs) == stored_lines(tmp_path) == 18
    assert {"say/0:clean:1", "say/0:clean:2"} < set(grown.runs.twin_id)
    assert grown.runs.in_rates.all()

    greedy = campaign(model, None, faults=6, clean_runs=3)
    assert seeds(greedy) == [0] * 6
    assert list(greedy.runs.fault.dropna()) == list(grown.runs.fault.dropna())


def test_a_seed_whose_clean_run_has_changed_gets_a_new_twin(tmp_path):
    warm = {"n_tasks": 1, "temperature": 0.7, "clean_runs": 2}
    campaign(scripted_model(["Yes."]), tmp_path, faults=2, **warm)
    with pytest.warns(UserWarning, match="differs from the stored one"):
        results = campaign(scripted_model(["No."]), tmp_path, faults=4, **warm)
    assert seeds(results) == [0, 1, 0, 1]
    twins = results.runs.twin_id.dropna()
    assert [results.run(twin).turns[0].text for twin in twins] == ["Yes.", "Yes.", "No.", "No."]
    assert results.runs.query("design == 'clean'").in_rates.sum() == 2


def test_it_takes_every_setting_of_run_agent_with_the_same_default():
    ours = inspect.signature(af.run_campaign).parameters
    public = {name: getattr(Settings(), name) for name in SETTINGS}
    assert {name: ours[name].default for name in public} == public


def test_without_out_the_results_outlive_their_folder(model):
    results = campaign(model, None)
    assert len(results.runs) == 8
    assert all(results.run(run_id).turns[0].prompt_ids for run_id in results.runs.run_id)


def test_more_faults_designs_and_tasks_extend_a_study(model, tmp_path):
    larger = {"n_tasks": 3, "faults": [4, TOP, af.Stratum("rest", 1, rest=True)], "clean_runs": 2}
    campaign(model, tmp_path / "grown", faults=[2, af.Stratum("top", 1, include_bits=14)])
    before = (tmp_path / "grown/runs-0001.jsonl").read_bytes()
    grown = campaign(model, tmp_path / "grown", **larger)
    campaign(model, tmp_path / "whole", **larger)
    assert (tmp_path / "grown/runs-0001.jsonl").read_bytes().startswith(before)
    assert contents(tmp_path / "grown") == contents(tmp_path / "whole")
    assert stored_lines(tmp_path / "grown") == 30

    weights = grown.runs[grown.runs.task == "say/0"].groupby("stratum").weight.sum()
    assert (weights / weights.sum()).to_dict() == pytest.approx({"top": 1 / 8, "rest": 7 / 8})
    assert set(grown.runs[grown.runs.design == "fresh"].weight) == {1.0}
    assert all(map(math.isnan, grown.runs[grown.runs.design == "clean"].weight))


def test_a_finished_study_runs_nothing(tmp_path):
    model = scripted_model(["Yes."])
    campaign(model, tmp_path)
    model.engine.requests.clear()
    assert len(campaign(model, tmp_path, faults=1, engine="plain").runs) == 8
    assert not model.engine.requests


@pytest.mark.slow
def test_a_killed_campaign_goes_on_to_the_rows_of_an_unbroken_one(model, tmp_path):
    code = "import sys; from tests.campaigns.test_run import *; campaign(tiny_model(), sys.argv[1], 6, faults=12)"
    killed = tmp_path / "killed"
    with subprocess.Popen([sys.executable, "-c", code, killed], cwd=Path(__file__).parents[2]) as process:
        while process.poll() is None and stored_lines(killed) < 10:
            time.sleep(0.002)
        process.kill()
    assert 10 <= stored_lines(killed) < 78
    with (killed / "runs-0001.jsonl").open("ab") as file:
        file.write(b'{"run_id":"say/0:fre')
    resumed = campaign(model, killed, 6, faults=12)
    unbroken = campaign(model, tmp_path / "unbroken", 6, faults=12)
    pd.testing.assert_frame_equal(resumed.runs, unbroken.runs)
    assert contents(killed) == contents(tmp_path / "unbroken")
    assert stored_lines(killed) == 78


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_interrupt_or_a_full_disk_loses_nothing(model, tmp_path, monkeypatch, error):
    append = writing._append

    def fail_later(path, line):
        if stored_lines(tmp_path / "broken") == 4:
            raise error
        append(path, line)

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(writing, "_append", fail_later)
        campaign(model, tmp_path / "broken")
    assert stored_lines(tmp_path / "broken") == 4
    campaign(model, tmp_path / "broken")
    campaign(model, tmp_path / "whole")
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")


def test_other_numerics_get_new_twins(model, tmp_path, monkeypatch):
    campaign(model, tmp_path, faults=1)
    here = model.numerics()
    monkeypatch.setattr(model, "numerics", lambda: here | {"probe": "elsewhere"})
    results = campaign(model, tmp_path, faults=2)
    faulted = results.runs[results.runs.design == "fresh"]
    assert (len(results.runs), faulted.twin_id.nunique()) == (8, 4)
    for run_id, twin_id in zip(faulted.run_id, faulted.twin_id, strict=True):
        probe = "elsewhere" if run_id.endswith(":1") else here["probe"]
        assert results.run(run_id).numerics["probe"] == results.run(twin_id).numerics["probe"] == probe


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"max_tokens": 7}, "max_tokens is 6 there and 7 here"),
        (lambda: {"seed": 1, "temperature": 1}, "seed is 0 there and 1 here; temperature is 0.0 there and 1.0 here"),
        (lambda: {"n_bits": 1}, "n_bits is 2 there and 1 here"),
        (lambda: {"model": tiny_model(seed=1)}, "weights is"),
        (lambda: {"model": tiny_model(dtype="float32")}, "storage is 'bfloat16' there and 'float32' here"),
    ],
)
def test_another_study_is_refused_with_the_difference_named(model, tmp_path, change, message):
    campaign(model, tmp_path, 1, faults=0)
    before = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    with pytest.raises(ValueError, match=message):
        campaign(**{"model": model, "out": tmp_path} | change())
    assert {path: path.read_bytes() for path in tmp_path.glob("[!.]*")} == before


def test_a_twin_that_does_not_repeat_is_reported_and_kept_apart(tmp_path):
    campaign(scripted_model(["Yes."]), tmp_path, 1, faults=1)
    with pytest.warns(UserWarning, match="differs from the stored one"):
        results = campaign(scripted_model(["No."]), tmp_path, 1, faults=2)
    assert [results.run(f"say/0:fresh:{n}").turns[0].text for n in range(2)] == ["Yes.", "No."]


def test_it_warns_only_when_a_clean_run_reaches_the_cap(recwarn):
    campaign(scripted_model(lambda request, _: "!" * 99 if request.faults else "Yes."), None)
    assert not [warning for warning in recwarn if "cap" in str(warning.message)]
    with pytest.warns(UserWarning, match="reaches the cap of 6 tokens"):
        campaign(scripted_model(["!" * 99]), None)


def test_it_refuses_to_start_inside_inject(model, tmp_path):
    with af.inject(model, *af.sample_faults(model, 1)), pytest.raises(ValueError, match="inside inject"):
        campaign(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_waves_are_bounded_and_put_twins_first_and_replays_together(monkeypatch):
    model, waves, run_jobs = scripted_model(["Yes."]), [], local.run_jobs
    monkeypatch.setattr(
        local, "run_jobs", lambda model, jobs, on_run: (waves.append(jobs), run_jobs(model, jobs, on_run))
    )
    monkeypatch.setattr(local, "MAX_GROUP_RUNS", 8)
    monkeypatch.setattr(local, "CHUNK", 20)
    a, b = af.sample_faults(model, 2)
    assert len(campaign(model, None, 7, faults=[a, b, 1]).runs) == 28
    assert [len(wave) for wave in waves] == [2, (6 + 2) + (6 + 2), (6 + 1) + 3]
    assert [job.faults for job in waves[1][:4]] == [(a,)] * 2 + [(b,)] * 2
    twins = []
    for job in (job for wave in waves for job in wave):
        if job.faults:
            assert job.after.case.name == job.case.name and job.case.name in twins[-2:]
        else:
            twins.append(job.case.name)


def test_the_store_has_provenance_but_nothing_of_this_machine(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    campaign(af.load_model(model_folder), tmp_path)
    header = json.loads((tmp_path / "study.json").read_text(encoding="utf-8"))
    assert (header["format"], header["model"]["model"], header["settings"]["max_tokens"]) == (3, "tiny", 6)
    assert header["provenance"]["software"][0]["agentfault-lab"] == af.__version__
    text = "".join(path.read_text(encoding="utf-8") for path in tmp_path.iterdir())
    for private in (model_folder.parent.name, tmp_path.name, os.getcwd(), f'{getpass.getuser()}"', "sk-private"):
        assert private not in text


@pytest.mark.slow
def test_long_tasks_after_short_ones_keep_their_twins_in_the_cache():
    long = [af.make_task(f"{i} " + "x" * 1200, check=lambda answer: True, name=f"read/{i}") for i in range(10)]
    last = af.BitFlip("model.layers.3.self_attn.o_proj.weight", (0, 0), 0)
    work = []
    for memory in (1, 0.012):
        model = tiny_model(memory=memory)
        runner = model.engine.setup.runner
        before = runner.work["block tokens"]
        af.run_campaign(model, [*tasks(4), *long], faults=[last], max_tokens=2, progress=False)
        work.append(runner.work["block tokens"] - before)
    # A lost twin adds 6%. Groups overlap, so on a busy machine the next one's twins can push one out.
    assert runner.clean_capacity < 6000 and work[1] < 1.09 * work[0]
