import json
from dataclasses import replace

import pytest

import agentfault as af
from agentfault import Condition
from agentfault.campaigns.plan import Designs, Plan
from agentfault.settings import Settings
from agentfault.studies.store import read_store
from agentfault.tasks.registry import resolve_tasks
from tests.agents.test_hosted_model import speaker
from tests.campaigns.studies import tasks
from tests.tiny import tiny_model, tiny_module

MODULE = tiny_module()
TOP = {"n_bits": 1, "bits": 14}
EVERY_KIND = [
    Condition("five bits", 1, n_bits=5),
    Condition("weights", 1, weights=6),
    Condition("errors", 1, kind="errors", rate=1e-5),
    Condition("no errors", 1, kind="errors", rate=1e-15),
    Condition("stuck high", 1, kind="stuck", value=1, **TOP),
    Condition("stuck low", 1, kind="stuck", value=0, **TOP),
    Condition("late", 2, start=(0, 3), **TOP),
    Condition("too late", 1, start=5, **TOP),
    Condition("scrubbed", 1, stop=(0, 2), **TOP),
    Condition("activation", 1, kind="activation", tokens=4, **TOP),
    Condition("cache", 1, kind="cache", tokens=4, **TOP),
]


def plan(faults, module=MODULE, team=None):
    return Plan(module, resolve_tasks(tasks()), Designs(faults), Settings(team=team), seed=0, n_bits=3, clean_runs=1)


def drawn(faults, task="say/0", team=None):
    return {draw.run_id: draw.faults for draw in plan(faults, team=team).draws(task)}


def test_conditions_grow_by_n_and_leave_the_other_draws_alone():
    small, large = drawn([2, Condition("late", 1, start=(0, 3), **TOP)]), drawn([*EVERY_KIND, 2])
    assert small.items() < large.items() and drawn(2).items() < small.items()
    assert len({*large.values(), *drawn(EVERY_KIND, "say/1").values()}) == 2 * len(large) - 2
    assert plan(EVERY_KIND).size == 2 * (len(large) - 2 + 1)


def test_each_keyword_reaches_the_faults():
    keywords = {"layers": 2, "modules": "v_proj", "include_bits": 9, "start": 1, "stop": (2, 4), "agent": "planner"}
    (faults,) = drawn(Condition("all", 1, kind="stuck", value=0, weights=1000, **keywords), team="pipeline").values()
    assert len({fault.index for fault in faults}) == 1000
    seen = {(f.layer, f.module, len(f.bits), 9 in f.bits, f.value, f.start, f.stop, f.agent) for f in faults}
    assert seen == {(2, "self_attn.v_proj", 3, True, 0, (1, 0), (2, 4), "planner")}
    caches = drawn(
        Condition("cache", 60, kind="cache", turns=2, tokens=3, layers=1, agent="planner"), team="pipeline"
    ).values()
    assert {(f.layer, f.turn, f.token, f.agent) for (f,) in caches} == {
        (1, turn, token, "planner") for turn in range(2) for token in range(3)
    }


