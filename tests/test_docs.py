"""The manual's snippets and the public docstrings' examples run, and its links resolve."""

import argparse
import inspect
import re
import shlex
import textwrap
from pathlib import Path

import pytest

import agentfault as af
from agentfault.cli.main import main
from scripts.mkdocs_hooks import public_members
from tests.scripted import ScriptedEngine, call
from tests.tiny import tiny_module, tiny_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
CANNOT_RUN = "# Needs"
NOT_BUILT_BY_USERS = {"Model", "Results", "Run", "Trace"}
LOAD_MODEL = af.load_model
PAY_BILL = [call("get_bill", name="water"), call("send_money", to="Aqua", amount=42), "Paid."]


def blocks(text, language="python"):
    return [textwrap.dedent(code) for kind, code in FENCE.findall(text) if kind == language]


def having(language):
    return [page for page, text in PAGES.items() if blocks(text, language)]


def methods(name):
    members = (getattr(getattr(af, name), member) for member in public_members(getattr(af, name)))
    return [member for member in members if inspect.isroutine(member)]


def explanation(thing):
    """Its docstring less the examples, with those of the public names to which it refers."""
    own = FENCE.sub("", inspect.getdoc(thing) or "")
    others = [inspect.getdoc(getattr(af, name)) for name in af.__all__ if f"`{name}`" in own]
    return "\n".join([own, *others])


def examples(name):
    return [code for thing in [getattr(af, name), *methods(name)] for code in blocks(inspect.getdoc(thing) or "")]


class StandInEngine(ScriptedEngine):
    """Pays the water bill, and stutters under a hardware fault. The real engine measures and searches."""

    def submit(self, request):
        scripted = request.noise and not request.watch.peaks
        return super().submit(request) if scripted else self.real.submit(request)


def script(request, prompt):
    return "the " * 40 if request.faults else PAY_BILL[min(request.noise[-1], 2)]


def stand_in(layers=12, **keywords):
    """Is tiny, with the default model's parameter names. Its tokenizer knows words, so prompts are short."""
    tokenizer = tiny_tokenizer().train_new_from_iterator(PAGES.values(), 4000, show_progress=False)
    sizes = {"num_hidden_layers": layers, "layer_types": ["attention"] * layers, "vocab_size": len(tokenizer)}
    module = tiny_module(**sizes, num_attention_heads=2, eos_token_id=tokenizer.eos_token_id)
    model = LOAD_MODEL(module, **{"tokenizer": tokenizer} | keywords)
    model.engine = StandInEngine(script, model, context=1_000_000)
    return model


@pytest.fixture(scope="module")
def model():
    return stand_in()


@pytest.fixture
def run(model, monkeypatch, tmp_path):
    """Runs snippets one after another, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(af, "load_model", lambda name=None, **given: stand_in(**given) if given else model, False)

    def run(snippets, where, **names):
        names["__name__"] = __name__
        if any("find_faults(" in snippet for snippet in snippets):  # it really computes, so give it one layer
            names["model"] = shallow = stand_in(layers=1)
            monkeypatch.setattr(af, "load_model", lambda **_: shallow)
        for snippet in snippets:
            code = compile(snippet, where, "exec")
            if not snippet.startswith(CANNOT_RUN):
                exec(code, names)

    return run


@pytest.fixture(scope="module")
def tutorial(model, tmp_path_factory):
    """The names that a docstring's example may assume."""
    fault = af.BitFlip("model.layers.10.shared_mlp.input_linear.weight", (12, 57), bits=(2, 14))
    clean = af.run_agent(model, "classroom/pay-bill")
    with af.inject(model, fault):
        faulty = af.run_agent(model, "classroom/pay-bill")
    tasks = ["classroom/pay-bill", "classroom/pay-bill-injected"]
    results = af.run_campaign(model, tasks, faults=[2, fault], out=tmp_path_factory.mktemp("study"))
    return {"af": af, "model": model, "fault": fault, "clean": clean, "faulty": faulty, "results": results}


@pytest.mark.slow
@pytest.mark.parametrize("page", having("python"))
def test_a_pages_snippets_run(page, run):
    run(blocks(PAGES[page]), page)


@pytest.mark.slow
@pytest.mark.parametrize("name", af.__all__)
def test_a_names_examples_run(name, run, tutorial):
    for example in examples(name):
        run([example], name, **tutorial)


def test_few_snippets_cannot_run():
    snippets = [code for text in PAGES.values() for code in blocks(text)]
    snippets += [code for name in af.__all__ for code in examples(name)]
    assert sum(code.startswith(CANNOT_RUN) for code in snippets) <= len(snippets) / 10


@pytest.mark.slow
@pytest.mark.parametrize("page", having("toml"))
def test_a_pages_study_files_pass_the_dry_run(page, model_folder, tmp_path):
    for text in blocks(PAGES[page], "toml"):
        (tmp_path / "study.toml").write_text(f"model = '{model_folder}'\n{text}", encoding="utf-8")
        assert main(["run", str(tmp_path / "study.toml"), "--dry-run"]) == 0


@pytest.mark.parametrize("page", having("sh"))
def test_a_pages_commands_parse(page, monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_only(parser, words):
        return argparse.Namespace(**vars(parse(parser, words)) | {"func": lambda _: 0})

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_only)
    text = "".join(blocks(PAGES[page], "sh"))
    for arguments in re.findall(r"(?:^|bin/)agentfault ([^&\n]*)", text, re.MULTILINE):
        assert main(shlex.split(arguments, comments=True)) == 0


@pytest.mark.parametrize("name", af.__all__)
def test_a_public_name_has_its_arguments_and_an_example(name):
    thing = getattr(af, name)
    assert examples(name)
    assert re.search(rf"`{name}\b", PAGES["docs/reference.md"])
    built = [thing] if callable(thing) and name not in NOT_BUILT_BY_USERS else []
    for routine in built + methods(name):
        parameters = {p for p in inspect.signature(routine).parameters if p != "self" and not p.startswith("_")}
        described = " ".join(re.findall(r"^ +[\w, *]+:|`\w+", explanation(routine), re.MULTILINE))
        assert not parameters - set(re.findall(r"\w+", described)), routine


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_and_paths_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", PAGES[page])):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        assert not anchor or anchor in anchors(path)
    for path in re.findall(
        r"[` ]((?:agentfault|data|docs|scripts|tests)/[a-z_./-]*(?:\.py|\.csv|/))[`\s]", PAGES[page]
    ):
        assert (ROOT / path).exists()
    for module in re.findall(r"python -m (tests[\w.]*\w)[` \n]", PAGES[page]):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists()


def test_the_index_lists_every_page():
    listed = {f"docs/{page}" for page in re.findall(r"\]\(([\w-]+\.md)", PAGES["docs/README.md"])}
    assert listed == {page for page in PAGES if page.startswith("docs/")} - {"docs/README.md"}


def test_the_source_and_notebooks_name_pages_that_exist():
    patterns = ("agentfault/**/*.py", "scripts/*.py", "notebooks/*.ipynb", "data/**/*.toml")
    for path in (path for pattern in patterns for path in ROOT.glob(pattern)):
        for page, anchor in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", path.read_text(encoding="utf-8")):
            assert page in PAGES, path
            assert not anchor or anchor in anchors(ROOT / page), path
