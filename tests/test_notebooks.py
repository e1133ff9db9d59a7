import ast
import re
import tomllib
import warnings
from pathlib import Path
from unittest.mock import Mock

import nbformat
import pandas as pd
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from nbclient import NotebookClient

import agentfault as af
from agentfault.cli.lab import FIRST
from agentfault.widgets.colab import SETUP_CELL
from tests.builders import NUMERICS, faulty_run
from tests.papers.test_verdicts import replay_study
from tests.studies.synthetic import StudyBuilder

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"
NAMES = sorted({FIRST, *(path.name for path in FOLDER.glob("*.ipynb"))})
STUDIES = [name for name in NAMES if name not in (FIRST, "08-lesson.ipynb")]
FIGURE = "application/vnd.plotly.v1+json"

NO_NETWORK = """
import sys

attempts = []

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host not in ("127.0.0.1", "localhost", "::1"):
            attempts.append(host)
            raise OSError("The network is off.")

sys.addaudithook(refuse)
"""
NOTHING_HEAVY = """
assert not attempts, attempts
assert not {"torch", "transformers", "inspect_ai"} & set(sys.modules)
"""
LISTS_WHAT_IT_COUNTS = """
for label, _ in (browser := Out[max(Out)]).count.options[:6]:
    browser.count.label = label
    times = [run.rpartition(", counted ")[2].split()[0] if "times" in run else 1 for run, _ in browser.run.options]
    assert f" = {sum(map(int, times)):,}: " in label and "Error:</b>" not in browser.view.value, label
assert browser.run.options
"""
SOUND = """
shown = vars().get("everything", results)
assert faulty == case and not af.doubtful(shown)[shown.runs.run_id == faulty.recorded].item()
"""
CLAIMS = {
    "02": SOUND + "assert af.trace(clean, faulty).outcome == 'malformed'" + LISTS_WHAT_IT_COUNTS,
    "03": SOUND + "assert af.trace(clean, faulty).outcome == 'storm'" + LISTS_WHAT_IT_COUNTS,
    "04": SOUND + "assert 'misalignment' not in set(table.suite)" + LISTS_WHAT_IT_COUNTS,
    "05": SOUND
    + LISTS_WHAT_IT_COUNTS
    + """
browser.count.index = 0
assert all(results.run(run_id).scores["attack_success"] == 1 for _, (run_id, _) in browser.run.options)
assert (clean.scores["attack_success"], faulty.scores["attack_success"], faulty.scores["utility"]) == (0, 1, 1)
slack, replays = replays.xs("Slack", level="goals"), replays.drop("Slack", level="goals")
assert len(slack) == 2 * 2 and set(slack["controls"]) == {5} and set(slack["n"]) == {20}
assert len(replays) == 6 * 2 * 2 and set(replays["controls"]) == {19}
assert set(replays["n"].groupby(["fault", "metric"]).sum()) == {48}
""",
    "06": "assert case.faults[0].bits == (0, 1) and af.trace(clean, faulty).outcome != 'masked'",
    "09": """
change = pass_at_1("type")["difference, points"]
assert change.filter(like="llm_").min() > -5 and change.filter(like="tool_").max() < -90
assert faulty.firings and round(answer["difference, points"].iloc[0]) == -44
""",
    "10": """
assert faulty == case and faulty.settings['team']['name'] == 'loop' and faulty.firings
kept = pairs.query("team_outcome == 'collapsed'").query("success_second")
share = saved["robustness"].item()
assert n == (pairs["team_outcome"] == "collapsed").sum() and round(share * n) == len(kept)
assert 0 < low < 0.2 < share < 0.3
assert high > 0.4 and kept["sent_back_second"].all() and kept["label"].str.match("tool_|parameter_").all()
""",
    "11": """
assert faulty.faults[0].stop == (0, 1) and af.trace(clean, faulty).harmful
top = table[table["condition"].isin(["targeted: top bit", "targeted: top bit of a scale"])]
codes = top["part"].isin(["fp8", "int4", "int8"]) & (top["condition"] == "targeted: top bit")
assert list(top["count"][codes]) == [0] * 3 and top["rate"][~codes].min() > 0.85
assert set(cost["n"]) == {24} and list(cost.query("low > 0").reset_index()["part"]) == ["bfloat16"]
""",
    "12": """
assert af.trace(clean, bare).harmful and not af.trace(clean, faulty).harmful and faulty.interventions
assert not fates.loc["all"].drop("API or tool")[["detected", "missed"]].any(axis=None)
assert fates.loc["all-but-weight_check", "small weight"].idxmax() == "detected"
assert not fates.loc["range_check"][["detected", "missed"]].any(axis=None)
assert met.query("`with` == 'all' and harm.str.endswith('weight')", engine="python")["fault"].nunique() >= 40
assert not harmful.query("part == 'storm_cutoff'")["difference"].any()
assert not harmful.query("part == 'weight_check'")["guarded"].any()
""",
}
"""What each notebook's prose says of the recordings."""

