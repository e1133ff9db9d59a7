"""The engine's thread: takes requests from any thread, and steps them until they end."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import torch

from agentfault.engine.architectures import context_length
from agentfault.engine.identity import state
from agentfault.engine.probe import set_up
from agentfault.engine.requests import ContextError, Reply, Request, Watch
from agentfault.engine.writing import OUT_OF_MEMORY, Writing
from agentfault.errors import unknown, whole_number
from agentfault.faults.base import Fault, at_site
from agentfault.faults.resolving import resolve
from agentfault.settings import ENGINES

T = TypeVar("T")

KEPT_REPLIES = 2048
"""Clean replies are remembered, for the requests that faulted runs share with their twins and with each other."""


class Engine:
    """Writes replies with the weights that `module` has now. `ends` says whether a reply is complete."""

    def __init__(self, module: Any, ends: Callable[[list[int]], bool], memory: int) -> None:
        self._module, self._ends = module, ends
        self._thread = ThreadPoolExecutor(1, "agentfault-engine")
        self._lock = threading.Lock()
        self._waiting: list[Writing] = []
        self._active: list[Writing] = []
        self._stepping = False
        self._memo: OrderedDict[Hashable, Reply] = OrderedDict()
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
                asked = _question(writing) if writing.request.reuse else None
                if writing.future.cancelled():
                    pass
                elif asked and (reply := self._memo.get(asked)):
                    self._memo.move_to_end(asked)
                    if writing.request.on_tokens:
                        writing.request.on_tokens(list(reply.token_ids))
                    writing.future.set_result(reply)
                elif full or (asked and asked in map(_question, self._active)):
                    continue
                elif self.setup.runner.start(writing):
                    self._active.append(writing)
                else:
                    full = True
                    continue
            except Exception as error:
                if isinstance(error, OUT_OF_MEMORY) and self._retry():
                    return
                writing.fail(error)
            with self._lock:
                self._waiting.remove(writing)

    def _pass(self) -> None:
        writings = self.setup.runner.pick(self._active)
        try:
            self.setup.runner.step(writings)
        except Exception as error:
            if not (isinstance(error, OUT_OF_MEMORY) and self._retry()):
                for writing in writings:
                    writing.fail(error)
            return
        for writing in writings:
            try:
                writing.tell()
            except Exception as error:
                writing.fail(error)

    def _retry(self) -> bool:
        """Send the replies in progress back to the queue, if the runner can do with less memory."""
        if not self.setup.runner.shrink():
            return False
        for writing in self._active:
            writing.begin()
            self.setup.runner.finish(writing)
        with self._lock:
            self._waiting[:0], self._active = self._active, []
        return True

    def _retire(self) -> None:
        for writing in [writing for writing in self._active if writing.stop_reason or writing.future.done()]:
            self._active.remove(writing)
            try:
                self.setup.runner.finish(writing)
                if not writing.future.done():
                    reply = writing.reply()
                    if asked := _question(writing):
                        self._memo[asked] = reply
                        if len(self._memo) > KEPT_REPLIES:
                            self._memo.popitem(last=False)
                    writing.future.set_result(reply)
            except Exception as error:
                writing.fail(error)


def _question(writing: Writing) -> Hashable | None:
    """All that decides a reply which no fault or guard touches. None for any other, and for the plain engine's."""
    request = writing.request
    if request.engine != "fast" or writing.timeline.faults or writing.tap.clips or request.watch != Watch():
        return None
    return request.prompt, request.max_tokens, request.decoding, request.noise if request.temperature else ()
