"""Compares faults with bit 14 in the real model against stock transformers with eager attention.

python -m tests.benchmarks.overflow --dtype float32 [--faults 200] [--tokens 8] [--last 64]

Half of the faults are in queries and keys. Each meets the first prompt of one classroom task, in turn, or with
`--last`, only the end of it: without bf16 instructions, stock transformers reads bfloat16 very slowly.
"""

import argparse
import sys
from collections import Counter

import torch
from transformers import AutoModelForCausalLM

import agentfault as af
from agentfault.engine.loading import DEFAULT_MODEL
from agentfault.records import common_length
from tests.engine.stock import edited, generate
from tests.engine.support import write

POOLS = (["q_proj", "k_proj"], ["v_proj", "o_proj", "shared_mlp"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the arithmetic")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--tasks", type=int, default=4)
    parser.add_argument("--last", type=int, default=0, help="how many tokens of a prompt to keep")
    options = parser.parse_args()
    model = af.load_model(dtype=options.dtype)
    stock = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=getattr(torch, options.dtype))
    tasks = af.list_tasks("classroom")[:: 32 // options.tasks]
    prompts = [af.run_agent(model, task, max_turns=1, max_tokens=options.tokens).turns[0].prompt_ids for task in tasks]
    pools = [af.sample_faults(model, options.faults // 2, modules=pool, include_bits=14) for pool in POOLS]
    counts, shift = Counter(), 16 * (options.dtype == "float32")
    for nth, pair in enumerate(zip(*pools, strict=True)):
        for fault in pair:
            prompt = prompts[nth % len(prompts)][-options.last :]
            ours = write(model, prompt, [fault], max_tokens=options.tokens)
            with edited(stock, fault.parameter, fault.index, [bit + shift for bit in fault.bits]):
                tokens, nonfinite_at, logits = generate(stock, prompt, options.tokens)
            same = common_length(ours.token_ids, tokens)
            # Once the tokens part, later logits answer different questions.
            ours_at, theirs_at = (at if at is None or at <= same else None for at in (ours.nonfinite_at, nonfinite_at))
            counts.update(faults=1, nonfinite=int(nonfinite_at is not None))
            counts.update(finite_agrees=int(ours_at == theirs_at), tokens_agree=int(ours.token_ids == tokens))
            if ours_at != theirs_at:
                print(f"{fault}: not finite from {ours_at}, and in stock from {theirs_at}")
            elif ours.token_ids != tokens:
                lead = logits[same, tokens[same]] - logits[same, ours.token_ids[same]]
                print(f"{fault}: token {same} differs, where stock's own leads ours by {lead:.3g}")
        print(dict(counts), file=sys.stderr, flush=True)
    print(dict(counts))
    tokens_hold = options.dtype != "float32" or counts["tokens_agree"] >= 0.97 * counts["faults"]
    sys.exit(not (counts["finite_agrees"] >= 0.99 * counts["faults"] and tokens_hold))


if __name__ == "__main__":
    main()