def test_a_condition_comes_back_from_its_repr_and_may_not_change_in_a_study():
    assert [eval(repr(condition)) for condition in EVERY_KIND] == EVERY_KIND
    stored = json.loads(json.dumps(plan(EVERY_KIND).join_conditions({})))
    assert plan(EVERY_KIND[1:]).join_conditions(stored) == stored
    with pytest.raises(ValueError, match=r"condition 'late' is .*\[0, 3\].*\[0, 4\]"):
        plan(Condition("late", 2, start=(0, 4), **TOP)).join_conditions(stored)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"kind": "stuk"}, "Did you mean 'stuck'"),
        ({"kind": "stuck"}, "needs a value"),
        ({"kind": "errors"}, "needs a rate"),
        ({"rate": 1e-8}, "rate goes with kind='errors'"),
        ({"kind": "cache", "start": 1}, "start goes with kind='flip'"),
        ({"kind": "errors", "rate": 1e-8, "layers": []}, "nothing to draw from in layers"),
        ({"kind": "errors", "rate": 0.5}, "In condition 'c'.*limit is 100,000"),
        ({"kind": "activation", "layers": 9}, "In condition 'c'.*highest valid value is 3"),
        ({"scale": True}, "has no scales"),
        ({"n_bits": 17}, "n_bits=16"),
        ({"weights": 1001}, "highest valid value is 1000"),
        ({"weights": 65, "modules": "model.norm"}, "only 64"),
        ({"agent": "planner"}, "planner"),
        ({"token": 3}, "Did you mean 'tokens'"),
    ],
)
def test_a_bad_condition_is_refused(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plan(Condition("c", 1, **keywords))


def test_a_repeated_name_and_a_hosted_model_are_refused():
    with pytest.raises(ValueError, match="given 2 times"):
        plan([Condition("c", 1), Condition("c", 1, n_bits=1)])
    with pytest.raises(TypeError, match="out of reach"):
        plan(Condition("c", 1), module=None)


@pytest.mark.filterwarnings("ignore:The clean run")
@pytest.mark.parametrize("storage", ["bfloat16", "int4"])
def test_a_study_of_conditions_equals_the_plain_engine_and_keeps_them_apart(tmp_path, storage):
    model, conditions, silent = tiny_model(storage=storage), EVERY_KIND, {"no errors", "too late", "stuck low"}
    if storage == "int4":
        scale = {"scale": True, "n_bits": 1, "bits": 30}
        conditions = [Condition("codes", 1, weights=40), Condition("scale", 1, **scale), EVERY_KIND[2]]
        conditions, silent = [*conditions, Condition("late", 2, start=(0, 3), **scale)], set()
    results, _ = (
        af.run_campaign(
            model, tasks(1), faults=[1, *conditions], max_tokens=8, engine=engine, out=tmp_path / engine, progress=False
        )
        for engine in ("fast", "plain")
    )
    fast, plain = ([entry.run for entry in read_store(tmp_path / engine).entries] for engine in ("fast", "plain"))
    assert [replace(run, settings={}) for run in fast] == [replace(run, settings={}) for run in plain]

    runs = results.runs.dropna(subset="condition")
    assert set(runs[~runs["fired"]]["condition"]) == silent
    assert set(runs[~runs["fired"]]["outcome"]) <= {"masked"} < set(runs["outcome"]) | {"masked"}
    table = results.outcomes().query("outcome == 'masked'")
    assert dict(zip(table["condition"].fillna("fresh"), table["n"], strict=True)) == {
        "fresh": 1,
        **{condition.name: condition.n for condition in conditions},
    }
    for run_id, condition, fired in runs.drop_duplicates("condition")[["run_id", "condition", "fired"]].to_numpy():
        trace = results.trace(run_id, model)
        assert repr(trace) and trace._repr_html_()
        assert (trace.layers.to_numpy() != 0).any() == fired, condition
        if condition == "late":
            assert trace.first_divergence is None or trace.first_divergence.token >= 3


def a_row(model, rng):
    name = "model.layers.0.self_attn.q_proj.weight"
    rows, _ = model.module.get_parameter(name).shape
    row = int(rng.integers(rows))
    return tuple(af.BitFlip(name, (row, column), int(rng.integers(16))) for column in range(3))


def own_campaign(model, out, *conditions, n_tasks=1, **keywords):
    return af.run_campaign(model, tasks(n_tasks), faults=conditions, out=out, max_tokens=3, progress=False, **keywords)


@pytest.mark.filterwarnings("ignore:The clean run of .* reaches the cap")
def test_a_sampler_of_ones_own_depends_on_the_seed_the_task_the_name_and_the_number(tmp_path):
    model = tiny_model()
    small = own_campaign(model, tmp_path, Condition("row", 1, draw=a_row)).runs.set_index("run_id").fault.dropna()
    both = Condition("other", 1, draw=a_row), Condition("row", 2, draw=a_row)
    large = own_campaign(model, tmp_path, *both, n_tasks=2)
    faults = large.runs.set_index("run_id").fault.dropna()
    assert faults.nunique() == 6
    assert list(faults[small.index]) == list(small)
    assert not set(own_campaign(model, None, *both, seed=1).runs.fault.dropna()) & set(faults)
    assert len(large.run("say/1:condition:row:1").faults) == 3
    assert set(af.load_results(tmp_path).outcomes().condition) == {"row", "other"}
    with pytest.raises(ValueError, match=r"condition 'row' drew .* and now draws"):
        own_campaign(model, tmp_path, Condition("row", 3, draw=lambda model, rng: a_row(model, rng)[0]))


def test_a_sampler_may_draw_faults_for_a_hosted_model(tmp_path):
    condition = Condition("api", 3, draw=lambda model, rng: rng.choice(af.ApiFault.catalogue()))
    for _ in range(2):
        assert (own_campaign(speaker("Yes."), tmp_path, condition).runs.condition == "api").sum() == 3


@pytest.mark.parametrize(
    ("draw", "keywords", "message"),
    [
        (lambda *_: None, {}, "must draw a fault"),
        (lambda *_: (), {}, "must draw a fault"),
        (lambda *_: af.BitFlip("nowhere", 0, 1), {}, "In condition 'own'.*nowhere"),
        ("a_row", {}, "must be a function"),
        (a_row, {"layers": 0}, "takes no layers"),
        (a_row, {"kind": "cache"}, "takes no kind"),
    ],
)
def test_a_bad_sampler_is_refused_before_any_run(draw, keywords, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        own_campaign(tiny_model(), tmp_path, Condition("own", 1, draw=draw, **keywords))
    assert not list(tmp_path.glob("runs-*"))
