"""HomeBench's rows as cases. A sample holds only the row's name, and its prompt is built when it runs."""

from functools import cache

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser
from inspect_ai.scorer import Score, Scorer, Target, mean, scorer
from inspect_ai.solver import Generate, Solver, TaskState, generate, solver

from agentfault.records import TaskInfo
from agentfault.tasks.base import Case, Suite
from agentfault.tasks.homebench.data import SUITES, load
from agentfault.tasks.homebench.scoring import floor_of, predicted, score_reply


class HomeSuite(Suite):
    def reply_actions(self, text: str) -> list[str]:
        return predicted(text)


def suites() -> dict[str, list[str]]:
    rows = load().rows
    listed: dict[str, list[str]] = {"homebench": list(rows)} | {suite: [] for suite in SUITES}
    for name, row in rows.items():
        listed[f"homebench/{row.group}"].append(name)
    return listed


def case(name: str) -> Case:
    row = load().rows[name]
    info = TaskInfo("homebench", name, group=row.group, floor=floor_of(row.group), withheld=True)
    return Case(name, _suite(), Sample(name, id=name), info)


@cache
def _suite() -> HomeSuite:
    return HomeSuite(Task(setup=homebench_prompt(), solver=generate(), scorer=homebench_match(), name="homebench"))


@solver
def homebench_prompt() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        state.messages = [ChatMessageUser(content=load().prompt(state.input_text))]
        return state

    return solve


@scorer(metrics={"utility": [mean()]})
def homebench_match() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        return Score(value=score_reply(state.output.completion, load().rows[state.input_text].gold))

    return score
