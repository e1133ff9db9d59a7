import subprocess
import sys

import pytest

import agentfault as af
from agentfault.analysis.outcomes import OUTCOMES
from agentfault.cli.main import main
from agentfault.faults.bitflip import BitFlip
from agentfault.faults.kinds import parse_faults
from agentfault.records import TaskInfo
from tests.builders import SETTINGS, clean_run, faulty_run
from tests.studies.synthetic import only

TABLES = ("outcomes", "damage", "recovery", "cost", "security", "scores")


def test_runs_has_one_row_for_each_run(study):
    study.task("bank/pay", OUTCOMES)
    results = study.load()
    clean, recovered = only(results.runs, design="clean"), only(results.runs, outcome="recovered")
    assert list(results.runs["outcome"].dropna()) == list(OUTCOMES)
    assert clean[["fault", "twin_id", "outcome", "harmful", "weight"]].isna().all()
    assert (recovered.twin_id, recovered.weight, recovered.suite) == (clean.run_id, 1, "bank")
    assert (recovered.layer, recovered.module, recovered.bits, recovered.top_bit) == (1, "mlp.up_proj", (2, 14), 14)
    assert (recovered.malformed_calls, recovered.failed_calls, recovered.repaired_calls) == (1, 0, 1)
    assert (recovered.success, recovered.score_utility, recovered.harmful) == (True, 1, False)
    assert list(results.runs.query("degenerate")["outcome"]) == ["storm"]
    run = results.run(recovered.run_id)
    assert (parse_faults(recovered.fault), recovered.output_tokens) == (run.faults, run.output_tokens)


def test_faults_together_keep_only_what_they_share(study):
    faults = BitFlip("model.layers.1.a.weight", 0, 3), BitFlip("model.layers.1.b.weight", 0, 9)
    study.faulted(study.clean(clean_run()), faulty_run("masked"), "replay", faults=faults)
    both = only(study.load().runs, design="replay")
    assert (parse_faults(both.fault), both.layer, both.top_bit) == (faults, 1, 9)
    assert both[["module", "bits"]].isna().all()


def test_a_scorer_cannot_hide_a_column(study):
    study.clean(clean_run(scores={"task": 0.5, "harmful": 1.0}))
    clean = only(study.load().runs)
    assert (clean.task, clean.score_task, clean.score_harmful) == ("bank/pay", 0.5, 1)


def test_any_stored_run_opens_in_a_trace(study):
    study.task("bank/pay", OUTCOMES)
    results = study.load()
    clean, *faulted = results.runs["run_id"]
    assert [results.trace(run_id).outcome for run_id in faulted] == list(OUTCOMES)
    with pytest.raises(ValueError, match="is a clean run"):
        results.trace(clean)


@pytest.mark.slow
def test_runs_export_as_an_inspect_log(study, tmp_path):
    from inspect_ai.log import read_eval_log

    study.task("bank/pay", ["storm", "recovered"])
    results = study.load()
    assert len(read_eval_log(results.to_inspect_log(tmp_path / "all.eval")).samples) == 3
    (sample,) = read_eval_log(results.to_inspect_log(tmp_path / "one.eval", run_ids="run-1")).samples
    assert sample.messages[-1].text == "!" * 512


@pytest.mark.slow
def test_reading_and_reporting_import_neither_torch_nor_inspect(study):
    study.task("bank/pay", OUTCOMES)
    study.write()
    script = f"""
import sys, agentfault as af
from agentfault.cli.main import main
results = af.load_results(sys.argv[1])
[getattr(results, name)() for name in {TABLES}], results._repr_html_(), results.trace("run-3")._repr_html_()
assert main(["report", sys.argv[1]]) == 0
print("loaded:", [name for name in ("torch", "transformers", "inspect_ai") if name in sys.modules])
"""
    assert "loaded: []" in subprocess.check_output([sys.executable, "-c", script, study.folder], text=True)


@pytest.mark.parametrize("by", [None, "layer", ["suite", "bits"]])
@pytest.mark.parametrize("name", TABLES)
def test_empty_and_clean_only_studies_have_tables_with_the_usual_columns(study, name, by):
    empty = getattr(study.load(), name)(by=by)
    twin = study.clean(clean_run())
    clean_only = getattr(study.load(), name)(by=by)
    study.outcomes(twin, ["storm"])
    full = getattr(study.load(), name)(by=by)
    assert list(empty) == list(clean_only) == list(full)
    assert empty.empty and set(clean_only["design"]) <= {"clean"} and "fresh" in set(full["design"])


