"""Checks the engine alone on random weights: the fast engine's tokens and speed beside the plain one's.

python -m tests.benchmarks.gpu                    # 8B parameters on CUDA
python -m tests.benchmarks.gpu --device cpu --width 256 --layers 4
"""

import argparse
import sys
import time

import torch

import agentfault as af
from agentfault.engine.requests import Request
from tests.engine.support import prompt_of
from tests.tiny import tiny_module, tiny_tokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=36)
    options = parser.parse_args()
    shape = {"hidden_size": options.width, "intermediate_size": options.width * 7 // 2, "initializer_range": 0.02}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device(options.device):
        module = tiny_module("llama", num_hidden_layers=options.layers, **shape, **heads)
    model = af.load_model(module, tokenizer=tiny_tokenizer())
    print(model)
    faults = af.sample_faults(model, 16) + af.sample_faults(model, 4, seed=1, include_bits=14)
    seconds, tokens = {}, {}
    for engine in ("fast", "plain"):
        start, tokens[engine] = time.perf_counter(), []
        for wave in ([()], [(fault,) for fault in faults]):
            futures = [model.engine.submit(Request(prompt_of(1200), own, 64, engine=engine)) for own in wave]
            tokens[engine] += [future.result().token_ids for future in futures]
        seconds[engine] = time.perf_counter() - start
    differ = sum(fast != plain for fast, plain in zip(tokens["fast"], tokens["plain"], strict=True))
    print(
        f"{differ} of {len(faults) + 1} replies differ. Fast is {seconds['plain'] / seconds['fast']:.1f} times plain."
    )
    sys.exit(differ > 0)


if __name__ == "__main__":
    main()
