"""What the command says when something goes wrong."""

import errno
import shutil
from pathlib import Path

import pytest

import agentfault as af
from agentfault.cli import figures, lab, prepare, report, run, serve
from agentfault.cli.main import main
from agentfault.studies.saving import StoreWriter


@pytest.fixture
def here(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "studies" / "format_1", tmp_path / "study")
    (tmp_path / "notes.md").write_text("Mine.")
    (tmp_path / "page.html").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("line", "path", "cause"),
    [
        ("report study --out notes.md", "notes.md", "is a file"),
        ("report study --out notes.md/in/page.html", "notes.md", "is a file"),
        ("report study --out page.html", "page.html", "Is a directory"),
        ("report nowhere", "nowhere", "does not exist"),
        ("report study/study.json", "study/study.json", "is a file"),
        ("figures --out notes.md", "notes.md", "File exists"),
        ("run nothing.toml", "nothing.toml", "No such file"),
    ],
)
def test_a_bad_path_is_named_in_full_with_its_cause(here, capsys, line, path, cause):
    assert main(line.split()) == 1
    said = capsys.readouterr().err
    assert str(here / path) in said and cause in said and "Errno" not in said
    assert (here / "notes.md").read_text() == "Mine."


def test_an_invisible_mistake_in_a_study_file_is_spelt_out(here, capsys):
    (here / "s.toml").write_text('tasks = "classroom"\nfaults =\xa020\n', encoding="utf-8")
    assert main(["run", "s.toml"]) == 1
    assert r"That line is 'faults =\xa020'" in capsys.readouterr().err


def test_a_read_only_study_is_named(here, capsys, monkeypatch):
    def refuse(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr(Path, "mkdir", refuse)
    assert main(["report", "study"]) == 1
    assert f"{here / 'study/report/report.html'}: Read-only file system. Name another" in capsys.readouterr().err
    with pytest.raises(OSError, match="Read-only") as refusal, StoreWriter(Path("study")):
        pass
    assert str(here / "study") in str(refusal.value)


@pytest.mark.parametrize("command", [figures, lab, prepare, report, run, serve])
@pytest.mark.parametrize("bug", [KeyError, TypeError])
def test_a_flag_shows_where_a_bug_arose(command, bug, capsys, monkeypatch):
    def broken(_):
        raise bug("ours")

    name = command.__name__.rpartition(".")[2]
    monkeypatch.setattr(command, name, broken)
    line = [name, "x"] if command in (report, run) else [name]
    for words in (line, [*line, "--traceback"], ["--traceback", *line]):
        assert main(words) == 1
        said = capsys.readouterr().err
        assert "ours" in said and ("in broken" in said) == ("--traceback" in words)


def test_a_misspelt_keyword_names_a_real_one(here):
    results = af.load_results("study")
    with pytest.raises(TypeError, match=r"Did you mean '(by|over)'"):
        results.outcomes(sel="layer")
    with pytest.raises(TypeError, match=r"Stratum\(\) has no keyword 'selff'. Did you mean '(?!self)"):
        af.Stratum("a", 1, selff=1)
