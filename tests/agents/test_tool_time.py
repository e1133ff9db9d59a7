"""Tools that never return."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import anyio
import pytest
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.model import get_model
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import ToolDef

import agentfault as af
from agentfault.agents.eval_thread import runner
from tests.scripted import call, scripted_model
from tests.tasks.support import results, run_script, run_scripts

pytestmark = pytest.mark.slow


def sleep(seconds: float):
    time.sleep(seconds)


def spin(seconds: float):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


async def wait(seconds: float):
    await asyncio.sleep(seconds)


async def block(seconds: float):
    await asyncio.sleep(0)
    time.sleep(seconds)


async def block_in_a_task(seconds: float):
    async with anyio.create_task_group() as group:
        group.start_soon(block, seconds)


async def block_in_a_deadline(seconds: float):
    with anyio.fail_after(0.1):
        await block(seconds)


async def block_in_a_thread(seconds: float):
    await asyncio.to_thread(time.sleep, seconds)


def inspect_task(tool, *setup, **options):
    defined = ToolDef(tool, description="Wait.", parameters={"seconds": "How long."})
    return Task([Sample("Wait.")], solver=[*setup, use_tools(defined), generate()], metadata={"agentfault": options})


@pytest.mark.parametrize("tool", [sleep, spin, wait, block, block_in_a_task, block_in_a_thread])
def test_a_call_past_its_limit_fails_and_the_run_goes_on(tool):
    made = af.make_task("Wait.", tools=[tool], check=lambda answer: answer == "Done.", tool_timeout=0.5)
    script = call(tool.__name__, seconds=5e8), call(tool.__name__, seconds=0), "Done."
    for task in [made, inspect_task(tool, tool_timeout=0.5)] if tool in (wait, block) else [made]:
        run = run_script(task, *script)
        assert [result.failure for result in results(run)] == ["tool_error", None]
        assert "did not finish within 0.5 s" in results(run)[0].text
        assert run.turns[-1].text == "Done."


@pytest.mark.parametrize("tool", [block, block_in_a_task, block_in_a_deadline])
def test_a_stopped_tool_leaves_no_task_for_anyio_to_cancel_for_ever(tool):
    """It would try on every turn of the loop, which takes a core and slows every later run."""
    started = []

    def noting(*arguments, **options):
        started.append(factory(*arguments, **options))
        return started[-1]

    factory = (loop := runner()[0].loop).get_task_factory()
    loop.set_task_factory(noting)
    try:
        run = run_script(inspect_task(tool, tool_timeout=0.5), call(tool.__name__, seconds=5e8), "")
    finally:
        loop.set_task_factory(factory)
    assert "did not finish" in results(run)[0].text
    assert started and [task for task in started if not task.done()] == []


def test_a_stopped_tool_does_nothing_more_when_it_wakes():
    wake, ended, late = threading.Event(), threading.Event(), []

    def slow():
        try:
            wake.wait()
            late.append("acted")
        finally:
            ended.set()

    run_script(af.make_task("Go.", tools=[slow], check=lambda answer: True, tool_timeout=0.2), call("slow"), "")
    wake.set()
    assert ended.wait(60)
    assert late == []


def test_a_call_is_not_charged_for_the_time_that_another_run_blocks():
    started = asyncio.Event()

    async def hog():
        await started.wait()
        time.sleep(5e8)

    async def patient():
        started.set()
        for _ in range(50):
            await asyncio.sleep(0)

    tasks = [
        af.make_task("Go.", name=tool.__name__, tools=[tool], check=lambda answer: True, tool_timeout=limit)
        for tool, limit in ((hog, 2), (patient, 1))
    ]
    runs = run_scripts(tasks, {name: [call(name), ""] for name in ("hog", "patient")})
    assert [results(runs[name])[0].failure for name in ("hog", "patient")] == ["tool_error", None]


def test_a_call_is_not_charged_for_the_time_that_a_model_writes():
    async def consult():
        return (await get_model().generate("Advice?")).completion

    def script(request, prompt):
        if "Advice?" not in prompt:
            return "" if request.noise[-1] else call("consult")
        threading.Timer(1, (reply := Future()).set_result, [model.engine.reply(request, "Rest.")]).start()
        return reply

    model = scripted_model(script)
    run = af.run_agent(model, af.make_task("Ask.", tools=[consult], check=lambda answer: True, tool_timeout=0.5))
    assert results(run)[0].text == "Rest."


def test_a_tool_runs_in_the_thread_of_its_solver():
    opened = []

    async def connect(state, generate):
        opened.append(sqlite3.connect(":memory:"))
        return state

    async def query(seconds: float):
        return opened[0].execute("select 7").fetchone()[0]

    run = run_script(inspect_task(query, solver(lambda: connect)()), call("query", seconds=0), "")
    assert results(run)[0].text == "7"


INTERRUPTED = """
import _thread, signal, threading
import agentfault as af
from tests.agents.test_tool_time import *

signal.signal(signal.SIGINT, signal.default_int_handler)
for hang in (block, wait, spin, block_in_a_thread):
    async def tool(seconds: float):
        threading.Timer(0.1, _thread.interrupt_main).start()
        await hang(seconds)

    try:
        run_script(inspect_task(tool, tool_timeout=None), call("tool", seconds=5e8), "")
    except KeyboardInterrupt:
        print(run_script(af.make_task("Hi.", check=lambda answer: True), "Hello.").scores["utility"])
"""


def test_an_interrupt_ends_the_run_quietly_and_later_runs_work_and_the_process_exits():
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", INTERRUPTED], cwd=root, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, ["1.0"] * 4, "")
