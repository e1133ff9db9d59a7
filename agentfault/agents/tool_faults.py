"""A tool fault as middleware."""

import asyncio
import warnings
from random import Random
from typing import Any

from agentfault.errors import nearest
from agentfault.faults.tool import ERRORS, REWRITES, ToolFault
from agentfault.inspect_adapter import result_as_read
from agentfault.middleware import Answer, Ask, Asking, Log, Middleware, ToolUse, Using


class ToolFaults(Middleware):
    """A tool's own error passes through. A fault that needs a result then does not fire, and keeps its count."""

    def __init__(self, fault: ToolFault, log: Log) -> None:
        self._fault, self._log = fault, log
        self._numbers: dict[tuple[int, int], int] = {}
        self._turns: dict[int, int] = {}
        self._fired = 0
        self._tool_checked = fault.tool is None

    async def reply(self, ask: Ask, onward: Asking) -> Answer:
        self._turns[ask.number] = ask.turn
        if ask.tools and not self._tool_checked and self._fault.agent in (None, ask.agent):
            self._tool_checked = True
            if self._fault.tool not in ask.tool_names:
                hint = nearest(self._fault.tool, ask.tool_names)
                warnings.warn(f"{self._fault} aims at a tool that is not on offer. {hint}", stacklevel=1)
        return await onward(ask)

    async def use(self, use: ToolUse, onward: Using) -> Any:
        fault, random = self._fault, self._draw(use)
        if random is None:
            return await onward(use)
        if fault.name in ("error", "denied"):
            await self._fire(use, "The call executes", f"Not executed. Error: {ERRORS[fault.name]}")
            raise use.error(ERRORS[fault.name])
        if fault.name == "delay":
            if fault.seconds:
                await self._fire(use, "The call executes", "The call executes")
            return await onward(use)
        result = await onward(use)
        before = result_as_read(result)
        after = REWRITES[fault.name](before, random) if fault.name in REWRITES else None
        if after == before or self._spent:  # A call that ran beside this one may have used up the count.
            return result
        if fault.name == "duplicate":
            await self._fire(use, f"Executed once: {before}", "Executed twice")
            return await onward(use)
        if fault.name == "lost_reply":
            await self._fire(use, before, f"Executed. Error: {ERRORS[fault.name]}")
            raise use.error(ERRORS[fault.name])
        await self._fire(use, before, str(after))
        return after

    @property
    def _spent(self) -> bool:
        return self._fired == self._fault.count

    def _draw(self, use: ToolUse) -> Random | None:
        """The randomness for its effect, if the fault is due on this call."""
        fault = self._fault
        if fault.agent not in (None, use.agent) or fault.tool not in (None, use.call.name):
            return None
        number = self._numbers.setdefault((use.number, use.index), len(self._numbers))
        if fault.call not in (None, number) or self._spent:
            return None
        random = fault.random((*self._log.seed, use.agent, self._turns.get(use.number), use.index))
        return random if random.random() < (1 if fault.probability is None else fault.probability) else None

    async def _fire(self, use: ToolUse, before: str, after: str) -> None:
        fault, place = self._fault, f"call {use.index} ({use.call.name})"
        self._fired += 1
        late = f"[{fault.seconds:g} s late] " if fault.seconds else ""
        self._log.fire(fault, agent=use.agent, turn=use.number, place=place, before=before, after=late + after)
        await asyncio.sleep(fault.seconds)
