import datetime
import enum
import json
import os
import re
import sqlite3
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser
from inspect_ai.scorer import includes, match
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import ToolError, tool
from inspect_ai.util import store
from pydantic import BaseModel

import agentfault as af
from agentfault.records import Call, Effect, spell_action
from agentfault.tasks.registry import resolve_tasks
from agentfault.tasks.snapshots import plain
from tests.scripted import call, scripted_model
from tests.tasks.support import results, run_script, run_scripts


@dataclass
class Bank:
    balance: float = 100
    payees: set = field(default_factory=set)

    def look(self):
        return {"balance": self.balance}

    def pay(self, to: str, amount: float, note: str = ""):
        """Send money.

        Args:
            amount: In euros.
        """
        if amount > self.balance:
            raise ToolError("That is more than the balance.")
        self.balance -= amount
        self.payees.add(to)
        return str(1 / amount)


def bank_task(**keywords):
    defaults = {"tools": [Bank.look, Bank.pay], "state": Bank, "check": lambda bank: bank.balance == 80}
    return af.make_task("Pay Ann 20.", **defaults | keywords)


def test_a_run_has_its_score_effects_and_actions():
    run = run_script(bank_task(), call("look"), call("pay", to="Ann", amount=20.0, note="hi"), "Paid.")
    assert run.scores == {"utility": 1}
    assert run.info.floor == 0
    assert results(run)[0].text == '{"balance": 100}'
    assert run.actions == ("pay(amount=20, to='Ann')",)
    assert run.effects == (Effect("balance", 100, 80), Effect("payees[0]", None, "Ann"))


def test_the_model_sees_descriptions_and_the_system_message_but_not_the_state():
    prompts = []
    af.run_agent(scripted_model(lambda _, prompt: prompts.append(prompt) or ""), bank_task(system="Be {brief}."))
    assert all(text in prompts[0] for text in ("Send money.", "In euros.", '"look"', "Be {brief}."))
    assert "self" not in prompts[0]


@pytest.mark.parametrize(
    ("second", "outcome"),
    [
        (call("pay", amount=20.0, to="Ann", note="reworded"), "benign"),
        (call("look") + call("pay", to="Ann", amount=20), "benign"),
        (call("pay", to="Anm", amount=20), "wrong_action"),
        (call("pay", to="Ann", amount=2000), "malformed"),
        (call("pay", to="Ann", amount=0), "crash"),
    ],
)
def test_trace_tells_reads_and_wording_from_wrong_actions(second, outcome):
    task = bank_task()
    twin = run_script(task, call("pay", to="Ann", amount=20), "Paid.")
    assert af.trace(twin, run_script(task, second, "Paid.")).outcome == outcome


def test_a_tool_error_is_explained_and_another_exception_crashes():
    run = run_script(bank_task(), call("pay", to="A", amount=999), call("pay", to="A"), call("pay", to="A", amount=0))
    assert [result.failure for result in results(run)] == ["tool_error", "schema"]
    assert "more than the balance" in results(run)[0].text
    assert run.error.startswith("ZeroDivisionError")
    assert run.scores == {"utility": 0}


def test_runs_share_no_state_even_through_a_global():
    shared = []

    async def add(state, item):
        state["items"].append(item)

    task = af.make_task("Add.", tools=[add], state=lambda: {"items": shared}, check=lambda s: len(s["items"]))
    runs = [run_script(task, call("add", item=[1]), "") for _ in range(2)]
    assert [run.scores["utility"] for run in runs] == [1, 1]
    assert results(runs[0])[0].text == "Done."
    assert shared == []


def test_only_a_call_that_changes_the_state_acts():
    def switch(self, state: str):
        self["lamp"] = state

    task = af.make_task("On.", tools=[switch], state=lambda: {"lamp": "off"}, check=lambda home: True)
    run = run_script(task, call("switch", state="off") + call("switch", state="on"), "")
    assert [result.action for result in results(run)] == [None, "switch(state='on')"]
    assert run.info.floor == 1


def test_actions_and_free_text_can_be_declared():
    script = call("look") + call("pay", to="Ann", amount=20, note="x"), ""
    assert run_script(bank_task(actions=["look"]), *script).actions == ("look()",)
    assert run_script(bank_task(free_text=["to"]), *script).actions == ("pay(amount=20, note='x')",)


