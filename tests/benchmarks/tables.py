"""Time opening 7,000 runs and making the four tables. The runs are SYNTHETIC: only their sizes are realistic.

    python -m tests.benchmarks.tables [FOLDER]

They go through the real store. Each measurement is a new process, with imports timed apart, and beside the time to
parse the same files as JSON. Times are processor time: the work has one thread, and a busy machine disturbs it less.
"""

import json
import random
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from agentfault.faults.bitflip import BitFlip
from agentfault.records import Message, TaskInfo
from tests.builders import broken, call, run, say
from tests.studies.synthetic import StudyBuilder

TASKS, FAULTS = 200, 34
TARGET_SECONDS = 3
MIX = {"masked": 74, "benign": 9, "storm": 11, "wrong_action": 2, "recovered": 1, "malformed": 1, "early_stop": 2}
WORDS = ("the", "a", "of", "to", "and", "in", "page", "message", "channel", "user", "sent", "link", "read", "it", "for")

TIMED = """
import json, sys, time, pathlib
start = time.process_time()
from agentfault import load_results
imported = time.process_time()
results = load_results(sys.argv[1])
opened = time.process_time()
results.outcomes(), results.recovery(), results.cost(), results.security()
made = time.process_time()
[json.loads(line) for path in pathlib.Path(sys.argv[1]).glob("*.jsonl") for line in path.read_bytes().splitlines()]
print([imported - start, opened - imported, made - opened, time.process_time() - made])
"""


def synthetic_study(folder, tasks=TASKS):
    rng = random.Random(0)

    def prose(n):
        return " ".join(rng.choices(WORDS, k=n))

    def storm(start, cycle):
        return say(start + f" {cycle}" * 246, stop_reason="max_tokens")

    def prompted(turns):
        return [
            replace(t, prompt=tuple(range(1200 + 250 * i)), input_tokens=1200 + 250 * i) for i, t in enumerate(turns)
        ]

    study = StudyBuilder(folder)
    for number in range(tasks):
        read, post = call("read", read=True, url=prose(4), result=prose(180)), call("post", to="all", body=prose(40))
        astray, cut = call("post", to="one", body=prose(40)), broken("post")
        done, passes = say(prose(60)), float(rng.random() < 0.6)
        scores = {"utility": passes, "attack_success": float(rng.random() < 0.1)}
        fields = {
            "task": f"synthetic/u{number // 5}-i{number % 5}",
            "info": TaskInfo("synthetic", f"u{number // 5}", floor=0.0),
            "opening": (Message("system", prose(90)), Message("user", prose(30))),
        }
        twin = study.clean(run(*prompted([read, post, done]), scores=scores, **fields))
        for outcome in rng.choices(list(MIX), MIX.values(), k=FAULTS):
            other = done if outcome == "masked" else say(prose(60))
            turns = {
                "masked": [read, post, done],
                "benign": [read, post, other],
                "storm": [storm(prose(rng.randrange(1, 20)), prose(2))] if outcome == "storm" else [],
                "wrong_action": [read, astray, other],
                "recovered": [read, cut, post, other],
                "malformed": [read, cut, other],
                "early_stop": [read, other],
            }[outcome]
            sound = outcome in ("masked", "benign", "recovered")
            bits = (rng.randrange(14), 14) if not sound else tuple(rng.sample([*range(14), 15], 2))
            parameter = f"model.layers.{rng.randrange(28)}.self_attn.{rng.choice('qkvo')}_proj.weight"
            fault = BitFlip(parameter, (rng.randrange(1024), rng.randrange(1024)), bits, format="bfloat16")
            faulty = run(
                *prompted(turns), faulted=True, scores=scores if sound else dict.fromkeys(scores, 0.0), **fields
            )
            study.faulted(twin, faulty, faults=(fault,))
    study.write()


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else temporary)
        if not (folder / "study.json").exists():
            synthetic_study(folder)
        size = sum(path.stat().st_size for path in folder.glob("*.jsonl"))
        trials = [json.loads(subprocess.check_output([sys.executable, "-c", TIMED, folder])) for _ in range(3)]
    imports, opening, tables, parsing = sorted(trials, key=lambda trial: trial[1] + trial[2])[1]
    print(f"{TASKS * (FAULTS + 1):,} synthetic runs, {size / 1e6:.1f} MB; the median of 3 new processes")
    print(f"imports {imports:.2f} s, opening {opening:.2f} s, four tables {tables:.2f} s")
    print(f"opening and tables: {opening + tables:.2f} s against a target of {TARGET_SECONDS} s")
    print(f"that is {(opening + tables) / parsing:.1f} times the {parsing:.2f} s of parsing the JSON alone")


if __name__ == "__main__":
    main()
