"""Run notebooks in JupyterLab, each in a fresh kernel, and store their outputs in a form that GitHub shows.

    python scripts/build_notebooks.py [NOTEBOOK ...]

It needs the `dev` extra, and Chrome or Chromium.
"""

import re
import sys
from base64 import b64encode
from io import BytesIO
from pathlib import Path

import kaleido
import nbformat
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from agentfault.widgets.colab import SETUP_CELL  # noqa: E402
from tests.widgets.lab import Lab, jupyterlab  # noqa: E402

FIGURE = "application/vnd.plotly.v1+json"
WIDGET = "application/vnd.jupyter.widget-view+json"
WIDTH, TALLEST = 1280, 900


def build(lab: Lab, notebook: nbformat.NotebookNode) -> None:
    cells = {number: cell for number, cell in enumerate(notebook.cells) if cell.cell_type == "code"}
    cells[min(cells)].source = SETUP_CELL
    for cell in cells.values():
        cell.outputs, cell.execution_count = [], None
        cell.metadata.pop("execution", None)
    lab.open(notebook)
    lab.command("notebook:run-all-cells")
    ran = lab.notebook()
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for number, cell in cells.items():
        cell.execution_count = ran.cells[number].execution_count
        cell.outputs = [output for output in ran.cells[number].outputs if not passing(output)]
        for output in cell.outputs:
            if output.output_type == "error":
                raise RuntimeError("\n".join(output.traceback))
            if WIDGET in output.get("data", {}):
                output.data = png(widget_picture(lab, number)) | {"text/plain": "A picture of controls. Run the cell."}
            elif figure := output.get("data", {}).get(FIGURE):
                width = figure["layout"].get("width", 840)
                scale = 1.6 if width < 500 else 1  # A figure for a printed column is small on a screen.
                image = png(kaleido.calc_fig_sync(figure, {"format": "png", "width": width, "scale": scale}))
                output.data = {FIGURE: figure, **image}
                if "cover" in cell.metadata.get("tags", ()):
                    notebook.cells[0].attachments = {"cover.png": image}


def passing(output: nbformat.NotebookNode) -> bool:
    """Warnings hold local paths, and a progress bar returns to the start of its line."""
    return output.get("name") == "stderr" or bool(re.search(r"\r|\d%\||^\s*$", output.get("text", "-")))


def widget_picture(lab: Lab, cell: int) -> bytes:
    """The top of a widget, in its opening state."""
    output = lab.output(cell)
    output.locator(".jupyter-widgets, .af").first.wait_for()
    output.evaluate("output => output.scrollIntoView()")
    lab.page.wait_for_timeout(2000)  # Nothing says when every figure in it has been drawn.
    box = output.bounding_box()
    return lab.page.screenshot(clip=box | {"height": min(box["height"], TALLEST)})


def png(image: bytes) -> dict[str, str]:
    """With 256 colours, which keeps a notebook small enough for GitHub to show."""
    small = BytesIO()
    Image.open(BytesIO(image)).convert("RGB").quantize(dither=Image.Dither.NONE).save(small, "png")
    return {"image/png": b64encode(small.getvalue()).decode()}


def main(paths: list[str]) -> None:
    kaleido.start_sync_server(mathjax=False)  # One browser for all figures. It stops as Python exits.
    with jupyterlab(WIDTH, TALLEST + 200) as lab:
        for path in paths or sorted((ROOT / "notebooks").glob("*.ipynb")):
            notebook = nbformat.read(path, as_version=4)
            build(lab, notebook)
            nbformat.write(notebook, path)
            print(f"Built {path}")


if __name__ == "__main__":
    main(sys.argv[1:])
