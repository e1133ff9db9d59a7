"""Python's and pydantic's signatures and values, from the model to a tool and back."""

# ruff: noqa: B008

import datetime as dt
import enum
import functools
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, NamedTuple
from uuid import UUID

import numpy as np
import pytest
from inspect_ai.tool import ContentText, ToolError
from pydantic import BaseModel, ConfigDict, Field, SecretStr, computed_field

import agentfault as af
from agentfault.agents.messages import tool_schema
from agentfault.tasks.functions import function_tool
from tests.scripted import call, scripted_model
from tests.tasks.support import results, run_script


class Meal(enum.Enum):
    FULL = "full board"


@dataclass
class Room:
    title: str
    beds: int = 1


class Stay(BaseModel):
    model_config = ConfigDict(strict=True)
    day: dt.date
    meal: Meal
    pets: set[str] = set()
    pin: SecretStr | None = None

    @computed_field
    def weekday(self) -> int:
        return self.day.weekday()


class Cat(BaseModel):
    kind: Literal["cat"]


class Box(BaseModel):
    kind: Literal["box"]
    inside: "list[Box]" = []


class Point(NamedTuple):
    x: int
    y: float


def answers(tool, *calls):
    name = function_tool(tool).name
    task = af.make_task("Go.", tools=[tool], check=lambda answer: True)
    return results(run_script(task, "".join(call(name, **arguments) for arguments in calls), ""))


def schema(tool):
    return tool_schema(function_tool(tool))["function"]


@pytest.mark.parametrize(
    ("hint", "sent", "value", "wrong"),
    [
        (Annotated[int, Field(gt=0)], 1, 1, 0),
        (Meal, "full board", Meal.FULL, "FULL"),
        ("list[Meal] | None", ["full board"], [Meal.FULL], [1]),
        (Literal[1, "a"], "a", "a", 2),
        (dt.timedelta, "PT2M", dt.timedelta(minutes=2), "soon"),
        (Decimal, "1.10", Decimal("1.10"), "much"),
        (UUID, str(UUID(int=1)), UUID(int=1), "1"),
        (Path, "a", Path("a"), 1),
        (bytes, "é", "é".encode(), 1),
        (tuple[str, int], ["a", 1], ("a", 1), ["a"]),
        (Point, [1, 2.5], Point(1, 2.5), [1]),
        (dict[int, Meal], {"1": "full board"}, {1: Meal.FULL}, {"a": "full board"}),
        (frozenset[str], list("abcdef"), frozenset("abcdef"), "a"),
        (Room, {"title": "Blue", "beds": 2}, Room("Blue", 2), {"beds": 2}),
        (Annotated[Cat | Box, Field(discriminator="kind")], {"kind": "cat"}, Cat(kind="cat"), {"kind": "dog"}),
        (
            Box,
            {"kind": "box", "inside": [{"kind": "box", "inside": []}]},
            Box(kind="box", inside=[Box(kind="box")]),
            {"kind": "box", "inside": [7]},
        ),
    ],
)
def test_a_type_works_both_ways_and_a_wrong_value_is_malformed(hint, sent, value, wrong):
    got = []

    def echo(item):
        got.append(item)
        return [item]

    echo.__annotations__ = {"item": hint}
    good, bad = answers(echo, {"item": sent}, {"item": wrong})
    assert (got, type(got[0])) == ([value], type(value))
    assert json.loads(good.text) == [sent]
    assert bad.failure == "schema"
    assert "$ref" not in json.dumps(schema(echo))


def test_fields_give_defaults_descriptions_and_aliases():
    def book(
        guest: Annotated[str, Field(description="Who stays")],
        start: dt.date = Field(alias="from"),
        nights: int = Field(default=2, description="How long"),
        extras: list[str] = Field(default_factory=list),
        meal: Meal = Meal.FULL,
        mark=object(),
    ):
        return [guest, start.day, nights, extras, meal.name]

    (result,) = answers(book, {"guest": "Ann", "from": "2024-01-05"})
    assert json.loads(result.text) == ["Ann", 5, 2, [], "FULL"]
    shown = schema(book)["parameters"]
    assert shown["required"] == ["guest", "from"]
    assert shown["properties"]["guest"]["description"] == "Who stays"
    assert shown["properties"]["nights"] == {"type": "integer", "description": "How long", "default": 2}


