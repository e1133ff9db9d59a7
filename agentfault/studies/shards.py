"""One of several jobs that share a study."""

import re
from typing import NamedTuple, Self

MOST = 10_000


class Shard(NamedTuple):
    """Job `number`, from 1, `of` so many."""

    number: int = 1
    of: int = 1

    @classmethod
    def read(cls, text: str) -> Self:
        parts = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
        if not parts or not 1 <= int(parts[1]) <= int(parts[2]) <= MOST:
            raise ValueError(
                f"--shard is {text!r:.100}. Give a job's number and how many there are, from 1/8 to 8/8 for eight. "
                f"With Slurm, start the array at 1. There may be {MOST:,}."
            )
        return cls(int(parts[1]), int(parts[2]))

    @property
    def tag(self) -> str:
        """What the names of its files have in them."""
        return f"-{self.number}of{self.of}" * (self.of > 1)

    def takes(self, task: int, n_tasks: int, run: int) -> bool:
        """Whether a task's nth run is this job's. A task is split only if there are fewer than jobs."""
        pieces = -(-self.of // n_tasks)
        return (task * pieces + run % pieces) % self.of == self.number - 1


WHOLE = Shard()
