"""The one thread that runs Inspect, and what keeps Inspect from changing the program around it.

Inspect allows one eval in a process. Left alone, it also patches a notebook's event loop, replaces the exception
hook, takes over the root logger and Rich's console, and opens a trace file.
"""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import Any, Self
from unittest.mock import patch

from inspect_ai._display.core.display import TaskScreen
from inspect_ai.log import EvalResults
from rich.console import Console

from agentfault.agents.tool_time import THREAD_NAME, ToolLoop

Post = Callable[[Callable[[], None]], None]
"""Hands a function to the waiting thread, which calls it."""

_PATIENCE = 1.0
"""The seconds for which a tool may go on blocking once its run is cancelled."""

_starting = threading.Lock()


def run(work: Callable[[Post], Coroutine[Any, Any, None]], stop: threading.Event | None = None) -> None:
    """Run `work` on the runner thread, after any that came before, and meanwhile call what it posts.

    An exception in this thread, such as an interrupt, cancels the work and waits for it to clean up. So does
    `stop`, which then raises `CancelledError`.
    """
    if threading.current_thread().name == THREAD_NAME:
        raise RuntimeError("A run cannot start inside a tool, solver or scorer of another run.")
    tools, turn = runner()
    inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
    working = threading.Lock()

    async def in_turn() -> None:
        async with turn:
            with working:
                await work(inbox.put)

    future = asyncio.run_coroutine_threadsafe(in_turn(), tools.loop)
    try:
        future.add_done_callback(lambda _: inbox.put(None))
        while posted := _next(inbox, stop):
            posted()
        future.result()
    finally:
        future.cancel()
        while not working.acquire(timeout=0.1):
            tools.rescue(_PATIENCE)
        working.release()


def _next(inbox: SimpleQueue[Callable[[], None] | None], stop: threading.Event | None) -> Callable[[], None] | None:
    while True:
        if stop and stop.is_set():
            raise CancelledError("The run was stopped.")
        runner()[0].rescue()
        with suppress(Empty):  # A wait without a timeout cannot be interrupted on Windows.
            return inbox.get(timeout=0.1)


def runner() -> tuple[ToolLoop, asyncio.Lock]:
    """The runner's loop, and the lock that evals take in turn. A forked process starts its own."""
    with _starting:
        return _runner(os.getpid())


@cache
def _runner(process: int) -> tuple[ToolLoop, asyncio.Lock]:
    return ToolLoop(), asyncio.Lock()


@contextmanager
def contained(*, logging: bool) -> Iterator[None]:
    """Switch off Inspect's effects on the process for one eval. Afterwards the user's own evals have them all."""
    replaced: dict[tuple[str, str], object] = {
        ("model._model", "platform_init"): _nothing,
        ("_eval.context", "init_logger"): _nothing,
        ("util._display", "_display_type"): "none",
        ("_display.core.active", "_active_display"): _NoDisplay(),
        # Inspect draws each traceback for its log, even that of a limit. In a notebook Rich would show it.
        ("_util.rich", "Console"): partial(Console, force_jupyter=False),
        # Hooks report to other services, and to look for them Inspect imports every installed extension.
        ("hooks._hooks", "get_all_hooks"): list,
        # The response cache knows nothing of faults, and would answer a faulted run with a clean reply.
        ("model._model", "cache_fetch"): _nothing,
        ("model._model", "cache_store"): _nothing,
    }
    if not logging:
        # Only a log shows the git revision, and metrics over the samples.
        replaced["_eval.task.log", "git_context"] = _nothing
        replaced["_eval.task.run", "eval_results"] = lambda *_, **__: (EvalResults(), None)
    with ExitStack() as stack:
        for (module, name), value in replaced.items():
            stack.enter_context(patch.object(import_module(f"inspect_ai.{module}"), name, value))
        yield


def _nothing(*_: object, **__: object) -> None:
    return None


class _NoDisplay:
    """Inspect's display, task display and progress bar in one, showing nothing."""

    print = display_counter = update_task_count = sample_complete = update_metrics = update = complete = _nothing

    @contextmanager
    def task(self, *_: object) -> Iterator[Self]:
        yield self

    progress = suspend_task_app = task

    @asynccontextmanager
    async def task_screen(self, *_: object, **__: object) -> AsyncIterator[TaskScreen]:
        yield TaskScreen()
