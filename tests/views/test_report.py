import csv
from html.parser import HTMLParser

import pandas as pd
import pytest

from agentfault.analysis.outcomes import OUTCOMES
from agentfault.cli.main import main
from agentfault.faults.bitflip import BitFlip
from agentfault.records import TaskInfo
from agentfault.views.report import MAX_ROWS
from agentfault.views.spreadsheet import write_csv
from tests.builders import SETTINGS, clean_run, faulty_run
from tests.studies.synthetic import StudyBuilder, only


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]
        self.text += " " * (tag == "td")

    def handle_data(self, data):
        self.text += data


def report(study):
    study.write()
    assert main(["report", str(study.folder)]) == 0
    return Page(study.folder / "report" / "report.html")


def test_the_page_and_the_files_hold_the_tables_numbers(study):
    for task in range(3):
        study.outcomes(study.task(f"bank/{task}", [*OUTCOMES, "storm"]), ["masked"], design="placebo")
    page, table = report(study), study.load().outcomes()
    storm = only(table, design="fresh", outcome="storm")
    assert f"storm 6 33 3 18.2% [{storm.low:.1%}, {storm.high:.1%}]" in page.text
    assert "hand-built" in page.text and "Placebo rate" in page.text and "nan" not in page.text.split()
    assert page.tags.count("svg") == 2 and "script" not in page.tags
    assert page.links and all(link.startswith("#") for link in page.links)
    pd.testing.assert_frame_equal(pd.read_csv(study.folder / "report" / "outcomes.csv"), table)
    assert len(pd.read_csv(study.folder / "report" / "runs.csv")) == 39


@pytest.mark.parametrize("clean_runs", [0, 1])
def test_a_study_without_faulted_runs_says_so(study, clean_runs):
    for _ in range(clean_runs):
        study.clean(clean_run())
    assert "The study has no runs for this table." in report(study).text


def test_outside_text_stays_text(tmp_path):
    text = '=1+1<img src="x">{{ 7 * 7 }}\x1b[31m'
    study = StudyBuilder(tmp_path, **{text: 1.0})
    fields = {"task": text, "info": TaskInfo(text, text, text), "settings": SETTINGS | {"reply_prefix": text}}
    twin = study.clean(clean_run(scores={text: 1.0, "utility": 1.0}, **fields))
    study.faulted(twin, faulty_run("storm", scores={text: 0.0}), "stratum", text)
    study.faulted(twin, faulty_run("storm", scores={text: 0.0}), "replay", faults=(BitFlip(text, 0, 1),))
    page = report(study)
    assert "img" not in page.tags and "\x1b" not in page.text
    assert 'Every reply was started for the model with =1+1<img src="x">{{ 7 * 7 }}' in page.text
    for path in (tmp_path / "report").glob("*.csv"):
        cells = [cell for row in csv.reader(path.read_text(encoding="utf-8").splitlines()) for cell in row]
        assert any(cell.startswith("'=1+1") for cell in cells) and not any(cell.startswith("=") for cell in cells)


@pytest.mark.parametrize(
    ("text", "written"),
    [("=A1", "'=A1"), ("+1", "'+1"), ("-x", "'-x"), (" @f", "' @f"), ("a;=A1", "a;'=A1"), ("u3-i1", "u3-i1")],
)
def test_formulas_are_disarmed_and_numbers_are_left_alone(tmp_path, text, written):
    write_csv(pd.DataFrame({text: [text], "change": [-0.5]}), tmp_path / "table.csv")
    assert pd.read_csv(tmp_path / "table.csv", dtype={written: str}).to_dict("list") == {
        written: [written],
        "change": [-0.5],
    }


def test_a_long_table_is_cut_on_the_page_and_whole_in_its_file(study):
    study.outcomes(study.clean(clean_run()), ["masked"] * 30, design="replay")
    assert f"the first {MAX_ROWS} of 150 rows" in report(study).text
    assert len(pd.read_csv(study.folder / "report" / "damage.csv")) == 150


@pytest.mark.parametrize(("out", "page"), [("a/b", "a/b/report.html"), ("a/mine.html", "a/mine.html")])
def test_out_is_a_folder_or_a_page(study, tmp_path, out, page):
    study.task("bank/pay", ["storm"])
    study.write()
    assert main(["report", str(study.folder), "--out", str(tmp_path / out)]) == 0
    assert "Outcomes" in Page(tmp_path / page).text and (tmp_path / page).with_name("cost.csv").is_file()


def test_a_folder_without_a_study_is_named_and_left_alone(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 1
    assert "holds no study" in capsys.readouterr().err and not list(tmp_path.iterdir())
