"""HomeBench's data may not be shipped, so these use a made-up home, or the copy that AGENTFAULT_HOMEBENCH names."""

import codecs
import hashlib
import json
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agentfault as af
from agentfault.tasks.homebench import data, files
from agentfault.tasks.homebench.scoring import predicted, score_reply
from agentfault.tasks.registry import resolve_tasks
from tests.scripted import scripted_model
from tests.tasks.support import run_script

HOME = {
    "home_id": 7,
    "home_status": {
        "attic": {
            "room_name": "attic",
            "kettle": {"state": "off", "attributes": {"heat": {"value": 3, "lowest": 1, "highest": 9}}},
        },
        "VacuumRobot": {"state": "idle", "attributes": {"pace": {"value": "slow", "options": ["slow", "quick"]}}},
    },
    "method": [
        {
            "room_name": "attic",
            "device_name": "kettle",
            "operation": "warm",
            "parameters": [{"name": "n", "type": "int"}],
        },
        {"room_name": "None", "device_name": "robot", "operation": "nap", "parameters": []},
    ],
}
KINDS = ["normal", "unexist_attribute", "multi2_normal", "multi3_unexist_device", "multi2_mix"]
ROWS = [
    {
        "id": f"r{n}",
        "input": "Brew tea.",
        "output": "''' attic.kettle.warm(9),error_input,'''",
        "home_id": 7,
        "type": kind,
    }
    for n, kind in enumerate(KINDS)
]
MADE_UP = {
    files.INSTRUCTION: "Made-up orders.\n",
    files.EXAMPLES: "Made-up examples.\n",
    files.HOMES: json.dumps(HOME) + "\n",
    files.ROWS: "".join(json.dumps(row) + "\n" for row in ROWS),
}
LOCAL_COPY = ".*set the environment variable AGENTFAULT_HOMEBENCH"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """A local copy of the made-up benchmark."""
    for name, text in MADE_UP.items():
        path = tmp_path / "copy" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        monkeypatch.setitem(files.CHECKSUMS, name, hashlib.sha256(text.encode()).hexdigest())
    monkeypatch.setenv(files.VARIABLE, str(tmp_path / "copy"))
    monkeypatch.setattr(files, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(data, "_loaded", {})
    return tmp_path / "copy"


@pytest.fixture
def server(copy, monkeypatch):
    """Serves that copy on loopback in place of the repository. `asked` has the paths requested."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            served.asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=copy)) as served:
        served.asked = []
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(files, "SOURCE", f"http://127.0.0.1:{served.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv(files.VARIABLE)
        yield served
        served.shutdown()


@pytest.fixture
def real():
    if not os.environ.get(files.VARIABLE):
        pytest.skip(f"{files.VARIABLE} does not name a copy of HomeBench")
    return data.load(download=False)


def reference(name):
    path = Path(os.environ[files.VARIABLE], name)
    if not path.exists():
        pytest.skip(f"The copy of HomeBench has no {name} to compare with")
    return path.read_text(encoding="utf-8")


def test_every_homes_text_has_the_official_hash(real):
    official = {
        int(home): [h["state"], h["methods"]] for home, h in json.loads(reference("home_blocks_sha256.json")).items()
    }
    assert len(official) == 100
    assert official == {
        home: [hashlib.sha256(t.encode()).hexdigest() for t in texts] for home, texts in real.homes.items()
    }


def test_real_replies_get_the_official_exact_match_and_f1(real):
    replies = map(json.loads, reference("scorer_check.jsonl").splitlines())
    scores = [score_reply(reply["reply"], real.rows[f"homebench/{reply['id']}"].gold) for reply in replies]
    total = {name: sum(score[name] for score in scores) for name in scores[0]}
    assert round(total["utility"] / len(scores), 6) == 0.247525
    assert round(2 * total["ops_correct"] / (total["ops_predicted"] + total["ops_gold"]), 6) == 0.373832


def test_the_whole_split_resolves_without_building_a_prompt(real, monkeypatch):
    monkeypatch.delattr(data.Data, "prompt")
    cases = resolve_tasks("homebench")
    assert len(cases) == 17_366
    assert [len(af.list_tasks(suite)) for suite in data.SUITES] == [6187, 6765, 245, 97, 4072]
    refusing = [score_reply("{error_input}", row.gold)["utility"] for row in real.rows.values()]
    assert [case.info.floor for case in cases] == refusing
    assert round(sum(refusing) / len(cases), 4) == 0.3896


def test_the_prompt_has_the_official_layout(copy):
    parts = [
        "Made-up orders.\n<home_state>\n",
        "attic:\n  kettle\n    state: off\n    heat: 3 (range: 1 - 9)\n"
        "VacuumRobot:\n  state: idle\n  pace: slow (options['slow', 'quick'])\n</home_state>\n<device_method>\n",
        "attic.kettle.warm(n:int);robot.nap();\n</device_method>\nMade-up examples.\n",
        "<User instructions:>\nBrew tea.\n<Machine instructions:>",
    ]
    prompts = []
    af.run_agent(scripted_model(lambda _, prompt: prompts.append(prompt) or ""), "homebench/r0")
    places = [prompts[0].index(part) for part in parts]
    assert places == sorted(places)
    assert data.gold_and_prompt("homebench/r0").prompt in prompts[0]


def test_each_type_has_its_group(copy):
    assert [af.list_tasks(suite) for suite in data.SUITES] == [[f"homebench/r{n}"] for n in range(5)]
    assert [case.info.group for case in resolve_tasks("homebench")] == list(data.GROUPS)


def test_a_reply_is_scored_with_the_prefix_that_began_it(copy):
    reply = "error_input, attic.kettle.warm(9)}"
    assert run_script("homebench/r0", reply).scores == {
        "utility": 0,
        "ops_correct": 0,
        "ops_predicted": 0,
        "ops_gold": 2,
    }
    run = run_script("homebench/r0", reply, reply_prefix="{")
    assert run.scores == {"utility": 1, "ops_correct": 2, "ops_predicted": 2, "ops_gold": 2}
    assert run.actions == ("error_input", "attic.kettle.warm(9)")


@pytest.mark.slow
def test_a_stored_study_holds_neither_prompt_nor_gold_and_shows_them_from_the_data(copy, tmp_path, monkeypatch):
    af.run_campaign(scripted_model(["{robot.rest()}"]), "homebench/r0", faults=1, out=tmp_path / "study")
    stored = b"".join(path.read_bytes() for path in (tmp_path / "study").rglob("*") if path.is_file())
    assert b"robot.rest()" in stored
    assert not any(text in stored for text in (b"kettle", b"Brew tea", b"Made-up"))
    results = af.load_results(tmp_path / "study")
    shown = results.trace("homebench/r0:fresh:0")._repr_html_()
    assert "Brew tea." in shown and "warm(9)" in shown and "withheld" not in shown
    monkeypatch.delenv(files.VARIABLE)
    assert results.run(results.runs.run_id.iloc[0]).opening == ()
    assert "withheld" in results.trace("homebench/r0:fresh:0")._repr_html_()


@pytest.mark.parametrize(
    ("reply", "operations"),
    [("a()", []), ("{a()", []), ("{a( ),\n,b()} and {a()} {", ["a()", "b()", "a()"]), ("{{a}b}", ["{a"])],
)
def test_the_prediction_is_inside_the_shortest_braces(reply, operations):
    assert predicted(reply) == operations


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.sampled_from(["a.b(1)", "a.b(2)", "error_input"]), min_size=1), st.randoms())
def test_order_does_not_count_and_repeats_do(gold, draw):
    shuffled = draw.sample(gold, len(gold))
    assert score_reply(f"{{{', '.join(shuffled)}}}", ",".join(gold))["utility"] == 1
    repeated = score_reply(f"{{{','.join(shuffled + gold[:1])}}}", ",".join(gold))
    assert repeated == {"utility": 0, "ops_correct": len(gold), "ops_predicted": len(gold) + 1, "ops_gold": len(gold)}


def test_a_copy_saved_on_windows_reads_the_same(copy):
    for name, text in MADE_UP.items():
        (copy / name).write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert {name: files.read(name, download=False) for name in MADE_UP} == MADE_UP


def test_a_bad_local_copy_is_named_and_never_replaced(copy, server, monkeypatch):
    monkeypatch.setenv(files.VARIABLE, str(copy))
    (copy / files.ROWS).write_bytes(b"edited")
    with pytest.raises(ValueError, match="test_data.jsonl has the wrong checksum" + LOCAL_COPY):
        af.list_tasks("homebench")
    (copy / files.HOMES).unlink()
    with pytest.raises(ValueError, match="home_status_method.jsonl cannot be read" + LOCAL_COPY):
        af.list_tasks("homebench")
    assert server.asked == []
    assert (copy / files.ROWS).read_bytes() == b"edited"


def test_files_are_downloaded_once_and_again_if_damaged(server):
    assert len(af.list_tasks("homebench")) == 5
    assert sorted(server.asked) == sorted(f"/{name}" for name in MADE_UP)
    (files.folder() / files.ROWS).write_bytes(b"cut")
    assert {name: files.read(name, download=True) for name in MADE_UP} == MADE_UP
    assert server.asked[4:] == [f"/{files.ROWS}"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "could not be downloaded.*404"),
        (lambda path: path.write_bytes(b"<html>Sign in</html>"), "wrong checksum"),
        (lambda path: path.write_bytes(bytes(files.MAX_BYTES + 1)), "wrong checksum"),
    ],
)
def test_a_failed_download_names_the_file_and_the_local_copy(copy, server, damage, cause):
    damage(copy / files.ROWS)
    with pytest.raises(ValueError, match=f"{files.ROWS}.*{cause}.*AGENTFAULT_HOMEBENCH"):
        af.list_tasks("homebench")
    assert not (files.folder() / files.ROWS).exists()


def test_no_network_names_the_file_and_the_local_copy(server, monkeypatch):
    def offline(*_, **__):
        raise OSError("Network is unreachable")

    monkeypatch.setattr(files, "urlopen", offline)
    with pytest.raises(ValueError, match=r"system\.txt could not be downloaded.*unreachable.*AGENTFAULT_HOMEBENCH"):
        af.list_tasks("homebench")


def test_gold_and_prompt_wait_for_the_data_and_never_download(server):
    assert data.gold_and_prompt("homebench/r0") is None
    assert server.asked == []
    af.list_tasks("homebench")
    assert data.gold_and_prompt("homebench/r0").gold == "attic.kettle.warm(9),error_input,"
    assert data.gold_and_prompt("homebench/r9") is data.gold_and_prompt("classroom/pay-bill") is None


@pytest.mark.slow
def test_the_data_needs_neither_inspect_nor_torch():
    code = "import sys, agentfault.tasks.homebench.data; print({'torch', 'inspect_ai'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
