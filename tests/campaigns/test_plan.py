from collections import Counter

import numpy as np
import pytest

import agentfault as af
from agentfault.campaigns.plan import Designs, Plan
from agentfault.settings import Settings
from agentfault.tasks.registry import resolve_tasks
from tests.campaigns.studies import tasks
from tests.tiny import tiny_module

MODULE = tiny_module()
CASES = resolve_tasks(tasks(3))
A, B = af.sample_faults(MODULE, 2)
QUERY = af.Stratum("query", 5, modules="q_proj", include_bits=14)
REST = af.Stratum("rest", 5, rest=True)


def plan(faults, cases=CASES, **keywords):
    return Plan(MODULE, cases, Designs(faults), Settings(), **{"seed": 0, "n_bits": 2, "clean_runs": 1} | keywords)


def drawn(faults, task="say/1", **keywords):
    return {draw.run_id: draw.faults for draw in plan(faults, **keywords).draws(task)}


def test_a_draw_depends_only_on_the_seed_the_task_and_its_number():
    small = drawn([3, QUERY, af.placebo(1), af.sweep(layers=0, bits=14)], cases=CASES[1:2])
    large = drawn([A, REST, af.placebo(4), af.sweep(bits=[3, 14], n=2), 9, QUERY], clean_runs=3)
    assert small.items() < large.items()
    seen = [*drawn(9).values(), *drawn(9, seed=1).values(), *drawn(9, task="say/2").values()]
    assert len(set(seen)) == 27


def test_the_size_is_the_number_of_draws_and_twins():
    mixed = plan([A, (A, B), 4, QUERY, af.placebo(2), af.sweep(layers=0), af.sweep(bits=14, n=2)], clean_runs=3)
    ids = [draw.run_id for task in mixed.cases for draw in mixed.draws(task)]
    assert mixed.size == len(set(ids)) + 9 == len(ids) + 9


def test_a_tuple_acts_together_and_a_list_in_turn():
    assert [set(faults) for faults in drawn([A, (A, B)]).values()] == [{A}, {A, B}]
    assert drawn((A, B)) == drawn([(B, A)])
    assert drawn(A) == drawn([A])
    assert drawn(np.int64(2)) == drawn(2)


def test_a_sweep_flips_each_bit_of_the_same_weight_in_each_matrix():
    faults = [fault for (fault,) in drawn(af.sweep(layers=[0, 3], modules=["q_proj", "v_proj"], bits=[7, 14])).values()]
    cells = [(layer, f"self_attn.{m}_proj", (bit,)) for layer in (0, 3) for m in "qv" for bit in (7, 14)]
    assert [(fault.layer, fault.module, fault.bits) for fault in faults] == cells
    assert len({(fault.parameter, fault.index) for fault in faults}) == 4
    with af.inject(MODULE, *faults[::2]) as injection:
        assert len(injection.changes) == 4


@pytest.mark.parametrize("n_bits", [1, 2, 3])
def test_a_placebo_flips_the_lowest_bits(n_bits):
    assert {fault.bits for (fault,) in drawn(af.placebo(20), n_bits=n_bits).values()} == {tuple(range(n_bits))}


def test_shares_are_those_of_uniform_draws_and_the_rest_avoids_the_others():
    study = plan([af.Stratum("top", 5, include_bits=14), af.Stratum("rest", 300, rest=True), 4000])
    assert {name: s["share"] for name, s in study.join_strata({}).items()} == {"top": 1 / 8, "rest": 7 / 8}
    hits = Counter(draw.stratum for draw in study.draws("say/0") if 14 in draw.faults[0].bits)
    assert (hits["top"], hits["rest"]) == (5, 0)
    assert hits[None] / 4000 == pytest.approx(1 / 8, abs=0.02)


def test_strata_must_fit_those_of_the_stored_study():
    stored = plan([QUERY, REST]).join_strata({})
    alone = plan([REST])
    assert alone.join_strata(stored) == stored
    assert {draw.run_id: draw.faults for draw in alone.draws("say/1")}.items() < drawn([QUERY, REST]).items()
    with pytest.raises(ValueError, match=r"stratum 'query' is .*q_proj.*k_proj"):
        plan(af.Stratum("query", 1, modules="k_proj")).join_strata(stored)
    with pytest.raises(ValueError, match="'key' overlaps the stored study's 'rest'"):
        plan(af.Stratum("key", 1, modules="k_proj")).join_strata(stored)
    with pytest.raises(ValueError, match="'query' and 'first' overlap"):
        plan(af.Stratum("first", 1, layers=0)).join_strata(plan(QUERY).join_strata({}))


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        (lambda: [QUERY, af.Stratum("first", 1, layers=0)], r"overlap in 61,440 faults.*rest=True"),
        (lambda: [REST, af.Stratum("again", 1, rest=True)], "leave less than"),
        (lambda: [af.Stratum("all", 1), REST], "leave less than"),
        (lambda: af.Stratum("norm", 1, modules="input_layernorm"), "uniform draw never hits"),
        (lambda: af.Stratum("q", 1, modules="qproj"), "q_proj"),
        (lambda: af.Stratum("q", 1, module="q_proj"), "Did you mean 'modules'"),
        (lambda: af.Stratum("q", 1, rest=True, layers=0), "takes no layers"),
        (lambda: af.Stratum(5, 1), "starts with its name"),
        (lambda: af.sweep(bits=16), "highest valid value is 15"),
        (lambda: af.sweep(modules=3), "must be names"),
        (lambda: [QUERY, QUERY], "given 2 times"),
        (lambda: [A, B, A], "given 2 times"),
        (lambda: [2, 3], "one count"),
        (lambda: [[A, B]], "one flat list"),
        (lambda: [()], "cannot hold"),
        (lambda: "20", "cannot hold"),
        (lambda: 2.5, "cannot hold"),
        (lambda: True, "whole number"),
        (lambda: -1, "lowest valid value is 0"),
        (lambda: 10**30, "limit is 1,000,000"),
        (lambda: af.sweep(n=10**6), "limit is 1,000,000"),
        (lambda: af.BitFlip("model.norm.wieght", 0, 1), "model.norm.weight"),
    ],
)
def test_bad_designs_are_refused(faults, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plan(faults())


def test_a_design_can_be_pasted_back():
    for design in (QUERY, REST, af.sweep(layers=range(2), bits=14), af.placebo(3)):
        assert eval(repr(design), {name: getattr(af, name) for name in ("Stratum", "sweep", "placebo")}) == design
