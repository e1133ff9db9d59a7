import json
import os
import shutil
import subprocess
import sys

import httpx
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import agentfault as af
from agentfault.engine import loading
from agentfault.engine.identity import checksum
from tests.engine.support import prompt_of, write
from tests.tiny import COMMON, save_tiny, tiny_module, tiny_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("models") / "tiny", "llama")


@pytest.mark.parametrize(
    ("keywords", "formats"),
    [
        ({}, ("bfloat16", "bfloat16")),
        ({"dtype": torch.float32}, ("bfloat16", "float32")),
        ({"storage": "float16"}, ("float16", "float16")),
        ({"storage": "fp16", "dtype": "fp32"}, ("float16", "float32")),
        ({"storage": "float32"}, ("float32", "float32")),
    ],
)
def test_a_folder_and_a_passed_model_load_in_the_formats_asked_for(folder, keywords, formats):
    passed = tiny_module("llama")
    before = checksum(passed)
    loaded, wrapped = af.load_model(folder, **keywords), af.load_model(passed, tokenizer=tiny_tokenizer(), **keywords)
    for model in (loaded, wrapped, af.load_model(**loaded.source)):
        assert (model.storage, model.dtype) == formats
        assert af.sample_faults(model, 1)[0].format == formats[0]
        assert write(model, prompt_of(30)) == write(loaded, prompt_of(30))
    assert (checksum(passed), passed.dtype) == (before, torch.bfloat16)
    assert loaded.numerics()["model"] == "tiny"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"storage": "float8"}, "Unknown number format"),
        ({"dtype": "float16"}, "Use storage='float16'"),
        ({"device": "gpu"}, "Try device='cpu'"),
        ({"memory": "2GB"}, "budget in GB"),
        ({"stroage": "float16"}, "Did you mean 'storage'"),
        ({"model": "./nowhere"}, "no folder './nowhere'"),
        ({"model": os.path.dirname(__file__)}, "holds no model"),
        ({"model": tiny_module()}, "needs its tokenizer"),
        ({"model": torch.nn.Linear(1, 1)}, "transformers causal model"),
    ],
)
def test_bad_arguments_name_the_cause(folder, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        af.load_model(**{"model": folder} | keywords)


@pytest.mark.slow
def test_without_a_network_the_error_says_what_to_do_and_inspect_is_not_imported(tmp_path):
    code = (
        "import sys, agentfault as af\n"
        "try: af.load_model('ibm-granite/granite-4.0-350')\n"
        "except ValueError as error: print(error, 'inspect_ai' in sys.modules)"
    )
    offline = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    said = subprocess.check_output([sys.executable, "-c", code], env=offline, text=True)
    assert "Did you mean 'ibm-granite/granite-4.0-350m'?" in said and "needs the network" in said
    assert said.endswith("False\n")


def test_an_offloaded_layer_runs_and_refuses_faults(folder, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places |= {f"model.layers.{layer}": "disk" if layer == 2 else "cpu" for layer in range(4)}
    files = {path: path.read_bytes() for path in folder.iterdir()}
    module = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", device_map=places, offload_folder=tmp_path)
    spread, whole = af.load_model(module, tokenizer=tiny_tokenizer()), af.load_model(folder, storage="float32")
    fault = af.BitFlip("model.layers.1.mlp.down_proj.weight", (0, 0), (30, 29, 28, 27))
    clean, faulty = (write(spread, prompt_of(30), faults).token_ids for faults in ([], [fault]))
    assert write(whole, prompt_of(30)).token_ids == clean != faulty == write(whole, prompt_of(30), [fault]).token_ids
    with pytest.raises(ValueError, match="offloaded"):
        af.inject(spread, af.BitFlip("model.layers.2.mlp.down_proj.weight", (0, 0), 30))
    assert files == {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda held: {f"_orig_mod.{n}": t for n, t in held.items()}, r"lacks lm_head.weight, .*has _orig_mod\."),
        (lambda held: {n: t for n, t in held.items() if n != "model.norm.weight"}, "lacks model.norm.weight, which"),
        (lambda held: held | {"model.norm.weight": torch.ones(3)}, "shape of model.norm.weight"),
    ],
)
def test_a_checkpoint_that_would_leave_a_tensor_random_is_refused(folder, tmp_path, edit, message):
    weights = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    save_file(edit(load_file(folder / weights.name)), weights, {"format": "pt"})
    with pytest.raises(ValueError, match=message):
        af.load_model(weights.parent)


