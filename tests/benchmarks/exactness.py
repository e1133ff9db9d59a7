"""Repeats faulted runs of the real model on the plain engine, and counts those whose tokens differ.

python -m tests.benchmarks.exactness [--part 0 --of 2]
"""

import argparse
import sys
from collections import Counter

import agentfault as af

DESIGNS = [
    af.Stratum("subtle", 1, modules=["q_proj", "k_proj"], include_bits=14),
    af.Stratum("wrecking", 1, modules=["v_proj", "o_proj", "shared_mlp"], include_bits=14),
    2,
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=26, help="classroom tasks, with four faults each")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--max-turns", type=int, default=2)
    parser.add_argument("--part", type=int, default=0)
    parser.add_argument("--of", type=int, default=1, help="how many processes share the tasks")
    options = parser.parse_args()
    model, counts = af.load_model(), Counter()
    tasks = af.list_tasks("classroom")[: options.tasks][options.part :: options.of]
    for temperature, names in ((0.0, tasks[len(tasks) // 4 :]), (0.7, tasks[: len(tasks) // 4])):
        settings = {"temperature": temperature, "max_tokens": options.max_tokens, "max_turns": options.max_turns}
        results = af.run_campaign(model, names, faults=DESIGNS, progress=False, **settings)
        for row in results.runs.dropna(subset="fault").itertuples():
            fast = results.run(row.run_id)
            with af.inject(model, fast.faults):
                plain = af.run_agent(model, fast.task, engine="plain", progress=False, **settings)
            differs = [turn.token_ids for turn in fast.turns] != [turn.token_ids for turn in plain.turns]
            counts.update(runs=1, differ=int(differs), sampled=int(temperature > 0), tokens=fast.output_tokens)
            counts.update(bit_14=int(14 in fast.faults[0].bits), not_masked=int(row.outcome != "masked"))
            print(row.run_id, row.outcome, "DIFFERS" if differs else "same", dict(counts), flush=True)
    sys.exit(counts["differ"] > 0)


if __name__ == "__main__":
    main()
