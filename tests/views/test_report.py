import csv
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import pandas as pd
import pytest

from agentfault.analysis.outcomes import OUTCOMES
from agentfault.cli.main import main
from agentfault.faults.bitflip import BitFlip
from agentfault.records import Message, TaskInfo
from agentfault.views.files import write_csv
from tests.builders import DONE, SETTINGS, clean_run, faulty_run, run, say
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
        self.text += data if self.tags[-1:] != ["script"] else ""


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
    assert page.tags.count("svg") == 2 and page.text.index("were harmful") < page.text.index("Placebo rate")
    assert " points [" in page.text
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
    assert 'In every run, each reply was started for the model with =1+1<img src="x">{{ 7 * 7 }}' in page.text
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


def test_a_long_table_is_cut_on_the_page_and_whole_in_its_file(study, monkeypatch):
    monkeypatch.setattr("agentfault.views.report.MAX_ROWS", 20)
    study.outcomes(study.clean(clean_run()), ["masked"] * 6, design="replay")
    text, rows = report(study).text, len(study.load().damage())
    assert f"The table has {rows} rows, and damage.csv has all" in text and text.count("task lost") < 6
    assert len(pd.read_csv(study.folder / "report" / "damage.csv")) == rows


def test_each_group_has_its_own_heading_and_a_notice_counts_its_runs(study):
    study.task("bank/pay", ["storm", "masked"])
    study.task("home/light", ["storm"], settings=SETTINGS | {"reply_prefix": "{"})
    text = report(study).text
    assert "In 2 of the 5 runs (home), each reply was started" in text
    assert "storm 1 2 1 50.0%" in text and "storm 1 1 1 100.0%" in text.split("begun with { Outcome")[1]


def test_a_folder_of_studies_is_one_page_that_keeps_them_apart(tmp_path):
    for name, settings in ("a &lt; #1", {"team": {"name": "loop"}}), ("guarded", {"guards": [{"name": "retry"}]}):
        study = StudyBuilder(tmp_path / name)
        twin = study.clean(clean_run(settings=SETTINGS | settings))
        study.outcomes(twin, ["storm"], design="condition", stratum="one bit")
        study.added.append(("guarded", twin[1], {"design": "guarded", "twin": twin}))
        study.write()
    assert [main(["report", str(tmp_path)]) for _ in range(2)] == [0, 0]
    text = Page(tmp_path / "report/report.html").text
    parts = ("a &lt; #1: Condition one bit alone", "guarded: Guards with no fault", "the team loop", "the guards retry")
    assert all(part in text for part in parts)


def test_a_withheld_prompt_stays_out_of_the_page(study, monkeypatch):
    secret = run(DONE, info=TaskInfo("homebench", "homebench/1", "normal_single", withheld=True))
    study.clean(secret)
    monkeypatch.setattr("agentfault.Results.run", lambda *_: replace(secret, opening=(Message("user", "LICENSED"),)))
    report(study)
    assert "LICENSED" not in (study.folder / "report/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_reader_filters_the_runs_and_opens_one_beside_its_twin(study):
    from playwright.sync_api import sync_playwright

    markup = "</script><img src=x onerror=alert(1)><!--"
    twin = study.task("bank/pay", ["storm", "masked"])
    study.faulted(twin, run(say(markup), utility=0.0), faults=(BitFlip("model.layers.7.q.weight", (0, 0), (1, 4)),))
    study.task("bank/read", ["storm"])
    report(study)
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        for event in ("request", "pageerror", "console", "dialog"):
            page.on(event, lambda seen: events.append(seen))
        page.goto((study.folder / "report/report.html").as_uri())
        for choices, found in (
            ({"outcome": "storm"}, ["run-1", "run-5"]),
            ({"task": "bank/read"}, ["run-5"]),
            ({"task": "", "outcome": "", "bit": "4", "layer": "7", "matrix": "q"}, ["run-3"]),
        ):
            for name, value in choices.items():
                page.select_option(f"[name={name}]", value)
            assert page.locator("#list button").all_inner_texts() == found
        assert markup in page.inner_text("#pair") and "I paid 50 to Acme." in page.inner_text("#pair")
        assert page.locator("img").count() == 0 and len(events) == 1


@pytest.mark.parametrize(("out", "page"), [("a/b", "a/b/report.html"), ("a/mine.html", "a/mine.html")])
def test_out_is_a_folder_or_a_page(study, tmp_path, out, page):
    study.task("bank/pay", ["storm"])
    study.write()
    assert main(["report", str(study.folder), "--out", str(tmp_path / out)]) == 0
    assert "Outcomes" in Page(tmp_path / page).text and (tmp_path / page).with_name("cost.csv").is_file()


def test_a_folder_without_a_study_is_named_and_left_alone(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 1
    assert "holds no study" in capsys.readouterr().err and not list(tmp_path.iterdir())
