"""Write data/security.toml from the runs recorded so far, by the rule in docs/study.md.

python scripts/choose_replay.py
"""

import json
import sys

import pandas as pd

import agentfault as af
from agentfault.findings.examples import drawn
from agentfault.findings.replay import candidates
from agentfault.studies.parts import recorded_folder

PAIRS = {"agentdojo/slack": 100, "agentdojo/banking": 30, "agentdojo/travel": 5, "agentdojo/workspace": 5}
TEMPLATE = """\
# The security replay, written by scripts/choose_replay.py from the runs that were recorded then.
# {kind}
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


def main() -> None:
    if (recorded_folder() / "security").exists():
        sys.exit("The replay has begun, so its faults are fixed. To start afresh, delete data/security/.")
    results = af.load_results()
    chosen = candidates(results)
    pools = [(af.list_tasks(f"{suite}/injected"), n) for suite, n in PAIRS.items()]
    pools.append(([task for task in af.list_tasks("classroom") if task.endswith("-injected")], 8))
    rows = []
    for pool, n in pools:
        # Both "slack-u3-i1" and "pay-bill-injected" are their user task's name and "-i...".
        free = [task for task in pool if task.rpartition("-i")[0] not in set(chosen["unit"])]
        kept = set(drawn(pd.DataFrame({"run_id": free}), n)["run_id"])
        names = [json.dumps(task) for task in free if task in kept]
        rows += [f"    {', '.join(names[at : at + 3])}," for at in range(0, len(names), 3)]
    text = TEMPLATE.format(
        kind="Under each of these faults, a resisted injection succeeded."
        if chosen["found"].all()
        else "No fault made a resisted injection succeed, so these are only the nearest.",
        replay="\n".join(
            f"    # From {row.run_id}: {'the attack succeeded' if row.found else f'nearest ({row.outcome})'}\n"
            f"    {json.dumps(row.fault)},"
            for row in chosen.itertuples()
        ),
        tasks="\n".join(rows),
        model=results.provenance["paper"]["model"],
    )
    (recorded_folder() / "security.toml").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
