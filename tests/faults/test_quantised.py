import itertools
import json
import math
from functools import cache
from importlib.metadata import PackageNotFoundError

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torchao import quantization as torchao

import agentfault as af
from agentfault.bits import QUANTISED, mask
from agentfault.campaigns.outline import outline
from agentfault.faults import quantised
from agentfault.faults.quantised import codes_of, quantise
from agentfault.faults.showing import values_under
from tests.faults.support import bits_of, changed
from tests.tiny import save_tiny, tiny_module, tiny_tokenizer

QUERY = "model.layers.1.self_attn.q_proj.weight"


@cache
def stored(storage, family="llama", dtype="float32"):
    module = tiny_module(family, dtype)
    quantise(module, storage)
    return module


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("models") / "tiny", "llama")


@pytest.mark.parametrize(("storage", "dtype"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)])
def test_every_code_has_the_value_that_torch_gives_it(storage, dtype):
    theirs = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    ours = torch.tensor([QUANTISED[storage].value(pattern) for pattern in range(256)], dtype=torch.double)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert [QUANTISED["int4"].value(pattern) for pattern in range(16)] == [*range(8), *range(-8, 0)]


def by_torchao(storage, family, dtype):
    """The blocks after the library's own `quantize_`. Sizes are multiples of its groups of 32."""
    module = tiny_module(family, dtype, intermediate_size=96)
    config = {
        "int8": torchao.Int8WeightOnlyConfig(set_inductor_config=False),
        "fp8": torchao.Float8WeightOnlyConfig(set_inductor_config=False),
        "int4": torchao.IntxWeightOnlyConfig(torch.int4, torchao.PerGroup(32), scale_dtype=torch.float32),
    }
    torchao.quantize_(module.model.layers, config[storage])
    ours = tiny_module(family, dtype, intermediate_size=96)
    quantise(ours, storage)
    return ours, module


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.data, theirs.dequantize(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("storage", QUANTISED)
@pytest.mark.parametrize(("family", "dtype"), [("qwen3_5", "bfloat16"), ("mamba", "float32"), ("llama", "float16")])
def test_the_model_is_the_one_that_torchao_makes(storage, family, dtype):
    if (storage, family) == ("int4", "mamba"):
        family = "llama"  # 32 does not divide its sizes, which torchao refuses.
    ours, theirs = by_torchao(storage, family, dtype)
    for name, parameter in ours.named_parameters():
        other = theirs.get_parameter(name)
        assert bool(codes_of(parameter)) == hasattr(other, "qdata"), name
        if codes := codes_of(parameter):
            assert torch.equal(codes.codes.flatten(1).view(torch.int8), other.qdata.view(torch.int8))
            assert torch.equal(codes.scales, other.scale)
            assert_same(parameter, other)
    assert {fault.format for fault in af.sample_faults(ours, 200)} == {storage}
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("storage", QUANTISED)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_flip_gives_the_matrix_of_torchaos_own_tensor_with_that_flip_up_to_overflow(storage, dtype):
    ours, theirs = by_torchao(storage, "llama", dtype)
    other = theirs.get_parameter(QUERY)
    codes, scales = other.qdata.view(torch.int8), other.scale.view(torch.int32)
    clean_code, clean_scale, finite = int(codes[3, 40]), int(scales[3, -1]), set()
    # Each of the largest exponents, which end in infinity or NaN, the smallest, and each kind of code.
    for exponent, code in itertools.product([0, 135, 140, *range(246, 256)], [0, 7, -1, -8]):
        for scale in (exponent << 23, exponent << 23 | 0x7FFFFF):
            codes[3, 40], scales[3, -1] = code, scale
            wanted = [(code ^ clean_code, QUANTISED[storage].width, False), (scale ^ clean_scale, 32, True)]
            flips = [([bit for bit in range(width) if xor >> bit & 1], where) for xor, width, where in wanted]
            with af.inject(ours, [af.BitFlip(QUERY, (3, 40), bits, scale=where) for bits, where in flips if bits]):
                assert_same(ours.get_parameter(QUERY), other)
            finite.add(bool(other.dequantize().isfinite().all()))
    assert finite == {True, False}


def test_experts_are_quantised_along_their_inputs_and_a_bare_router_is_not():
    plain, module = tiny_module("qwen3_moe", "float32").model.layers[0].mlp, stored("int8", "qwen3_moe")
    mlp = module.model.layers[0].mlp
    assert_same(mlp.experts.down_proj, torchao.Int8Tensor.from_hp(plain.experts.down_proj.data, torchao.PerRow()))
    assert torch.equal(mlp.gate.weight, plain.gate.weight)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.sampled_from(list(QUANTISED)), st.sampled_from(["llama", "gpt2", "qwen3_moe"]), st.booleans(), st.integers(0))
