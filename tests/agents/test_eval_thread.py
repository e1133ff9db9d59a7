"""A run leaves the program around it as it was."""

import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]

SET_UP = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
import agentfault as af
from tests.agents.bank import bank
from tests.scripted import call, scripted_model
model = scripted_model([call("pay", amount=20), "Done."])
"""

SCRIPT = """
import asyncio, logging, os, signal, rich, inspect_ai
from inspect_ai.scorer import includes

def host():
    root = logging.getLogger()
    signals = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return root.level, list(root.handlers), signals, sys.excepthook, asyncio.run, rich.get_console().quiet, os.getcwd()

network = []
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and network.append(event))
before = host()
assert af.run_agent(model, bank()).scores == {"utility": 1.0}
assert host() == before
assert not network or os.name == "nt"  # Windows connects an event loop's own socket pair.
assert [name for _, _, names in os.walk(".") for name in names] == []
print("quiet so far")
(log,) = inspect_ai.eval(inspect_ai.Task(solver=[], scorer=includes()), model="mockllm/model", display="plain")
assert log.results.scores
assert af.run_agent(model, bank()).scores == {"utility": 1.0}
"""

CELLS = [
    SET_UP + "import asyncio, ipywidgets\nloop_before = asyncio.run, type(asyncio.get_running_loop()).run_forever",
    "first = af.run_agent(model, bank())",
    "assert af.run_agent(model, bank(), max_turns=1).limit == 'max_turns'",
    "assert af.run_agent(model, bank(), log_dir='logs') == first",
    "from agentfault.agents.inspect_log import write_inspect_log\nexported = write_inspect_log([first], 'export')",
    "assert (asyncio.run, type(asyncio.get_running_loop()).run_forever) == loop_before",
    "from inspect_ai.log import list_eval_logs, read_eval_log\n"
    "assert read_eval_log(list_eval_logs('logs')[0]).samples[0].output.completion == 'Done.'",
    "await asyncio.sleep(0.05)",
    "button, clicked = ipywidgets.Button(), []\n"
    "button.on_click(lambda _: clicked.append(af.run_agent(model, bank())))\n"
    "button.click()\n"
    "assert clicked == [first]",
    "import gc; gc.collect()\nawait asyncio.sleep(0.05)\nprint('all done')",
]


@pytest.mark.slow
def test_a_run_changes_no_logging_signals_or_files_and_inspect_still_works(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    done = subprocess.run([sys.executable, "-c", SET_UP + SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("quiet so far")
    assert "includes" in done.stdout


@pytest.mark.slow
def test_a_real_kernel_survives(tmp_path, capfd):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    assert {output.get("name") for output in outputs} == {"stdout"}
    printed = "".join(output.text for output in outputs)
    assert "tokens in" in printed and printed.endswith("\rall done\n") and printed.count("\n") == 1
    assert "Traceback" not in str([cell.outputs for cell in notebook.cells])
    kernel_log = capfd.readouterr().err
    assert "cannot enter context" not in kernel_log
    assert "Task was destroyed" not in kernel_log