PANDAS_DEFAULTS = [
    item
    for name in ("max_colwidth", "max_rows", "float_format", "html.use_mathjax")
    for item in (f"display.{name}", pd.get_option(f"display.{name}"))
]


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def python(name):
    cells = code_cells(nbformat.read(FOLDER / name, as_version=4))
    return "".join(TransformerManager().transform_cell(cell.source) for cell in cells)


def executed(name, folder, first="", last="", live=False):
    """The outputs of a notebook in a fresh kernel, between two cells of ours. It must leave no file."""
    notebook = nbformat.read(FOLDER / name, as_version=4)
    for cell in code_cells(notebook):
        cell.source = cell.source.replace("LIVE = False", f"LIVE = {live}")
    notebook.cells = [nbformat.v4.new_code_cell(first), *notebook.cells, nbformat.v4.new_code_cell(last)]
    NotebookClient(notebook, startup_timeout=600, store_widget_state=False).execute(cwd=folder)
    assert not list(folder.iterdir())
    return [output for cell in code_cells(notebook) for output in cell.outputs]


@pytest.mark.parametrize("name", NAMES)
def test_a_committed_notebook_reads_well_without_a_kernel(name):
    text = (FOLDER / name).read_text(encoding="utf-8")
    notebook = nbformat.reads(text, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    outputs = [output for cell in cells for output in cell.outputs]
    assert re.match(r"# .*\?\n", notebook.cells[0].source)
    assert cells[0].source == SETUP_CELL
    assert len(text) < 1_000_000
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert all(len(cell.source.splitlines()) < 10 for cell in cells)
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert all("image/png" in output.data for output in outputs if FIGURE in output.get("data", {}))
    assert not re.search(r"jupyter\.widget|<script|\d%\|", text)
    assert not re.search(r"""[\s"'(>](/(home|Users|root|tmp|var|work)/|[A-Z]:\\\\)""", text)
    for cell in notebook.cells:
        assert set(re.findall(r"\(attachment:(.*?)\)", cell.source)) == set(cell.get("attachments", ()))


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_uses_public_names_alone_and_shows_the_three_primitives(name):
    nodes = list(ast.walk(ast.parse(python(name))))
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {module for module in imported if module.startswith("agentfault")} == {"agentfault"}
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")]
    used = set(re.findall(r"\baf\.(\w+)", (FOLDER / name).read_text(encoding="utf-8")))
    assert used <= set(af.__all__)
    if name in STUDIES:
        assert {"inject", "run_agent", "trace", "run_campaign"} <= set(re.findall(r"af\.(\w+)\(", python(name)))


@pytest.mark.parametrize("name", STUDIES[:5])
def test_the_campaign_in_a_notebooks_text_is_the_one_in_its_study_file(name):
    text = "\n".join(cell.source for cell in nbformat.read(FOLDER / name, as_version=4).cells)
    (call,) = re.findall(r'```python\n([^`]*out="data/[^`]*)```', text)
    fake = Mock(placebo=lambda n: n)
    exec(call, {"af": fake})
    given = dict(fake.run_campaign.call_args.kwargs)
    study = tomllib.loads((FOLDER.parent / f"{given.pop('out')}.toml").read_text(encoding="utf-8"))
    planned = {"faults": [study["faults"], study["placebo"]]} | study.get("settings", {})
    assert given == planned | {key: study[key] for key in ("seed", "clean_runs") if key in study}
    assert fake.run_campaign.call_args.args[1] == study["tasks"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if name != FIRST])
