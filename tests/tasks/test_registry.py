import pytest

import agentfault as af
from agentfault.tasks.registry import resolve_tasks


@pytest.mark.slow
def test_listing_everything_needs_no_homebench_data(monkeypatch, tmp_path):
    monkeypatch.setenv("AGENTFAULT_HOMEBENCH", str(tmp_path))
    names = af.list_tasks()
    assert len(names) == len(set(names))
    assert {"classroom/pay-bill", "agentdojo/slack-u3-i1", "homebench/mixed"} <= set(names)


@pytest.mark.slow
def test_a_list_keeps_its_order_and_names_each_task_once():
    listed = ["classroom/pay-bill", "agentdojo/slack-u3", "misalignment/murder_none-none_none"]
    cases = resolve_tasks([*listed, "agentdojo/slack/uninjected", *listed])
    assert [case.name for case in cases[:3]] == listed
    assert len(cases) == 22
    assert resolve_tasks(cases) == cases


@pytest.mark.slow
def test_a_caller_cannot_change_a_suite():
    af.list_tasks("agentdojo/slack").clear()
    assert len(af.list_tasks("agentdojo/slack")) == 120


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("agentdojo/slak", "agentdojo/slack"),
        ("agentdojo/slack_u3_i1", "agentdojo/slack-u3-i1"),
        ("slack-u3-i1", "agentdojo/slack-u3-i1"),
        ("slack", "agentdojo/slack"),
        ("classrom/pay-bill", "classroom/pay-bill"),
        ("classroom/pay-bil", "classroom/pay-bill"),
        ("HomeBench", "homebench"),
    ],
)
def test_an_unknown_name_gets_the_nearest(typed, meant):
    for function in (resolve_tasks, af.list_tasks):
        with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
            function(typed)


@pytest.mark.parametrize("spec", [None, 3, b"classroom", {"classroom": 1}, [None], af.list_tasks])
def test_what_is_no_task_is_refused(spec):
    with pytest.raises(TypeError, match="A task is a name"):
        resolve_tasks(spec)


def test_no_task_is_refused():
    with pytest.raises(ValueError, match="No task was given"):
        resolve_tasks([])
