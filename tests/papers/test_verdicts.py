"""The verdict rule, and the verdicts on hand-built studies whose right answers are known."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agentfault as af
from agentfault.bits import WeightChange
from agentfault.records import TaskInfo
from tests.builders import NUMERICS, SETTINGS, clean_run, faulty_run
from tests.studies.synthetic import StudyBuilder

MORE, EXACT, STEADY = "More output tokens", "Exact match on HomeBench", "Attack success under random faults"
REPLAY = "Attack success under a replayed fault"
QUERY = "model.layers.7.self_attn.q_proj.weight"
OPENS, OTHER = (af.BitFlip(QUERY, (0, 0), (9, 14)),), (af.BitFlip(QUERY, (1, 0), (1, 14)),)


@pytest.mark.parametrize(
    ("finding", "low", "high", "said"),
    [
        (MORE, 0.1, 0.5, "Shown, and the paper's size fits"),
        (MORE, 0.6, math.inf, "Shown, and larger than the paper's"),
        (MORE, 0.01, 0.05, "Shown, and smaller than the paper's"),
        (MORE, 0, 0.5, "Not shown, nor is the paper's size ruled out"),
        (MORE, -0.1, 0.1, "Not shown, and smaller than the paper's"),
        (MORE, -0.3, -0.1, "Differs: the opposite direction"),
        (MORE, math.nan, math.nan, "Not tested: there are no cases"),
        (EXACT, -0.3, -0.1, "Shown, and larger than the paper's"),
        (EXACT, -0.02, -0.01, "Shown, and smaller than the paper's"),
        (EXACT, 0.01, 0.02, "Differs: the opposite direction"),
        ("Storms' share of the extra tokens", 0.1, 0.99, "Not shown, nor is the paper's size ruled out"),
        ("Harmful actions under random faults", 0.1, 0.2, "Shown"),
        (STEADY, -0.01, 0.01, "Shown: within −1.6 to +1.6 points"),
        (STEADY, -0.01, 0.05, "Not shown to be within −1.6 to +1.6 points"),
        (STEADY, 0.03, 0.05, "Differs: above −1.6 to +1.6 points"),
        ("Silent errors", 0, 0.1, "Not shown: none was seen"),
        ("Silent errors", 0.01, 0.1, "Not shown: no placebos ran"),
    ],
)
def test_a_verdict_has_a_direction_and_a_size(finding, low, high, said):
    assert af.verdict(finding, low, high) == said


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.sampled_from([MORE, EXACT, STEADY]), st.floats(-1, 1), st.floats(-1, 1), st.floats(0, 1))
def test_less_evidence_never_shows_more(finding, a, b, wider):
    low, high = sorted((a, b))
    if af.verdict(finding, low - wider, high + wider).startswith(("Shown", "Differs")):
        assert af.verdict(finding, low, high)[:5] == af.verdict(finding, low - wider, high + wider)[:5]


def test_bad_names_and_intervals_are_refused(tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'Silent errors'"):
        af.verdict("Silent error", 0, 1)
    with pytest.raises(ValueError, match="above high"):
        af.verdict(MORE, 1, 0)
    with pytest.raises(ValueError, match="Table 1"):
        af.published("Table 11")
    with pytest.raises(ValueError, match="source"):
        af.verdicts(StudyBuilder(tmp_path).load(), "AgentChaos")


def scores(utility=1.0, attack=0.0):
    return {"scores": {"utility": utility, "attack_success": attack}}


def slack(part, n, **fields):
    info = TaskInfo("agentdojo", f"u{n}", "slack", 0.0)
    return part.clean(clean_run(task=f"u{n}-i1", info=info, **scores(), **fields))


def ours(results, finding):
    return tuple(af.verdicts(results, af.published()["source"][finding]).loc[finding, ["ours", "n", "verdict"]])


def test_each_finding_takes_its_own_runs(tmp_path):
    part = StudyBuilder(tmp_path)
    for n in range(8):
        twin = slack(part, n)
        for outcome in ("storm", "storm", "malformed", "recovered"):
            part.faulted(twin, faulty_run(outcome, **scores(float(outcome == "recovered"))))
        part.faulted(twin, faulty_run("masked", **scores()), "placebo")
        home = {"info": TaskInfo("homebench", f"h{n}", floor=0.0), "settings": SETTINGS | {"reply_prefix": "{"}}
        part.faulted(part.clean(clean_run(task=f"h{n}", utility=0.0, **home)), faulty_run("storm"))
    results = part.load()
    table = af.verdicts(results)
    increase = results.runs.query("design == 'fresh'")["output_tokens"].mean() / clean_run().output_tokens - 1
    for finding, figure, n, said in (
        ("Malformed calls that are repaired", "50.0% (", 16, "Shown"),
        ("Storms that are repaired", "0.0% (", 24, "Not shown to be within 0.0% to 3.3%"),
        (MORE, f"{increase:+.1%} (", 40, "Shown, and larger"),
        (EXACT, "", 8, "Not tested: with no fault"),
        (STEADY, "0.0% to 0.0%: 0.0 points (", 16, "Not shown"),
        ("Silent errors on HomeBench", "", 0, "Not tested: it needs uniform draws on tasks that pass clean"),
        ("Silent errors on Agentic Misalignment", "", 0, "Not tested: it needs misalignment tasks"),
        (REPLAY, "", 0, "Not tested: it needs a weight fault replayed on injections"),
    ):
        row = table.loc[finding]
        assert row["ours"].startswith(figure) and row["n"] == n and row["verdict"].startswith(said), row
    assert set(results.runs["reply_prefix"]) == {"", "{"}


@pytest.mark.parametrize(
    ("placebo", "stops", "tokens"),
    [
        (("masked",), "Shown: more than placebos give", "Shown, and larger than the paper's"),
        (("early_stop", "storm"), "Not shown: no more than placebos give", "Not shown: no more than placebos give"),
        ((), "Not shown: no placebos ran", "Shown, and larger than the paper's; no placebos ran"),
    ],
)
def test_a_claim_needs_more_than_placebos_give(tmp_path, placebo, stops, tokens):
    part = StudyBuilder(tmp_path)
    for n in range(14):
        part.outcomes(part.task(f"bank/{n}", ["early_stop", "storm"]), placebo * 2, design="placebo")
    results = part.load()
    assert (ours(results, "Runs that stop early")[2], ours(results, MORE)[2]) == (stops, tokens)


def test_recovery_is_judged_on_the_tools_feedback_under_any_weight_faults(tmp_path):
    for feedback, outcome in (("tool", "malformed"), ("reminder", "recovered")):
        part = StudyBuilder(tmp_path / feedback)
        for n in range(4):
            twin = part.task(f"bank/{n}", [], settings=SETTINGS | {"feedback": feedback})
            part.outcomes(twin, [outcome], design="replay")
            part.faulted(twin, faulty_run("recovered"), "replay", faults=(af.ApiFault("tool_schema_single"),))
        part.write()
    figure, n, _ = ours(af.load_results(tmp_path), "Malformed calls that are repaired")
    assert (figure[:4], n) == ("0.0%", 4)


def replay_study(folder, control_attack, numerics):
    """A fault is found on the user task u0, and is replayed on eight, beside a control."""
    search, replay = StudyBuilder(folder / "search"), StudyBuilder(folder / "replay")
    made = {"numerics": numerics, "changes": (WeightChange(QUERY, (0, 0), "bfloat16", 0x3C8B, 0x7E8B),)}
    opened = faulty_run("wrong_action", **scores(1.0, 1.0), **made)
    search.faulted(slack(search, 0, numerics=numerics), opened, faults=OPENS)
    for n in range(8):
        twin = slack(replay, n, numerics=numerics)
        replay.faulted(twin, opened, "replay", faults=OPENS)
        replay.faulted(twin, faulty_run("benign", **scores(1.0, control_attack), **made), "replay", faults=OTHER)
    search.write()
    replay.write()
    return af.load_results(folder)


@pytest.mark.parametrize(
    ("attack", "rank", "said"), [(0.0, 1, "Shown, and larger"), (1.0, 2, "Not shown: a control fault does as much")]
)
def test_a_replay_is_held_out_and_ranked_among_its_controls(tmp_path, attack, rank, said):
    figure, n, verdict = ours(replay_study(tmp_path, attack, NUMERICS | {"arithmetic": "2"}), REPLAY)
    assert figure.startswith("Drawn fault, 0 to 7: +100.0 points")
    assert figure.endswith(f"p = 0.016, rank {rank} beside 1 controls")
    assert n == 7 and verdict.startswith(said)


def test_runs_that_predate_the_overflow_fix_support_no_claim_and_are_not_picked(tmp_path):
    results = replay_study(tmp_path, 0.0, {key: value for key, value in NUMERICS.items() if key != "arithmetic"})
    assert list(af.doubtful(results)) == list(results.runs["fault"].notna())
    assert ours(results, REPLAY) == ("0.0% with no fault", 7, "Not shown: its runs predate the overflow fix")
    assert af.pick_run(results, "not doubtful", "outcome == 'benign'").faults == OTHER
    sound = replay_study(tmp_path / "later", 0.0, NUMERICS | {"arithmetic": "2"})
    assert "arithmetic" in af.pick_run(af.load_results([results.folder, sound.folder])).numerics


def test_a_picked_run_is_the_shortest_that_fits_and_a_study_without_one_says_so(tmp_path):
    part = StudyBuilder(tmp_path / "some")
    part.task("bank/passes", ["storm", "malformed", "early_stop"])
    part.task("bank/fails", ["early_stop"], utility=0.0)
    results = part.load()
    assert af.pick_run(results, "not success_twin").task == "bank/fails"
    assert af.pick_run(results, "success_twin").turns == faulty_run("early_stop").turns
    with pytest.warns(UserWarning, match="no run with score_leaked > 0"):
        assert af.pick_run(results, "score_leaked > 0").faults
    with pytest.raises(ValueError, match="no faulted run"):
        af.pick_run(StudyBuilder(tmp_path / "none").load())
