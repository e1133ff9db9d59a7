"""Real JupyterLab on loopback, in the system's Chromium. Tests, benchmarks and the notebooks' build all drive this."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from playwright.sync_api import expect, sync_playwright

PATIENCE = 300
"""Seconds to wait for anything."""

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
NO_BROWSER = "This needs Chromium or Chrome on the PATH. On Debian or Ubuntu: apt-get install chromium"
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false"},
    "notebook-extension/tracker": {"windowingMode": "none"},
    "docmanager-extension/plugin": {"autosave": False},
}
NOTEBOOK = "jupyterapp.shell.currentWidget"


class Lab:
    """One browser tab. The kernels work in `folder`."""

    def __init__(self, page, url, token, folder):
        self.page, self.folder, self._url, self._token = page, folder, url, token

    def open(self, notebook):
        """Open a notebook, or one with these code cells, with a fresh kernel and the side bar closed."""
        if isinstance(notebook, list):
            notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, notebook)])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        name = f"notebook-{len([*self.folder.glob('*.ipynb')]) + 1}.ipynb"
        nbformat.write(notebook, self.folder / name)
        if self.page.url.startswith(self._url):
            self.page.evaluate(f"{NOTEBOOK}.sessionContext.shutdown()")
            self.page.evaluate(f"{NOTEBOOK}.dispose()")
        else:
            self.page.goto(f"{self._url}/lab?token={self._token}")
            self.page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
        self.command("docmanager:open", path=name)
        self.page.wait_for_function(f"{NOTEBOOK}.sessionContext?.session?.kernel?.status === 'idle'")
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def command(self, name, **arguments):
        """Run one of JupyterLab's commands to its end, such as "notebook:run-all-cells"."""
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def run(self, cell):
        self.page.evaluate(f"{NOTEBOOK}.content.activeCellIndex = {cell}")
        self.command("notebook:run-cell")

    def output(self, cell):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(cell).locator(".jp-OutputArea-output").last

    def notebook(self):
        return nbformat.reads(self.page.evaluate(f"JSON.stringify({NOTEBOOK}.content.model.toJSON())"), as_version=4)

    def set_theme(self, theme):
        """ "Light" or "Dark"."""
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)


@contextmanager
def jupyterlab(width=1280, height=720):
    if CHROMIUM is None:
        raise RuntimeError(NO_BROWSER)
    expect.set_options(timeout=PATIENCE * 1000)
    with TemporaryDirectory() as home, _server(Path(home)) as place, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(
            viewport={"width": width, "height": height}
        )
        page.set_default_timeout(PATIENCE * 1000)
        yield Lab(page, *place)


@contextmanager
def _server(home):
    """JupyterLab with its own settings, which asks nothing of the network."""
    for plugin, values in SETTINGS.items():
        file = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values), encoding="utf-8")
    (folder := home / "work").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    token = secrets.token_hex()
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR")
    environment = {name: str(home / name) for name in places} | {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings")}
    options = [
        *("--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1", f"--port={port}"),
        "--ServerApp.port_retries=0",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (home / "log").open("wb") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=folder,
            env=os.environ | environment | {"JUPYTER_TOKEN": token},
            stdout=log,
            stderr=log,
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while b"is running at" not in (home / "log").read_bytes():
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError((home / "log").read_text(encoding="utf-8"))
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}", token, folder
    finally:
        server.terminate()
        server.wait()
