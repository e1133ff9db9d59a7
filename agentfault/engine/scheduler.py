"""The engine's thread: takes requests from any thread, and steps them until they end."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch

from agentfault.engine.architectures import context_length
from agentfault.engine.probe import set_up
from agentfault.engine.requests import ENGINES, ContextError, Reply, Request
from agentfault.engine.weights import checksum
from agentfault.engine.writing import Writing
from agentfault.errors import unknown, whole_number
from agentfault.faults.sites import resolve

T = TypeVar("T")


class Engine:
    """Writes replies with the weights that `module` has now. `ends` says whether a reply is complete."""

    def __init__(self, module: Any, ends: Callable[[list[int]], bool], memory: int) -> None:
        self._module, self._ends = module, ends
        self._thread = ThreadPoolExecutor(1, "agentfault-engine")
        self._lock = threading.Lock()
        self._waiting: list[Writing] = []
        self._active: list[Writing] = []
        self._stepping = False
        self.checksum = self.call(lambda: checksum(module))
        self.setup = self.call(lambda: set_up(module, memory))

    def submit(self, request: Request) -> Future[Reply]:
        """Queue a request. Cancelling the future stops it after the current pass."""
        if request.engine not in ENGINES:
            raise unknown("engine", request.engine, ENGINES)
        whole_number("max_tokens", request.max_tokens, low=1)
        self.check_length(len(request.prompt))
        request = replace(request, faults=resolve(self._module, request.faults) if request.faults else ())
        writing = Writing(request, context_length(self._module), self._ends)
        with self._lock:
            self._waiting.append(writing)
            if not self._stepping:
                self._thread.submit(self._step)
                self._stepping = True
        return writing.future

    def check_length(self, n_tokens: int) -> None:
        context = context_length(self._module)
        if whole_number("The prompt's length", n_tokens, low=1) >= context:
            raise ContextError(
                f"The prompt has {n_tokens:,} tokens, and the model's context holds {context:,} with the reply. "
                f"Shorten it to at most {context - 1:,}, or use a model with a longer context."
            )

    def call(self, work: Callable[[], T]) -> T:
        """Do `work` on the engine's thread, between two passes."""
        return self._thread.submit(torch.no_grad()(work)).result()

    def _step(self) -> None:
        with torch.no_grad():
            self._retire()
            self._admit()
            if self._active:
                self._pass()
                self._retire()
        with self._lock:
            self._stepping = bool(self._waiting or self._active)
            if self._stepping:
                self._thread.submit(self._step)

    def _admit(self) -> None:
        with self._lock:
            queue = sorted(self._waiting, key=lambda writing: writing.request.priority)
        for writing in queue:
            try:
                if not writing.future.cancelled():
                    if not self.setup.runner.start(writing):
                        return
                    self._active.append(writing)
            except Exception as error:
                _fail(writing, error)
            with self._lock:
                self._waiting.remove(writing)

    def _pass(self) -> None:
        writings = self.setup.runner.pick(self._active)
        try:
            written = self.setup.runner.step(writings)
        except Exception as error:
            for writing in writings:
                _fail(writing, error)
            return
        for writing, tokens in zip(writings, written, strict=True):
            try:
                if tokens and writing.request.on_tokens:
                    writing.request.on_tokens(tokens)
            except Exception as error:
                _fail(writing, error)

    def _retire(self) -> None:
        for writing in [writing for writing in self._active if writing.stop_reason or writing.future.done()]:
            self._active.remove(writing)
            try:
                self.setup.runner.finish(writing)
                if not writing.future.done():
                    writing.future.set_result(writing.reply())
            except Exception as error:
                _fail(writing, error)


def _fail(writing: Writing, error: Exception) -> None:
    with suppress(InvalidStateError):  # Cancelled meanwhile.
        writing.future.set_exception(error)
