"""A run has exactly the faults of the blocks around it, or is refused."""

import asyncio
import contextvars
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import agentfault as af
from tests.tiny import tiny_model

TASK = af.make_task("Say something.", check=lambda answer: True)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def faults(model):
    return [*af.sample_faults(model, 2), af.ApiFault("llm_empty_single")]


def faults_of_run(model):
    return af.run_agent(model, TASK, max_tokens=1).faults


def in_own_block(model, *own):
    with af.inject(model, own):
        return faults_of_run(model)


@pytest.mark.parametrize("which", [0, 2])
def test_a_worker_thread_needs_a_block_of_its_own(model, faults, which):
    with af.inject(model, faults[which]), ThreadPoolExecutor(1) as pool:
        with pytest.raises(ValueError, match=r"open the inject\(\) block in this worker.*with inject\(model\)"):
            pool.submit(faults_of_run, model).result()
        assert pool.submit(in_own_block, model).result() == ()
        assert pool.submit(in_own_block, model, faults[1]).result() == (faults[1],)
        assert pool.submit(faults_of_run, tiny_model()).result() == ()
    assert faults_of_run(model) == ()


def test_coroutines_have_their_own_blocks_and_those_around_them(model, faults):
    async def one(fault):
        with af.inject(model, fault):
            await asyncio.sleep(0)
            return await asyncio.to_thread(faults_of_run, model)

    async def both():
        with af.inject(model, faults[2]):
            return await asyncio.gather(one(faults[0]), one(faults[1]))

    assert asyncio.run(both()) == [(faults[0], faults[2]), (faults[1], faults[2])]


def test_a_block_left_open_by_a_finished_task_is_its_threads(model, faults):
    block = af.inject(model, faults[0])

    async def cell():
        block.__enter__()

    asyncio.run(cell())
    try:
        assert faults_of_run(model) == (faults[0],)
    finally:
        block.__exit__()


def test_a_block_that_is_entered_again_does_not_reach_an_old_context(model, faults):
    block = af.inject(model, faults[0])
    with block:
        old = contextvars.copy_context()
    with block, ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="Another thread"):
        pool.submit(old.run, faults_of_run, model).result()


@pytest.mark.parametrize("kind", [af.BitFlip, af.StuckAt])
def test_faults_are_compared_a_number_of_times_that_grows_with_their_number(model, kind, monkeypatch):
    drawn = af.sample_faults(model, 600, bits=[0, 1, 2])
    many = drawn if kind is af.BitFlip else [kind(fault.parameter, fault.index, fault.bits, 1) for fault in drawn]
    compared, equals = [], kind.__eq__
    monkeypatch.setattr(kind, "__eq__", lambda a, b: compared.append(1) or equals(a, b))
    with af.inject(model, many):
        run = af.run_agent(model, TASK, max_tokens=2)
    assert len(run.faults) == 600 and len(repr(run)) < 10_000
    assert len(compared) < 20 * 600


WITHOUT_TORCH = """
import sys
import agentfault as af
from agentfault.bits import WeightChange
from agentfault.faults.inject import Injection, injected
from agentfault.faults.kinds import parse_faults

class StandIn:
    def _inject(self, faults):
        return Injection(self, faults, [WeightChange("w", (0,), "bfloat16", 0x3F80, 0x7F80)])

one, other, tool = StandIn(), StandIn(), af.ToolFault("error")
faults = parse_faults("BitFlip('w', 0, 14), BitErrors(1e-9), CacheFlip(0, 'key', (0, 0), 14)")
with af.inject(one, faults) as block, af.inject("mockllm/model", tool):
    assert (injected(one), injected(other), injected("mockllm/model")) == (faults, (), (tool,))
    assert "0x7F80  inf" in repr(block)
assert injected(one) == () and not {"torch", "inspect_ai"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_a_model_without_weights_takes_faults_without_torch():
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], check=True)
