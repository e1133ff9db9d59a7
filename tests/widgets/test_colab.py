import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

from agentfault.widgets.colab import SETUP_CELL, SOURCE

ROOT = Path(__file__).resolve().parents[2]
COLAB = """
import sys
from importlib.metadata import version
from unittest.mock import Mock

from IPython import InteractiveShell

google = sys.modules["google.colab"] = Mock()
shell = InteractiveShell.instance()
shell.run_cell(sys.argv[1]).raise_error()
af = shell.user_ns["af"]
explorer = af.explore()
assert af.__file__.startswith(sys.prefix), af.__file__
assert explorer._session.worker.blocking and explorer.trace.layers is not None
google.output.enable_custom_widget_manager.assert_called_once()
print("kept", version("torch"), version("ipywidgets"))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Colab is Linux, and this needs symbolic links.")
def test_the_set_up_cell_installs_the_wheel_beside_an_older_torch_with_no_checkout(tmp_path):
    """The environment has our dependencies but neither agentfault nor JupyterLab, and old versions by name alone."""
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = (tmp_path / "env" / "lib").glob("python*/site-packages")
    for item in Path(sysconfig.get_path("purelib")).iterdir():
        if "agentfault" not in item.name and not item.name.startswith(("torch-", "jupyterlab-", "ipywidgets-")):
            (packages / item.name).symlink_to(item)
    for name, older in (("torch", "2.12.0"), ("ipywidgets", "7.7.1")):
        (info := packages / f"{name}-{older}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {older}\n", encoding="utf-8")
    (work := tmp_path / "content").mkdir()
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", work], cwd=ROOT, check=True)
    assert (work / SOURCE).is_file(), f"SOURCE must name the wheel of version {version('agentfault-lab')}."

    offline = os.environ | {"PIP_NO_INDEX": "1", "PYTHONPATH": "", "IPYTHONDIR": str(tmp_path / "ipython")}
    offline.pop("VIRTUAL_ENV", None)  # IPython would put that environment's packages first.
    command = [tmp_path / "env" / "bin" / "python", "-B", "-c", COLAB, SETUP_CELL]
    done = subprocess.run(command, cwd=work, env=offline, capture_output=True, text=True, check=False)
    assert "kept 2.12.0 7.7.1" in done.stdout, done.stdout + done.stderr
