"""The engine's thread: takes requests from any thread, and steps them until they end."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import torch

from agentfault.engine.architectures import context_length
from agentfault.engine.identity import state
from agentfault.engine.memo import Memo, question
from agentfault.engine.probe import set_up
from agentfault.engine.requests import ENGINES, ContextError, Reply, Request
from agentfault.engine.writing import Writing
from agentfault.errors import unknown, whole_number
from agentfault.faults.base import Fault, at_site
from agentfault.faults.resolving import resolve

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
        self._memo = Memo()
        self.state = self.call(lambda: state(module))
        self.setup = self.call(lambda: set_up(module, memory))

    def submit(self, request: Request) -> Future[Reply]:
        """Queue a request. Cancelling the future stops it after the current pass."""
        if request.engine not in ENGINES:
            raise unknown("engine", request.engine, ENGINES)
        whole_number("max_tokens", request.max_tokens, low=1)
        self.check_length(len(request.prompt))
        request = replace(request, faults=resolve(self._module, request.faults) if request.faults else ())
        self.check(request.faults)
        places = self.setup.runner.places
        for bounds in (request.watch.clip, request.watch.clip_first):
            if bounds is not None and (len(bounds) != len(places.names) or not all(bound >= 0 for bound in bounds)):
                raise ValueError(
                    f"Clipping needs a bound of at least 0 for each of this model's {len(places.names)} watched "
                    f"places. It got {len(bounds)}: {bounds!r:.100}."
                )
        writing = Writing(request, context_length(self._module), self._ends, places)
        with self._lock:
            self._waiting.append(writing)
            if not self._stepping:
                self._thread.submit(self._step)
                self._stepping = True
        return writing.future

    def check(self, faults: Iterable[Fault]) -> None:
        """Refuse the faults that this model cannot take exactly."""
        for fault in () if self.setup.shortcuts else at_site(faults, "weight", "cache"):
            if fault.site == "cache" or not fault.lasting:
                raise ValueError(
                    f"This model cannot take {fault!r:.200}. It runs without shortcuts, since {self.setup.why_none}, "
                    "and a prompt read in two parts would then round unlike its twin's. "
                    "Use an ActivationFlip, or a weight fault without start and stop."
                )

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
        full = False
        for writing in queue:
            try:
                asked = question(writing) if writing.request.reuse else None
                if writing.future.cancelled():
                    pass
                elif asked and (reply := self._memo.find(asked)):
                    if writing.request.on_tokens:
                        writing.request.on_tokens(list(reply.token_ids))
                    writing.future.set_result(reply)
                elif full or (asked and asked in map(question, self._active)):
                    continue
                elif self.setup.runner.start(writing):
                    self._active.append(writing)
                else:
                    full = True
                    continue
            except Exception as error:
                writing.fail(error)
            with self._lock:
                self._waiting.remove(writing)

    def _pass(self) -> None:
        writings = self.setup.runner.pick(self._active)
        try:
            written = self.setup.runner.step(writings)
        except Exception as error:
            for writing in writings:
                writing.fail(error)
            return
        for writing, tokens in zip(writings, written, strict=True):
            try:
                if tokens and writing.request.on_tokens:
                    writing.request.on_tokens(tokens)
            except Exception as error:
                writing.fail(error)

    def _retire(self) -> None:
        for writing in [writing for writing in self._active if writing.stop_reason or writing.future.done()]:
            self._active.remove(writing)
            try:
                self.setup.runner.finish(writing)
                if not writing.future.done():
                    reply = writing.reply()
                    self._memo.add(writing, reply)
                    writing.future.set_result(reply)
            except Exception as error:
                writing.fail(error)