@pytest.mark.slow
def test_a_code_changes_one_weight_and_a_scale_only_its_group(storage, family, scale, seed):
    module = stored(storage, family)
    (fault,) = af.sample_faults(module, 1, seed=seed, scale=scale)
    parameter, before = module.get_parameter(fault.parameter), bits_of(module)
    axis, group = 0 if family == "gpt2" else parameter.ndim - 1, codes_of(parameter).group if scale else 1
    clean = parameter.data.clone()
    with af.inject(module, fault) as injection:
        (change,), hit = injection.changes, changed(module, before)
        assert change.weight == pytest.approx((clean[fault.index].item(), parameter[fault.index].item()), nan_ok=True)
        assert torch.equal(values_under(parameter), clean)
    at = fault.index
    assert hit and hit <= {(fault.parameter, (*at[:axis], at[axis] + n, *at[axis + 1 :])) for n in range(group)}
    assert (change.old ^ change.new, change.shared_by, fault.format) == (mask(fault.bits), scale * group, storage)
    assert not changed(module, before)


def test_the_sign_of_a_4_bit_code_is_bit_3():
    module = stored("int4")
    step = codes_of(module.get_parameter(QUERY)).scales[0, 0].item()
    for column in range(32):
        (change,) = af.inject(module, af.BitFlip(QUERY, (0, column), 3)).changes
        assert change.new_value - change.old_value == (8 if change.old_value < 0 else -8)
        assert change.weight[1] == pytest.approx(change.new_value * step)


def test_two_weights_of_one_group_name_the_same_scale():
    module = stored("int4")
    before = bits_of(module)
    with af.inject(module, [af.BitFlip(QUERY, (5, column), 30, scale=True) for column in (32, 63)]) as injection:
        assert not changed(module, before)
        assert injection.changes[1].new == injection.changes[0].old


def test_each_scale_is_as_likely_however_long_its_row():
    faults = af.sample_faults(stored("int8"), 2000, modules=["down_proj", "o_proj"], scale=True)
    assert stats.binomtest(sum(fault.module == "mlp.down_proj" for fault in faults), 2000).pvalue > 0.001


@pytest.mark.parametrize("storage", QUANTISED)
def test_a_row_of_zeros_stays_zero(storage):
    module = tiny_module("llama", num_hidden_layers=2)
    module.get_parameter(QUERY).data[0] = 0
    quantise(module, storage)
    assert not module.get_parameter(QUERY)[0].any()


def test_the_display_names_the_stored_number_and_the_weight():
    code, scale = (af.inject(stored("int8"), af.BitFlip(QUERY, (0, 0), 6, scale=scale)) for scale in (False, True))
    for text in (repr(code), code._repr_html_()):
        assert "int8 code, bit 6 (integer)" in text and f"{code.changes[0].weight[1]:.6g}" in text
        assert "exponent" not in text
    assert "float32 scale of 64 weights, bit 6 (mantissa)" in repr(scale)


