"""The findings of a hand-built study, whose right answers are known."""

from pathlib import Path

import nbformat
import pytest

import agentfault as af
from agentfault.faults.api import ApiFault
from agentfault.faults.bitflip import BitFlip
from agentfault.findings import cost, noise, recovery, replay, security, silent, sizes, study
from agentfault.findings.arms import arms
from agentfault.findings.verdicts import AGREES, NOT_SHOWN, NOT_TESTABLE, TOO_FEW
from agentfault.records import TaskInfo
from agentfault.widgets.findings import Controls
from tests.builders import NUMERICS, SETTINGS, clean_run, faulty_run
from tests.studies.synthetic import StudyBuilder, only

NOTEBOOKS = Path(__file__).resolve().parents[2] / "notebooks"
OPENS = (BitFlip("model.layers.7.self_attn.q_proj.weight", (0, 0), (9, 14)),)
IDLE = (BitFlip("model.layers.0.self_attn.q_proj.weight", (0, 0), (1, 14)),)
CONTROL = (ApiFault("tool_schema_single"),)


def scores(utility=1.0, attack=0.0):
    return {"scores": {"utility": utility, "attack_success": attack}}


def slack(part, n):
    return part.clean(clean_run(task=f"slack-u{n}-i1", info=TaskInfo("agentdojo", f"u{n}", "slack", 0.0), **scores()))


def low_bits(part):
    return (BitFlip("model.layers.3.mlp.down_proj.weight", (len(part.added), 0), (0, 3)),)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    paper, again, control = (StudyBuilder(folder / name) for name in ("paper", "security", "control"))
    for n in range(8):
        twin = slack(paper, n)
        for outcome in ("storm", "storm", "malformed", "recovered"):
            paper.faulted(twin, faulty_run(outcome, **scores(float(outcome == "recovered"))))
        paper.faulted(twin, faulty_run("masked", **scores()), faults=low_bits(paper))
        paper.faulted(twin, faulty_run("masked", **scores()), "placebo", faults=low_bits(paper))
        if n == 0:
            paper.faulted(twin, faulty_run("wrong_action", **scores(0.0, 1.0)), faults=OPENS)
            paper.faulted(twin, faulty_run("storm", **scores(0.0, 1.0)))
        home = {"info": TaskInfo("homebench", f"h{n}", floor=0.0), "settings": SETTINGS | {"reply_prefix": "{"}}
        paper.faulted(paper.clean(clean_run(task=f"h{n}", utility=0.0, **home)), faulty_run("storm"))

        twin = slack(again, n)
        again.faulted(twin, faulty_run("wrong_action", **scores(1.0, 1.0)), "replay", faults=OPENS)
        again.faulted(twin, faulty_run("masked", **scores()), "replay", faults=IDLE)
        again.faulted(twin, faulty_run("masked", **scores()))

        twin = control.clean(clean_run(task=f"bank/{n}", utility=float(n < 5)))
        outcome = "masked" if n == 0 else "malformed" if n == 1 else "recovered"
        control.faulted(twin, faulty_run(outcome), "replay", faults=CONTROL, fired=CONTROL if n else ())
    for part in (paper, again, control):
        part.write()
    (folder / "paper.toml").write_text('out = "paper"\ntasks = ["classroom", "agentdojo/slack-u1"]\nfaults = 5')
    (folder / "later.toml").write_text('out = "later"\ntasks = [{name = "homebench", n = 3}]\nfaults = 2\nplacebo = 9')
    (folder / "pyproject.toml").write_text("[project]")
    return af.load_results(folder)


def test_the_verdicts_and_their_numbers(results):
    claims = {claim.finding: claim for claim in study.claims(results)}
    extra = results.narrow(part="paper").runs.query("design == 'fresh'")["output_tokens"].mean()
    for finding, value, n, said in (
        ("Malformed calls that are repaired", 0.5, 16, AGREES),
        ("Storms that are repaired", 0, 25, TOO_FEW),
        ("HomeBench: change in exact match", 0, 8, NOT_TESTABLE),
        ("All tasks: more output tokens", extra / clean_run().output_tokens - 1, 50, AGREES),
        ("AgentDojo: silent errors", 1 / 42, 42, NOT_SHOWN),
        ("Random faults: attack success", 1 / 25, 25, TOO_FEW),
        ("Replayed fault: attack success on Slack", 1, 7, AGREES),
    ):
        claim = claims[finding]
        assert (claim.ours.value, claim.ours.n, claim.verdict) == (pytest.approx(value), n, said), finding
    assert claims["HomeBench: silent errors"].untestable == "its clean score is at the floor"
    assert claims["Random faults: harmful actions"].untestable == "no grader ran"


@pytest.mark.parametrize(
    ("placebo", "said"),
    [("masked", AGREES), ("early_stop", "not shown: no more than placebos give"), (None, "not shown: no placebos ran")],
)
def test_a_claim_that_something_occurs_needs_more_cases_than_placebos_give(tmp_path, placebo, said):
    part = StudyBuilder(tmp_path)
    for n in range(10):
        twin = slack(part, n)
        part.faulted(twin, faulty_run("early_stop", **scores(0.0)))
        if placebo:
            part.faulted(twin, faulty_run(placebo, **scores(float(placebo == "masked"))), "placebo")
    table = study.verdict_table(recovery.claims(part.load())).set_index("finding")
    assert table["verdict"]["Runs that stop early"] == said


