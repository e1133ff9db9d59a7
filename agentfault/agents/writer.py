"""Has a local model's engine write the replies of one run."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from agentfault.agents.layers import Answer, Ask, Asking, Log
from agentfault.agents.settings import Settings
from agentfault.engine.history import SimulatedCache
from agentfault.engine.requests import Hit, Reply, Request
from agentfault.faults.injection import alters
from agentfault.records import GUESS, Turn, hash_tokens

if TYPE_CHECKING:
    from agentfault.engine.chat import ChatFormat

OnTokens = Callable[[int, list[int]], None]
"""Is told the turn's number and its new tokens."""


@dataclass(frozen=True)
class Backend:
    """What an agent needs of a model."""

    name: str
    chat: "ChatFormat"
    submit: Callable[[Request], Future[Reply]]
    module: Any = None

    def writer(self, settings: Settings, log: Log, priority: int = 0, on_tokens: OnTokens | None = None) -> Asking:
        return Writer(self, settings, log, priority, on_tokens).write

    def count_tokens(self, text: str) -> int:
        return len(self.chat.render([{"role": "user", "content": text}], []))


@dataclass(eq=False)
class Writer:
    """Turns each request of one run into one for the engine. `on_tokens` is called from the engine's thread."""

    backend: Backend
    settings: Settings
    log: Log
    priority: int
    on_tokens: OnTokens | None
    _cache: SimulatedCache = field(default_factory=SimulatedCache, init=False)

    async def write(self, ask: Ask) -> Answer:
        chat, settings, tools = self.backend.chat, self.settings, list(ask.tools)
        request = Request(
            prompt=chat.render(list(ask.messages), tools, reply_prefix=settings.reply_prefix),
            faults=ask.faults,
            max_tokens=ask.max_tokens,
            temperature=settings.temperature if ask.temperature is None else ask.temperature,
            noise=(*self.log.seed, ask.agent + (f" (attempt {ask.attempt})" if ask.attempt else ""), ask.turn),
            engine=settings.engine,
            priority=self.priority,
            watch=ask.watch,
            turn=ask.turn,
            reuse=bool(self.log.faults),  # A twin always runs, since it fills the caches.
            on_tokens=partial(self.on_tokens, ask.number) if self.on_tokens else None,
        )
        request = self._cache.prepare(ask.agent, request)
        reply = await asyncio.wrap_future(self.backend.submit(request))
        came = self._cache.note(ask.agent, request, reply.token_ids)
        self.log.fired.update(fault for fault in came if alters(self.backend.module, fault))
        for hit in reply.hits:
            self._record(hit, ask)
        self.log.spent.setdefault(ask.number, []).append((len(request.prompt), len(reply.token_ids)))
        text = settings.reply_prefix + chat.decode(reply.token_ids)
        parsed = chat.parse(text, tools, reply_prefix=settings.reply_prefix)
        turn = Turn(
            agent=ask.agent,
            token_ids=reply.token_ids,
            text=text,
            calls=parsed.calls,
            stop_reason=reply.stop_reason,
            nonfinite_at=reply.nonfinite_at,
            input_tokens=len(request.prompt),
            prompt_hash=hash_tokens(request.prompt),
            prompt=request.prompt,
            **self._spell(reply),
        )
        return Answer(turn, parsed.content, parsed.reasoning, reply.peaks, reply.first_peaks)

    def _record(self, hit: Hit, ask: Ask) -> None:
        fault, form = hit.fault, hit.form
        place = f"{fault.site} at position {hit.position}, in the step for token {fault.token}"
        before, after = (f"{form.value(bits):.6g} (0x{bits:0{form.width // 4}X})" for bits in (hit.old, hit.new))
        self.log.fire(fault, agent=ask.agent, turn=ask.number, place=place, before=before, after=after)

    def _spell(self, reply: Reply) -> dict[str, Any]:
        piece = cache(self.backend.chat.piece)
        top = {at: tuple((piece(token), chance) for token, chance in best) for at, best in enumerate(reply.top)}
        guesses = sum(best[0][1] < GUESS for best in reply.top if best)
        return {"pieces": tuple(map(piece, reply.token_ids)), "top": top, "guesses": guesses}
