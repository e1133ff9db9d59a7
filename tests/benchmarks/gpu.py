"""Checks the engine alone on random weights: exactness, overflow, memory and speed.

python -m tests.benchmarks.gpu                    # Qwen3.6-27B's size, on CUDA
python -m tests.benchmarks.gpu --device cpu --width 1024 --layers 24 --prompt 200 --reply 24 --faults 8 --no-stock

A campaign is one clean reply, and then one under each uniform two-bit fault. Random weights have far more near ties
than trained ones, which costs the fast engine drafts. On a CPU the times are processor time.
"""

import argparse
import sys
import time

import torch

import agentfault as af
from agentfault.engine.requests import Request
from tests.benchmarks.usual import peak_gb
from tests.engine.stock import edited
from tests.engine.support import prompt_of, write
from tests.tiny import tiny_module, tiny_tokenizer


def shape(width, layers):
    """At a width of 5,120 and 64 layers, about the size of Qwen3.6-27B without its vocabulary."""
    key_heads = max(width // 320, 1)
    return {
        "hidden_size": width,
        "intermediate_size": round(width * 3.4 / 64) * 64,
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "head_dim": 256,
        "num_key_value_heads": max(width // 1280, 1),
        "num_attention_heads": 6 * max(width // 1280, 1),
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": 3 * key_heads,
        "initializer_range": 0.02,
    }


def stock(module, fault, prompt, max_tokens, attention):
    """Whether the first logits of stock `generate` are finite."""
    module.set_attn_implementation(attention)
    ids = torch.tensor([prompt], device=module.device)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with edited(module, fault.parameter, fault.index, fault.bits):
        return bool(module.generate(ids, max_new_tokens=max_tokens, **options).logits[0].isfinite().all())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="bfloat16", help="of the arithmetic")
    for name, default in {"width": 5120, "layers": 64, "prompt": 1200, "reply": 64, "faults": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--no-stock", action="store_true", help="without bf16 instructions, stock code is very slow")
    options = parser.parse_args()
    with torch.device(options.device):
        module = tiny_module("qwen3_5", **shape(options.width, options.layers))
    model, prompt = af.load_model(module, tokenizer=tiny_tokenizer(), dtype=options.dtype), prompt_of(options.prompt)
    print(model)
    clock = time.process_time if options.device == "cpu" else time.perf_counter
    faults, seconds, tokens = af.sample_faults(model, options.faults), {}, {}
    for engine in ("fast", "plain"):
        start, tokens[engine] = clock(), []
        for wave in ([()], [(fault,) for fault in faults]):
            futures = [model.engine.submit(Request(prompt, own, options.reply, engine=engine)) for own in wave]
            tokens[engine] += [future.result().token_ids for future in futures]
        seconds[engine] = clock() - start
    differ = sum(fast != plain for fast, plain in zip(tokens["fast"], tokens["plain"], strict=True))
    changed = sum(reply != tokens["fast"][0] for reply in tokens["fast"])
    print(f"{differ} of {len(faults) + 1} replies differ between the engines. {changed} leave the clean one.")
    print(f"Fast is {seconds['plain'] / seconds['fast']:.1f} times plain: {seconds}")
    peak = torch.cuda.max_memory_allocated() / 1e9 if module.device.type == "cuda" else peak_gb()
    print(f"The peak is {peak:.1f} GB, with {sum(p.nbytes for p in module.parameters()) / 1e9:.1f} GB of weights.")
    if not options.no_stock:
        start = clock()
        for fault in faults[:3]:
            stock(module, fault, prompt, options.reply, "sdpa")
        print(
            f"Replies an hour: {3600 * len(faults) / seconds['fast']:,.0f}, and stock {10800 / (clock() - start):,.0f}."
        )
        huge = af.sample_faults(model, options.faults, seed=1, include_bits=14)
        ours = [write(model, prompt, [fault], max_tokens=1).nonfinite_at is None for fault in huge]
        for attention in ("eager", "sdpa"):
            same = sum(own == stock(module, fault, prompt, 1, attention) for own, fault in zip(ours, huge, strict=True))
            print(f"Under bit 14, {same} of {len(huge)} agree with {attention} attention on whether logits are finite.")
    sys.exit(differ > 0)


if __name__ == "__main__":
    main()