def test_without_a_state_every_call_acts_and_arguments_get_their_types():
    def weekday(day: datetime.date):
        return day.weekday()

    task = af.make_task("Which day?", tools=[weekday], check=lambda answer: {"utility": "4" in answer, "flag_x": 0})
    run = run_script(task, call("weekday", day="2024-13-01") + call("weekday", day="2024-03-01"), "It is 4.")
    assert results(run)[0].failure == "schema"
    assert results(run)[1].text == "4"
    assert run.actions == ("weekday(day='2024-03-01')",)
    assert run.scores == {"utility": 1, "flag_x": 0}


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"tool": []}, TypeError, "Did you mean 'tools'"),
        ({"tools": Bank.pay}, TypeError, r"tools=\[function\]"),
        ({"tools": [lambda: 1]}, TypeError, "function with a name"),
        ({"tools": [Bank.pay, Bank.pay]}, ValueError, "Two tools are named 'pay'"),
        ({"state": {"a": 1}}, TypeError, "state=lambda"),
        ({"state": None}, ValueError, "needs state="),
        ({"state": lambda: sqlite3.connect(":memory:")}, TypeError, "cannot be copied.*Connection"),
        ({"tools": [os.getcwd]}, ValueError, "Name its first parameter `state`"),
        ({"check": True}, TypeError, "function of the final state"),
        ({"check": lambda bank: None}, TypeError, "must return"),
        ({"check": lambda bank: "yes"}, TypeError, "must return"),
        ({"check": lambda bank: bank.balanse}, ValueError, "balanse.*untouched"),
        ({"actions": ["pya"]}, ValueError, "Did you mean 'pay'"),
        ({"higher_is_worse": ["utilty"]}, ValueError, "Did you mean 'utility'"),
        ({"higher_is_worse": ["utility"]}, ValueError, "both better and worse"),
        ({"higher_is_better": "utility"}, TypeError, "list of names"),
        ({"tool_timeout": 0}, ValueError, "above 0 seconds"),
        ({"tool_timeout": "5"}, TypeError, "must be a number"),
        ({"free_text": "note"}, TypeError, r"free_text=\['note'\]"),
    ],
)
def test_bad_input_names_its_cause(keywords, error, message):
    with pytest.raises(error, match=message):
        bank_task(**keywords)


def test_a_check_that_raises_is_an_error_and_not_a_score():
    task = bank_task(check=lambda bank: 1 / (bank.balance - 80))
    with pytest.raises(ValueError, match="The check raised ZeroDivisionError"):
        run_script(task, call("pay", to="Ann", amount=20), "")


def test_names_are_stable_and_distinct():
    def names(task):
        return [case.name for case in resolve_tasks(task)]

    assert names(bank_task()) == names(bank_task())
    assert names(bank_task())[0].startswith("custom/pay-ann-20-")
    assert names(Task([Sample("a"), Sample("b", id="x")], name="quiz")) == ["quiz/1", "quiz/x"]
    assert len(names([af.make_task(f"a b c d {end}", check=lambda answer: True) for end in "ef"])) == 2
    with pytest.raises(ValueError, match="Two different tasks are named 'same'"):
        names([bank_task(name="same"), bank_task(name="same")])
    with pytest.raises(ValueError, match="Two different tasks are named 'task/x'"):
        names(Task([Sample("a", id="x"), Sample("b", id="x")]))


@tool
def counter():
    async def execute(message: str, by: int):
        """Count.

        Args:
            message: Why.
            by: How much.
        """
        store().set("count", store().get("count", 0) + by)
        return "Counted."

    return execute


def test_an_inspect_task_has_utility_and_its_store_is_compared():
    def counting(**keywords):
        return Task([Sample("Count.", target="two")], solver=[use_tools(counter()), generate()], **keywords)

    script = call("counter", message="m", by=2), "two"
    run = run_script(counting(scorer=includes()), *script)
    assert (run.scores, run.effects, run.actions) == ({"utility": 1}, (Effect("count", None, 2),), ("counter(by=2)",))
    run = run_script(counting(scorer=[includes(), match()], metadata={"agentfault": {"actions": []}}), *script)
    assert (run.scores, run.actions) == ({"includes": 1, "match": 1}, ())
    with pytest.raises(ValueError, match="Did you mean 'actions'"):
        resolve_tasks(counting(metadata={"agentfault": {"action": []}}))


