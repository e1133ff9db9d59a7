import os
from pathlib import Path

import pytest

import agentfault as af
from agentfault.campaigns import from_file as studies
from agentfault.campaigns.named_tasks import study_cases
from agentfault.cli.main import main
from agentfault.studies.file import read_study
from agentfault.studies.keys import TaskTable
from agentfault.studies.store import read_store
from tests.campaigns.studies import contents

EXAMPLES = sorted((Path(__file__).parents[2] / "docs/studies").glob("*.toml"))
PLAIN = 'tasks = "classroom/pay-bill"\nfaults = 2\n'
OWN = """
import agentfault as af

def pay(amount: int):
    "Pay."
    raise SystemExit("The tool ran.")

def task():
    return af.make_task("Pay 20.", tools=[pay], check=lambda answer: True, name="mine/pay")
"""


@pytest.fixture
def run(tmp_path, model_folder, capsys):
    """Runs a study file beside which the tiny model is named by a relative path. Gives the status and all output."""

    def run(text, *options):
        model = f"model = '{os.path.relpath(model_folder, tmp_path)}'\n"
        (tmp_path / "own.py").write_text(OWN, encoding="utf-8")
        (tmp_path / "study.toml").write_bytes(text if isinstance(text, bytes) else (model + text).encode())
        return main(["run", str(tmp_path / "study.toml"), *options]), "".join(capsys.readouterr())

    return run


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(studies, "load_model", lambda **_: pytest.fail("The model was loaded."))


@pytest.mark.filterwarnings("ignore:The clean run")
def test_a_limit_runs_whole_tasks_and_a_higher_one_keeps_them(run, tmp_path):
    study = """faults = 1
        tasks = [{ name = "classroom", n = 4, reply_prefix = "{" }]
        settings = { max_tokens = 2 }"""
    seen = []
    for limit in (1, 3):
        assert run(study, "--limit", str(limit))[0] == 0
        runs = af.load_results(tmp_path / "runs/study").runs
        assert list(runs.task.value_counts()) == [2] * limit and set(runs.reply_prefix) == {"{"}
        seen.append(set(runs.run_id))
    assert seen[0] < seen[1]
    assert run(study, "--limit", "0") == (1, "agentfault: error: --limit is 0, and the lowest valid value is 1.\n")


def test_a_limit_is_a_random_sample_and_a_prefix_holds_for_its_own_table():
    tables = [TaskTable(name="classroom/pay-bill", reply_prefix="{"), TaskTable(name="classroom")]
    cases = study_cases(tables)
    assert [case.reply_prefix for case in cases] == ["{"] + [None] * 31
    names, some = [case.name for case in cases], [case.name for case in study_cases(tables, 8)]
    assert some != names[:8] and some == [name for name in names if name in some]


@pytest.mark.filterwarnings("always:The clean run")
def test_a_study_file_gives_the_runs_of_the_same_call(run, tmp_path, model_folder):
    fault = af.BitFlip("model.norm.weight", 3, bits=14)
    status, output = run(
        f"""tasks = ["classroom/pay-bill", "own.py:task"]
        faults = 1
        placebo = 1
        seed = 3
        replay = "{fault!r}"
        strata = {{ name = "top", n = 1, include_bits = 14 }}
        sweeps = {{ layers = 1, modules = "q_proj", bits = [3] }}
        [settings]
        max_tokens = 3"""
    )
    assert status == 0, output
    assert "12/12" in output and "really execute" in output and "warning: The clean run" in output
    faults = [
        1,
        af.placebo(1),
        fault,
        af.Stratum("top", 1, include_bits=14),
        af.sweep(layers=1, modules="q_proj", bits=3),
    ]
    tasks = study_cases(read_study(tmp_path / "study.toml").tasks)
    with pytest.warns(UserWarning, match="cap"):
        af.run_campaign(af.load_model(model_folder), tasks, faults=faults, seed=3, max_tokens=3, out=tmp_path / "call")
    assert contents(tmp_path / "runs/study") == contents(tmp_path / "call")
    assert len(read_store(tmp_path / "call").entries) == 12

    more = PLAIN + "seed = 3\n[settings]\nmax_tokens = 3"
    assert "3, of which 1 are left" in run(more, "--dry-run")[1]
    status, output = run(PLAIN, "--dry-run")
    assert status == 1 and "seed is 3 there and 0 here" in output


