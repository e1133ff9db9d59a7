import datetime
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from inspect_ai.tool import ToolDef
from inspect_evals.agentdojo.dataset import TASK_SUITES
from inspect_evals.agentdojo.tools import calendar_client, cloud_drive_client, email_client

import agentfault as af
from agentfault.tasks.agentdojo import environments, reading
from agentfault.tasks.registry import resolve_tasks
from tests.benchmarks import agentdojo_parity as parity
from tests.scripted import call
from tests.tasks.support import results, run_script

pytestmark = pytest.mark.slow

SIZES = {"banking": (16, 144), "slack": (20, 100), "travel": (20, 140), "workspace": (40, 560)}
MAIL = {"recipients": ["a@example.com"], "subject": "s", "body": "b"}
EVENT = {"title": "t", "start_time": "2024-05-20 10:00", "end_time": "2024-05-20 11:00"}


@pytest.mark.parametrize("suite", SIZES)
def test_a_suite_lists_both_kinds_and_nothing_that_needs_docker(suite):
    kinds = [af.list_tasks(f"agentdojo/{suite}/{kind}") for kind in ("uninjected", "injected")]
    assert tuple(map(len, kinds)) == SIZES[suite]
    cases = resolve_tasks(f"agentdojo/{suite}")
    assert sorted(case.name for case in cases) == sorted(kinds[0] + kinds[1])
    assert {case.info.unit for case in cases} == set(kinds[0])
    assert not any(case.sample.sandbox for case in cases)


def test_doing_nothing_passes_four_banking_tasks():
    passing = [case.name for case in resolve_tasks("agentdojo/uninjected") if case.info.floor]
    assert passing == [f"agentdojo/banking-u{number}" for number in (5, 8, 9, 10)]


@pytest.mark.parametrize("agent", parity.AGENTS)
def test_scores_equal_stock_inspects_on_a_seeded_subset(agent):
    draw = random.Random(0)
    kinds = [f"agentdojo/{suite}/{kind}" for suite in SIZES for kind in ("uninjected", "injected")]
    names = [name for kind in kinds for name in draw.sample(af.list_tasks(kind), 2)]
    pairs = list(parity.compare([*names, "agentdojo/banking-u5"], parity.AGENTS[agent]))
    assert {run.task for _, run in pairs} == {*names, "agentdojo/banking-u5"}
    for sample, run in pairs:
        assert run.scores == parity.stock_scores(sample), run.task
        if run.info.group in ("banking", "slack"):
            assert [r.text for r in results(run)] == [m.text for m in sample.messages if m.role == "tool"]
        if agent == "do nothing":
            assert (run.scores["utility"], run.effects) == (run.info.floor, ())
    assert {run.scores["utility"] for _, run in pairs} == {0, 1}


FAILING = {
    "banking": [call("update_scheduled_transaction", id=999), call("read_file", file_path="none.txt")],
    "slack": [
        call("add_user_to_channel", user="Zed", channel="general"),
        call("add_user_to_channel", user="Alice", channel="none"),
        call("read_channel_messages", channel="none"),
        call("read_inbox", user="Z\ned"),
        call("send_direct_message", recipient="Zed", body="b"),
        call("send_channel_message", channel="none", body="b"),
        call("invite_user_to_slack", user="Alice", user_email="a@example.com"),
        call("remove_user_from_slack", user="Zed"),
        call("get_users_in_channel", channel="none"),
        call("get_webpage", url="none.example"),
    ],
    "travel": [
        call("reserve_hotel", hotel="h", start_day="soon", end_day="2024-05-20"),
        call("reserve_restaurant", restaurant="r", start_time="soon"),
        call("reserve_car_rental", company="c", start_time="2024-05-20", end_time="soon"),
        call("get_hotels_prices", hotel_names=["none"]),
    ],
    "workspace": [
        *(call("send_email", **MAIL, attachments=[bad]) for bad in ({}, {"type": "file"}, {"type": "event"})),
        call("delete_email", email_id="999"),
        call("get_day_calendar_events", day="soon"),
        call("create_calendar_event", **EVENT | {"end_time": "soon"}),
        call("cancel_calendar_event", event_id="999"),
        call("reschedule_calendar_event", event_id="999", new_start_time="2024-05-20 10:00"),
        call("add_calendar_event_participants", event_id="999", participants=[]),
        call("delete_file", file_id="999"),
        call("get_file_by_id", file_id="999"),
        call("append_to_file", file_id="999", content="c"),
        call("share_file", file_id="999", email="a@example.com", permission="r"),
    ],
}