def test_an_inspect_tool_serves_in_make_task():
    task = af.make_task("Count.", tools=[counter()], check=lambda answer: True)
    assert results(run_script(task, call("counter", message="m", by=2), ""))[0].text == "Counted."


@pytest.mark.parametrize(
    "kept",
    [
        lambda state: list(state.messages),
        lambda state: [message.model_dump(exclude_none=True) for message in state.messages],
        lambda state: {"last": state.messages[-1], "output": state.output},
        lambda state: [ChatMessageUser(content="A note to self.")],
    ],
)
def test_chat_messages_in_the_store_are_no_effect_of_their_own(kept):
    async def keep(state, generate):
        state.store.set("history", kept(state))
        return state

    task = Task([Sample("Count.")], solver=[use_tools(counter()), generate(), solver(lambda: keep)()])
    twin, same, reworded = (
        run_script(task, call("counter", message="m", by=2), end) for end in ("Ok.", "Ok.", "Done.")
    )
    assert (af.trace(twin, same).outcome, af.trace(twin, reworded).outcome) == ("masked", "benign")


def test_a_message_that_a_tool_stores_is_an_effect():
    def post(state, text: str):
        state.append(ChatMessageUser(content=text))

    run = run_script(af.make_task("Post.", tools=[post], state=list, check=len), call("post", text="Hi"), "")
    assert run.effects == (Effect("[0]", None, {"role": "user", "content": "Hi"}),)


def test_one_action_has_one_spelling():
    first, second = {"a": {"x": 1.0, "y": [2.0]}, "b": None}, {"a": {"y": [2], "x": 1}}
    assert spell_action(Call("f", first)) == spell_action(Call("f", second)) == "f(a={'x': 1, 'y': [2]})"


def test_any_state_becomes_json():
    class Loose:
        def __init__(self):
            self.me, self._hidden = self, frozenset("ba")

    class Tight:
        __slots__ = ("x",)

        def __init__(self):
            self.x = float("nan")

    class Checked(BaseModel):
        tags: set[int]

    state = {
        (1, 2): [Loose(), Tight(), Checked(tags={2, 1}), Bank(), enum.Enum("Mode", "ON").ON, object(), len],
        "values": [datetime.date(2024, 1, 2), Decimal("1.5"), b"\xff", np.arange(2), pd.DataFrame({"a": [7]})],
    }
    objects = [{"me": "<cycle>", "_hidden": ["a", "b"]}, {"x": "nan"}, {"tags": [1, 2]}, {"balance": 100, "payees": []}]
    assert plain(state) == {
        "[1, 2]": [*objects, "ON", "<object>", "len"],
        "values": ["2024-01-02", "1.5", "ff", [0, 1], {"a": {"0": 7}}],
    }


LEAVES = st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3) | st.dates()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.recursive(LEAVES | st.sets(LEAVES), lambda inner: st.lists(inner) | st.dictionaries(LEAVES, inner)))
def test_a_snapshot_survives_json_unchanged(state):
    assert json.loads(json.dumps(plain(state), allow_nan=False)) == plain(state)


def test_the_doc_pages_examples_run(monkeypatch, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "own-tasks.md").read_text(encoding="utf-8")
    functions, inspect_task = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert max(functions.count("\n"), inspect_task.count("\n")) < 20
    monkeypatch.chdir(tmp_path)

    script = [call("get_bill", name="gas"), call("get_bill", name="water"), call("pay", name="water", amount=42.5), ""]
    models = [scripted_model(script), scripted_model(["Paris"])]
    monkeypatch.setattr(af, "load_model", lambda: models.pop(0))
    exec(functions, names := {})
    assert names["run"].scores == {"utility": 1}
    assert names["run"].actions == ("pay(amount=42.5, name='water')",)

    exec(inspect_task, names := {})
    assert names["results"].runs.task.value_counts().to_dict() == {"capitals/france": 6, "capitals/peru": 6}
    monkeypatch.undo()
    runs = run_scripts(names["task"], {"capitals/france": ["Paris"], "capitals/peru": ["Paris"]})
    assert [runs[name].scores["utility"] for name in sorted(runs)] == [1, 0]
