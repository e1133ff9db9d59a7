"""`agentfault run`: the campaign that a study file describes."""

import argparse
import gc
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentfault.errors import whole_number
from agentfault.studies.shards import WHOLE, Shard

if TYPE_CHECKING:
    from agentfault.campaigns.estimate import Forecast
    from agentfault.campaigns.progress import Progress
    from agentfault.studies.keys import StudyFile

UNMET = 3
"""The exit status when a row of the matrix fails. An error gives 1, and a mistyped command 2."""


def add_parser(subparsers: Any) -> None:
    summary = "Run the study that a TOML file describes. Run it again to go on after an interruption."
    parser = subparsers.add_parser("run", help="run or resume a study", description=summary)
    parser.add_argument("study", type=Path, help="the study file")
    parser.add_argument("--dry-run", action="store_true", help="check the file and estimate the cost, running nothing")
    parser.add_argument("--address", metavar="HOST:PORT", help="a running Ray cluster, in place of the file's address")
    parser.add_argument(
        "--limit", type=int, metavar="N", help="run only N tasks, drawn at random; a higher N adds more"
    )
    parser.add_argument("--shard", metavar="K/N", default="1/1", help="be job K of N that write into the same folder")
    parser.set_defaults(func=run)


def run(arguments: argparse.Namespace) -> int:
    from agentfault.studies.file import read_study

    # A mistake in the file shows before the slow imports.
    study = read_study(arguments.study)
    study.address = arguments.address or study.address
    limit = None if arguments.limit is None else whole_number("--limit", arguments.limit, low=1)
    shard = Shard.read(arguments.shard)

    from agentfault.campaigns.estimate import estimate
    from agentfault.campaigns.from_file import prepare, run_study
    from agentfault.campaigns.progress import Progress

    parts = [(part, *prepare(part, limit, shard)) for part in study.split()]  # All are checked before any runs.
    status = 0
    for part, model, progress in parts:
        print((f"\nPart       {progress.folder.name}\n" if study.parts else "") + _plan_text(progress), flush=True)
        if own := progress.plan.own_tasks():
            warnings.warn(
                f"The tools of your own tasks, such as {own[0]!r}, really execute in this study, with corrupted "
                "arguments. Give them fakes, never real accounts, files or devices.",
                stacklevel=1,
            )
        if arguments.dry_run:
            print(_estimate_text(estimate(progress, model, part.model.source())) if model else "No request was sent.")
            continue
        run_study(part, progress)
        gc.collect()  # The next part's weights need the room.
        if shard != WHOLE and (left := Progress(progress.folder, progress.plan).counts()[1]):
            print(f"This shard is complete. The others have {left:,} runs left to do.")
            continue
        tasks = len(progress.plan.cases)
        done = "The study is complete" if limit is None else f"The study has all runs of {tasks:,} tasks"
        print(f"{done}. For its tables, run `agentfault report` on {progress.folder}")
        status = _judge(part, progress) or status
    return status


def _judge(study: "StudyFile", progress: "Progress") -> int:
    from agentfault.display import printable
    from agentfault.studies.expectations import judge, save_matrix
    from agentfault.studies.results import load_results

    # The plan has each fault as runs store it: with its format, and under a tied tensor's first name.
    draws = progress.plan.draws(next(iter(progress.plan.cases)))
    stored = dict(zip(study.replayed(), (draw.faults for draw in draws if draw.design == "replay"), strict=False))
    save_matrix(progress.folder, [(stored[faults], expected) for faults, expected in study.rows()])
    if not study.matrix:
        return 0
    rows = judge(load_results(progress.folder))
    for row in rows.itertuples():
        line = (
            f"{'pass' if row.passed else 'FAIL'}  {row.fault}: {row.expected} (fired in {row.fired} of {row.runs} runs)"
        )
        print(printable(line if row.passed else f"{line}\n      {row.reason}"))
    print(f"{rows['passed'].sum():,} of {len(rows):,} rows of the matrix pass.")
    return 0 if rows["passed"].all() else UNMET


def _plan_text(progress: "Progress") -> str:
    plan = progress.plan
    designs = ", ".join(f"{n:,} {design}" for design, n in plan.runs_a_task.items())
    (size, left), shard = progress.counts(), progress.shard
    share = f" in shard {shard.number} of {shard.of}" * (shard != WHOLE)
    return (
        f"Tasks      {len(plan.cases):,}\n"
        f"Each task  {designs}\n"
        f"Runs       {size:,}{share}, of which {left:,} are left to do"
    )


def _estimate_text(cost: "Forecast") -> str:
    minutes = cost.seconds / 60
    time = f"{minutes:,.0f} min" if minutes < 120 else f"{minutes / 60:,.1f} h"
    return (
        f"Prompts    {cost.prompt_tokens:,.0f} tokens on average in the first turn\n"
        f"Tokens     about {cost.read_tokens:,.0f} to read and {cost.written_tokens:,.0f} to write\n"
        f"Time       about {time if minutes >= 1 else 'a minute or less'} on one machine like this one\n"
        f"Memory     about {cost.memory / 1e9:,.1f} GB on {cost.device}{cost.caveat}\n"
        "The time is a rough guide, from the speed of a matrix product here and typical lengths of replies.\n"
        "No weights were loaded, the agent called no tool, and nothing was written."
    )
