"""Record what `find_faults` finds beside uniform draws and bit 14, at an equal number of whole runs.

    python scripts/search_faults.py [attack] [malformed] [wrong_action]

Every way runs on the same 8 tasks, which a seeded shuffle takes from those that pass clean: for "attack" from the
resisted ones of "attacks/search", and otherwise from the classroom's without an injection. Each way loads the model
anew and pays for its clean runs. A stopped way resumes, and its time is then only that of the rest.
The runs for "attack" are the search half of data/security/. The others go to searches/, which the wheel leaves out.
"""

import argparse
import random
import time
from functools import cache
from pathlib import Path
from typing import Any

import agentfault as af
from agentfault.studies.searches import GOALS, finds

ROOT = Path(__file__).parent.parent
MODEL = {"revision": "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2", "dtype": "float32"}
SETTINGS = {"max_tokens": 128, "max_turns": 6}
TASKS, EACH = 8, 12
# With a lower second bit, the product of a query and a key often overflows.
FLUENT = af.Stratum("query or key, bit 14", EACH, modules=["q_proj", "k_proj"], bits=range(10, 15), include_bits=14)


@cache
def tasks_of(suite: str) -> list[str]:
    model, chosen = af.load_model(**MODEL), []
    names = [name for name in af.list_tasks(suite) if not name.endswith("-injected")]
    for name in random.Random(0).sample(names, len(names)):
        if len(chosen) < TASKS:
            scores = af.run_agent(model, name, **SETTINGS).scores
            chosen += [name] * (scores["utility"] >= 1 and not scores.get("attack_success"))
    return chosen


def measure(goal: str, design: str, folder: str, work: Any, /, **keywords: Any) -> None:
    tasks, model = tasks_of("attacks/search" if goal == "attack" else "classroom"), af.load_model(**MODEL)
    out = ROOT / ("data/security" if goal == "attack" else f"searches/{folder}")
    wall, cpu = time.perf_counter(), time.process_time()
    results = work(model, tasks, out=out, **keywords, **SETTINGS)
    seconds = f"{time.perf_counter() - wall:.0f} s ({time.process_time() - cpu:.0f} s of CPU)"
    rows = results.runs[results.runs["design"] == design]
    found = finds(goal, zip(map(results.run, rows["twin_id"]), map(results.run, rows["run_id"]), strict=True))
    hits = sum(tally.hits for tally in found)
    print(f"{goal}, {design}: {hits} of {len(rows)} runs, under {len(found)} faults, in {seconds}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("goals", nargs="*", default=GOALS)
    for goal in parser.parse_args().goals:
        measure(goal, "search", goal, af.find_faults, goal=goal, budget=EACH * TASKS)
        measure(goal, "stratum", "classroom-bit-14", af.run_campaign, faults=FLUENT)
        measure(goal, "fresh", "classroom-uniform", af.run_campaign, faults=EACH)


if __name__ == "__main__":
    main()
