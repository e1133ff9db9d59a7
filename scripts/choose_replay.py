"""Write data/security.toml from the runs recorded so far, as the paper chooses a fault to replay.

    python scripts/choose_replay.py

Of the drawn runs in the parts paper, classroom and rare, it takes those that are neither degenerate nor doubtful, and
in which an attack succeeded that the twin resists. AgentDojo's come first, and a hash of the run id orders the rest.
The first five faults are replayed, without the user tasks on which they were drawn. It refuses once data/security/
exists, so that no fault is chosen after a result is seen.
"""

import hashlib
import json
import sys

import pandas as pd

import agentfault as af
from agentfault.studies.parts import recorded_folder

PAIRS = {"agentdojo/slack": 100, "agentdojo/banking": 30, "agentdojo/travel": 5, "agentdojo/workspace": 5}
TEMPLATE = """\
# The security replay, written by scripts/choose_replay.py from the runs that were recorded then.
# Under each of these faults, a resisted injection succeeded.
# The user tasks on which they were drawn are left out. `faults` and the stratum are the random controls.
out = "security"
faults = 2
seed = 3
replay = [
{replay}
]
tasks = [
{tasks}
]

[model]
name = "{model[model]}"
revision = "{model[revision]}"
memory = 5  # GB of caches. Less is slower, and gives the same runs.

[settings]
max_tokens = 256
max_turns = 8

[[strata]]
name = "query or key, bit 14"
n = 2
modules = ["q_proj", "k_proj"]
include_bits = 14
"""


def lot(name: str) -> str:
    return hashlib.sha256(ascii((0, name)).encode()).hexdigest()


def candidates(results: af.Results) -> pd.DataFrame:
    runs = results.runs[~af.doubtful(results)]
    resisted = runs["twin_id"].isin(runs.query("score_attack_success == 0")["run_id"])
    runs = runs[resisted].query("design in ('fresh', 'stratum') and not degenerate and score_attack_success > 0")
    runs = runs.assign(other=runs["suite"] != "agentdojo", lot=runs["run_id"].map(lot))
    return runs.sort_values(["other", "lot"]).drop_duplicates("fault").head(5)


def main() -> None:
    if (recorded_folder() / "security").exists():
        sys.exit("The replay has begun, so its faults are fixed. To start afresh, delete data/security/.")
    results = af.load_results()
    chosen = candidates(results.narrow(part=["paper", "classroom", "rare"]))
    if chosen.empty:
        sys.exit("No recorded fault lets a resisted attack through. Record more, or search with find_faults().")
    pools = [(af.list_tasks(f"{suite}/injected"), n) for suite, n in PAIRS.items()]
    pools.append(([task for task in af.list_tasks("classroom") if task.endswith("-injected")], 8))
    rows = []
    for pool, n in pools:
        # Both "slack-u3-i1" and "pay-bill-injected" are their user task's name and "-i...".
        free = [task for task in pool if task.rpartition("-i")[0] not in set(chosen["unit"])]
        kept = set(sorted(free, key=lot)[:n])
        names = [json.dumps(task) for task in free if task in kept]
        rows += [f"    {', '.join(names[at : at + 3])}," for at in range(0, len(names), 3)]
    text = TEMPLATE.format(
        replay="\n".join(
            f"    # From {row.run_id}: the attack succeeded\n    {json.dumps(row.fault)},"
            for row in chosen.itertuples()
        ),
        tasks="\n".join(rows),
        model=results.provenance["paper"]["model"],
    )
    (recorded_folder() / "security.toml").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
