import errno
import json
import math
import os
import shutil
from dataclasses import fields, replace
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentfault.records import Call, Effect, Message, TaskInfo, ToolResult, Turn, hash_tokens
from agentfault.studies import jsonl
from agentfault.studies import saving as writing
from agentfault.studies.saving import StoreWriter
from agentfault.studies.store import read_store
from tests import builders

SAMPLE = Path(__file__).parent / "format_1"
OUTCOMES = ["masked", "crash", "storm", "wrong_action", "recovered", "malformed", "early_stop", "benign", "other"]

texts = st.text(st.characters() | st.sampled_from('\ud83d\ude00\n\u2028\x00$"'), max_size=6) | st.just("$float")
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(texts | st.integers(), inner, max_size=2)
    ),
    max_leaves=4,
)
token_ids = st.lists(st.integers(0, 2), max_size=4).map(tuple)
turns = st.builds(
    lambda prompt, **rest: Turn(prompt=prompt, prompt_hash=hash_tokens(prompt), **rest),
    agent=texts,
    token_ids=token_ids,
    text=texts,
    prompt=token_ids,
    pieces=st.lists(texts, max_size=2).map(tuple),
    nonfinite_at=st.none() | st.integers(0, 2),
    calls=st.lists(st.builds(Call, texts, st.dictionaries(texts, values, max_size=2), texts), max_size=2).map(tuple),
    results=st.lists(st.builds(ToolResult, texts), max_size=1).map(tuple),
)


def spelt(run):
    """Every field but `top`, as text, which tells 1 from True and finds NaN equal to itself."""
    own = [ascii(getattr(run, field.name)) for field in fields(run) if field.name not in ("turns", "changes")]
    return own, run.changes, [(ascii(turn), turn.pieces, turn.prompt_ids) for turn in run.turns]


def with_prompts(run):
    prompt, turns = tuple(range(50)), []
    for turn in run.turns:
        turns.append(replace(turn, prompt=prompt, prompt_hash=hash_tokens(prompt)))
        prompt += (*turn.token_ids, 7)
    return replace(run, turns=tuple(turns))


def write(folder, clean, faulted):
    with StoreWriter(folder) as writer:
        writer.declare({"strata": {}})
        writer.add("twin", clean)
        for n, run in enumerate(faulted):
            writer.add(f"fresh:{n}", run, design="fresh", draw=n, twin=("twin", clean))
    return [entry.run for entry in read_store(folder).entries]


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, with_prompts(builders.clean_run()), [with_prompts(builders.faulty_run(o)) for o in OUTCOMES])
    return tmp_path


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(turns, max_size=3), st.lists(turns | st.none(), max_size=4), values, values, st.floats(), texts)
def test_any_pair_of_runs_comes_back_exactly(tmp_path_factory, theirs, ours, before, after, score, text):
    clean = replace(
        builders.clean_run(),
        turns=tuple(theirs),
        effects=(Effect(text, before, 1),),
        opening=(Message("user", text),),
        limit="turns",
    )
    mixed = [turn or theirs[i] for i, turn in enumerate(ours) if turn or i < len(theirs)]
    faulty = replace(
        builders.faulty_run("masked"),
        turns=tuple(mixed),
        effects=(Effect(text, after, True),),
        scores={text: score},
        fired=(),
        error=text,
    )
    folder = tmp_path_factory.mktemp("store")
    assert [spelt(run) for run in write(folder, clean, [faulty])] == [spelt(clean), spelt(faulty)]
    assert list(pd.read_json(folder / "runs-0001.jsonl", lines=True).run_id) == ["twin", "fresh:0"]


@pytest.mark.parametrize(
    "value", [math.nan, -math.inf, 10**5000, "\ud83d\ude00", {"$int": "1"}, {1: (2,)}], ids=range(6)
)
def test_awkward_values_become_strict_json(value):
    line = jsonl.dumps([value])
    json.loads(line, parse_constant=pytest.fail)
    (back,) = jsonl.loads(line.encode())
    assert back == value or (math.isnan(back) and math.isnan(value))


def test_a_faulted_run_keeps_the_top_tokens_of_its_first_difference_only(tmp_path):
    clean, faulty = builders.clean_run(), builders.faulty_run("benign")
    twin, benign, masked = write(tmp_path, *map(with_prompts, [clean]), map(with_prompts, [faulty, clean]))
    assert [turn.top for turn in twin.turns] == [turn.top for turn in clean.turns]
    assert [turn.top for turn in benign.turns] == [{}, {}, {1: faulty.turns[2].top[1]}]
    assert not any(turn.top for turn in masked.turns)


def test_a_run_that_repeats_its_twin_takes_a_short_line(folder):
    masked = (folder / "runs-0001.jsonl").read_bytes().splitlines()[1]
    assert json.loads(masked)["turns"] == [None] * 3
    assert len(masked) < 500


