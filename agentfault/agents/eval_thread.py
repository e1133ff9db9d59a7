"""The one thread that runs Inspect, which allows one eval in a process, and the way out of a tool that blocks it.

Tools run on the event loop, as they do in Inspect, so they may use whatever their task's solver opened. One that waits
with `await` is cancelled. One that blocks the loop's thread cannot be, so the loop moves on to a new thread.
"""

import asyncio
import ctypes
import math
import os
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import cache
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

THREAD_NAME = "agentfault-runner"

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


def runner() -> tuple["ToolLoop", asyncio.Lock]:
    """The runner's loop, and the lock that evals take in turn. A forked process starts its own."""
    with _starting:
        return _runner(os.getpid())


@cache
def _runner(process: int) -> tuple["ToolLoop", asyncio.Lock]:
    return ToolLoop(), asyncio.Lock()


class OverdueError(Exception):
    """A call did not end within its limit."""


class _Abandoned(BaseException):
    """Raised in a thread that the loop has left, so that its tool does nothing more."""


@dataclass(eq=False)
class _Call:
    limit: float
    over: asyncio.Future[None]
    held: float = 0  # For how many seconds this call has kept the loop to itself.
    abandoned: bool = False


_call: ContextVar[_Call | None] = ContextVar("agentfault_call", default=None)


class ToolLoop:
    """An event loop in a daemon thread."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(_Daemons())
        self.loop.set_task_factory(self._task)
        self._held = 0.0
        self._steps: dict[int, tuple[_Call, float, Any]] = {}
        self._start()

    async def call(self, work: Callable[[], Coroutine[Any, Any, Any]], limit: float, idle: Callable[[], float]) -> Any:
        """The result of `work`, or `OverdueError`. Seconds that are `idle`, or that other calls block, do not count."""
        call, context = _Call(limit, self.loop.create_future()), copy_context()
        context.run(_call.set, call)
        task = context.run(self.loop.create_task, work())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        task.add_done_callback(lambda _: _end(call))
        start, left = monotonic() - self._held, limit
        try:
            while left > 0 and not call.over.done():
                await asyncio.wait([call.over], timeout=min(max(left, 0.01), 3600))
                left = limit - (monotonic() - self._held + call.held - start - idle())
            if call.abandoned or not task.done():
                raise OverdueError
            return task.result()
        finally:
            task.cancel()

    def rescue(self, patience: float = math.inf) -> None:
        """From another thread: leave a tool that has blocked the loop for its limit, or for `patience` seconds."""
        for thread, step in list(self._steps.items()):
            call, since, task = step
            blocked = monotonic() - since
            if blocked < max(min(call.limit - call.held, patience), 0.05) or not self._steps.pop(thread, None):
                continue
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Abandoned))
            self._held += blocked
            call.held += blocked
            with suppress(RuntimeError):  # Since Python 3.14 the running task belongs to the thread.
                asyncio._leave_task(self.loop, task)
            self.loop._thread_id = None  # type: ignore[attr-defined]
            call.abandoned = True
            # The task takes no further step, so it is ended as a mere future. anyio would cancel it in a busy loop.
            self.loop.call_soon_threadsafe(asyncio.Future.cancel, task)
            self.loop.call_soon_threadsafe(_end, call)
            self._start()

    def _start(self) -> None:
        def serve() -> None:
            while True:
                # A tool that calls exit() stops the loop, although its task has the exception and passes it on.
                with suppress(SystemExit, KeyboardInterrupt):
                    self.loop.run_forever()

        threading.Thread(target=serve, name=THREAD_NAME, daemon=True).start()

    def _task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        """A call's own task is watched, and so is every task that it starts."""
        call = _call.get()
        return asyncio.Task(_Watched(coroutine, self, call) if call else coroutine, loop=loop, **options)

    def step(self, call: _Call, advance: Callable[..., Any], *arguments: Any) -> Any:
        """Advance a coroutine to its next `await`. Whoever takes the step out of `_steps` has the loop afterwards."""
        thread, since = threading.get_ident(), monotonic()
        if thread in self._steps:  # nest_asyncio lets a tool run the loop inside its own step.
            return advance(*arguments)
        try:
            try:
                self._steps[thread] = call, since, asyncio.current_task()
                return advance(*arguments)
            finally:
                if not self._steps.pop(thread, None):
                    threading.Event().wait()
                self._held += (blocked := monotonic() - since)
                call.held += blocked
        except _Abandoned:
            threading.Event().wait()  # To return would run the loop in two threads.


def _end(call: _Call) -> None:
    if not call.over.done():
        call.over.set_result(None)


class _Watched(Coroutine[Any, Any, Any]):
    def __init__(self, coroutine: Coroutine[Any, Any, Any], runner: ToolLoop, call: _Call) -> None:
        self._coroutine, self._runner, self._call = coroutine, runner, call

    def send(self, value: Any) -> Any:
        return self._runner.step(self._call, self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._runner.step(self._call, self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)


class _Daemons(ThreadPoolExecutor):
    """For `asyncio.to_thread`. Calls that hang would fill a pool, and the process would wait for them at exit."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(function(*arguments, **keywords))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future
