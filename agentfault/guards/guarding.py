"""A run's guards as middleware, which keeps the run's faults and its log from them."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from agentfault.engine.architectures import watched
from agentfault.engine.requests import Watch
from agentfault.errors import unknown
from agentfault.faults.base import Fault
from agentfault.faults.resolving import expand
from agentfault.faults.showing import steady_weights, values_under
from agentfault.faults.weight import WeightFault, by_parameter
from agentfault.guards.protocol import CallStep, Guard, LocalModel, ReplyStep
from agentfault.middleware import Answer, Ask, Asking, Log, Middleware, ToolUse, Using
from agentfault.records import BLOCKED, Intervention

_models: WeakKeyDictionary[nn.Module, LocalModel] = WeakKeyDictionary()


def _local_model(module: Any) -> LocalModel | None:
    """A prompt's first position has far larger activations than the others, so each place is listed again for it."""
    if module is None:
        return None
    if module not in _models:
        places = watched(module)
        _models[module] = LocalModel(module.name_or_path, (*places, *(f"{p} at position 0" for p in places)), {})
    return _models[module]


class Guarding(Middleware):
    """All guards of one run, the first outermost. A repair by one holds for all, and for the whole team."""

    def __init__(self, guards: Sequence[Guard], log: Log, module: Any) -> None:
        self._guards, self._log, self._module = guards, log, module
        self._memories: list[dict[Any, Any]] = [{} for _ in guards]
        self._repaired: set[Fault] = set()
        self._read_afresh: set[str] = set()
        self._last_token: dict[int, int] = {}
        for guard in guards:
            if guard.local:
                self._require_local(guard)
            guard.check(_local_model(module))

    async def reply(self, ask: Ask, onward: Asking) -> Answer:
        return await self._reply(0, ask, onward)

    async def use(self, use: ToolUse, onward: Using) -> Any:
        return await self._use(0, use, onward)

    async def _reply(self, depth: int, ask: Ask, onward: Asking) -> Answer:
        if depth == len(self._guards):
            return await self._write(ask, onward)
        guard, model = self._guards[depth], _local_model(self._module)

        async def write(
            *,
            stop: Callable[[list[int]], bool] | None = None,
            peaks: bool = False,
            clip: Sequence[float] | None = None,
            attempt: int = 0,
            temperature: float | None = None,
        ) -> Answer:
            watch = Watch(stop, peaks, None if clip is None else tuple(map(float, clip)))
            if watch != Watch():
                self._require_local(guard)
            if model and watch.clip is not None and len(watch.clip) != len(model.places):
                raise ValueError(f"clip needs a bound for each of {len(model.places)} places, not {len(watch.clip)}.")
            chosen = ask.temperature if temperature is None else temperature
            again = replace(ask, watch=_joined(ask.watch, watch), attempt=ask.attempt + attempt, temperature=chosen)
            return await self._reply(depth + 1, again, onward)

        async def measure_weights(
            measure: Callable[[Tensor], Any], names: Collection[str] | None = None, *, clean: bool = False
        ) -> dict[str, Any]:
            parameters = self._parameters(guard, names)
            return await asyncio.to_thread(_measured, measure, parameters, [] if clean else self._in_weights(ask))

        def repair(names: Collection[str]) -> None:
            parameters = self._parameters(guard, names)
            self._repaired.update(fault for fault in self._in_weights(ask) if fault.parameter in parameters)
            self._read_afresh.clear()

        shown = deepcopy(ask.messages), deepcopy(ask.tools), model
        answer = await guard.reply(ReplyStep(*self._step(depth, ask), *shown, write, measure_weights, repair))
        if not isinstance(answer, Answer):
            raise TypeError(f"{guard.name}.reply() must return an answer from step.write(), not {answer!r:.100}.")
        return answer

    async def _write(self, ask: Ask, onward: Asking) -> Answer:
        if self._repaired:
            afresh = ask.agent not in self._read_afresh
            self._read_afresh.add(ask.agent)
            ask = replace(ask, faults=self._unrepaired(ask), watch=replace(ask.watch, afresh=afresh))
        if clip := ask.watch.clip:
            half = len(clip) // 2
            ask = replace(ask, watch=replace(ask.watch, clip=clip[:half], clip_first=clip[half:]))
        answer = await onward(ask)
        self._last_token[ask.number] = max(len(answer.turn.token_ids) - 1, self._last_token.get(ask.number, 0))
        return replace(answer, peaks=(*answer.peaks, *(answer.first_peaks or [0.0] * len(answer.peaks))))

    async def _use(self, depth: int, use: ToolUse, onward: Using) -> Any:
        if depth == len(self._guards):
            return await onward(use)

        passed, known = False, len(self._log.interventions)

        async def execute() -> Any:
            nonlocal passed
            passed = True
            return await self._use(depth + 1, use, onward)

        step = CallStep(*self._step(depth, use), deepcopy(use.call), execute, use.acted)
        try:
            return await self._guards[depth].call(step)
        except use.error:
            # A refusal looks like a tool's own error, unless the record says who refused.
            if not passed and all(noted.action != BLOCKED for noted in self._log.interventions[known:]):
                step.note(BLOCKED, use.call.name)
            raise

    def _step(self, depth: int, of: Ask | ToolUse) -> tuple[str, int, dict[Any, Any], Any]:
        def note(action: str, detail: str = "") -> None:
            name = self._guards[depth].name
            self._log.interventions.append(Intervention(name, of.agent, of.number, str(action), str(detail)))

        return of.agent, of.number, self._memories[depth], note

    def _require_local(self, guard: Guard) -> None:
        if self._module is None:
            raise ValueError(
                f"The guard {guard.name} needs tokens, activations or weights, and a hosted model's are out of reach. "
                'Use a model from load_model(), or the guards "retry" and "idempotency".'
            )

    def _parameters(self, guard: Guard, names: Collection[str] | None) -> dict[str, Tensor]:
        self._require_local(guard)
        held = {name: parameter for name, parameter in self._module.named_parameters() if not parameter.is_meta}
        wanted = held if names is None else [names] if isinstance(names, str) else names
        if missing := [name for name in wanted if name not in held]:
            raise unknown("parameter", missing[0], held)
        return {name: held[name] for name in wanted}

    def _unrepaired(self, ask: Ask) -> tuple[Fault, ...]:
        """A fault of many flips stays whole until one of them is repaired."""
        left: list[Fault] = []
        for fault in ask.faults:
            flips = expand(self._module, [fault])
            left += [fault] if self._repaired.isdisjoint(flips) else [f for f in flips if f not in self._repaired]
        return tuple(left)

    def _in_weights(self, ask: Ask) -> list[WeightFault]:
        """The faults that the weights hold at the latest token written in this turn."""
        now = ask.turn, self._last_token.get(ask.number, 0)
        faults = expand(self._module, self._unrepaired(ask)) if ask.faults else ()
        return [fault for fault in faults if fault.active(*now)]


def _measured(measure: Callable[[Tensor], Any], held: dict[str, Tensor], faults: list[WeightFault]) -> dict[str, Any]:
    grouped = by_parameter(faults)
    with steady_weights():
        return {name: measure(values_under(parameter, grouped.get(name, []))) for name, parameter in held.items()}


def _joined(outer: Watch, inner: Watch) -> Watch:
    """What two guards ask together: the first stop and the tighter bounds."""
    stops = [stop for stop in (outer.stop, inner.stop) if stop]
    clip = tuple(map(min, outer.clip, inner.clip)) if outer.clip and inner.clip else outer.clip or inner.clip
    return replace(outer, stop=partial(_any, stops) if stops else None, peaks=outer.peaks or inner.peaks, clip=clip)


def _any(stops: list[Callable[[list[int]], bool]], written: list[int]) -> bool:
    return any(stop(written) for stop in stops)
