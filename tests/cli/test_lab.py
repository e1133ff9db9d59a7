from pathlib import Path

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
    return launches


@pytest.fixture
def installed(monkeypatch, tmp_path_factory):
    package = tmp_path_factory.mktemp("agentfault")
    (package / "notebooks").mkdir()
    for name in (lab.FIRST, "02.ipynb"):
        (package / "notebooks" / name).write_text("ours", encoding="utf-8")
    monkeypatch.setattr(lab, "PACKAGE", package)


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
    assert {file.name: file.read_text(encoding="utf-8") for file in copy.iterdir()} == {
        lab.FIRST: "edited",
        "02.ipynb": "ours",
    }
    assert f"--ServerApp.root_dir={copy}" in launched[1]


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
