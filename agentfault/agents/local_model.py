"""Has a local model's engine write the replies of one run."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from agentfault.engine.history import SimulatedCache
from agentfault.engine.requests import Hit, Reply, Request, Watch
from agentfault.faults.showing import alters
from agentfault.middleware import Answer, Ask, Asking, Log
from agentfault.records import GUESS, Turn, hash_tokens
from agentfault.settings import PER_REQUEST, Settings

if TYPE_CHECKING:
    from agentfault.engine.chat import ChatFormat

OnTokens = Callable[[int, list[int]], None]
"""Is told the turn's number and its new tokens."""

_HONOURED = {*PER_REQUEST, "seed", "stop_seqs", "tool_choice", "cache_prompt"}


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
        ask.refuse(ask.options.keys() - _HONOURED, "A local model")
        chat, settings, stops = self.backend.chat, self.settings.under(ask.options), ask.options.get("stop_seqs", ())
        tools = [] if ask.options.get("tool_choice") == "none" else list(map(_plain_tool, ask.tools))
        prefix = self._prefix(ask)
        form: dict[str, Any] = {"reply_prefix": prefix, "thinking": settings.thinking}
        seed, task = self.log.seed
        agent = ask.agent + (f" (attempt {ask.attempt})" if ask.attempt else "")
        request = Request(
            prompt=chat.render(list(ask.messages), tools, **form),
            faults=ask.faults,
            max_tokens=ask.max_tokens,
            temperature=settings.temperature if ask.temperature is None else ask.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            repetition_penalty=settings.repetition_penalty,
            noise=(seed + ask.options.get("seed", 0), task, agent, ask.turn),
            engine=settings.engine,
            priority=self.priority,
            watch=self._stopping(ask.watch, stops) if stops else ask.watch,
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
        begun, written = chat.begun(ask.messages), chat.decode(reply.token_ids)
        text = (begun or prefix) + (kept := before(written, stops))
        parsed = chat.parse(text, tools, begun=begun, **form)
        turn = Turn(
            agent=ask.agent,
            token_ids=reply.token_ids,
            text=text,
            calls=parsed.calls,
            stop_reason=reply.stop_reason if kept == written else "stop",
            nonfinite_at=reply.nonfinite_at,
            input_tokens=len(request.prompt),
            prompt_hash=hash_tokens(request.prompt),
            prompt=request.prompt,
            **self._spell(reply),
        )
        return Answer(turn, parsed.content, parsed.reasoning, reply.peaks, reply.first_peaks)

    def _prefix(self, ask: Ask) -> str:
        """What the reply starts with. A call is forced by writing its opening."""
        name = _forced_tool(ask.options.get("tool_choice"), ask.tool_names)
        prefix = self.settings.reply_prefix
        opening = prefix if name is None else self.backend.chat.call_opening(name)
        if not opening.startswith(prefix):
            raise ValueError(f"tool_choice forces a call, which does not start with the reply_prefix {prefix!r:.100}.")
        return opening

    def _stopping(self, watch: Watch, stops: Sequence[str]) -> Watch:
        """`watch`, which also ends the reply at any of these texts."""
        # A text has at most one token a byte. One more keeps a leading space.
        recent = max(len(stop.encode()) for stop in stops) + 1

        def stop(tokens: list[int]) -> bool:
            text = self.backend.chat.decode(tokens[-recent:])
            return before(text, stops) != text or bool(watch.stop and watch.stop(tokens))

        return replace(watch, stop=stop)

    def _record(self, hit: Hit, ask: Ask) -> None:
        fault, form = hit.fault, hit.form
        place = f"{fault.place} at position {hit.position}, in the step for token {fault.token}"
        before, after = (f"{form.value(bits):.6g} (0x{bits:0{form.width // 4}X})" for bits in (hit.old, hit.new))
        self.log.fire(fault, agent=ask.agent, turn=ask.number, place=place, before=before, after=after)

    def _spell(self, reply: Reply) -> dict[str, Any]:
        piece = cache(self.backend.chat.piece)
        top = {at: tuple((piece(token), chance) for token, chance in best) for at, best in enumerate(reply.top)}
        guesses = sum(best[0][1] < GUESS for best in reply.top if best)
        return {"pieces": tuple(map(piece, reply.token_ids)), "top": top, "guesses": guesses}


def _plain_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Options are for a hosted provider. Those of Inspect's search and code tools name a way to run them here too."""
    match tool.get("options"):
        case None | {"__internal_tool_type__": "web_search" | "code_execution"}:
            return {key: value for key, value in tool.items() if key != "options"}
    raise ValueError(
        f"A local model cannot honour the options of the tool {tool['function']['name']!r:.100}, which are for a "
        "hosted provider. Leave them out, or use a hosted model."
    )


def _forced_tool(choice: Any, offered: Sequence[str]) -> str | None:
    """The tool that a `tool_choice` of Inspect or OpenAI forces: its name, "" for any, or None if it forces none."""
    match choice:
        case None | "auto" | "none":
            return None
        case "any" | "required" if offered:
            return ""
        case object(name=name) | {"function": {"name": str(name)}} if name in offered:
            return name
    raise ValueError(f"tool_choice={choice!r:.200} is not 'auto' or 'none', and forces none of the tools on offer.")


def before(text: str, stops: Sequence[str]) -> str:
    """The text up to the first of `stops`."""
    return text[: min((text.find(stop) for stop in stops if stop and stop in text), default=None)]
