"""One run while it is inside Inspect, and the record that it leaves."""

import asyncio
import time
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any

from inspect_ai.event import ToolEvent
from inspect_ai.log import EvalSample, transcript
from inspect_ai.solver import Generate, Solver, TaskState, chain
from inspect_ai.util import LimitExceededError

from agentfault.agents.agent import Agent, Exchange
from agentfault.agents.messages import call_id, tool_result
from agentfault.agents.provider import solving
from agentfault.bits import WeightChange
from agentfault.inspect_adapter import TerminateSampleError, sample_state, set_sample_state
from agentfault.middleware import InjectedError
from agentfault.records import INEXACT, LIMITS, Call, Effect, Run, ToolResult, Turn
from agentfault.settings import team_solver
from agentfault.tasks.base import Case
from agentfault.tasks.scores import named_scores
from agentfault.tasks.snapshots import diff


@dataclass(eq=False)
class Episode:
    """`agent` at work on `case`. It begins once it is `admitted`, and the episode `after` is `scored`."""

    case: Case
    agent: Agent
    after: "Episode | None" = None
    scored: asyncio.Event = field(default_factory=asyncio.Event, init=False)
    admitted: asyncio.Event = field(default_factory=asyncio.Event, init=False)
    _turns: list[Turn] = field(default_factory=list, init=False)
    _actions: list[str] = field(default_factory=list, init=False)
    _effects: tuple[Effect, ...] = field(default=(), init=False)
    _seconds: float | None = field(default=None, init=False)
    _crash: str | None = field(default=None, init=False)

    async def solve(self, state: TaskState, generate: Generate) -> TaskState:
        """The task's own set-up and solver, between two snapshots. A tool's exception ends them, to be scored."""
        await self.admitted.wait()
        if self.after:
            await self.after.scored.wait()
        solving.set(self.agent)
        self.agent.tool_timeout = self.case.suite.tool_timeout
        try:
            return await self._solve(state, generate)
        except TimeoutError as error:  # Inspect would only log this one, and score the sample.
            self.agent.failure = error
            raise

    async def _solve(self, state: TaskState, generate: Generate) -> TaskState:
        suite = self.case.suite
        if suite.task.setup:
            state = await chain(suite.task.setup)(state, generate)
        self.agent.acted, self.agent.failed = partial(self._acted, state), suite.failed
        before, started = suite.snapshot(state), time.monotonic()
        try:
            if not state.completed:
                state = await self._solver()(state, generate)
                set_sample_state(state)
        except (LimitExceededError, TerminateSampleError):
            raise
        except Exception as error:
            if self.agent.failure or not (isinstance(error, InjectedError) or any(e.failed for e in _tool_events())):
                raise
            self._crash = f"{type(error).__name__}: {error}"
        finally:
            self._seconds = time.monotonic() - started if self.agent.settings.timed else None
            state = sample_state() or state
            self._collect_turns(state)
            self._effects = tuple(diff(before, suite.snapshot(state)))
        return state

    def _solver(self) -> Solver:
        agent, solver = self.agent, self.case.suite.task.solver
        if agent.settings.team is None and not any(fault.level == "team" or fault.agent for fault in agent.faults):
            return solver
        return team_solver(agent, solver)

    def record(self, sample: EvalSample, numerics: dict[str, str], changes: tuple[WeightChange, ...]) -> Run:
        """The run, once Inspect has scored it as `sample`."""
        agent, suite = self.agent, self.case.suite
        return Run(
            task=self.case.name,
            info=self.case.info,
            turns=tuple(self._turns),
            scores=named_scores(suite.task, sample.scores or {}),
            settings=agent.in_force.record(),
            numerics=numerics | ({"exact": INEXACT} if agent.settings.team and agent.settings.team.hosted else {}),
            faults=agent.faults,
            fired=tuple(fault for fault in agent.faults if fault in agent.log.fired),
            changes=changes,
            opening=agent.opening,
            effects=self._effects,
            actions=tuple(self._actions),
            limit=self._limit(sample),
            error=self._crash,
            firings=tuple(agent.log.firings),
            handovers=tuple(agent.log.handovers),
            interventions=tuple(agent.log.interventions),
            seconds=self._seconds,
        )

    def forget(self) -> None:
        """Let go of the turns, since the eval keeps its episodes until it ends."""
        self._turns.clear()
        self.agent.forget()
        self._effects = ()

    def _limit(self, sample: EvalSample) -> str | None:
        if self.agent.limit:
            return self.agent.limit
        if sample.limit:
            return f"{sample.limit.type}_limit"
        last = self._turns[-1].stop_reason if self._turns else "stop"
        return last if last in LIMITS else None

    def _collect_turns(self, state: TaskState) -> None:
        # Events, unlike messages, keep the results that came before a crash or a limit in the same turn.
        events = {event.id: event for event in _tool_events()}
        for number, exchange in sorted(self.agent.exchanges.items()):
            calls = enumerate(exchange.turn.calls)
            results = []
            for at, call in calls:
                result = self._result(call, events.get(call_id(number, at)), exchange)
                done = self._executions(call, self.agent.executions.get(call_id(number, at)), result)
                action = self.case.suite.action(call, state) if done else None
                self._actions += [action] * done if action else []
                executions = done if action or (result and not result.failure) else 1
                results.append(result and replace(result, action=action, executions=executions))
            self._actions += self.case.suite.reply_actions(exchange.content)
            self._turns.append(replace(exchange.turn, results=tuple(filter(None, takewhile(bool, results)))))

    def _acted(self, state: TaskState, call: Call, returned: Any) -> bool:
        suite = self.case.suite
        return not suite.failed(call, _text_of(returned)) and suite.action(call, sample_state() or state) is not None

    def _executions(self, call: Call, returned: list[Any] | None, result: ToolResult | None) -> int:
        """How often a call did its work. Where it passed through middleware, the agent may have been told otherwise."""
        if returned is None:
            return int(result is not None and result.failure is None)
        return sum(not self.case.suite.failed(call, _text_of(value)) for value in returned)

    def _result(self, call: Call, event: ToolEvent | None, exchange: Exchange) -> ToolResult | None:
        """What came of a call, or None if it never returned."""
        if event is None or event.pending or event.failed:
            return None
        text = _text_of(event.result)
        return tool_result(call, text, event.error, exchange.tools, self.case.suite.failed(call, text))


def _text_of(result: Any) -> str:
    return "\n".join(str(getattr(part, "text", part)) for part in (result if isinstance(result, list) else [result]))


def _tool_events() -> list[ToolEvent]:
    return [event for event in transcript().events if isinstance(event, ToolEvent)]