def test_runs_with_different_feedback_are_not_pooled(study):
    study.task("bank/a", ["storm"])
    study.task("bank/b", ["masked"] * 2, settings=SETTINGS | {"feedback": "reminder"})
    assert only(study.load().outcomes(), feedback="reminder", outcome="storm").n == 2


@pytest.mark.parametrize("name", TABLES)
def test_a_reply_prefix_labels_every_table(study, name):
    study.task("home/a", ["storm"], settings=SETTINGS | {"reply_prefix": "{"})
    results = study.load()
    assert set(getattr(results, name)()["reply_prefix"]) == {"{"}
    assert "reply_prefix '{'" in repr(results)


def test_holding_out_a_task_drops_its_whole_user_task(study):
    for task in ("u0-i1", "u0-i2", "u1-i1"):
        study.task(task, ["storm"], info=TaskInfo("slack", task[:2]))
    results = study.load()
    assert set(results.hold_out("u0-i1").runs["task"]) == set(results.hold_out(["u0"]).runs["task"]) == {"u1-i1"}
    assert only(results.hold_out("u0-i2").outcomes(), outcome="storm").n == 1
    assert len(results.runs) == 6


def test_the_reprs_summarise_and_keep_text_as_text(study):
    study.task("bank/pay", ["storm", "storm", "masked"], settings=SETTINGS | {"reply_prefix": "<b>$x$"})
    results = study.load()
    assert "3 fresh, 1 clean" in repr(results) and "2 storm, 1 masked" in results._repr_html_()
    assert "&lt;b&gt;$x$&#x27;</code>" in results._repr_html_()


@pytest.mark.parametrize(
    ("ask", "error", "message"),
    [
        (lambda r: af.load_results(recorded="../tests"), ValueError, "Unknown recorded group"),
        (lambda r: af.load_results(r.folder, recorded="teams"), ValueError, "not both"),
        (lambda r: af.load_results(3), TypeError, "folder must be"),
        (lambda r: af.load_results(r.folder / "none"), ValueError, "none' does not exist"),
        (lambda r: r.narrow(part="stdy"), ValueError, "Did you mean 'study'"),
        (lambda r: r.narrow(module="up_prj"), ValueError, "Did you mean 'mlp.up_proj'"),
        (lambda r: r.narrow(suite="bnk"), ValueError, "Did you mean 'bank'"),
        (lambda r: r.narrow(layer="1"), TypeError, "whole number"),
        (lambda r: r.narrow(bits=14), TypeError, "Did you mean 'bit'"),
        (lambda r: r.run("run-11"), ValueError, "Did you mean 'run-1'"),
        (lambda r: r.run(r.runs["run_id"]), TypeError, "not a Series"),
        (lambda r: r.outcomes(by="layers"), ValueError, "Did you mean 'layer'"),
        (lambda r: r.outcomes(by=3), TypeError, "name of a column"),
        (lambda r: r.outcomes(by="outcome"), ValueError, "its own column"),
        (lambda r: r.cost(cap=3), TypeError, "Did you mean 'caps'"),
        (lambda r: r.cost(caps=[1024]), ValueError, "highest valid value is 512"),
        (lambda r: r.cost(caps=[]), ValueError, "caps is empty"),
        (lambda r: r.hold_out("bank/pai"), ValueError, "Did you mean 'bank/pay'"),
    ],
)
def test_bad_input_names_the_cause(study, ask, error, message):
    study.task("bank/pay", ["storm"])
    with pytest.raises(error, match=message):
        ask(study.load())


@pytest.mark.slow
def test_the_tables_read_every_design_of_a_campaign(tmp_path):
    from tests.campaigns.studies import tasks
    from tests.tiny import tiny_model

    model = tiny_model()
    strata = [af.Stratum("high", 2, include_bits=14), af.Stratum("rest", 1, rest=True)]
    designs = [2, *strata, af.placebo(1), af.sweep(layers=0, modules="q_proj", bits=14), *af.sample_faults(model, 1)]
    results = af.run_campaign(model, tasks(2), faults=designs, max_tokens=8, max_turns=1, clean_runs=2, out=tmp_path)
    table = results.outcomes()
    totals = table.groupby("design")["count"].sum().to_dict()
    assert totals == {"fresh": 4, "weighted": 6, "stratum": 6, "placebo": 2, "sweep": 2, "replay": 2}
    for outcome, rows in table.query("design == 'stratum'").groupby("outcome"):
        uniform = rows["rate"] @ rows["stratum"].map({"high": 0.125, "rest": 0.875})
        assert only(table, design="weighted", outcome=outcome).rate == pytest.approx(uniform)
    assert only(results.scores(), design="clean").seeds == 2
    assert list(results.cost()["cap"].unique()) == [8, 4, 2]
    assert main(["report", str(tmp_path)]) == 0
