"""Time the classing of 7,000 pairs, of which one in eight is not masked."""

import time
from dataclasses import replace

from agentfault.analysis.outcomes import OUTCOMES, classify
from tests.builders import clean_run, faulty_run


def main():
    clean, examples = clean_run(), [faulty_run(outcome) for outcome in OUTCOMES]
    runs = []
    for n in range(7000):
        run = examples[0 if n % 8 else 1 + n // 8 % 8]
        # Each reply that differs is unique, so that no cache helps with it.
        last = run.turns[-1] if n % 8 else replace(run.turns[-1], text=f"{run.turns[-1].text} {n}")
        runs.append(replace(run, turns=(*run.turns[:-1], last)))
    start = time.process_time()
    verdicts = [classify(clean, run) for run in runs]
    print(f"{len(verdicts):,} pairs in {time.process_time() - start:.2f} s of CPU time")


if __name__ == "__main__":
    main()
