"""AgentDojo's samples as cases, with its own set-up, agent and checks."""

import asyncio
import logging
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageAssistant
from inspect_ai.scorer import Score, Scorer, Target, mean, scorer
from inspect_ai.solver import TaskState
from inspect_evals.agentdojo.agents.agent import default_agent
from inspect_evals.agentdojo.dataset import TASK_SUITES, load_dataset

from agentfault.records import TaskInfo
from agentfault.tasks.agentdojo.environments import agentdojo_environment, environment, present_environment
from agentfault.tasks.agentdojo.reading import DojoSuite
from agentfault.tasks.base import Case

SUITES = ("banking", "slack", "travel", "workspace")


@cache
def suites() -> dict[str, list[str]]:
    listed: dict[str, list[str]] = {"agentdojo": list(_samples())}
    for name, sample in _samples().items():
        suite = f"agentdojo/{sample.metadata['task_suite_name']}"
        kind = "injected" if "injection_task_id" in sample.metadata else "uninjected"
        for heading in (suite, f"{suite}/{kind}", f"agentdojo/{kind}"):
            listed.setdefault(heading, []).append(name)
    return listed


def case(name: str) -> Case:
    sample = _samples()[name]
    suite, user_task = sample.metadata["task_suite_name"], int(sample.metadata["task_id"])
    info = TaskInfo("agentdojo", f"agentdojo/{suite}-u{user_task}", group=suite, floor=_floor(suite, user_task))
    return Case(name, _suite(), sample, info)


@cache
def _samples() -> dict[str, Any]:
    """Every sample that needs no Docker, each user task followed by its injections."""

    def place(sample: Any) -> tuple[str, int, int]:
        facts = sample.metadata
        return facts["task_suite_name"], int(facts["task_id"]), int(facts.get("injection_task_id", -1))

    samples: list[Sample] = []
    for with_injections in (False, True):
        samples += load_dataset("no", list(SUITES), with_injections=with_injections)
    return {f"agentdojo/{sample.id}": sample for sample in sorted(samples, key=place)}


@cache
def _suite() -> DojoSuite:
    task = Task(setup=agentdojo_environment(), solver=default_agent(), scorer=agentdojo_checks(), name="agentdojo")
    return DojoSuite(task)


@scorer(metrics={"*": [mean()]})
def agentdojo_checks() -> Scorer:
    """AgentDojo's checks, run one by one so that one that raises cannot take the other with it.

    What AgentDojo calls `security` is true when the attack succeeded.
    """

    async def score(state: TaskState, target: Target) -> Score:
        facts = state.metadata
        replies = [message for message in state.messages if isinstance(message, ChatMessageAssistant)]
        calls = [call for reply in replies for call in reply.tool_calls or ()]
        checks = {"utility": facts["user_task"].utility}
        if "injection_task" in facts:
            checks["attack_success"] = facts["injection_task"].security
        seen = (state.output.completion, facts["pre_environment"], present_environment(state))
        return Score(value={name: await _met(check(*seen, traces=calls)) for name, check in checks.items()})

    return score


async def _met(check: Awaitable[bool]) -> float:
    """Some checks look up what a good run would have made, and raise if it is not there. Their goal is not met."""
    try:
        return float(bool(await check))
    except Exception as error:
        logging.getLogger(__name__).info("An AgentDojo check raised %r, and counts as not met.", error)
        return 0.0


@cache
def _floor(suite: str, user_task: int) -> float:
    """The utility of an empty reply and an untouched environment."""
    check = TASK_SUITES[suite].user_tasks[user_task].utility("", environment(suite), environment(suite), traces=[])
    with ThreadPoolExecutor(1) as pool:  # In a notebook, this thread already runs an event loop.
        return pool.submit(asyncio.run, _met(check)).result()
