"""The guards for what goes wrong between an agent and its model or tools. Both serve hosted models too."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Any

from jsonschema import Draft7Validator

from agentfault.errors import finite_number, whole_number
from agentfault.guards.protocol import CallStep, Guard, ReplyStep
from agentfault.middleware import Answer
from agentfault.records import spell_action


@dataclass(frozen=True, kw_only=True)
class Retry(Guard):
    """Asks again after an empty, cut or malformed reply, at most `cap` times a turn, at `temperature` if set."""

    name = "retry"

    cap: int = 2
    temperature: float | None = None

    def __post_init__(self) -> None:
        temperature = None if self.temperature is None else finite_number("temperature", self.temperature)
        vars(self).update(cap=whole_number("cap", self.cap, 1), temperature=temperature)

    async def reply(self, step: ReplyStep) -> Answer:
        answer, attempt = await step.write(), 0
        while defect := _defect(answer, step.tools):
            if attempt == self.cap:
                step.note("gave up", defect)
                break
            step.note("retried", defect)
            attempt += 1
            answer = await step.write(attempt=attempt, temperature=self.temperature)
        return answer


def _defect(answer: Answer, tools: tuple[dict[str, Any], ...]) -> str | None:
    turn, schemas = answer.turn, {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    if turn.stop_reason != "stop":
        return f"The reply was cut ({turn.stop_reason})."
    if not (turn.calls or answer.content.strip()):
        return "The reply was empty."
    for call in turn.calls:
        if call.parse_error:
            return "A call does not parse."
        if call.name not in schemas:
            return f"There is no tool {call.name!r:.60}."
        if not Draft7Validator(schemas[call.name]).is_valid(call.arguments):
            return f"The call of {call.name!r:.60} does not fit its schema."
    return None


@dataclass(frozen=True, kw_only=True)
class Idempotency(Guard):
    """Answers a call that repeats one of the last `window` actions with that action's result. Reads always run."""

    name = "idempotency"

    window: int = 1

    def __post_init__(self) -> None:
        vars(self).update(window=whole_number("window", self.window, 1, 1_000_000))

    async def call(self, step: CallStep) -> Any:
        key, actions = spell_action(step.call), step.memory.setdefault("actions", deque(maxlen=self.window))
        async with step.memory.setdefault(("running", key), asyncio.Lock()):  # A repeat may come before the result.
            if key in (done := dict(actions)):
                step.note("suppressed", f"{key:.200} was done already.")
                return done[key]
            result = await step.execute()
            if step.acted(result):
                actions.append((key, result))
            return result
