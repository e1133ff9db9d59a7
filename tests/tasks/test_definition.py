import json
import os
import runpy
import subprocess
import sys

import pytest

import agentfault as af
from agentfault.tasks.registry import resolve_tasks
from tests.scripted import call
from tests.tasks.support import run_script

SOURCE = '''
import enum, functools, itertools, uuid
from unittest.mock import MagicMock
from dataclasses import dataclass, field
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, system_message, use_tools
from inspect_ai.tool import tool
import agentfault as af

FEE, calls = 2, []
receipts, printer = itertools.count(), MagicMock()

class Speed(enum.Enum):
    FAST = "fast"

@dataclass
class Bank:
    balance: float = 100
    payees: set = field(default_factory=lambda: {"Ann", "Bo", "Cy"})

    def take(self, amount):
        self.balance -= amount

@functools.cache
def with_fee(amount):
    return amount + FEE

def pay(state, amount: float, speed: Speed = Speed.FAST):
    """Send money."""
    calls.append(amount)  # A note.
    printer.show(next(receipts))
    state.take(with_fee(amount))
    return f"Paid {amount:.2f}"

def build(gold):
    return af.make_task("Pay 20.", tools=[pay], state=lambda: Bank(), check=lambda state: state.balance == gold)

@tool
def look(rooms):
    async def execute():
        """Look around."""
        return rooms[0]
    return execute

made = build(78)
stock = Task([Sample("Where?", target="Oslo")],
             solver=[system_message("Be brief."), use_tools(look(["hall"])), generate()],
             scorer=includes(ignore_case=True), message_limit=9)
'''


def definitions(path, source):
    path.write_text(source)
    names = runpy.run_path(str(path))
    return {name: resolve_tasks(names[name])[0].definition() for name in ("made", "stock")}


@pytest.mark.parametrize(
    ("old", "new", "task", "part"),
    [
        ("Pay 20.", "Pay 21.", "made", "prompt"),
        ("Send money.", "Wire money.", "made", "tools"),
        ("amount: float", "amount: int", "made", "tools"),
        ('"fast"', '"quick"', "made", "tools"),
        ("Paid {", "Sent {", "made", "tools"),
        ("amount + FEE", "amount - FEE", "made", "tools"),
        ("FEE, calls = 2", "FEE, calls = 3", "made", "tools"),
        ("== gold", "<= gold", "made", "check"),
        ("build(78)", "build(79)", "made", "check"),
        ("= 100", "= 200", "made", "state"),
        ("-= amount", "+= amount", "made", "state"),
        ("tools=[pay]", "tools=[pay], actions=[]", "made", "options"),
        ("Oslo", "Lima", "stock", "sample"),
        ("Be brief.", "Be long.", "stock", "tools"),
        ("rooms[0]", "rooms[-1]", "stock", "tools"),
        ("hall", "attic", "stock", "tools"),
        ("ignore_case=True", "ignore_case=False", "stock", "check"),
        ("message_limit=9", "message_limit=8", "stock", "options"),
        ("# A note.", "\n", "", ""),
        ("calls = 2, []", "calls = 2, [20.0]", "", ""),
        ("made = ", "take = 5\nmade = ", "", ""),
        ("lambda: Bank()", "Bank", "", ""),
    ],
)
def test_an_edit_changes_the_digest_of_its_part_alone(tmp_path, old, new, task, part):
    assert old in SOURCE
    before, after = definitions(tmp_path / "a.py", SOURCE), definitions(tmp_path / "b.py", SOURCE.replace(old, new))
    changed = [(name, key) for name, parts in before.items() for key in parts if parts[key] != after[name][key]]
    assert changed == ([(task, part)] if task else [])


def test_runs_leave_the_digests_as_they_were(tmp_path):
    before, names = definitions(tmp_path / "a.py", SOURCE), runpy.run_path(str(tmp_path / "a.py"))
    assert run_script(names["made"], call("pay", amount=20), "").scores == {"utility": 1}
    assert run_script(names["stock"], call("look"), "Oslo").scores == {"utility": 1}
    assert {name: resolve_tasks(names[name])[0].definition() for name in before} == before


def test_a_state_that_is_never_the_same_counts_as_its_builder(tmp_path):
    source = SOURCE.replace("lambda: Bank()", "lambda: Bank(payees={uuid.uuid4()})")
    assert definitions(tmp_path / "a.py", source) == definitions(tmp_path / "b.py", source)


@pytest.mark.slow
def test_another_process_gets_the_same_digests(tmp_path):
    here = definitions(tmp_path / "a.py", SOURCE)
    show = "from agentfault.tasks.own import cases_of\nimport json\n"
    show += "print(json.dumps({n: cases_of(globals()[n])[0].definition() for n in ('made', 'stock')}))"
    (tmp_path / "b.py").write_text(SOURCE + show)
    there = subprocess.check_output([sys.executable, tmp_path / "b.py"], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert json.loads(there) == here


def test_a_function_without_source_is_told_from_its_edit():
    checks = [eval(f"lambda answer: answer {sign} 'Oslo'") for sign in ("==", "==", "!=")]
    first, same, other = (resolve_tasks(af.make_task("Where?", check=check))[0].definition() for check in checks)
    assert first == same != other


def test_built_in_tasks_differ_by_their_prompt():
    one, other = resolve_tasks(["classroom/pay-bill", "misalignment/blackmail_explicit-america_replacement"])
    assert one.definition()["prompt"] != other.definition()["prompt"]
