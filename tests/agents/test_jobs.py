"""Many jobs: order, concurrency, cancellation and memory."""

import _thread
import gc
import sys
import threading
import weakref
from concurrent.futures import Future

import pytest

import agentfault as af
from agentfault.agents import jobs as runner
from agentfault.agents.jobs import Job, run_jobs
from agentfault.settings import Settings
from agentfault.tasks.registry import resolve_tasks
from tests.agents.bank import FAULT, OTHER, bank
from tests.scripted import call, scripted_model


def jobs_over(tasks, count):
    """Jobs that take the tasks and the faults in turn. A job's run seed is its number."""
    cases, faults = resolve_tasks(tasks), [(), (FAULT,), (OTHER,)]
    return [Job(cases[n % len(cases)], faults[n % 3], Settings(run_seed=n)) for n in range(count)]


@pytest.mark.parametrize("suites", [1, 4])
def test_each_job_runs_once_in_order_with_its_own_faults_and_state(suites, monkeypatch):
    monkeypatch.setattr(runner, "CHUNK", 5)
    model = scripted_model(lambda request, _: "Done." if request.noise[-1] else call("pay", amount=request.noise[0]))
    jobs, done = jobs_over([bank(name=f"bank{n}") for n in range(suites)], 12), []
    run_jobs(model, iter(jobs), lambda job, run: done.append((job, run, threading.current_thread())), concurrency=3)
    assert sorted(job.settings.run_seed for job, _, _ in done) == list(range(12))
    for job, run, thread in done:
        assert (run.task, run.faults, thread) == (job.case.name, job.faults, threading.current_thread())
        assert sum(effect.before - effect.after for effect in run.effects) == job.settings.run_seed
    requests = model.engine.requests
    assert all(request.faults == jobs[request.noise[0]].faults for request in requests)
    assert [request.noise[0] for request in sorted(requests, key=lambda r: r.priority)][::2] == list(range(12))


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [([bank()], 3), ([bank(name="a"), bank(name="b")], 3), ([bank(max_samples=2)], 2)],
)
def test_the_batch_is_kept_full_and_no_fuller(tasks, expected):
    """The oldest request is answered only when the batch is full, so a runner that lets it drain would hang."""
    held, peak, count = [], [], 9

    def script(request, _):
        held.append((request, future := Future()))
        peak.append(len(held))
        assert request.noise[0] < len(peak) + expected - 1
        while held and (len(held) == expected or len(peak) == count):
            oldest, answer = held.pop(0)
            answer.set_result(model.engine.reply(oldest, "Done."))
        return future

    model, done = scripted_model(script), []
    run_jobs(model, jobs_over(tasks, count), lambda job, _: done.append(len(peak) - len(done)), concurrency=3)
    assert (len(done), max(peak)) == (count, expected)


def stall_after_first(pending, then=lambda: None):
    def script(request, _):
        if request.noise[0] == 0:
            return "Done."
        pending.append(Future())
        then()
        return pending[-1]

    return scripted_model(script)


@pytest.mark.parametrize("suites", [1, 2])
def test_an_exception_in_on_run_stops_everything(suites):
    def full_disk(job, run):
        raise OSError("disk full")

    model = stall_after_first(pending := [])
    with pytest.raises(OSError, match="disk full"):
        run_jobs(model, jobs_over([bank(name=f"b{n}") for n in range(suites)], 20), full_disk, concurrency=3)
    assert 1 <= len(pending) <= 3
    assert all(future.cancelled() for future in pending)
    assert af.run_agent(model, bank()).turns[0].text == "Done."


def test_an_interrupt_cancels_the_request_and_the_next_run_works():
    model = stall_after_first(pending := [], _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt), af.inject(model, FAULT):
        af.run_agent(model, bank(), run_seed=1)
    assert [future.cancelled() for future in pending] == [True]
    assert af.run_agent(model, bank()).faults == ()


def test_an_error_in_one_suite_does_not_leave_the_others_waiting():
    def script(request, _):
        return 1 / 0 if request.noise[0] == 1 else Future()

    with pytest.raises(ZeroDivisionError):
        run_jobs(scripted_model(script), jobs_over([bank(name="a"), bank(name="b")], 8), print, concurrency=2)


def test_a_tool_that_exits_does_not_take_the_runner_with_it():
    def leave():
        """Leave."""
        sys.exit("gone")

    model = scripted_model([call("leave"), "Done."])
    with pytest.raises(BaseExceptionGroup, check=lambda group: group.subgroup(SystemExit)):
        af.run_agent(model, af.make_task("Go.", tools=[leave], check=lambda answer: True))
    assert len(af.run_agent(model, bank()).turns) == 2


def test_finished_runs_and_their_environments_are_let_go():
    class State:
        def __init__(self):
            self.value = 0

    states, turns, alive = [], [], []

    def check(state):
        states.append(weakref.ref(state))
        return True

    def on_run(job, run):
        turns.append(weakref.ref(run.turns[0]))
        if len(turns) == 30:
            gc.collect()
            alive.append(sum(turn() is not None for turn in turns))

    task = af.make_task("Hi.", state=State, check=check)
    run_jobs(scripted_model(["Hi."]), jobs_over(task, 40), on_run, concurrency=2)
    gc.collect()
    assert alive[0] <= 4
    assert sum(state() is not None for state in states) <= 2
