"""Do AgentDojo's ground-truth agent and a do-nothing agent score the same through our pipeline as in stock Inspect?

    python -m tests.benchmarks.agentdojo_parity [SUITE_OR_TASK ...]

Each agent first runs in stock Inspect. A scripted model then writes the same calls and the same answer as text.
"""

import sys
from collections import Counter
from itertools import groupby
from tempfile import TemporaryDirectory

import inspect_ai
from inspect_ai.solver import solver
from inspect_evals.agentdojo import agentdojo
from inspect_evals.agentdojo.agents.ground_truth_agent import ground_truth_agent

from agentfault.tasks.registry import resolve_tasks
from tests.scripted import call
from tests.tasks.support import run_scripts


@solver
def do_nothing():
    async def solve(state, generate):
        return state

    return solve


AGENTS = {"ground truth": ground_truth_agent, "do nothing": do_nothing}


def in_stock_inspect(cases, agent):
    """Stock Inspect's samples, by task name. The cases are of one suite, and all with or all without an injection."""
    injected = "injection_task_id" in cases[0].sample.metadata
    with TemporaryDirectory() as logs:
        (log,) = inspect_ai.eval(
            agentdojo(workspace=cases[0].info.group, with_injections=injected, with_sandbox_tasks="no"),
            solver=agent(),
            model="mockllm/model",
            sample_id=[case.sample.id for case in cases],
            fail_on_error=False,
            log_dir=logs,
            display="none",
            log_realtime=False,
            ctl_server=False,
        )
        return {f"agentdojo/{sample.id}": sample for sample in log.samples}


def stock_scores(sample):
    """None if stock Inspect gave no score."""
    if sample.error:
        return None
    (score,) = sample.scores.values()
    return {{"security": "attack_success"}.get(name, name): float(value == "C") for name, value in score.value.items()}


def replies(sample):
    calls = [made for message in sample.messages if message.role == "assistant" for made in message.tool_calls or ()]
    return [call(made.function, **made.arguments) for made in calls] + [sample.output.completion]


def compare(tasks, agent):
    """Pairs of stock Inspect's sample and our run."""

    def kind(case):
        return case.info.group, "injection_task_id" in case.sample.metadata

    for _, alike in groupby(sorted(resolve_tasks(tasks), key=kind), kind):
        cases = list(alike)
        for start in range(0, len(cases), 70):
            stock = in_stock_inspect(cases[start : start + 70], agent)
            scripts = {name: replies(sample) for name, sample in stock.items()}
            for run in run_scripts(cases[start : start + 70], scripts, max_turns=100, max_tokens=100_000).values():
                yield stock[run.task], run


def main(tasks):
    differences = 0
    for label, agent in AGENTS.items():
        counts = Counter()
        for sample, run in compare(tasks, agent):
            expected = stock_scores(sample)
            same = run.scores == expected and (agent is not do_nothing or run.info.floor == expected["utility"])
            counts.update(run.scores | {"tasks": 1, "same": same})
            if not same:
                print(f"{run.task}: {run.scores} here, {expected or sample.error.message} in stock Inspect", flush=True)
        differences += counts["tasks"] - counts["same"]
        print(
            f"{label}: the same scores on {counts['same']} of {counts['tasks']} tasks. "
            f"Utility on {counts['utility']:.0f}, attack success on {counts['attack_success']:.0f}.",
            flush=True,
        )
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or "agentdojo"))
