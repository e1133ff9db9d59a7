"""Jobs that share a study's folder give the study that one job gives."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agentfault as af
from agentfault.cli.main import main
from agentfault.studies.saving import StoreWriter
from agentfault.studies.shards import WHOLE, Shard
from tests.campaigns.studies import contents, stored_lines

pytestmark = pytest.mark.filterwarnings("ignore:The clean run", "ignore:The tools of your own")


@pytest.fixture
def study(tmp_path, model_folder):
    def write(name, text):
        head = f"model = '{model_folder}'\ntasks = 'tests.campaigns.studies:tasks'\nsettings.max_tokens = 3\n"
        (tmp_path / f"{name}.toml").write_text(head + text, encoding="utf-8")
        return ["run", str(tmp_path / f"{name}.toml")]

    return write


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 12), st.integers(1, 12))
def test_each_run_has_one_shard_and_each_shard_has_some(of, n_tasks):
    runs = [(task, n_tasks, run) for task in range(n_tasks) for run in range(12)]
    taken = [[run for run in runs if Shard(number, of).takes(*run)] for number in range(1, of + 1)]
    assert all(taken) and sorted(run for some in taken for run in some) == runs


@pytest.mark.parametrize(
    "design", ["faults = 3\nplacebo = 1", "faults = 4\nclean_runs = 3\nsettings.temperature = 0.7"]
)
@pytest.mark.slow
def test_shards_in_turn_give_the_whole_study(study, tmp_path, design, capsys):
    assert main(study("whole", design)) == 0
    for number in (3, 1, 3, 2):
        capsys.readouterr()
        assert main([*study("split", design), "--shard", f"{number}/3"]) == 0
        assert ("The study is complete" in capsys.readouterr().out) == (number == 2)
        assert bool(af.load_results(tmp_path / "runs/split").unfinished) == (number != 2)
    assert contents(tmp_path / "runs/split") == contents(tmp_path / "runs/whole")
    assert stored_lines(tmp_path / "runs/split") == stored_lines(tmp_path / "runs/whole")
    assert main([*study("split", f"seed = 1\n{design}"), "--shard", "1/3"]) == 1


STALLS = """
import threading
from agentfault.cli.main import main
from agentfault.studies.saving import StoreWriter

def add(*arguments, store=StoreWriter.add, **keywords):
    store(*arguments, **keywords)
    if keywords.get("twin"):
        print("stalled", flush=True)
        threading.Event().wait()

StoreWriter.add = add
main()
"""
"""A job that keeps its lock and does nothing more, once it has stored a faulted run."""


@pytest.mark.slow
def test_shards_at_once_give_the_whole_study_though_one_is_killed(study, tmp_path):
    split, folder = study("split", "faults = 30"), tmp_path / "runs/split"
    command = [sys.executable, "-c", STALLS, *split, "--shard", "2/2"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as job:
        try:
            assert "stalled\n" in job.stdout
            assert main([*split, "--shard", "2/2"]) == main([*split, "--shard", "1/3"]) == main(split) == 1
            assert main([*split, "--shard", "1/2"]) == 0
        finally:
            job.kill()
    assert stored_lines(folder) == 31 + 2 and af.load_results(folder).unfinished
    assert main([*split, "--shard", "2/2"]) == main(study("whole", "faults = 30")) == 0
    assert contents(folder) == contents(tmp_path / "runs/whole") and stored_lines(folder) == 62


def test_a_shard_cannot_join_a_campaign_that_has_the_whole_folder(tmp_path):
    with StoreWriter(tmp_path, WHOLE), pytest.raises(ValueError, match="Another"), StoreWriter(tmp_path, Shard(1, 2)):
        pass
    with StoreWriter(tmp_path, Shard(1, 2)), StoreWriter(tmp_path, Shard(2, 2)) as second:
        assert list(second.others()) == [".lock-1of2"]


@pytest.mark.parametrize("text", ["0/8", "9/8", "3", "3/0", "a/b", "-1/8", "1/99999", "/8"])
def test_a_shard_that_is_none_is_refused(study, text, capsys):
    assert main([*study("any", "faults = 1"), f"--shard={text}"]) == 1
    assert "from 1/8 to 8/8" in capsys.readouterr().err
