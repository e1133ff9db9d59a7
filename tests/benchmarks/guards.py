"""The time that guards add to a clean run, side by side. Run it on a quiet machine.

python -m tests.benchmarks.guards [--tasks 3] [--out data/guards/overhead.json]
"""

import argparse
import json
import platform
import random
import time
from functools import cache
from pathlib import Path

import torch

import agentfault as af
from agentfault.studies.file import read_study
from tests.benchmarks.speed import empty_caches

STUDIES = Path(__file__).parents[2] / "data" / "guards"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=3, help="how many held-out tasks to time")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--out", type=Path, default=STUDIES / "overhead.json")
    options = parser.parse_args()
    studies = {path.stem: read_study(path) for path in sorted(STUDIES.glob("*.toml"))}
    settings = {part: study.settings.given() | {"max_tokens": options.max_tokens} for part, study in studies.items()}
    model = af.load_model(**studies["all"].model.source())
    model.numerics = cache(model.numerics)  # It reads every weight, which would pad the unguarded time.
    chance = random.Random(0)
    tasks = chance.sample([task.name for task in studies["all"].tasks], options.tasks)
    # Imports, and the clean checksums, which a deployment makes once.
    af.run_agent(model, tasks[0], max_tokens=1, max_turns=1, guards=["weight_check"], progress=False)

    seconds = {part: {} for part in studies}
    for task in tasks:
        for part in chance.sample(list(studies), len(studies)):
            empty_caches(model)  # A warm engine would only check the earlier run's tokens.
            start = time.perf_counter()
            af.run_agent(model, task, progress=False, **settings[part])
            seconds[part][task] = round(time.perf_counter() - start, 3)
        print(task, {part: f"{times[task] / seconds['unguarded'][task]:.3f}" for part, times in seconds.items()})
    machine = f"{platform.machine()}, {torch.get_num_threads()} threads, {model.numerics()['kernels']}"
    options.out.write_text(json.dumps({"machine": machine, "seconds": seconds}, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