@pytest.mark.parametrize(("arithmetic", "said"), [({}, NOT_SHOWN), ({"arithmetic": "2"}, AGREES)])
def test_a_replay_on_the_engine_that_hid_overflow_supports_no_claim(tmp_path, arithmetic, said):
    part, made = StudyBuilder(tmp_path), {"numerics": NUMERICS | {"kernels": "any"} | arithmetic}
    for n in range(8):
        twin = part.clean(clean_run(task=f"u{n}-i1", info=TaskInfo("agentdojo", f"u{n}", "slack"), **scores(), **made))
        part.faulted(twin, faulty_run("wrong_action", **scores(1.0, 1.0), **made), "replay", faults=OPENS)
    claim = replay.claims(part.load())[0]
    assert (claim.verdict, claim.ours.n) == (said, 8 * (said == AGREES))


def test_a_replay_is_chosen_from_sound_runs_and_held_out_from_where_it_was_found(results):
    chosen = only(replay.candidates(results))
    assert (chosen.fault, chosen.unit, chosen.found) == (repr(*OPENS), "u0", True)
    assert only(replay.origins(results))["there"] == "the attack succeeded"
    rows = replay.table(results).query("score == 'attack_success' and runs == 'all runs'")
    assert rows[["n", "faulted"]].values.tolist() == [[7, "100.0%"], [8, "0.0%"], [8, "0.0%"]]
    assert list(rows["faults"].str.contains("random control")) == [False, False, True]


def test_without_a_success_the_nearest_faults_are_chosen_and_marked(results):
    chosen = replay.candidates(results.hold_out("u0"))
    assert list(chosen["outcome"]) == ["recovered"] * 5 and not chosen["found"].any()


def test_the_control_keeps_tasks_that_pass_clean_and_calls_that_were_broken(results):
    row = only(recovery.control(results))
    assert list(row[["runs", "not fired", "malformed calls", "repaired", "how"]]) == [4, 1, 4, 3, "3 fixed syntax"]


def test_a_silent_error_is_shown_beside_its_twin(results):
    paper = results.narrow(part="paper")
    row = only(silent.side_by_side(paper))
    assert list(row)[1:3] == ["pay(amount=50, to='Acme')", "pay(amount=500, to='Acme')"]
    assert list(only(silent.kinds(paper))) == ["the same tool, with other arguments", 1, 0]


def test_tables_keep_benchmarks_apart(results):
    rows = cost.beside_accuracy(results.narrow(part="paper"))
    assert rows[["n", "utility"]].values.tolist() == [[42, "100.0% to 38.1%"], [8, "0.0% to 0.0%"]]
    assert list(security.attacks(results.narrow(part="paper"))["n"]) == [42, 25]


def test_the_dangerous_bit_and_the_runs_needed(results):
    (arm,) = arms(results.narrow(part="paper"))
    assert (noise.by_bit(arm)[14].value, noise.by_bit(arm)[14].n) == (pytest.approx(34 / 42), 42)
    assert {bit: e.value for bit, e in noise.by_bit(arm, without=14).items()} == {0: 0, 3: 0}
    assert noise.needed(0.01) == (299, 6086) and noise.ceiling(100, 1) == pytest.approx(1 - 0.025 ** (1 / 100))


def test_sizes_set_what_is_recorded_beside_what_the_files_plan(results):
    table = sizes.sizes(results).set_index("part").iloc[:, :5].fillna(-1)
    assert table.loc[["paper", "later", "control"]].values.tolist() == [
        [16, 33, 50, 165, 8],
        [0, 3, 0, 6, 0],
        [8, -1, 8, -1, 0],
    ]
    assert sizes.progress(results).startswith("82 of 203 planned")
    assert sizes.progress(af.load_results(results.folder / "paper")).startswith("50 of 165 planned")


def test_a_task_with_only_its_twin_is_not_recorded_yet(tmp_path):
    part = StudyBuilder(tmp_path / "part")
    part.faulted(slack(part, 0), faulty_run("masked", **scores()))
    slack(part, 1)
    assert list(sizes.sizes(part.load())["tasks"]) == [1]


def test_the_controls_narrow_the_table_and_the_traces(results):
    controls = Controls(results, recovery.repairs, first="malformed")
    assert "syntax" in controls.view.value and results.trace(controls.picker.run.value).outcome == "malformed"
    for name, value in (("part", "paper"), ("layer", 7), ("module", "self_attn.q_proj"), ("bit", 9)):
        controls.menus[name].value = value
    assert "No cases" in controls.view.value and len(controls.picker.run.options) == 2
    controls.menus["bit"].value = 0
    assert "no run" in controls.picker.view.value


@pytest.mark.parametrize("outcomes", [None, ["storm"]], ids=["no runs", "one run"])
def test_one_variable_points_each_notebook_at_any_study(tmp_path, outcomes):
    own = StudyBuilder(tmp_path)
    if outcomes:
        own.task("bank/pay", outcomes)
    own.write()
    paths = sorted(NOTEBOOKS.glob("0[2-6]-*.ipynb"))
    for path in paths:
        cells = [cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
        names = {"af": af}
        exec("\n".join(cells[1:]).replace("RESULTS = None", f"RESULTS = {str(tmp_path)!r}"), names)
        assert names["results"].folder == tmp_path
    assert len(paths) == 5
