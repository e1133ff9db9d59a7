"""What the guards' defaults rest on. docs/guards.md states the split of the tasks.

python -m tests.benchmarks.guard_tuning storms    replays storm_cutoff on the tokens of the recorded study
python -m tests.benchmarks.guard_tuning limits    profiles the default model, and writes range_check's limits
"""

import argparse

import agentfault as af
from agentfault.guards.ranges import SHIPPED
from agentfault.guards.storms import StormCutoff

LONG_PROMPTS = ["agentdojo/slack-u0-i1"]


def tuning_units():
    return sorted(name for name in af.list_tasks("classroom") if not name.endswith("-injected"))[::2]


def tokens_with_cutoff(run, cap):
    """How many tokens the run would write under the guard and a `cap` on each reply, and whether it would be cut."""
    guard, total = StormCutoff(), 0
    for turn in run.turns:
        written = []
        for token in turn.token_ids[: min(cap, len(turn.token_ids)) - 1]:
            written.append(token)
            if guard.symptom(written):
                return total + len(written), True
        total += min(cap, len(turn.token_ids))
    return total, False


def storms():
    results = af.load_results()
    runs = results.runs
    clean = runs[(runs.design == "clean") & ~runs.degenerate]
    print(
        f"Clean runs stopped: {sum(tokens_with_cutoff(results.run(i), 512)[1] for i in clean.run_id)} of {len(clean)}"
    )
    stormy = runs[(runs.part == "classroom") & (runs.outcome == "storm")]
    for tuning, rows in stormy.groupby(stormy.unit.isin(tuning_units())):
        for cap in (256, 512):
            made = [results.run(run_id) for run_id in rows.run_id]
            before = sum(min(cap, len(turn.token_ids)) for run in made for turn in run.turns)
            after, cut = map(sum, zip(*(tokens_with_cutoff(run, cap) for run in made), strict=True))
            half = "Tuning" if tuning else "Held-out"
            print(f"{half} tasks, cap {cap}: {cut} of {len(made)} storms cut, {1 - after / before:.1%} of tokens saved")


def limits():
    model, units = af.load_model(), tuning_units()
    tasks = [name for name in af.list_tasks("classroom") if name.removesuffix("-injected") in units]
    af.profile_ranges(model, tasks + LONG_PROMPTS, out=SHIPPED[model.name], max_tokens=256, max_turns=6)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["storms", "limits"])
    {"storms": storms, "limits": limits}[parser.parse_args().what]()
