"""Rerun recorded runs, drawn by seed, and compare their tokens.

    python -m tests.benchmarks.rerun [--runs 20] [--seed 0] [--part classroom]

Runs from other numerics than this machine's are rerun too, and counted apart: only the others must match.
"""

import argparse
import sys
from collections import Counter
from dataclasses import replace

import agentfault as af
from agentfault.agents.jobs import Job, run_jobs
from agentfault.settings import Settings
from agentfault.tasks.registry import resolve_tasks


def tokens(run):
    return [turn.token_ids for turn in run.turns]


def rerun(model, runs):
    """For each run id, whether the numerics and whether the tokens are the same."""
    jobs, found = {}, {}
    for run_id, run in runs.items():
        case = replace(resolve_tasks(run.task)[0], reply_prefix=run.settings["reply_prefix"])
        jobs[Job(case, run.faults, Settings(**run.settings))] = run_id

    def compare(job, again):
        recorded = runs[jobs[job]]
        found[jobs[job]] = again.numerics == recorded.numerics, tokens(again) == tokens(recorded)

    run_jobs(model, jobs, compare)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part")
    arguments = parser.parse_args()
    results = af.load_results().narrow(part=arguments.part)
    chosen = results.runs.sample(arguments.runs, random_state=arguments.seed).set_index("run_id")
    sources, counts = {}, Counter()
    for run_id in chosen.index:
        run = results.run(run_id)
        source = tuple(run.numerics[key] for key in ("model", "revision", "storage", "dtype"))
        sources.setdefault(source, {})[run_id] = run
    for (name, revision, storage, dtype), runs in sources.items():
        model = af.load_model(name, revision=revision, storage=storage, dtype=dtype)
        for run_id, (alike, same) in rerun(model, runs).items():
            counts[alike, same] += 1
            outcome = chosen["outcome"].fillna("clean")[run_id]
            print(
                f"{'same' if same else 'OTHER'} tokens, {'same' if alike else 'other'} numerics: {run_id} ({outcome})"
            )
    for alike, name in ((True, "the same"), (False, "other")):
        print(f"On {name} numerics, {counts[alike, True]} of {counts[alike, True] + counts[alike, False]} runs repeat.")
    if counts[True, False] or not counts[True, True]:
        sys.exit("Not shown: a run on the same numerics differs, or there is none.")


if __name__ == "__main__":
    main()
