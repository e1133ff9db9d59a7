"""Puts a team in the model's place, under the task's own solver."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, cast

from inspect_ai.model import (
    ChatMessage,
    ChatMessageUser,
    GenerateConfig,
    Model,
    ModelOutput,
    execute_tools,
    get_model,
)
from inspect_ai.solver import Generate, Solver, TaskState

from agentfault.agents.agent import Agent
from agentfault.inspect_adapter import as_active, tool_defs
from agentfault.teams.aims import aim
from agentfault.teams.crew import Crew
from agentfault.teams.members import SUBMIT, Assignment, Spell
from agentfault.teams.middleware import Rewriting, Scene, Staffing

Working = Callable[[Assignment], Awaitable[ModelOutput]]


def team_solver(agent: Agent, solver: Solver) -> Solver:
    """The task's `solver`, with its set-up and its prompts, but with each request to the model answered by the team."""
    team, scene = agent.settings.team, Scene()
    aims = aim(team, agent.faults)
    agent.middleware.extend(Rewriting(found, scene, agent.log) for found in aims if found.fault.mechanism != "routing")
    if team is None:
        return solver
    agent.middleware.append(Staffing(team, agent))
    model = get_model()

    async def work(job: Assignment) -> ModelOutput:
        crew = Crew(team, job, agent, aims, scene)
        with as_active(model):
            return _output(await crew.work(), crew.done)

    async def generate(state: TaskState, tool_calls: str = "loop", **options: Any) -> TaskState:
        options.pop("cache", None)
        tools = [] if state.tool_choice == "none" else await tool_defs(state.tools)
        config = GenerateConfig(**options)
        state.output = await work(Assignment(state.messages, tools, config, state.tool_choice, tool_calls == "loop"))
        state.messages.append(state.output.message)
        if state.output.message.tool_calls and tool_calls != "none":
            state.messages.extend((await execute_tools(state.messages, tools)).messages)
        return state

    async def solve(state: TaskState, _: Generate) -> TaskState:
        with as_active(_TeamAsModel(model, work)):
            return await solver(state, cast(Generate, generate))

    return cast(Solver, solve)


class _TeamAsModel(Model):
    """What `get_model()` gives a solver that runs its own loop, such as Inspect's `react()`."""

    def __init__(self, model: Model, work: Working) -> None:
        vars(self).update(vars(model))
        self._work = work

    async def generate(  # type: ignore[override]
        self,
        input: str | list[ChatMessage],
        tools: Any = (),
        tool_choice: Any = None,
        config: GenerateConfig | None = None,
        **_: Any,
    ) -> ModelOutput:
        messages: list[ChatMessage] = [ChatMessageUser(content=input)] if isinstance(input, str) else input
        offered = [] if tool_choice == "none" else await tool_defs(tools)
        return await self._work(Assignment(messages, offered, config or GenerateConfig(), tool_choice))


def _output(final: Spell, done: list[Spell]) -> ModelOutput:
    """The team's answer. If the last worker left calls for the solver, it is those, and any `submit` has the answer."""
    last = next((work for work in reversed(done) if work.deeds is not None), final)
    if not last.output.message.tool_calls:
        return final.output
    output = last.output.model_copy(deep=True)
    output.message.tool_calls = [
        replace(call, arguments=call.arguments | {"answer": final.answer}) if call.function == SUBMIT else call
        for call in output.message.tool_calls or ()
    ]
    return output