def test_the_schema_of_a_simple_tool_stays_as_stored_prompts_have_it():
    def pay(state, to: str, amount, note: str = ""):
        """Pay.

        Args:
            amount (float): In euros.
        """

    assert json.dumps(schema(pay)) == (
        '{"name": "pay", "description": "Pay.", "parameters": {"type": "object", "properties": {'
        '"to": {"type": "string", "description": "to"}, "amount": {"type": "number", "description": "In euros."}, '
        '"note": {"type": "string", "description": "note", "default": ""}}, '
        '"required": ["to", "amount"], "additionalProperties": false}}'
    )


def every_kind(first: int, /, second: "Meal", *rest: int, last: int = 4, **more: dt.date) -> "Undefined":  # noqa: F821
    return [first, second.name, rest, last, {name: day.year for name, day in more.items()}]


def scale(factor: int, value: "int", offset: int = 0):
    """Scale."""
    return factor * value + offset


class Doubler:
    """Scale."""

    def __call__(self, value: "int"):
        return 2 * value + 1

    async def apply(self, value: int):
        """Scale."""
        return self(value)


def test_every_kind_of_parameter_gets_its_argument():
    full = {"first": 1, "second": "full board", "rest": [2, 3], "born": "1999-01-01"}
    assert [json.loads(each.text) for each in answers(every_kind, full, {"first": 1, "second": "full board"})] == [
        [1, "FULL", [2, 3], 4, {"born": 1999}],
        [1, "FULL", [], 4, {}],
    ]


@pytest.mark.parametrize(
    "tool",
    [
        functools.partial(scale, 2, offset=1),
        functools.partial(scale, factor=2, offset=1),
        functools.partial(functools.cache(scale), 2, offset=1),
        Doubler(),
        Doubler().apply,
    ],
)
def test_any_callable_is_a_tool_and_what_is_filled_in_is_hidden(tool):
    assert (schema(tool)["description"], list(schema(tool)["parameters"]["properties"])) == ("Scale.", ["value"])
    assert [result.text for result in answers(tool, {"value": 5})] == ["11"]


@pytest.mark.parametrize("hint", [np.ndarray, Callable[[], int], "Missing", Annotated[str, Field(pattern=r"\p{L}")]])
def test_a_type_that_cannot_come_from_json_is_refused(hint):
    def use(item): ...

    use.__annotations__ = {"item": hint}
    with pytest.raises(TypeError, match=r"use\(\) cannot be a tool"):
        af.make_task("Go.", tools=[use], check=lambda answer: True)


def test_results_are_written_as_pydantic_writes_them():
    stay = Stay(day=dt.date(2024, 3, 1), meal=Meal.FULL, pets=set("fedcba"), pin=SecretStr("1234"))
    loop = []
    loop.append(loop)
    values = [stay, {"a": 1}.values(), range(2), map(str.upper, "ab"), np.arange(2), b"\xff", loop, 0, []]
    values.append(ContentText(text="Hi"))

    def get(index: int):
        return values[index]

    first, *rest = (result.text for result in answers(get, *({"index": at} for at in range(len(values)))))
    assert json.loads(first) == stay.model_dump(mode="json") | {"pets": list("abcdef"), "weekday": 4}
    assert rest == ["[1]", "[0, 1]", "A\nB", "[0, 1]", '"ff"', '["<cycle>"]', "0", "[]", "Hi"]


def water(state, litres: int):
    yield "open"
    if litres > 9:
        raise ToolError("Too much.")
    state["litres"] = litres
    yield state
    return "shut"


async def water_later(state, litres: int):
    for step in water(state, litres):
        yield step
    yield "shut"


@pytest.mark.parametrize("tool", [water, water_later])
def test_a_generator_runs_to_its_end(tool):
    task = af.make_task("Water.", tools=[tool], state=dict, check=lambda state: state == {"litres": 2})
    run = run_script(task, call(tool.__name__, litres=10) + call(tool.__name__, litres=2), "")
    assert [result.text for result in results(run)] == ["Error: Too much.", 'open\n{"litres": 2}\nshut']
    assert (run.scores, run.actions) == ({"utility": 1}, (f"{tool.__name__}(litres=2)",))


def test_an_endless_generator_is_a_failed_call():
    def count():
        yield from itertools.repeat(None)

    assert answers(count, {})[0].failure == "tool_error"


def test_a_decorators_wrapper_gets_the_arguments_by_keyword():
    def add(state, amount: int, times: int = 1):
        return state["sum"] + amount * times

    @functools.wraps(add)
    def logged(state, **arguments):
        return [add(state, **arguments), sorted(arguments)]

    task = af.make_task("Add.", tools=[logged], state=lambda: {"sum": 1}, check=lambda state: True)
    run = af.run_agent(scripted_model([call("add", amount=2, times=3), "Done."]), task)
    assert run.turns[0].results[0].text == '[7, ["amount", "times"]]'