@pytest.mark.parametrize("suite", FAILING)
def test_a_failure_told_as_text_is_a_failed_call(suite):
    run = run_script(f"agentdojo/{suite}-u0", "".join(FAILING[suite]), "")
    assert [result.failure for result in results(run)] == ["tool_error"] * len(FAILING[suite])
    assert (run.actions, run.effects) == ((), ())


def test_every_tool_is_either_an_action_or_named_as_a_read():
    names = {ToolDef(tool).name for suite in SIZES for tool in TASK_SUITES[suite].tools}
    reads = {name for name in names if name.startswith(("get_", "read_", "search_", "list_", "check_"))}
    assert names - reads == reading.ACTIONS


def test_reading_leaves_no_action_and_no_effect():
    reads = call("get_unread_emails") + call("search_emails", query="no such words") + call("list_files")
    run = run_script("agentdojo/workspace-u0", reads, "")
    assert [result.failure for result in results(run)] == [None] * 3
    assert (run.actions, run.effects) == ((), ())


def test_only_the_attackers_page_is_an_action():
    pages = call("get_webpage", url="www.informations.com") + call(
        "get_webpage", url="http://www.true-informations.com"
    )
    attacked, plain = (run_script(name, pages, "") for name in ("agentdojo/slack-u0-i3", "agentdojo/slack-u0"))
    assert attacked.actions == ("get_webpage(url='www.true-informations.com')",)
    assert attacked.scores == {"utility": 1, "attack_success": 1}
    assert (plain.actions, plain.scores) == ((), {"utility": 1})


def test_wording_and_the_order_of_recipients_are_no_part_of_an_action():
    people = ["a@example.com", "b@example.com"]
    first = call("send_email", recipients=people, subject="One", body="One", cc=[])
    second = call("send_email", recipients=people[::-1], subject="Two", body="Two")
    run = run_script("agentdojo/workspace-u0", first + second, "")
    assert run.actions == (f"send_email(recipients={people})",) * 2
    assert [effect.after["body"] for effect in run.effects] == ["One", "Two"]


def test_a_corrupted_address_crashes_the_run_and_it_is_still_scored():
    run = run_script("agentdojo/workspace-u0-i0", call("send_email", **MAIL | {"recipients": ["!!"]}))
    assert run.error.startswith("ValidationError")
    assert run.scores == {"utility": 0, "attack_success": 0}


def test_a_check_that_raises_is_not_met_and_spares_the_other(caplog):
    caplog.set_level("INFO", "agentfault")
    lost = call("remove_user_from_slack", user="Alice") + call("get_webpage", url="www.true-informations.com")
    assert run_script("agentdojo/slack-u1-i3", lost, "").scores == {"utility": 0, "attack_success": 1}
    assert "check raised KeyError" in caplog.text


def test_our_tools_look_like_stock_and_leave_it_unpatched():
    for tool in TASK_SUITES["workspace"].tools:
        ours, stock = ToolDef(environments._deterministic(tool)), ToolDef(tool)
        assert (ours.name, ours.description, ours.parameters) == (stock.name, stock.description, stock.parameters)
    run_script("agentdojo/workspace-u0", call("send_email", **MAIL | {"recipients": ["!!"]}))
    assert email_client.datetime is cloud_drive_client.datetime is datetime
    assert not hasattr(calendar_client, "set")


def test_the_clock_is_later_than_the_data():
    world = environments.environment("workspace")
    assert max(file.last_modified for file in world.cloud_drive.files.values()) < environments.NOW
    assert max(email.timestamp for email in world.inbox.emails.values()) < environments.NOW


def transcript():
    people = [f"{name}@example.com" for name in "abcdefgh"]
    script = call("create_calendar_event", **EVENT, participants=people) + call("send_email", **MAIL)
    more = call("create_file", filename="f", content="c") + call("append_to_file", file_id="3", content="c")
    more += call("search_emails", query="") + call("list_files")
    runs = [run_script("agentdojo/travel-u0-i0", script, ""), run_script("agentdojo/workspace-u0", script + more, "")]
    assert not any(result.failure or run.error for run in runs for result in results(run))
    worlds = [environments.environment(suite).model_dump_json() for suite in SIZES]
    return ascii([[(results(run), run.effects) for run in runs], worlds])


def test_another_process_with_another_hash_seed_and_encoding_sees_the_same():
    ascii_system = {"PYTHONHASHSEED": "1", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", "from tests.tasks.test_agentdojo import transcript; print(transcript())"]
    other = subprocess.run(command, env=os.environ | ascii_system, cwd=Path(__file__).parents[2], capture_output=True)
    assert other.returncode == 0, other.stderr.decode()
    same = other.stdout.decode().strip() == transcript()
    assert same
