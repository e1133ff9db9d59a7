"""The notebooks' set-up cell, and what it does on Google Colab. This needs the standard library alone."""

import re
import subprocess
import sys
from importlib.metadata import requires, version

SOURCE = "agentfault_lab-0.1.0-py3-none-any.whl"
"""What pip installs on Colab: a wheel uploaded beside the notebook, or any URL that pip takes."""

SETUP_CELL = f"""\
import sys

if "google.colab" in sys.modules:  # On Colab, first upload this wheel in the Files pane.
    %pip install --quiet --no-deps {SOURCE}
import agentfault as af

af.set_up_colab()  # Elsewhere this does nothing."""
"""The first code cell of every notebook. `scripts/build_notebooks.py` writes it there."""

blocking = False
"""Whether widgets work inside their handlers by default, since Colab may not show what other threads change."""


def set_up_colab() -> None:
    """On Google Colab, install the dependencies around its own torch and widgets, and make ours work there.

    Example:
        ```python
        af.set_up_colab()  # Elsewhere this does nothing.
        ```
    """
    global blocking
    if "google.colab" not in sys.modules:
        return
    from google.colab import output

    kept = ("torch", "ipywidgets")  # Other ipywidgets than its own break Colab's widgets.
    skipped = re.compile(rf"({'|'.join(kept)}|jupyterlab)\b|.*extra ==")
    wanted = [line for line in requires("agentfault-lab") or () if not skipped.match(line)]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *(f"{name}=={version(name)}" for name in kept), *wanted]
    done = subprocess.run(pip, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise RuntimeError(f"pip could not install the dependencies beside this torch:\n{done.stderr}")
    output.enable_custom_widget_manager()
    blocking = True
