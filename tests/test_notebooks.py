import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from agentfault.cli.lab import FIRST
from agentfault.widgets.colab import SETUP_CELL

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"
NAMES = sorted({FIRST, *(path.name for path in FOLDER.glob("*.ipynb"))})
FIGURE = "application/vnd.plotly.v1+json"

NO_NETWORK = """
import sys

attempts = []

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host not in ("127.0.0.1", "localhost", "::1"):
            attempts.append(host)
            raise OSError("The network is off.")

sys.addaudithook(refuse)
"""
NOTHING_HEAVY = """
assert not attempts, attempts
assert not {"torch", "transformers", "inspect_ai"} & set(sys.modules)
"""


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def executed(name, folder, first="", last=""):
    """The outputs of a notebook in a fresh kernel, between two cells of ours. It must leave no file."""
    notebook = nbformat.read(FOLDER / name, as_version=4)
    notebook.cells = [nbformat.v4.new_code_cell(first), *notebook.cells, nbformat.v4.new_code_cell(last)]
    NotebookClient(notebook, startup_timeout=600, store_widget_state=False).execute(cwd=folder)
    assert not list(folder.iterdir())
    return [output for cell in code_cells(notebook) for output in cell.outputs]


@pytest.mark.parametrize("name", NAMES)
def test_a_committed_notebook_reads_well_without_a_kernel(name):
    text = (FOLDER / name).read_text(encoding="utf-8")
    notebook = nbformat.reads(text, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    outputs = [output for cell in cells for output in cell.outputs]
    assert re.match(r"# .*\?\n", notebook.cells[0].source)
    assert cells[0].source == SETUP_CELL
    assert len(text) < 1_000_000
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert all(len(cell.source.splitlines()) < 10 for cell in cells)
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert all("image/png" in output.data for output in outputs if FIGURE in output.get("data", {}))
    assert not re.search(r"jupyter\.widget|<script|\d%\|", text)
    assert not re.search(r"""[\s"'(>](/(home|Users|root|tmp|var|work)/|[A-Z]:\\\\)""", text)
    for cell in notebook.cells:
        assert set(re.findall(r"\(attachment:(.*?)\)", cell.source)) == set(cell.get("attachments", ()))


@pytest.mark.parametrize("name", [name for name in NAMES if name != FIRST])
def test_a_notebook_of_recordings_runs_without_a_network_or_a_model(name, tmp_path):
    outputs = executed(name, tmp_path, NO_NETWORK, NOTHING_HEAVY)
    assert not [output.text for output in outputs if output.get("name") == "stderr"]


@pytest.mark.real
def test_the_first_notebook_runs_in_a_fresh_kernel_and_shows_what_it_says(tmp_path):
    claims = """
assert clean.scores["utility"] == 1 and all(turn.stop_reason == "stop" for turn in clean.turns)
assert af.trace(clean, again).outcome == "masked"
assert not af.trace(clean, nudged).harmful
assert af.trace(clean, wrecked).harmful and wrecked.scores["utility"] == 0
assert af.trace(clean, misled).harmful and af.trace(clean, misled).outcome != "storm"
assert results.runs.query("design == 'clean'")["success"].all()
assert model.numerics() == clean.numerics
"""
    assert sum(FIGURE in output.get("data", {}) for output in executed(FIRST, tmp_path, last=claims)) == 2
