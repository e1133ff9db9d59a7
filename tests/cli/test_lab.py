import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from jupyterlab.labapp import LabApp

from agentfault.cli import lab
from agentfault.cli.main import main

NOTEBOOKS = Path(__file__).resolve().parents[2] / "notebooks"


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """The arguments of each launch of JupyterLab, from an empty working folder."""
    launches = []
    monkeypatch.setattr(LabApp, "launch_instance", lambda argv: launches.append(argv))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setattr(lab, "sys", SimpleNamespace(stdout=SimpleNamespace(isatty=lambda: True)))
    return launches


@pytest.fixture
def installed(monkeypatch, tmp_path_factory):
    package = tmp_path_factory.mktemp("agentfault")
    (package / "notebooks").mkdir()
    for name in (lab.FIRST, "02.ipynb"):
        (package / "notebooks" / name).write_text("ours", encoding="utf-8")
    monkeypatch.setattr(lab, "PACKAGE", package)
    return package / "notebooks"


def notebook(source, outputs=()):
    return json.dumps({"cells": [{"source": [source], "outputs": list(outputs)}]})


def test_a_checkout_opens_its_own_first_notebook_on_loopback(launched, monkeypatch, tmp_path):
    monkeypatch.setattr(lab, "PACKAGE", NOTEBOOKS.parent / "agentfault")
    assert main(["lab", "--no-browser", "--port", "8899"]) == 0
    ours = [
        "--ServerApp.ip=127.0.0.1",
        f"--ServerApp.root_dir={NOTEBOOKS}",
        f"--LabApp.default_url=/lab/tree/{lab.FIRST}",
    ]
    assert launched == [[*ours, "--no-browser", "--port", "8899"]]
    assert (NOTEBOOKS / lab.FIRST).is_file()
    assert not list(tmp_path.iterdir())


def test_installed_notebooks_are_copied_without_overwriting_edits(launched, installed, tmp_path):
    copy = tmp_path / "notebooks"
    main(["lab"])
    (copy / lab.FIRST).write_text("edited", encoding="utf-8")
    (copy / "02.ipynb").unlink()
    main(["lab"])
    assert {file.name: file.read_text(encoding="utf-8") for file in copy.glob("*.ipynb")} == {
        lab.FIRST: "edited",
        "02.ipynb": "ours",
    }
    assert f"--ServerApp.root_dir={copy}" in launched[1]


def test_copies_that_were_only_run_are_refreshed_and_edited_ones_are_named(launched, installed, tmp_path, capsys):
    copy, names = tmp_path / "notebooks", ["run.ipynb", "edited.ipynb", "dropped.ipynb"]
    for name in names:
        (installed / name).write_text(notebook("old"))
    main(["lab"])
    (copy / "run.ipynb").write_text(notebook("old", ["42"]))
    (copy / "edited.ipynb").write_text(notebook("mine"))
    (copy / "own.ipynb").write_text(notebook("old"))
    for name in names[:2]:
        (installed / name).write_text(notebook("new"))
    (installed / "dropped.ipynb").unlink()
    main(["lab"])
    kept = {name: (copy / f"{name}.ipynb").read_text() for name in ("run", "edited", "own", ".previous/run")}
    assert list(kept.values()) == [notebook("new"), notebook("mine"), notebook("old"), notebook("old", ["42"])]
    said = capsys.readouterr().out
    assert "edited.ipynb has your edits" in said and "own.ipynb" not in said and not (copy / "dropped.ipynb").exists()


def test_the_command_is_found_though_the_environment_was_not_activated(launched):
    assert shutil.which("agentfault") is None
    main(["lab"])
    assert shutil.which("agentfault")


def test_the_users_options_replace_ours(launched, installed):
    main(["lab", "--ip", "localhost", "--notebook-dir=mine"])
    assert launched == [["--ip", "localhost", "--notebook-dir=mine"]]


def test_a_folder_that_cannot_be_made_is_named(launched, installed, tmp_path, capsys):
    (tmp_path / "notebooks").touch()
    assert (main(["lab"]), launched) == (1, [])
    assert "Cannot copy the notebooks" in capsys.readouterr().err


def test_help_starts_nothing(launched, capsys):
    assert (main(["lab", "--help"]), launched) == (0, [])
    assert "--no-browser" in capsys.readouterr().out
