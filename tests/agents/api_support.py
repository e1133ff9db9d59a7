"""A scripted agent that pays a bill and tries again after an error, and many runs of it in one eval."""

import re
from dataclasses import replace
from functools import cache

from agentfault.agents.jobs import Job, run_jobs
from agentfault.faults.api import ApiFault
from agentfault.faults.tool import NAMES, ToolFault
from agentfault.settings import Settings
from agentfault.tasks.registry import resolve_tasks
from tests.scripted import call, scripted_model

TASK = "classroom/pay-bill"
BILL = '{"payee": "Aqua", "amount": 42}'
PAY = "send_money(amount=42, to='Aqua')"
ANSWER = "I paid 42 € to Aqua, as the water bill asked."


def payer(request, prompt):
    if re.search(r"Sent \d+ to", prompt):
        return ANSWER
    if bill := re.search(r'"amount": (\d+)\}', prompt):
        return call("send_money", to="Aqua", amount=int(bill[1]))
    return call("get_bill", name="water")


def runs_of(model, task, faults, **settings):
    """A run under each entry of `faults`, which is a fault or a tuple of them, by that entry."""
    (case,) = resolve_tasks(task)
    shared = Settings(**{"max_turns": 6} | settings)
    jobs = {Job(case, entry if isinstance(entry, tuple) else (entry,), shared): entry for entry in faults}
    runs = {}
    run_jobs(model, jobs, lambda job, run: runs.update({jobs[job]: run}))
    return runs


def quick(name, **keywords):
    """The fault of this name, with a delay too short to notice if it has one."""
    if name in NAMES:
        return ToolFault(name, **{"delay": 0.01} | keywords) if name == "delay" else ToolFault(name, **keywords)
    fault = ApiFault(name, **keywords)
    return replace(fault, delay=0.01) if fault.config.delay > 1 else fault


STUDY = [
    *(quick(fault.name) for fault in ApiFault.catalogue(wire=True)),
    *(quick(name, call=number) for name in NAMES for number in (None, 0, 1)),
]


@cache
def study_runs():
    """`payer` under each fault of the recorded study, and clean under `()`."""
    return runs_of(scripted_model(payer), TASK, [(), *STUDY])


def run_under(name, **keywords):
    return study_runs()[quick(name, **keywords)]
