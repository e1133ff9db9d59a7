"""Hand-built runs written through the real store, for testing what reads a study."""

from dataclasses import replace

from agentfault.faults.bitflip import BitFlip
from agentfault.studies.results import load_results
from agentfault.studies.saving import StoreWriter
from tests.builders import FAULT, clean_run, faulty_run


class StudyBuilder:
    def __init__(self, folder, **shares):
        """Each share is a number, or all that the store declares of that stratum."""
        self.folder, self.shares, self.added = folder, shares, []

    def clean(self, run):
        self.added.append((f"run-{len(self.added)}", run, {}))
        return self.added[-1][:2]

    def faulted(self, twin, run, design="fresh", stratum=None, faults=None, fired=None):
        """Add `run` on its twin's task, under a fault of its own unless `faults` are given."""
        number = len(self.added)
        faults = faults or (BitFlip(FAULT.parameter, (number, 0), FAULT.bits, format=FAULT.format),)
        fired = faults if fired is None else fired
        run = replace(run, task=twin[1].task, info=twin[1].info, settings=twin[1].settings, faults=faults, fired=fired)
        self.added.append((f"run-{number}", run, {"design": design, "stratum": stratum, "draw": number, "twin": twin}))

    def task(self, name, outcomes, **fields):
        """A clean run, and a fresh fault with each of these outcomes."""
        twin = self.clean(clean_run(task=name, **fields))
        self.outcomes(twin, outcomes)
        return twin

    def outcomes(self, twin, outcomes, **place):
        for outcome in outcomes:
            self.faulted(twin, faulty_run(outcome), **place)

    def load(self):
        self.write()
        return load_results(self.folder)

    def write(self):
        with StoreWriter(self.folder) as writer:
            strata = {
                name: share if isinstance(share, dict) else {"share": share} for name, share in self.shares.items()
            }
            writer.declare({"model": {"model": "hand-built"}, "strata": strata})
            for run_id, run, place in self.added:
                writer.add(run_id, run, **place)


def only(table, **where):
    """The one row with these values."""
    for column, value in where.items():
        table = table[table[column] == value]
    assert len(table) == 1, table
    return table.iloc[0]
