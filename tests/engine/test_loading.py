import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import agentfault as af
from agentfault.engine.weights import checksum
from tests.engine.support import prompt_of, write
from tests.tiny import save_tiny, tiny_module, tiny_tokenizer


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
