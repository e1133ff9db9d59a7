"""A weighted rate needs runs of every stratum that has such faults."""

import random
from itertools import combinations, product

import pytest

from agentfault.analysis.tables.reach import reached
from tests.builders import faulty_run
from tests.studies.synthetic import StudyBuilder, only
from tests.studies.test_parts import flip


@pytest.fixture
def results(tmp_path):
    aimed = {"share": 0.1, "modules": ["up"], "include_bits": [14]}
    study = StudyBuilder(tmp_path, aimed=aimed, rest={"share": 0.9, "rest": True})
    for task, rest in (("a", flip(1, "down", 0, 14)), ("b", flip(2, "down", 0, 3))):
        twin = study.task(task, [])
        study.faulted(twin, faulty_run("masked"), "stratum", "aimed", flip(2, "up", 2, 14, row=len(study.added)))
        study.faulted(twin, faulty_run("storm"), "stratum", "rest", rest)
    return study.load()


def test_a_selection_that_lacks_one_of_its_strata_has_no_weighted_rate(results):
    for lacking in (results.narrow(layer=2, bit=14), results.narrow(bit=14).narrow(layer=2), results.narrow(layer=1)):
        assert {*lacking.outcomes().design, *lacking.cost().design} == {"clean", "stratum"}
    for whole, rate in (({"module": "up", "bit": 14}, 0), ({"module": "down"}, 1), ({"bit": 14}, 0.9 / 1.1)):
        assert only(results.narrow(**whole).outcomes(), design="weighted", outcome="storm").rate == pytest.approx(rate)


@pytest.mark.parametrize(("by", "kept"), [("layer", {2}), ("module", {"mlp.down"}), ("top_bit", {3, 14})])
def test_nor_has_such_a_group_of_a_table(results, by, kept):
    assert set(results.outcomes(by=by).query("design == 'weighted'")[by]) == kept


def test_no_stratum_that_holds_a_chosen_fault_is_overlooked():
    rng, spared = random.Random(0), 0
    axes = {"layers": [0, 1], "modules": ["attn.q", "attn.k", "mlp.up"], "bits": [0, 1, 2, 3]}
    faults = list(product(axes["layers"], axes["modules"], combinations(axes["bits"], 2)))
    filters = axes | {"modules": ["q", "attn", "mlp.up"], "include_bits": axes["bits"]}
    options = {"layer": axes["layers"], "module": axes["modules"], "bit": axes["bits"], "top_bit": axes["bits"]}

    def some(pool):
        return {key: rng.sample(values, rng.randint(1, 2)) for key, values in pool.items() if rng.random() < 0.5}

    def holds(stratum, layer, module, bits):
        required = set(stratum.get("include_bits", ()))
        named = any(f".{name}." in f".{module}." for name in stratum.get("modules", [module]))
        return (
            named
            and layer in stratum.get("layers", [layer])
            and required <= {*bits} <= {*stratum.get("bits", bits), *required}
        )

    for _ in range(2_000):
        strata, chosen, truth = {"a": some(filters), "b": some(filters)}, some(options), set()
        for layer, module, bits in faults:
            has = {"layer": [layer], "module": [module], "bit": bits, "top_bit": [max(bits)]}
            if all({*has[key]} & {*values} for key, values in chosen.items()):
                truth |= {name for name in strata if holds(strata[name], layer, module, bits)} or {"rest"}
        found = reached(strata | {"rest": {"rest": True}}, 2, list(chosen.items()))
        assert truth <= found, (strata, chosen)
        spared += len(found) < 3
    assert spared > 500
