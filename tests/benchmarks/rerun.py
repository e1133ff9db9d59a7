"""Rerun recorded runs, drawn by seed, and compare their tokens.

    python -m tests.benchmarks.rerun [--runs 20] [--seed 0] [--part classroom] [--stock]

Runs from other numerics than this machine's are rerun too, and counted apart: only the others must match.
With --stock, on parts in float32, stock transformers writes the first turn of runs that a flip changed.
"""

import argparse
import sys
from collections import Counter
from dataclasses import replace

from transformers import AutoModelForCausalLM

import agentfault as af
from agentfault.agents.jobs import Job, run_jobs
from agentfault.settings import Settings
from agentfault.tasks.registry import resolve_tasks
from tests.engine.stock import edited, generate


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


def first_turns_differ(runs):
    """How many runs of one model begin otherwise in stock transformers."""
    source = runs[0].numerics
    kinds = {tuple(run.numerics[key] for key in ("model", "storage", "dtype")) for run in runs}
    if kinds != {(source["model"], "bfloat16", "float32")}:
        sys.exit(f"--stock needs parts of one model, with bfloat16 weights and float32 arithmetic. These have {kinds}.")
    stock = AutoModelForCausalLM.from_pretrained(source["model"], revision=source["revision"], dtype="float32")
    differ = 0
    for run in runs:
        (fault,), turn = run.faults, run.turns[0]
        with edited(stock, fault.parameter, fault.index, [bit + 16 for bit in fault.bits]):
            same = generate(stock, turn.prompt_ids, run.settings["max_tokens"])[0] == turn.token_ids
        print(f"{'same' if same else 'OTHER'} {len(turn.token_ids)} tokens: {run.task}, {fault!r}", flush=True)
        differ += not same
    return differ


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", nargs="*")
    parser.add_argument("--stock", action="store_true")
    arguments = parser.parse_args()
    results = af.load_results().narrow(part=arguments.part)
    if arguments.stock:
        flips = results.runs.query("fault_kind == 'BitFlip' and outcome != 'masked'")
        drawn = flips["run_id"].sample(arguments.runs, random_state=arguments.seed)
        sys.exit(first_turns_differ([results.run(run_id) for run_id in drawn]))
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
