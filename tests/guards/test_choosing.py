"""Guards by name, with options and of the user's own, and how they are recorded."""

import json
import pickle
from dataclasses import dataclass

import pytest

import agentfault as af
from agentfault.guards import BUILT_IN, resolve_guards
from agentfault.settings import Settings


@dataclass(frozen=True)
class Mine(af.Guard):
    words: object = ("a", "b")


def recorded(guards):
    return Settings(guards=guards).record().get("guards")


def test_the_order_given_does_not_change_the_study():
    assert recorded(sorted(BUILT_IN)) == recorded(sorted(BUILT_IN, reverse=True))
    assert [guard.name for guard in resolve_guards(["storm_cutoff", "retry", Mine()])] == [
        "Mine",
        "retry",
        "storm_cutoff",
    ]


def test_guards_come_back_from_their_record_and_from_a_pickle():
    guards = resolve_guards([{"name": "retry", "cap": 5}, "range_check", "storm_cutoff", "weight_check", "idempotency"])
    stored = json.loads(json.dumps(recorded(guards)))
    assert stored[0] == {"name": "retry", "cap": 5, "temperature": None}
    assert resolve_guards(stored) == resolve_guards(guards) == pickle.loads(pickle.dumps(guards)) == guards


def test_one_guard_needs_no_list():
    assert recorded("retry") == recorded({"name": "retry"}) == recorded(["retry"])
    assert recorded([]) is None


def test_an_own_guard_is_recorded_as_the_store_gives_it_back():
    assert recorded(Mine()) == [{"name": "Mine", "words": ["a", "b"]}]


def test_limits_are_named_by_their_values_wherever_they_come_from(tmp_path):
    path = tmp_path / "limits.json"
    path.write_text('{"b": 2,\r\n"a": 1.0}', encoding="utf-8-sig")
    same, other = ([{"name": "range_check", "limits": {"a": 1, "b": b}}] for b in (2, 3))
    assert recorded([{"name": "range_check", "limits": path}]) == recorded(same) != recorded(other)


class Synchronous(af.Guard):
    def reply(self, step):
        return step.write()


class Impostor(af.Guard):
    name = "retry"


class Tupled(af.Guard):
    def record(self):
        return {"name": self.name, "words": ("a",)}


@pytest.mark.parametrize(
    ("guards", "message"),
    [
        (["storm_cutof"], "Did you mean 'storm_cutoff'"),
        ([{"name": "retry", "caps": 1}], "Did you mean 'cap'"),
        ([{"name": "weight_check", "every": 2}], "none to choose from"),
        ([{"cap": 1}], "A guard is a name"),
        ([len], "A guard is a name"),
        (True, "A guard is a name"),
        ([Mine], r"Mine\(\)"),
        (["retry", {"name": "retry", "cap": 1}], "more than once"),
        (["retry"] * 100_000, "at most 32"),
        ([{"name": "retry", "cap": 0}], "lowest valid value is 1"),
        ([{"name": "retry", "temperature": "hot"}], "must be a number"),
        ([{"name": "storm_cutoff", "distinct": 32}], "highest valid value is 31"),
        ([{"name": "idempotency", "window": 1.5}], "whole number"),
        ([{"name": "range_check", "action": "clamp"}], "Did you mean 'clip'"),
        ([{"name": "range_check", "margin": 0.5}], "from 1 up"),
        ([{"name": "range_check", "limits": {"a": float("nan")}}], "limit of 'a'"),
        ([{"name": "range_check", "limits": [1.0]}], "profile_ranges"),
        ([{"name": "range_check", "limits": "missing.json"}], "no file of limits"),
        ([{"name": "range_check", "limits": __file__}], "not the JSON"),
        ([Mine(words={1})], "'words' is not JSON data"),
        ([Tupled()], "dict of JSON data"),
        ([Synchronous()], "async def"),
        ([Impostor()], "name of its own"),
    ],
)
def test_a_mistake_is_named(guards, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Settings(guards=guards)
