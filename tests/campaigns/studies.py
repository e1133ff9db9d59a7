"""What the campaign tests share."""

import agentfault as af
from agentfault.studies.store import read_store


def tasks(n=2):
    return [af.make_task(f"Say {i}.", check=lambda answer: bool(answer), name=f"say/{i}") for i in range(n)]


def contents(folder):
    """All that a store holds of its runs, for comparing two of them."""
    return [
        (entry.run_id, entry.twin_id, repr(entry.weight), entry.run, [turn.prompt_ids for turn in entry.run.turns])
        for entry in read_store(folder).entries
    ]


def stored_lines(folder):
    return sum(path.read_bytes().count(b"}\n") for path in folder.glob("runs-*.jsonl"))