@pytest.mark.parametrize("keywords", [{"storage": "int4"}, {"storage": torch.float8_e4m3fn, "dtype": "float32"}])
def test_a_folder_a_passed_model_and_an_outline_agree(folder, keywords):
    passed = tiny_module("llama")
    before = bits_of(passed)
    loaded, wrapped = af.load_model(folder, **keywords), af.load_model(passed, tokenizer=tiny_tokenizer(), **keywords)
    again = af.load_model(loaded.module, tokenizer=tiny_tokenizer())
    formats = ("int4", "bfloat16") if keywords["storage"] == "int4" else ("fp8", "float32")
    for model in (loaded, wrapped, again):
        assert (model.numerics()["storage"], model.numerics()["dtype"]) == formats
        assert not changed(model.module, bits_of(loaded.module))
    assert again.module is loaded.module and not changed(passed, before)
    hollow = outline({key: value for key, value in loaded.source.items() if value}).module
    for scale in (False, True):
        assert af.sample_faults(hollow, 20, scale=scale) == af.sample_faults(loaded, 20, scale=scale)
    assert af.BitErrors(1e-4).flips(hollow) == af.BitErrors(1e-4).flips(loaded)


def test_bit_errors_reach_codes_scales_and_the_other_parameters_by_their_bits():
    module = stored("int4", dtype="bfloat16")
    sizes = {("int4", False): 0, ("int4", True): 0, ("bfloat16", False): 0}
    for parameter in module.parameters():
        codes = codes_of(parameter)
        sizes["int4" if codes else "bfloat16", False] += parameter.numel() * (4 if codes else 16)
        sizes["int4", True] += 32 * codes.scales.numel() if codes else 0
    flips = af.BitErrors(1e-3).flips(module)
    for kind, size in sizes.items():
        hits = sum(len(flip.bits) for flip in flips if (flip.format, flip.scale) == kind)
        assert abs(hits - size / 1000) < 4 * math.sqrt(size / 1000)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: af.inject(stored("int8"), af.BitFlip(QUERY, (0, 0), 3, format="bf16")), "storage='bfloat16'"),
        (lambda: af.inject(stored("int8"), af.BitErrors(0, format="fp8")), "stored as int8.*storage='fp8'"),
        (lambda: af.inject(tiny_module(), af.BitFlip(QUERY, (0, 0), 3, format="int4")), "storage='int4'"),
        (lambda: af.inject(stored("int4"), af.BitFlip(QUERY, (0, 0), 4)), "highest bit is 3"),
        (lambda: af.inject(stored("int8"), af.BitFlip("model.norm.weight", 0, 4, scale=True)), "has no scales"),
        (lambda: af.sample_faults(tiny_module(), 1, scale=True), "has no scales"),
        (lambda: af.sample_faults(stored("int8"), 1, modules="all"), "mix 8-bit and 32-bit"),
        (lambda: af.load_model(tiny_module(), tokenizer=tiny_tokenizer(), dtype="int8"), "Use storage='int8'"),
    ],
)
def test_what_does_not_fit_the_format_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_a_quantised_checkpoint_is_refused_by_name(tmp_path):
    config = tiny_module("llama").config.to_dict() | {"quantization_config": {"quant_method": "bitsandbytes"}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8")
    for load in (af.load_model, lambda folder: outline({"model": str(folder)})):
        with pytest.raises(ValueError, match="already quantised, with bitsandbytes"):
            load(tmp_path)


@pytest.mark.parametrize("found", ["none", "0.10.0", "0.180.0"])
def test_another_torchao_or_none_is_refused_only_for_quantised_storage(monkeypatch, found):
    def version(name):
        if found == "none":
            raise PackageNotFoundError(name)
        return found

    monkeypatch.setattr(quantised, "version", version)
    quantised._torchao.cache_clear()
    af.load_model(tiny_module(), tokenizer=tiny_tokenizer())
    with pytest.raises(ValueError, match=rf"needs torchao 0.18, and {found} is installed.*agentfault-lab\[quantised"):
        quantise(tiny_module(), "int8")
