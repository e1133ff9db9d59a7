"""Run notebooks in a fresh kernel, and store their outputs in a form that GitHub shows.

    python .ci/build_notebooks.py [NOTEBOOK ...]

It needs the `dev` extra, and Chrome or Chromium for the PNG of each figure.
"""

import sys
from base64 import b64encode
from pathlib import Path
from tempfile import TemporaryDirectory

import kaleido
import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).resolve().parent.parent / "notebooks"
FIGURE = "application/vnd.plotly.v1+json"
WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(notebook: nbformat.NotebookNode) -> None:
    with TemporaryDirectory() as folder:
        NotebookClient(notebook, store_widget_state=False, coalesce_streams=True).execute(cwd=folder)


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Drop progress bars and warnings, which hold local paths, and give each figure a PNG.

    The figure of the cell tagged `cover` also becomes the picture in the first cell.
    """
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        cell.metadata.pop("execution", None)
        cell.outputs = [
            out for out in cell.outputs if out.get("name") != "stderr" and WIDGET not in out.get("data", {})
        ]
        for output in cell.outputs:
            if figure := output.get("data", {}).get(FIGURE):
                image = kaleido.calc_fig_sync(figure, {"format": "png", "width": 840}, kopts={"mathjax": False})
                png = {"image/png": b64encode(image).decode()}
                output.data = {FIGURE: figure, **png}
                if "cover" in cell.metadata.get("tags", ()):
                    notebook.cells[0].attachments = {"cover.png": png}


def main(paths: list[str]) -> None:
    for path in paths or sorted(NOTEBOOKS.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        execute(notebook)
        tidy(notebook)
        nbformat.write(notebook, path)
        print(f"Built {path}")


if __name__ == "__main__":
    main(sys.argv[1:])
