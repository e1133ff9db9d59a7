"""Our speed on AgentDojo Slack beside the usual method's, as ratios. Run it on a quiet machine.

python -m tests.benchmarks.speed [clean] [fresh] [replay]
"""

import argparse
import gc
import random
import time

import agentfault as af
from agentfault.engine.cache import PrefixCache
from agentfault.engine.drafts import CleanReplies
from tests.benchmarks.usual import UsualEngine, peak_gb

CLEAN_TASK = "agentdojo/slack-u3-i1"


def timed(work, *arguments, **keywords):
    start = time.perf_counter()
    return work(*arguments, **keywords), time.perf_counter() - start


def empty_caches(model):
    runner = model.engine.setup.runner
    prefixes = runner.prefixes
    prefixes.clean, prefixes.faulted = PrefixCache(prefixes.clean.budget), PrefixCache(prefixes.faulted.budget)
    runner._clean_replies = CleanReplies()
    model.engine._memo = type(model.engine._memo)()
    runner.work.clear()
    gc.collect()


def ours(model, part, tasks):
    """Seconds, and the runs that count. Each part starts with empty caches, and pays for its clean twins."""
    empty_caches(model)
    if part == "clean":
        run, seconds = timed(af.run_agent, model, CLEAN_TASK, progress=False)
        return seconds, [run]
    names = random.Random(0).sample(af.list_tasks("agentdojo/slack"), tasks if part == "fresh" else 20)
    faults = 20 if part == "fresh" else af.sample_faults(model, 3, seed=0)
    results, seconds = timed(af.run_campaign, model, names, faults=faults, progress=False)
    faulted = results.runs.dropna(subset="fault").sort_values("run_id")
    print(f"{part}: {faulted.outcome.value_counts().to_dict()}")
    return seconds, [results.run(run_id) for run_id in faulted.run_id]


def usual(model, run):
    with af.inject(model, run.faults):
        return timed(af.run_agent, model, run.task, progress=False)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["clean", "fresh", "replay"])
    parser.add_argument("--tasks", type=int, default=3, help="tasks that get 20 fresh faults each")
    parser.add_argument("--usual", type=int, default=2, help="runs of each campaign to repeat by the usual method")
    options = parser.parse_args()
    model = af.load_model()
    print(model)
    af.run_agent(model, "classroom/pay-bill", max_tokens=1, progress=False)  # Imports Inspect, for both methods.
    af.list_tasks("agentdojo/slack")
    measured = {}
    for part in options.parts:
        seconds, runs = measured[part] = ours(model, part, options.tasks)
        work = dict(model.engine.setup.runner.work)
        print(f"{part}: {len(runs)} runs in {seconds:.1f} s, peak {peak_gb():.2f} GB so far, {work}", flush=True)
    model.engine = UsualEngine(model)
    print(f"The usual method is fastest in {model.engine.dtype}.")
    for part, (seconds, runs) in measured.items():
        model.engine.spent.clear()
        sample = random.Random(0).sample(runs, min(options.usual, len(runs)))
        direct = sum(usual(model, run) for run in sample) / len(sample)
        scaled = sum(map(model.engine.seconds_for, runs)) / len(runs)
        each = seconds / len(runs)
        print(
            f"{part}: ours {each:.2f} s a run. Usual {direct:.1f} s on {len(sample)} of them ({direct / each:.1f}x), "
            f"and {scaled:.1f} s at those token rates over all {len(runs)} ({scaled / each:.1f}x).",
            flush=True,
        )


if __name__ == "__main__":
    main()
