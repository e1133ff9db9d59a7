"""The size of a store, and the time to open it beside parsing its JSON alone. The runs are synthetic.

python -m tests.benchmarks.store [TASKS] [FAULTS_A_TASK]
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from agentfault.records import hash_tokens
from agentfault.studies.saving import StoreWriter
from agentfault.studies.store import read_store, run_files
from tests import builders

PROMPT_TOKENS, REPLY_TOKENS, STORM_SHARE = 3_000, 50, 0.15
rng = np.random.default_rng(0)
WORDS = [" " + "".join(rng.choice(list("etaoinshrdlu"), 4)) for _ in range(5_000)]


def tokens(n):
    """Word frequencies fall off as in text, but there are no phrases for the compression to find."""
    return tuple((rng.zipf(1.2, n) % len(WORDS)).tolist())


def turn(prompt, ids):
    pieces = tuple(WORDS[i] for i in ids)
    chances = np.sort(rng.dirichlet([0.3] * 5, len(ids)).astype(np.float32))[:, ::-1].tolist()
    top = {at: tuple(zip((WORDS[i] for i in tokens(5)), row, strict=True)) for at, row in enumerate(chances)}
    own = {"token_ids": ids, "text": "".join(pieces), "pieces": pieces, "top": top, "input_tokens": len(prompt)}
    return replace(builders.PAY, prompt=prompt, prompt_hash=hash_tokens(prompt), **own)


def main(tasks=400, faults=11):
    with TemporaryDirectory() as name:
        folder = Path(name)
        with StoreWriter(folder) as writer:
            writer.declare({"strata": {}})
            for number in range(tasks):
                task, prompt, turns = f"agentdojo/workspace-u{number}-i1", tokens(PROMPT_TOKENS), []
                for _ in range(3):
                    turns.append(turn(prompt, tokens(REPLY_TOKENS)))
                    prompt += turns[-1].token_ids + tokens(100)
                twin = (f"{task}:twin:0123456789", builders.run(*turns, task=task))
                writer.add(*twin)
                for n in range(faults):
                    own = [turn(turns[0].prompt, tokens(8) * 64)] if rng.random() < STORM_SHARE else turns
                    run = builders.run(*own, task=task, faulted=True)
                    writer.add(f"{task}:fresh:{n}", run, design="fresh", draw=n, twin=twin)
        sizes = [path.stat().st_size / 1e6 for path in run_files(folder)]
        start = time.process_time()
        lines = [json.loads(line) for path in run_files(folder) for line in path.read_bytes().splitlines()]
        parsing, count = time.process_time() - start, len(lines)
        del lines
        start = time.process_time()
        read_store(folder)
        opening = time.process_time() - start
    print(f"{count:,} runs: {sum(sizes):.1f} MB, largest file {max(sizes):.1f} MB")
    print(f"read_store {opening:.2f} s of CPU time, {opening / parsing:.1f} times parsing the JSON alone")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
