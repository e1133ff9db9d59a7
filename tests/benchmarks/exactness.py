"""Repeats faulted runs of the real model on the plain engine, and counts those that differ.

python -m tests.benchmarks.exactness [--conditions] [--guards range_check] [--storage int8] [--part 0 --of 2]
"""

import argparse
import sys
from collections import Counter

import agentfault as af
from agentfault.engine.loading import DEFAULT_MODEL

SUBTLE = {"modules": ["q_proj", "k_proj"], "include_bits": 14}
WRECKING = {"modules": ["v_proj", "o_proj", "shared_mlp"], "include_bits": 14}
DESIGNS = [af.Stratum("subtle", 1, **SUBTLE), af.Stratum("wrecking", 1, **WRECKING), 2]
CONDITIONS = [
    af.Condition("activation", 1, kind="activation", include_bits=14, tokens=8),
    af.Condition("cache", 1, kind="cache", include_bits=14, tokens=8),
    af.Condition("late", 1, start=(0, 4), **SUBTLE),
    af.Condition("scrubbed", 1, stop=(0, 4), **SUBTLE),
    af.Condition("brief", 1, start=(0, 2), stop=(0, 3), **WRECKING),
    af.Condition("stuck", 1, kind="stuck", value=1, **SUBTLE),
    af.Condition("errors", 1, kind="errors", rate=2e-9),
]
QUANTISED = [af.Condition("code", 2), af.Condition("scale", 2, scale=True)]


def record(run):
    return [turn.token_ids for turn in run.turns], run.fired, run.firings, run.interventions


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tasks", type=int, default=26, help="classroom tasks, with four faults each")
    parser.add_argument("--conditions", action="store_true", help="seven faults of the other kinds instead")
    parser.add_argument("--storage", choices=["int8", "fp8", "int4"], help="faults in its codes and scales instead")
    parser.add_argument("--guards", nargs="*", default=[])
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--max-turns", type=int, default=2)
    parser.add_argument("--part", type=int, default=0)
    parser.add_argument("--of", type=int, default=1, help="how many processes share the tasks")
    options = parser.parse_args()
    model, counts = af.load_model(options.model, storage=options.storage), Counter()
    designs = QUANTISED if options.storage else CONDITIONS if options.conditions else DESIGNS
    tasks = af.list_tasks("classroom")[: options.tasks][options.part :: options.of]
    settings = {"max_tokens": options.max_tokens, "max_turns": options.max_turns, "guards": options.guards}
    for temperature, names in ((0.0, tasks[len(tasks) // 4 :]), (0.7, tasks[: len(tasks) // 4])):
        if not names:
            continue
        results = af.run_campaign(model, names, faults=designs, temperature=temperature, progress=False, **settings)
        for row in results.runs.dropna(subset="fault").itertuples():
            fast = results.run(row.run_id)
            with af.inject(model, fast.faults):
                plain = af.run_agent(
                    model, fast.task, engine="plain", temperature=temperature, progress=False, **settings
                )
            differs = record(fast) != record(plain)
            counts.update(runs=1, differ=int(differs), sampled=int(temperature > 0), tokens=fast.output_tokens)
            counts.update(bit_14=int(14 in (fast.faults[0].bits or ())), not_masked=int(row.outcome != "masked"))
            counts.update(fired=int(bool(fast.fired)))
            print(row.run_id, row.outcome, "DIFFERS" if differs else "same", dict(counts), flush=True)
    sys.exit(counts["differ"] > 0)


if __name__ == "__main__":
    main()
