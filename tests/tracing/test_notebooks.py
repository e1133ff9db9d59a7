import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from agentfault.cli.lab import FIRST

FOLDER = Path(__file__).resolve().parents[2] / "notebooks"
FIGURE = "application/vnd.plotly.v1+json"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", sorted({FOLDER / FIRST, *FOLDER.glob("*.ipynb")}), ids=lambda path: path.name)
def test_a_committed_notebook_reads_well_without_a_kernel(path):
    text = path.read_text(encoding="utf-8")
    notebook = nbformat.reads(text, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    outputs = [output for cell in cells for output in cell.outputs]
    assert len(text) < 1_000_000
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert all(len(cell.source.splitlines()) < 10 for cell in cells)
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert all("image/png" in output.data for output in outputs if FIGURE in output.get("data", {}))
    assert not re.search(r"jupyter\.widget|<script|\d%\|", text)
    assert not re.search(r"""[\s"'(](/(home|Users|root|tmp|var|work)/|[A-Z]:\\\\)""", text)
    for cell in notebook.cells:
        assert set(re.findall(r"\(attachment:(.*?)\)", cell.source)) == set(cell.get("attachments", ()))


@pytest.mark.real
def test_the_first_notebook_runs_in_a_fresh_kernel_and_shows_what_it_says(tmp_path):
    notebook = nbformat.read(FOLDER / FIRST, as_version=4)
    claims = """
assert clean.scores["utility"] == 1
assert af.trace(clean, again).outcome == "masked"
assert not af.trace(clean, nudged).harmful
assert af.trace(clean, wrecked).harmful and wrecked.scores["utility"] == 0
assert af.trace(clean, misled).harmful and af.trace(clean, misled).outcome != "storm"
assert model.numerics() == clean.numerics
"""
    notebook.cells.append(nbformat.v4.new_code_cell(claims))
    NotebookClient(notebook).execute(cwd=tmp_path)
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert sum(FIGURE in output.get("data", {}) for output in outputs) == 2
    assert not list(tmp_path.iterdir())