def test_the_dry_run_counts_and_warns_but_loads_and_writes_nothing(run, tmp_path, model_folder, no_weights):
    status, output = run('tasks = "own.py:task"\nfaults = 10\nclean_runs = 2\nsweeps = { bits = 14 }', "--dry-run")
    assert status == 0
    assert "2 clean, 10 fresh, 24 sweep" in output and "36, of which 36" in output
    assert "'mine/pay', really execute in this study, with corrupted arguments" in output
    assert not (tmp_path / "runs").exists()
    (case,) = study_cases(read_study(tmp_path / "study.toml").tasks)
    prompt = af.run_agent(af.load_model(model_folder), case, max_tokens=1).input_tokens
    assert f"Prompts    {prompt:,} tokens" in output
    assert f"to read and {2 * 150 + 0.15 * 34 * 512:,.0f} to write" in output
    assert "really execute" not in run(PLAIN, "--dry-run")[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "sead = 1", "Unknown key 'sead'. Did you mean 'seed'?"),
        (PLAIN + "[settings]\nmax_token = 5", "In settings: Unknown key 'max_token'. Did you mean 'max_tokens'?"),
        (PLAIN + "max_tokens = 5", "It belongs under [settings]"),
        (PLAIN + "[settings]\nseed = 5", "It belongs at the top"),
        (
            PLAIN + "[[strata]]\nname = 'a'\nn = 1\nlayer = 0",
            "In strata[1]: Unknown key 'layer'. Did you mean 'layers'?",
        ),
        (PLAIN + "[[strata]]\nname = 'a'", "strata[1].n is missing"),
        (PLAIN + "[[sweeps]]\nmodules = 'qproj'", "q_proj"),
        (PLAIN + "[[sweeps]]\nn = 100_000", "the limit is 1,000,000"),
        (PLAIN + "[settings]\nengine = 'fats'", "Did you mean 'fast'?"),
        (PLAIN + "[settings]\ntemperature = nan", "temperature is nan"),
        (PLAIN + "settings = 3", "should be a table"),
        (PLAIN + "seed = '1'", "seed is '1', and should be a valid integer"),
        (PLAIN + "seed = true", "should be a valid integer"),
        (PLAIN + 'out = "runs\\new"', "write / for \\"),
        (PLAIN + "replay = 'print(1)'", "Cannot read 'print(1)' as a fault"),
        (PLAIN + "replay = 'BitFlip(\"model.norm.weight\", 64, bits=1)'", "64"),
        (PLAIN + "faults = 3\n", "line 4"),
        (PLAIN + "address = 'local'", "never starts a cluster"),
        (PLAIN + '"\\u001b[2J" = 1', "\\x1b[2J"),
        (PLAIN + "x = " + "[" * 50_000, "nested too deeply"),
        (PLAIN + "#" * 1_000_000, "larger than a study file may be"),
        (PLAIN.encode("utf-16"), "Save it as UTF-8"),
        (b"", "tasks is missing"),
        (b"model = { storage = 'bf17' }\n" + PLAIN.encode(), "bfloat16"),
        ('tasks = "classroom"', "names no faults"),
        ('tasks = "classroom"\nfaults = 1_000_000', "the limit is 1,000,000"),
        ('tasks = "classroom/pay-bil"\nfaults = 1', "Did you mean 'classroom/pay-bill'?"),
        ("tasks = []\nfaults = 1", "No task was given"),
        ('tasks = { name = "classroom", n = 999 }\nfaults = 1', "has only"),
        ('tasks = "own.py:tsak"\nfaults = 1', "Did you mean 'task'?"),
        ('tasks = "own.py:pay"\nfaults = 1', "raised TypeError"),
        ('tasks = "gone.py:task"\nfaults = 1', "does not exist"),
        ('tasks = "no_such.module:task"\nfaults = 1', "No module named 'no_such'"),
    ],
    ids=lambda value: ascii(value[-30:]),
)
def test_a_mistake_gets_one_message_before_the_model_loads(run, tmp_path, no_weights, text, message):
    status, output = run(text)
    assert status == 1
    assert message in output and output.count("agentfault: error:") == 1 and "\x1b" not in output
    assert not (tmp_path / "runs").exists()


def test_a_missing_file_is_named(capsys):
    assert main(["run", "nowhere.toml"]) == 1
    assert "nowhere.toml" in capsys.readouterr().err


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_read_the_same_as_windows_saves_them(example, tmp_path):
    saved = tmp_path / example.name
    saved.write_text(example.read_text(encoding="utf-8").rstrip(), encoding="utf-8-sig", newline="\r\n")
    study = read_study(saved)
    assert study.model_dump(exclude={"out"}) == read_study(example).model_dump(exclude={"out"})
    assert Path(study.out) == tmp_path / "runs" / example.stem
    assert study_cases(study.tasks) and len(study.designs()) > 1


def test_a_name_may_hold_any_visible_text(tmp_path):
    name = "query\xa0\N{WOMAN}\u200d\N{ARTIST PALETTE}"
    (tmp_path / "study.toml").write_text(f"{PLAIN}[[strata]]\nname = '{name}'\nn = 1", encoding="utf-8")
    assert read_study(tmp_path / "study.toml").designs()[1] == af.Stratum(name, 1)


def test_a_seeded_choice_of_tasks_grows_by_adding():
    def chosen(n, seed):
        return {case.name for case in study_cases([TaskTable(name="classroom", n=n, seed=seed)])}

    assert len(chosen(4, 0)) == 4
    assert chosen(4, 1) != chosen(4, 0) < chosen(9, 0)