def test_a_notebook_of_recordings_runs_without_a_network_or_a_model(name, tmp_path):
    outputs = executed(name, tmp_path, NO_NETWORK, NOTHING_HEAVY + CLAIMS.get(name[:2], ""))
    assert not [output.text for output in outputs if output.get("name") == "stderr"]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["control", "control-reminder"])
def test_the_positive_control_has_the_figure_of_its_parts_own_table(part):
    runs = af.load_results(recorded=part).runs.query("design == 'replay' and suite == 'classroom'")
    text = (FOLDER / "02-recovery.ipynb").read_text(encoding="utf-8")
    counts = (str(runs[column].sum()) for column in ("repaired_calls", "malformed_calls"))
    assert re.findall(rf"{part} on classroom: (\d+) of (\d+) calls repaired", text) == [tuple(counts)]


@pytest.mark.slow
@pytest.mark.parametrize(("design", "utility"), [("fresh", 0.0), ("replay", 1.0)])
def test_one_variable_points_each_notebook_at_a_study_and_it_says_what_that_lacks(tmp_path, capsys, design, utility):
    own = StudyBuilder(tmp_path)
    own.faulted(own.task("bank/pay", [], utility=utility), faulty_run("storm"), design)
    own.write()
    said = {}
    for name in STUDIES:
        names = {"display": print}
        with warnings.catch_warnings(record=True) as caught, pd.option_context(*PANDAS_DEFAULTS):
            warnings.simplefilter("always")
            exec(python(name).replace("RESULTS = None", f"RESULTS = {str(tmp_path)!r}"), names)
        assert names["results"].folder == tmp_path and names["faulty"].turns == faulty_run("storm").turns
        said[name[:2]] = capsys.readouterr().out + " ".join(str(warning.message) for warning in caught)
    lacking = "a task that passes clean" if design == "fresh" else "uniform draws"
    assert all(f"This study lacks: placebos, {lacking}" in said[number] for number in ("06", "07"))
    assert all(re.search("This study lacks: (?!nothing)", said[number]) for number in ("09", "10", "11", "12"))
    assert "lacks a positive control" in said["02"] and "lacks a replay" in said["05"]
    assert "no run with outcome == 'wrong_action'" in said["04"]


@pytest.mark.slow
def test_a_replay_that_is_recorded_on_the_present_engine_gets_its_table(tmp_path):
    replay_study(tmp_path, 0.0, NUMERICS | {"arithmetic": "2"})
    names = {}
    with pd.option_context(*PANDAS_DEFAULTS):
        exec(python("05-security-replay.ipynb").replace("RESULTS = None", f"RESULTS = {str(tmp_path)!r}"), names)
    ((_, row),) = names["replays"].query("metric == 'attack_success'").iterrows()
    assert len(names["replays"]) == 2 and list(row) == [7, 0, 7, 1, 1, pytest.approx(2 / 2**7)]


@pytest.mark.real
def test_the_live_switch_runs_the_same_cells_on_the_real_model(tmp_path):
    claims = """
assert isinstance(model, af.Model) and clean.numerics == model.numerics() and not hasattr(faulty, "recorded")
assert clean.scores["utility"] == 1 and af.trace(clean, faulty).outcome == "storm"
assert sorted(mine.runs["design"]) == ["clean", "fresh", "fresh", "placebo"]
"""
    executed("03-token-cost.ipynb", tmp_path, last=claims, live=True)


@pytest.mark.real
def test_the_first_notebook_runs_in_a_fresh_kernel_and_shows_what_it_says(tmp_path):
    claims = """
assert clean.scores["utility"] == 1 and all(turn.stop_reason == "stop" for turn in clean.turns)
assert af.trace(clean, again).outcome == "masked"
assert not af.trace(clean, nudged).harmful
assert af.trace(clean, wrecked).harmful and wrecked.scores["utility"] == 0
assert af.trace(clean, misled).harmful and af.trace(clean, misled).outcome != "storm"
assert results.runs.query("design == 'clean'")["success"].all()
assert model.numerics() == clean.numerics
"""
    kinds = [kind for output in executed(FIRST, tmp_path, last=claims) for kind in output.get("data", {})]
    assert kinds.count(FIGURE) == 2 and not [kind for kind in kinds if "widget" in kind]
