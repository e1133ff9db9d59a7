"""A study from someone else is refused, or shown as text."""

import builtins
import json
import shutil
from pathlib import Path

import pytest

import agentfault as af
from agentfault.studies import jsonl

SAMPLE = Path(__file__).with_name("format_2")
MARK = '"><img src=x onerror=alert(1)>'


def marked(value, path=()):
    """Copies of some JSON, each with markup in place of one value, and the kind of that place."""
    yield path, MARK
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        if key in ("tokens", "detail") and not path:
            yield from ((at, value | {key: jsonl.pack(new)}) for at, new in marked(jsonl.unpack(item), (*path, key)))
        elif isinstance(value, dict):
            yield from ((at, value | {key: new}) for at, new in marked(item, (*path, key)))
        elif key < 3:
            yield from ((at, [*value[:key], new, *value[key + 1 :]]) for at, new in marked(item, path))
    if isinstance(value, dict) and value:
        yield (*path, "a key"), value | {MARK: next(iter(value.values()))}


@pytest.mark.filterwarnings("ignore:Unfinished")
def test_markup_in_any_stored_value_is_refused_or_stays_text(tmp_path):
    shutil.copy(SAMPLE / "study.json", tmp_path)
    twin, *others = map(json.loads, (SAMPLE / "runs-0001.jsonl").read_bytes().splitlines())
    cases = {at: (new, others[0]) for at, new in marked(twin)}
    cases |= {("faulted", *at): (twin, new) for line in others for at, new in marked(line)}
    shown = 0
    for at, lines in cases.items():
        (tmp_path / "runs-0001.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        try:
            results = af.load_results(tmp_path)
            clean, faulted = results.runs.run_id
            views = [results, results.run(clean), results.run(faulted)]
            pages = [view._repr_html_() for view in views] + [results.trace(faulted)._repr_html_()]
        except ValueError:
            continue
        assert not any("<img" in page for page in pages), at
        shown += any("&lt;img" in page for page in pages)
    assert shown > 20


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("runs-0001.jsonl", '"input_tokens":', '"nonfinite":1,"input_tokens":', "line 1.*nonfinite"),
        (
            "runs-0001.jsonl",
            '"agent":"planner"',
            '"agent":"planner","nonfinite_at":"<b>"',
            "line 1.*nonfinite_at is '<b>'",
        ),
        ("runs-0001.jsonl", '"max_tokens":512', '"max_tokens":"<b>"', "line 1.*max_tokens is '<b>'"),
        ("study.json", '"strata": {}', '"strata": {"a": {"share": "<b>"}}', "study.json.*share is '<b>'"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(tmp_path, file, old, new, named):
    path = shutil.copytree(SAMPLE, tmp_path / "sent") / file
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=named):
        af.load_results(path.parent)


def test_its_tokenizer_is_never_offered_to_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLE, tmp_path / "sent"))
    monkeypatch.setattr(builtins, "input", lambda *_: pytest.fail("It asked."))
    twin = json.loads(Path("runs-0001.jsonl").read_bytes().splitlines()[0])
    twin["task"], twin["info"]["withheld"], twin["numerics"]["model"] = "classroom/pay-bill", True, "own"
    Path("runs-0001.jsonl").write_text(json.dumps(twin) + "\n")
    Path("own").mkdir()
    Path("own/tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}))
    Path("own/own.py").write_text("open('ran', 'w').close()")
    with pytest.raises(ValueError, match="does not load"):
        _ = af.load_results(".").run(twin["run_id"]).turns[0].prompt_ids
    assert not Path("ran").exists()
