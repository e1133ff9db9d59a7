"""Doing a study's runs on a Ray cluster that the user has started. Workers run, and the driver alone writes."""

import os
import re
import socket
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any

from agentfault.campaigns.local import Finished, Work, run_locally
from agentfault.campaigns.named_tasks import study_cases
from agentfault.campaigns.outline import outline
from agentfault.campaigns.plan import Plan
from agentfault.campaigns.progress import Recorder
from agentfault.engine.loading import gpus_for, load_model
from agentfault.engine.writing import OUT_OF_MEMORY
from agentfault.settings import Settings
from agentfault.studies.keys import TaskTable
from agentfault.tasks.registry import resolve_tasks

CONNECT_SECONDS = 10
MAX_DEATHS = 3
"""A place whose worker has died this often gets no other."""

MAX_BATCH_RUNS = 256
MAX_GPUS = 2**16


def check_portable(source: dict[str, Any] | None, plan: Plan, *, named: bool = False) -> dict[str, Any]:
    """Return `source`, if workers can load the model, the tasks and the grader. A study file has `named` its tasks."""
    remedy = "or leave out `address` to run in this process."
    if source is None:
        raise ValueError(f"Workers load the model by name. Save this one to a folder that they can read, {remedy}")
    if not isinstance(plan.settings.grader, str | None):
        raise ValueError(f"Workers load the grader by name. Give its name, {remedy}")
    if not named and (own := plan.own_tasks()):
        raise ValueError(f"{own[0]!r} exists only here. Name it in a study file, as 'module:name', {remedy}")
    return source


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Join the cluster at `address`. Ray would start one for "local" or "", so only host:port reaches it."""
    parts = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", str(address))
    if not parts or int(parts[2]) >= 2**16:
        raise ValueError(
            f"address must be the host:port that `ray start --head` printed, such as 'head-node:6379', not "
            f"{address!r:.200}. A campaign never starts a cluster. To run on this machine, leave it out."
        )
    if find_spec("ray") is None:
        raise ValueError("Running on a cluster needs Ray. Install the extra in a clone, with: pip install '.[ray]'")
    _greet(address, parts[1].strip("[]"), int(parts[2]))
    import ray

    if ray.is_initialized():
        raise ValueError("This process has joined a Ray cluster already. Call ray.shutdown() before the campaign.")
    try:
        ray.init(address=address, log_to_driver=False, logging_level="error")
    except (ray.exceptions.RayError, RuntimeError) as error:
        raise ValueError(f"Cannot join the Ray cluster at {address!r}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _greet(address: str, host: str, port: int) -> None:
    """Ray retries for minutes where no head is listening. A head speaks HTTP/2, so it answers with its settings."""
    try:
        with socket.create_connection((host, port), timeout=CONNECT_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):  # It then answers only Ray's own client.
                return
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            problem = None if connection.recv(9)[3:4] == b"\x04" else "another kind of server is there"
    except OSError as error:
        problem = str(error)
    if problem:
        raise ValueError(
            f"No Ray cluster answers at {address!r} ({problem}). Start one with `ray start --head`, and give the "
            "address that it prints."
        )


class ModelActor:
    """What Ray runs as a worker. It holds one model."""

    def load(self, source: dict[str, Any], own: Sequence[TaskTable], definitions: dict[str, Any]) -> None:
        self._own = {case.name: case for case in study_cases(own)} if own else {}
        for name in self._own.keys() & definitions.keys():
            if self._own[name].definition() != definitions[name]:
                raise ValueError(f"A worker has another task {name!r} than the driver. Give both the same code.")
        self._model = load_model(**source)

    def run(self, settings: Settings, work: list[Work]) -> Iterator[Finished]:
        cases = {case.name: case for case in resolve_tasks([self._own.get(item.task, item.task) for item in work])}
        self._model.numerics()
        finished: SimpleQueue[Finished | None] = SimpleQueue()
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(run_locally, self._model, cases, settings, work, finished.put)
            future.add_done_callback(lambda _: finished.put(None))
            while item := finished.get():
                yield item
        future.result()


@dataclass
class _Hired:
    """A worker. It awaits its model, then the runs of `batch`, and nothing while it is idle."""

    actor: Any
    awaited: Any
    batch: list[Work] = field(default_factory=list)


def _gpus_for(source: dict[str, Any]) -> int:
    model = outline(source)
    return gpus_for(model.module.config, model.dtype)


def _places(source: dict[str, Any], needed: Callable[[str], int]) -> dict[tuple[str, int], dict[str, float]]:
    """Where workers go, and what each takes: the GPUs `needed` on its node, or in a cluster without any, a node."""
    import ray

    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    gpus = {node: int(has["GPU"]) for node, has in nodes.items() if has.get("GPU") and source.get("device") != "cpu"}
    if not gpus:
        return {(node, 0): {"num_cpus": has["CPU"]} for node, has in nodes.items() if has.get("CPU")}
    places = {}
    for node, count in gpus.items():
        workers = max(count // needed(node), 1)
        for i in range(workers):
            places[node, i] = {"num_gpus": count // workers, "num_cpus": nodes[node].get("CPU", 0) // workers}
    return places


def run_on_cluster(source: dict[str, Any], recorder: Recorder, own: Sequence[TaskTable] = ()) -> None:
    """Hand out what is left in batches. Each worker runs the twins of its own batch, on its own numerics."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    @cache
    def needed(node: str) -> int:
        if source.get("device_map") != "auto":
            return MAX_GPUS if source.get("device_map") else 1
        on_node = NodeAffinitySchedulingStrategy(node, soft=False)
        return int(ray.get(ray.remote(_gpus_for).options(scheduling_strategy=on_node, num_gpus=1).remote(source)))

    progress = recorder.progress
    definitions = {name: progress.plan.cases[name].definition() for name in progress.plan.own_tasks()}
    hired: dict[tuple[str, int], _Hired] = {}
    deaths: Counter[tuple[str, int]] = Counter()
    # Small studies get small batches, so that every worker has some.
    size = max(1, min(MAX_BATCH_RUNS, progress.counts()[1] // (2 * max(1, len(_places(source, needed))))))
    waiting = progress.pending(size)
    queue: deque[Work] = deque()

    def work_is_waiting() -> bool:
        if not queue and (item := next(waiting, None)):
            queue.append(item)
        return bool(queue)

    last_death = "It has no node with CPUs or GPUs."
    while work_is_waiting() or any(worker.batch for worker in hired.values()):
        for place, resources in _places(source, needed).items():
            if place not in hired and deaths[place] < MAX_DEATHS and queue:
                on_node = NodeAffinitySchedulingStrategy(place[0], soft=False)
                actor = ray.remote(ModelActor).options(scheduling_strategy=on_node, **resources).remote()
                hired[place] = _Hired(actor, actor.load.remote(source, own, definitions))
        if not hired:
            raise ConnectionError(f"The cluster has no worker left. Finished runs are kept. {last_death}")
        for worker in (worker for worker in hired.values() if worker.awaited is None):
            while sum(1 + len(item.draws) for item in worker.batch) < size and work_is_waiting():
                worker.batch.append(queue.popleft())
            if worker.batch:
                worker.awaited = worker.actor.run.remote(progress.plan.settings, worker.batch)

        busy = {worker.awaited: place for place, worker in hired.items() if worker.awaited is not None}
        for awaited in ray.wait(list(busy), timeout=5)[0]:
            place = busy[awaited]
            try:
                _collect(hired[place], recorder)
            except ray.exceptions.RayError as error:
                # A GPU may be too full for a worker, as when the driver's own model is on it.
                full = isinstance(getattr(error, "cause", None), OUT_OF_MEMORY) and not hired[place].batch
                if isinstance(error, ray.exceptions.RayTaskError) and not full:
                    raise error.cause from error
                worker = hired.pop(place)
                ray.kill(worker.actor)
                deaths[place] += MAX_DEATHS if full else 1
                last_death = f"The last one ended with: {error}"
                for item in worker.batch:
                    draws = tuple(draw for draw in item.draws if draw.run_id not in progress.run_ids)
                    if draws or (item.task, item.offset) not in progress.twins:
                        queue.append(replace(item, draws=draws))


def _collect(worker: _Hired, recorder: Recorder) -> None:
    import ray

    if not worker.batch:
        ray.get(worker.awaited)
    elif (reference := next(worker.awaited, None)) is not None:
        recorder.keep(ray.get(reference))
        return
    worker.awaited, worker.batch = None, []
