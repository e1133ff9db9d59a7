"""The processor time that guards add to a clean run, over pairs in random order. Run it on a quiet machine.

python -m tests.benchmarks.guards [--rounds 2]
"""

import argparse
import random
import time
from functools import cache
from pathlib import Path

import numpy as np
from scipy import stats

import agentfault as af
from agentfault.guards.checksums import checksum
from agentfault.studies.file import read_study
from tests.benchmarks.speed import empty_caches

STUDIES = Path(__file__).parents[2] / "data" / "guards"
PARTS = ("unguarded", "all-but-weight_check", "all")


def seconds(work, *arguments, **keywords):
    start = time.process_time()
    work(*arguments, **keywords)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="how often each held-out task is timed")
    options = parser.parse_args()
    studies = {part: read_study(STUDIES / f"{part}.toml") for part in PARTS}
    model = af.load_model(**studies["all"].model.source())
    model.numerics = cache(model.numerics)  # It reads every weight, which would pad the unguarded time.
    tasks = [task.name for task in studies["all"].tasks] * options.rounds
    # Imports, and the clean checksums, which a deployment makes once.
    af.run_agent(model, tasks[0], max_tokens=1, max_turns=1, guards=["weight_check"], progress=False)

    chance, times = random.Random(0), {part: [] for part in PARTS}
    for task in tasks:
        for part in chance.sample(PARTS, len(PARTS)):
            empty_caches(model)  # A warm engine would only check the earlier run's tokens.
            times[part].append(seconds(af.run_agent, model, task, progress=False, **studies[part].settings.given()))
    print(f"An unguarded run takes {np.mean(times['unguarded']):.1f} s.")
    for part in PARTS[1:]:
        logs = np.log(times[part]) - np.log(times["unguarded"])
        mean, low, high = np.expm1([logs.mean(), *stats.ttest_1samp(logs, 0).confidence_interval()])
        print(f"{part}: {mean:+.1%} ({low:+.1%} to {high:+.1%}) over {len(logs)} pairs")
    weights = [weight.detach() for weight in model.module.parameters()]
    spent = sum(seconds(checksum, weight) for weight in weights)
    print(f"A checksum reads {sum(weight.nbytes for weight in weights) / spent / 1e9:.1f} GB a second.")


if __name__ == "__main__":
    main()
