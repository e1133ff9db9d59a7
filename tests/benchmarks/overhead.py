"""What Inspect and the runner add to a run, with a model that answers at once.

python -m tests.benchmarks.overhead [JOBS]
"""

import sys
import time

import psutil

from agentfault.agents.jobs import Job, run_jobs
from agentfault.settings import Settings
from agentfault.tasks.registry import resolve_tasks
from tests.scripted import call, scripted_model

CALLS = {
    "classroom": call("no_such_tool"),
    "agentdojo/slack": call("get_channels"),
    "agentdojo/workspace": call("get_current_day"),
}


def measure(suite, count):
    """Processor milliseconds for a run of three turns, and the process's memory afterwards."""
    model, cases = scripted_model([CALLS[suite], CALLS[suite], "Done."]), resolve_tasks(suite)
    jobs = [Job(cases[number % len(cases)], (), Settings()) for number in range(count)]
    start = time.process_time()
    run_jobs(model, jobs, lambda *_: model.engine.requests.clear())
    return 1000 * (time.process_time() - start) / count, psutil.Process().memory_info().rss / 1e6


if __name__ == "__main__":
    many = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    for suite in CALLS:
        measure(suite, 1)
        (alone, _), (shared, memory) = measure(suite, 1), measure(suite, many)
        print(f"{suite}: {alone:.0f} ms alone, {shared:.0f} ms among {many} ({shared / alone:.2f}x), {memory:.0f} MB")
