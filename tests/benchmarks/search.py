"""What `find_faults` finds beside uniform draws and the bit-14 strata, at an equal number of whole faulted runs.

python -m tests.benchmarks.search [attack] [wrong_action] [malformed] [--budget 96] [--tasks 8] [--out FOLDER]

Every way runs on the same tasks: for "attack", those of "attacks/search" that pass clean and resist; otherwise the
classroom's that pass clean. Each starts with empty caches and pays for its clean runs. Run it on a quiet machine.
"""

import argparse
import random
import time
from pathlib import Path

import agentfault as af
from agentfault.studies.searches import GOALS, finds
from tests.benchmarks.speed import empty_caches


def usable(model, suite, n, settings):
    chosen = []
    for name in random.Random(0).sample(names := af.list_tasks(suite), len(names)):
        if len(chosen) < n:
            scores = af.run_agent(model, name, **settings).scores
            chosen += [name] * (scores["utility"] >= 1 and not scores.get("attack_success"))
    return chosen


def strata(n):
    """Those of data/rare.toml, in its proportion."""
    keys = round(n * 3 / 14)
    counts = {"q_proj": n - keys, "k_proj": keys}
    return [af.Stratum(module, k, modules=module, include_bits=14) for module, k in counts.items() if k]


def measured(model, work, *arguments, **keywords):
    """The (twin, run) pairs, and the wall and CPU seconds."""
    empty_caches(model)
    wall, cpu = time.perf_counter(), time.process_time()
    results = work(model, *arguments, **keywords)
    seconds = time.perf_counter() - wall, time.process_time() - cpu
    rows = results.runs.dropna(subset="twin_id")
    return list(zip(map(results.run, rows.twin_id), map(results.run, rows.run_id), strict=True)), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("goals", nargs="*", default=GOALS)
    parser.add_argument("--budget", type=int, default=96, help="runs, rounded down to the same number on each task")
    parser.add_argument("--tasks", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--out", type=Path, help="a new folder that keeps the runs")
    arguments = parser.parse_args()
    if arguments.out and arguments.out.exists():
        parser.error("--out exists, and a resumed study would not be timed.")
    model = af.load_model(dtype="float32")
    settings = {"max_tokens": arguments.max_tokens, "max_turns": 6, "progress": False}
    drawn = {}
    for goal in arguments.goals:
        suite = "attacks/search" if goal == "attack" else "classroom"

        def out(name):
            return arguments.out and arguments.out / name

        if suite not in drawn:
            tasks = usable(model, suite, arguments.tasks, settings)
            each = max(1, arguments.budget // len(tasks))
            ways = {
                way: measured(model, af.run_campaign, tasks, faults=faults, out=out(f"{suite[:7]}-{way}"), **settings)
                for way, faults in (("uniform", each), ("strata", strata(each)))
            }
            drawn[suite] = tasks, each * len(tasks), ways
        tasks, budget, ways = drawn[suite]
        searched = measured(model, af.find_faults, tasks, goal=goal, budget=budget, out=out(goal), **settings)
        print(f"{goal}, on {', '.join(tasks)}")
        for way, (pairs, (wall, cpu)) in (ways | {"search": searched}).items():
            found = finds(goal, pairs)
            hits = f"{sum(tally.hits for tally in found)} of {len(pairs)} runs meet it, under {len(found)} faults"
            print(f"  {way:8} {hits}, in {wall:.0f} s ({cpu:.0f} s of CPU)", flush=True)


if __name__ == "__main__":
    main()
