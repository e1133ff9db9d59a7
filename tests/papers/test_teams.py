"""Teams in campaigns: the store, resuming, the report, and the tables that compare topologies."""

from pathlib import Path

import pytest

import agentfault as af
from agentfault.cli.main import main
from agentfault.studies.file import read_study
from tests.scripted import scripted_model
from tests.teams.crew import TASK, run_all, script

DATA = Path(__file__).parents[2] / "data" / "teams"
FAULTS = [af.TeamFault(name) for name in ("reasoning_drift", "hallucination", "message_storm")]
FAULTS += [af.TeamFault("hallucination", turn=4), af.Condition("flip", 1, agent="planner")]
TEAMS = ("pipeline", "manager", "loop")
TASKS = [TASK, "classroom/fan-on"]


@pytest.fixture(scope="module")
def model():
    return scripted_model(script)


@pytest.fixture(scope="module")
def results(model, tmp_path_factory):
    """The scripted members pay the bill, and fail the other task."""
    folder = tmp_path_factory.mktemp("teams")
    for team in ("pipeline", "loop"):
        af.run_campaign(model, TASKS, faults=FAULTS, team=team, max_turns=4, out=folder / team, progress=False)
    return af.load_results(folder)


def test_a_stored_run_is_the_live_one_with_every_members_prompts(results):
    live = run_all({0: ("loop", FAULTS[:1])}, max_turns=4)[0]
    (run_id,) = results.runs.query("team == 'loop' and fault_name == 'reasoning_drift' and task == @TASK")["run_id"]
    stored = results.run(run_id)
    assert stored == live and stored.handovers and stored.interventions and stored.firings
    assert [turn.prompt_ids for turn in stored.turns] == [turn.prompt_ids for turn in live.turns]


def test_a_study_resumes_and_refuses_another_team_or_a_fault_that_cannot_apply(model, results):
    asked, options = len(model.engine.requests), {"max_turns": 4, "out": results.folder / "loop", "progress": False}
    again = af.run_campaign(model, TASKS, faults=FAULTS, team="loop", **options)
    with pytest.raises(ValueError, match="team"):
        af.run_campaign(model, TASKS, faults=FAULTS[:1], team="manager", **options)
    with pytest.raises(ValueError, match="calls no tools"):
        af.run_campaign(
            model, TASKS, faults=[af.TeamFault("tool_format_error", agent="critic")], team="loop", **options
        )
    assert len(again.runs) == 12 and len(model.engine.requests) == asked


def test_team_runs_appear_in_the_report(results):
    main(["report", str(results.folder / "loop")])
    page = results.folder / "loop" / "report" / "report.html"
    assert "reasoning_drift" in page.read_text(encoding="utf-8")


def test_the_comparison_uses_the_tasks_that_every_team_passes_and_the_faults_that_fired(results):
    teams = af.compare_teams(results)
    assert list(teams.tasks["task"]) == [TASK]
    assert teams.passes()[["tasks", "passed", "shared"]].to_numpy().tolist() == [[2, 1, 1]] * 2
    table = teams.robustness().set_index(["label", "team"])
    assert table.loc["reasoning_drift", "robustness"].to_dict() == {"loop": 1, "pipeline": 0}
    assert table.loc[("reasoning_drift", "loop"), ["low", "high"]].tolist() == pytest.approx([0.025, 1])
    assert table.loc[("hallucination, turn=4", "loop"), ["n", "not_fired"]].tolist() == [0, 1]
    assert set(teams.counted["member"]) == {"planner"}


def test_a_task_that_one_team_fails_clean_is_left_out_for_all(results):
    runs = results.runs
    failed = results.hold_out([])
    failed.runs = runs.assign(success=runs["success"] & ((runs["team"] == "loop") | runs["fault"].notna()))
    assert af.compare_teams(failed).runs.empty


def test_outcomes_tiers_and_pairs_are_counted_from_the_runs(results):
    teams = af.compare_teams(results)
    outcomes = teams.outcomes().query("level == 'team'").groupby("team")["count"].agg(list)
    assert outcomes.to_dict() == {"loop": [1, 0, 2], "pipeline": [2, 0, 1]}
    tiers = teams.tiers().query("level == 'team' and team == 'loop'").set_index("tier")
    assert tiers.loc["mechanism", ["acted", "repaired", "passed", "unknown"]].tolist() == [1, 1, 1, 0]
    assert tiers.loc["reasoning", ["acted", "unknown"]].tolist() == [1, 2]
    pairs = teams.paired("pipeline", "loop").query("level == 'team' and team_outcome == 'collapsed'")
    assert sorted(pairs["team_outcome_second"]) == ["collapsed", "recovered"]


def test_the_topologies_study_files_differ_only_in_the_team_and_its_members():
    studies = [read_study(DATA / f"{team}.toml") for team in TEAMS]
    assert [study.settings.team for study in studies] == list(TEAMS)
    assert len({repr((s.tasks, s.replay, s.seed, s.model, [c.name for c in s.conditions])) for s in studies}) == 1
    parts = read_study(DATA / "models" / "study.toml").parts
    assert len({(part.model.name, part.team) for part in parts}) == 9


def test_all_three_topologies_pass_the_eight_recorded_tasks_clean_and_meet_every_fault():
    teams = af.compare_teams(af.load_results(recorded="teams"))
    assert teams.passes().set_index("team")["shared"].to_dict() == dict.fromkeys(TEAMS, 8)
    assert set(teams.runs.groupby(["team", "task"]).size()) == {31}


def test_faults_that_were_drawn_in_different_ways_are_not_pooled(model):
    faults = [2, af.Stratum("top", 3, include_bits=14), af.Stratum("rest", 1, rest=True), af.Condition("flip", 4)]
    teams = af.compare_teams(af.run_campaign(model, TASK, faults=faults, team="pipeline", max_turns=4, progress=False))
    for table in (teams.outcomes(), teams.tiers(), teams.robustness(by="level")):
        assert set(zip(table["design"], table["n"], strict=True)) == {
            ("fresh", 2),
            ("stratum", 3),
            ("stratum", 1),
            ("condition", 4),
        }
