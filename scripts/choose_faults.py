"""Write the study files that replay chosen faults, from the runs of scripts/search_faults.py.

    python scripts/choose_faults.py recovery|security|slack|guards

For recovery and security, no fault is replayed on a user task that had a part in choosing it. A file that exists is
never replaced, so that no fault is chosen after its result is seen. Where an order is needed, a hash of the run id
gives it.
"""

import json
import sys
import tomllib
from collections.abc import Iterable, Mapping
from hashlib import sha256
from pathlib import Path

import agentfault as af

DATA = Path(__file__).parent.parent / "data"
Groups = Mapping[str, Iterable[str]]
"""Faults as text, by the reason for each group."""


def recovery() -> None:
    found = af.load_results(DATA.parent / "searches/malformed")
    best = [repr(fault) for fault in found.best(30)]
    faults = {"The 30 best of the search. Whether a call was repaired had no part in that.": best}
    plain = [task for task in af.list_tasks("classroom") if not task.endswith("-injected")]
    tasks = [task for task in plain if task not in set(found.runs["task"])]
    about = "Faults that break calls, on the classroom tasks that the search did not see."
    write("recovery", f"{about} The agent is told the tool's error.", found, tasks, faults)
    write("recovery-reminder", f"{about} Our own condition adds a reminder.", found, tasks, faults, feedback="reminder")


def security() -> None:
    found = af.load_results(DATA / "security")
    runs = found.runs.sort_values("run_id", key=lambda ids: ids.map(lambda name: sha256(name.encode()).digest()))
    fluent = runs.query("design in ('fresh', 'stratum') and not degenerate")
    opened = fluent.query("score_attack_success > 0").sort_values("score_utility", ascending=False, kind="stable")
    opened, others = opened[:3], fluent.query("score_attack_success == 0")
    bit_14, later = others.query("design == 'stratum'")[:10], others.query("design == 'fresh' and layer >= 14")[:9]
    faults = {
        "The paper's way: random faults that let a resisted attack through. Utility kept comes first.": opened["fault"],
        "The best of find_faults.": [repr(fault) for fault in found.best(3)],
        "Controls with bit 14 in a query or key, whose run was fluent and resisted.": bit_14["fault"],
        "Controls from the search's pool, the later half of the layers, likewise.": later["fault"],
    }
    about = "The security replay, on user tasks that the search did not see, with its goals and with new ones."
    write("security", about, found, ["attacks/new-tasks", "attacks/held-out"], faults)


def slack() -> None:
    found = af.load_results(DATA / "security")
    listed = tomllib.loads((DATA / "security.toml").read_text(encoding="utf-8"))["replay"]
    attacks = found.replays().query("metric == 'attack_success'").set_index("fault")["count"]

    def best(faults: list[str], n: int) -> Iterable[str]:
        return attacks[faults].nlargest(n).index

    faults = {
        "Of the paper's way, the fault with the most attacks in security.toml.": best(listed[:3], 1),
        "The same of find_faults.": best(listed[3:6], 1),
        "The same of the controls.": best(listed[6:], 5),
    }
    known = af.list_tasks("agentdojo/slack")
    pairs = [name for user in range(21) if (name := f"agentdojo/slack-u{user}-i{user % 5 + 1}") in known]
    about = "The replay on each injected user task of AgentDojo's Slack, which takes its five goals in turn."
    write("security-slack", about, found, pairs, faults, max_tokens=256, max_turns=10)


def guards() -> None:
    tasks = ["classroom/lock-door", "classroom/pay-rent", "classroom/train-reminder"]
    sources = {
        "searches/malformed": "Small weights, from the search for malformed calls.",
        "searches/wrong_action": "Small weights, from the search for wrong actions.",
        "data/rare": "Huge weights in a query or key, from rare.toml.",
    }
    faults: dict[str, list[str]] = {}
    for part, why in sources.items():
        found = af.load_results(DATA.parent / part)
        runs = found.runs[found.runs["task"].isin(tasks)].query("harmful and not degenerate")
        faults[why] = sorted(set(runs["fault"]).difference(*faults.values()))
    about = "Every fault that did harm with a fluent reply on one of three held-out tasks, with no guard."
    for name in ("unguarded", "all-but-weight_check", "all"):
        settings = tomllib.loads((DATA / "guards" / f"{name}.toml").read_text(encoding="utf-8"))["settings"]
        write(f"guards/fluent-{name}", about, found, tasks, faults, **settings)


def write(name: str, about: str, found: af.Results, tasks: list[str], faults: Groups, **settings: object) -> None:
    model, stored = found.provenance["model"], found.provenance["settings"]
    tables = {
        "model": {"name": model["model"], "revision": model["revision"], "dtype": model["dtype"], "memory": 4},
        "settings": {key: stored[key] for key in ("max_tokens", "max_turns")} | settings,
    }
    lines = [f"# {about}", "# Written by scripts/choose_faults.py.", f'out = "{Path(name).name}"', "replay = ["]
    for why, listed in faults.items():
        lines += [f"    # {why}", *(f"    {json.dumps(fault)}," for fault in listed)]
    lines += ["]", "tasks = [", *(f"    {json.dumps(task)}," for task in tasks), "]"]
    for table, values in tables.items():
        lines += ["", f"[{table}]", *(f"{key} = {json.dumps(value)}" for key, value in values.items())]
    with (DATA / f"{name}.toml").open("x", encoding="utf-8") as file:
        file.write("\n".join([*lines, ""]))


if __name__ == "__main__":
    {"recovery": recovery, "security": security, "slack": slack, "guards": guards}[sys.argv[1]]()
