"""What import-linter cannot say."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import agentfault as af

PACKAGE = Path(af.__file__).parent
PRIVATE = re.compile(
    r"inspect_(ai|evals)[\w.]*\.[_{]|from inspect_(ai|evals)\S* import (\([^)]*|.*)\b_|__registry_|\bstate\._"
)


def test_only_the_adapter_uses_inspects_private_parts():
    users = [path.name for path in PACKAGE.rglob("*.py") if PRIVATE.search(path.read_text(encoding="utf-8"))]
    assert users == ["inspect_adapter.py"]


@pytest.mark.slow
def test_a_stand_in_and_its_settings_need_neither_torch_nor_inspect():
    code = """
import sys
import agentfault as af
from agentfault.settings import Settings

class Stored:
    def recorded_run(self, task, faults, settings):
        return task, faults, sorted(settings), Settings(**settings).record()["team"]["name"]

guards = ["retry", "weight_check", "range_check", "storm_cutoff", "idempotency"]
run = af.run_agent(Stored(), "a task", team="loop", guards=guards, feedback="reminder")
assert run == ("a task", (), ["feedback", "guards", "team"], "loop"), run
assert not {"torch", "inspect_ai"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=PACKAGE.parent)
