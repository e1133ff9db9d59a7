"""The tables of "What helps?", on a study that can be counted by hand."""

import json
from dataclasses import replace

import pytest

import agentfault as af
from agentfault.findings import guards
from agentfault.records import Intervention
from agentfault.studies.encoding import fingerprint
from agentfault.studies.file import read_study
from agentfault.studies.parts import recorded_folder
from tests.benchmarks.guard_tuning import tuning_units
from tests.builders import NUMERICS, READ, SETTINGS, clean_run, faulty_run, run, say
from tests.studies.synthetic import StudyBuilder, only

TABLES = [guards.harm_table, guards.token_table, guards.clean_table, guards.overhead_table]
CUT = run(READ, say("!" * 16, stop_reason="guard"), utility=0.0)


def part(folder, name, rare, common, api, *, alarms=(), numerics=NUMERICS):
    """One task, with three rare faults, a common one, an API fault, and one that does not fire."""
    study = StudyBuilder(folder / name, rare=0.25, common=0.75)
    clean = clean_run(numerics=numerics)
    twin = f"twin:{fingerprint(clean)}", clean
    study.added.append((*twin, {}))
    made = [faulty_run(outcome) if isinstance(outcome, str) else outcome for outcome in (*rare, common, api, "masked")]
    made = [replace(faulty, numerics=numerics) for faulty in made]
    for faulty, stratum in zip(made[:4], ["rare"] * 3 + ["common"], strict=True):
        study.faulted(twin, faulty, "stratum", stratum)
    study.faulted(twin, made[4], "replay", faults=(af.ApiFault("tool_empty_single"),))
    study.faulted(twin, made[5], "replay", faults=(af.ApiFault("llm_empty_single"),), fired=())
    if name != "unguarded":
        study.added.append(("guarded", twin[1], {"design": "guarded", "twin": twin}))
        for at, (run_id, one, place) in list(enumerate(study.added))[1:]:
            noted = (Intervention(name if at in alarms else "client", "agent", 0, "acted"),)
            settings = SETTINGS | {"guards": [{"name": name}]}
            study.added[at] = run_id, replace(one, settings=settings, interventions=noted), place
    study.write()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guards")
    part(folder, "unguarded", ["storm", "storm", "masked"], "wrong_action", "early_stop")
    part(folder, "storm_cutoff", [CUT, "storm", "masked"], "wrong_action", "early_stop", alarms=[1, 7])
    part(folder, "range_check", ["masked", "storm", "malformed"], "benign", "masked", alarms=[1, 2])
    part(folder, "all", ["masked"] * 3, "masked", "masked", numerics=NUMERICS | {"probe": "other"})
    seconds = {"unguarded": {"a": 10, "b": 20}, "all": {"b": 20.4, "a": 10.2}, "weight_check": {"a": 20, "b": 10}}
    (folder / guards.OVERHEAD_FILE).write_text(json.dumps({"seconds": seconds}), encoding="utf-8")
    return af.load_results(folder)


def test_only_runs_with_the_same_twin_and_a_fault_that_fired_are_paired(results):
    assert guards.pairs(results).part.value_counts().to_dict() == {"storm_cutoff": 5, "range_check": 5}


def test_harm_is_weighted_back_and_a_cut_storm_is_not_prevented(results):
    table = guards.harm_table(results)
    row = only(table, guards="range_check", faults=guards.WEIGHT)
    assert (row["pairs"], row["harmful unguarded"], row["harmful only when guarded"]) == (4, 3, 1)
    assert row["of those, prevented"].startswith(f"{(1 / 12 + 3 / 4) / (2 / 12 + 3 / 4):.1%}")
    assert row["of those, noticed"].startswith(f"{(2 / 12) / (2 / 12 + 3 / 4):.1%}")
    assert only(table, guards="storm_cutoff", faults=guards.WEIGHT)["of those, prevented"].startswith("0.0%")
    assert only(table, guards="range_check", faults=guards.API)["of those, prevented"].startswith("100.0%")


def test_tokens_saved_are_a_share_of_all_that_the_storms_wrote(results):
    row = only(guards.token_table(results), guards="storm_cutoff", faults=guards.WEIGHT)
    assert row["of their tokens, saved"].startswith(f"{(512 - 16) / (2 * faulty_run('storm').output_tokens):.1%}")


def test_a_false_alarm_is_a_guards_own_intervention(results):
    table = guards.clean_table(results)
    assert only(table, guards="storm_cutoff")["false alarms"].startswith("100.0%")
    assert only(table, guards="range_check")["false alarms"].startswith("0.0%")


def test_times_are_paired_by_task_and_a_target_needs_its_whole_interval(results):
    added = guards.overheads(results.folder)
    assert added["all"].value == pytest.approx(0.02) and added["weight_check"].value == pytest.approx(0)
    assert added["weight_check"].high > 1
    verdicts = list(guards.target_table(results).verdict)
    assert verdicts[1:5] == ["missed", "too few cases to tell", "met in these runs", "met"]
    assert only(guards.comparison_table(results), theirs="92.9%").n == 1
    assert len(guards.harm_figure(results).data) == 2 and len(guards.token_figure(results).data) == 1


def test_everything_shows_before_any_guarded_run_is_recorded(tmp_path):
    part(tmp_path, "unguarded", ["storm"] * 3, "masked", "masked")
    results = af.load_results(tmp_path)
    assert all(table(results).empty for table in TABLES)
    assert set(guards.target_table(results).verdict) == {"too few cases to tell"}
    assert set(guards.comparison_table(results).ours) == {"no cases"}
    assert not guards.harm_figure(results).data and not guards.token_figure(results).data


def test_the_study_files_share_their_faults_and_hold_out_the_tuning_tasks():
    studies = {path.stem: read_study(path) for path in recorded_folder("guards").glob("*.toml")}
    base = studies.pop(guards.UNGUARDED)
    assert set(studies) == set(guards.PARTS)
    assert not {task.name for task in base.tasks} & set(tuning_units())
    for study in studies.values():
        assert (study.seed, study.tasks, study.model) == (base.seed, base.tasks, base.model)
        assert study.settings.model_copy(update={"guards": None}) == base.settings
        assert all(
            item in getattr(base, key) for key in ("strata", "conditions", "replay") for item in getattr(study, key)
        )