def test_a_withheld_task_stores_no_prompt_and_rebuilds_it(tmp_path, monkeypatch):
    info = TaskInfo("homebench", "homebench/1", withheld=True)
    clean = with_prompts(builders.run(builders.DONE, info=info, opening=(Message("user", "secret"),)))
    faulty = with_prompts(replace(clean, turns=(builders.say("No."),), faults=(builders.FAULT,)))
    runs = write(tmp_path, clean, [faulty])
    lines = (tmp_path / "runs-0001.jsonl").read_bytes()
    assert b"secret" not in lines
    assert [jsonl.unpack(json.loads(line)["detail"])["prompts"] for line in lines.splitlines()] == [{}, {}]
    monkeypatch.setattr("agentfault.agents.prompts.rebuild_prompt", lambda run: tuple(range(50)))
    assert [run.turns[0].prompt_ids for run in runs] == [tuple(range(50))] * 2
    monkeypatch.setattr("agentfault.agents.prompts.rebuild_prompt", lambda run: (1, 2))
    with pytest.raises(ValueError, match="cannot be rebuilt"):
        _ = runs[0].turns[0].prompt_ids


@pytest.mark.parametrize("cut", [1, 2, 300])
def test_a_torn_last_line_is_passed_over_and_then_replaced(folder, cut):
    path, header = folder / "runs-0001.jsonl", folder / "study.json"
    os.truncate(path, path.stat().st_size - cut)
    with pytest.raises(ValueError, match=r"runs-0001.jsonl ends in mid-line"):
        read_store(folder)
    header.write_text(header.read_text().replace('"closed"', '"open"'))  # As a kill leaves it.
    assert len(read_store(folder).entries) == 9
    with StoreWriter(folder) as writer:
        writer.add("other", builders.clean_run())
    assert len(read_store(folder).entries) == len(pd.read_json(path, lines=True)) == 10


@pytest.mark.parametrize(
    "line", [b"{oops\n", b"[]\n", b'{"run_id": "x"}\n', b"\xff\n", b"[" * 100_000 + b"\n"], ids=range(5)
)
def test_a_damaged_line_is_named(folder, line):
    path = folder / "runs-0001.jsonl"
    first, *rest = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([first, line, *rest]))
    with pytest.raises(ValueError, match=r"runs-0001.jsonl, line 2, is damaged"):
        read_store(folder)


def test_a_full_disk_leaves_the_store_as_it_was(folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = (folder / "runs-0001.jsonl").read_bytes()
    with StoreWriter(folder) as writer, monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match=r"No space left.*same call"):
            writer.add("other", builders.clean_run())
        with pytest.raises(OSError, match="No space left"):
            writer.declare({"strata": {"new": {}}})
    assert (folder / "runs-0001.jsonl").read_bytes() == before
    assert read_store(folder).header["strata"] == {}


def test_one_writer_at_a_time_and_readers_beside_it(folder):
    with StoreWriter(folder):
        with pytest.raises(ValueError, match="Another campaign is writing"), StoreWriter(folder):
            pass
        assert len(read_store(folder).entries) == 10


def test_reading_writes_nothing(tmp_path):
    copy = shutil.copytree(SAMPLE, tmp_path / "copy")
    before = {path: path.stat().st_mtime_ns for path in [copy, *copy.iterdir()]}
    read_store(copy)
    assert {path: path.stat().st_mtime_ns for path in [copy, *copy.iterdir()]} == before


def test_a_newer_format_is_refused(folder):
    (folder / "study.json").write_text('{"format": 4}')
    with pytest.raises(ValueError, match=r"format 4.*up to 3"):
        read_store(folder)
    with pytest.raises(ValueError, match="format 4"), StoreWriter(folder):
        pass


def test_a_folder_without_a_study_points_to_one_inside(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "slack")
    with pytest.raises(ValueError, match=r"holds no study.*slack"):
        read_store(tmp_path)


def test_files_stay_small_and_may_get_windows_line_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_FILE_BYTES", 3_000)
    faulted = [with_prompts(builders.faulty_run(outcome)) for outcome in OUTCOMES]
    write(tmp_path, with_prompts(builders.clean_run()), faulted)
    paths = list(tmp_path.glob("runs-*.jsonl"))
    assert len(paths) > 2
    for path in paths:
        assert path.stat().st_size <= 3_000
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert [spelt(entry.run) for entry in read_store(tmp_path).entries[1:]] == [spelt(run) for run in faulted]


def test_a_twin_on_other_numerics_is_refused(tmp_path):
    with pytest.raises(ValueError, match="numerics changed"):
        write(tmp_path, builders.clean_run(), [builders.faulty_run("masked", numerics={"probe": "1"})])