def test_a_checkpoint_that_was_cut_short_is_refused(folder, tmp_path):
    os.truncate(shutil.copytree(folder, tmp_path / "copy") / "model.safetensors", 1000)
    with pytest.raises(ValueError, match="holds no model that loads"):
        af.load_model(tmp_path / "copy")


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "granite"])
def test_a_folder_without_tokenizer_files_is_refused(tmp_path, family):
    tiny_module(family).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"tokenizer.* Add (its files|them), or pass tokenizer="):
        af.load_model(tmp_path)


def test_the_tokenizer_of_a_larger_model_is_refused():
    with pytest.raises(ValueError, match="has 256 tokens and LlamaForCausalLM has 100"):
        af.load_model(tiny_module("llama", vocab_size=100), tokenizer=tiny_tokenizer())


def test_a_model_inside_a_wrapper_is_refused_with_the_way_out():
    partly = tiny_module()
    partly.model.layers[1] = torch.compile(partly.model.layers[1], backend="eager")
    for wrapped, message in [
        (torch.compile(tiny_module(), backend="eager"), r"Pass model\._orig_mod"),
        (torch.nn.DataParallel(tiny_module()), r"Pass model\.module"),
        (partly, "before torch.compile"),
        (tiny_module().model, "causal model"),
    ]:
        with pytest.raises(TypeError, match=message):
            af.load_model(wrapped, tokenizer=tiny_tokenizer())


@pytest.mark.parametrize("kind", ["mistral3", "t5", "not_yet_invented"])
def test_an_architecture_that_does_not_load_is_named(tmp_path, monkeypatch, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}), encoding="utf-8")
    read = AutoConfig.from_pretrained
    monkeypatch.setattr(loading, "resolve_revision", lambda name, revision: revision)
    monkeypatch.setattr(AutoConfig, "from_pretrained", lambda name, **keywords: read(tmp_path, **keywords))
    for name in (tmp_path, "someone/model"):
        with pytest.raises(ValueError, match=kind) as refusal:
            af.load_model(name)
        assert "network" not in str(refusal.value) and "Did you mean" not in str(refusal.value)


def test_a_gated_model_asks_for_its_licence_and_a_login(monkeypatch):
    def gated(*_, **__):
        raise GatedRepoError("401", response=httpx.Response(401, request=httpx.Request("GET", "http://localhost")))

    monkeypatch.setattr(loading, "resolve_revision", lambda name, revision: revision)
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", gated)
    with pytest.raises(ValueError, match=r"^The model 'someone/model' is gated. Accept its licence.*log in"):
        af.load_model("someone/model")


def test_a_generic_call_format_is_said_at_load_and_recorded():
    tokenizer = tiny_tokenizer()
    assert "calls" not in af.load_model(tiny_module(), tokenizer=tokenizer).numerics()
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    with pytest.warns(UserWarning, match="generic format") as said:
        model = af.load_model(tiny_module(), tokenizer=tokenizer)
    assert [warning.filename for warning in said] == [__file__]
    assert model.numerics()["calls"] == "generic" and "generic format" in repr(model)


def test_a_model_says_which_sampling_options_of_its_checkpoint_are_not_in_use():
    model = af.load_model(tiny_module(), tokenizer=tiny_tokenizer())
    assert "not in use" not in repr(model)
    options = {"do_sample": True, "temperature": 0.7, "top_k": 1, "repetition_penalty": 1.1, "suppress_tokens": [5]}
    for name, value in (options | {"top_p": 1.0, "num_beams": 1, "max_new_tokens": 9, "pad_token_id": 3}).items():
        setattr(model.module.generation_config, name, value)
    listed = repr(model).rpartition("not in use by default, of the checkpoint's options: ")[2]
    assert set(listed.split(", ")) == {f"{name}={value}" for name, value in options.items()}


@pytest.mark.parametrize("storage", ["float32", "int8"])
def test_faults_are_drawn_from_the_text_decoder_and_not_from_a_vision_tower(storage):
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    text = COMMON | {"head_dim": 16, "num_hidden_layers": 2}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=tower | {"num_hidden_layers": 3}, mm_tokens_per_image=4
    )
    model = af.load_model(AutoModelForCausalLM.from_config(config), tokenizer=tiny_tokenizer(), storage=storage)
    faults = [*af.sample_faults(model, 200), *af.sample_faults(model, 50, layers=1, modules="q_proj")]
    faults += af.BitErrors(1e-4).flips(model)
    assert {fault.parameter.split(".")[1] for fault in faults} == {"language_model"}
    assert not any(hasattr(p, "agentfault_codes") for p in model.module.model.vision_tower.parameters())
    assert af.sample_faults(model, 1, modules="lm_head")[0].parameter.endswith("embed_tokens.weight")
    with pytest.raises(ValueError, match="layer"):
        af.sample_faults(model, 1, layers=2)
