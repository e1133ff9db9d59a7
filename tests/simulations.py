"""Simulated studies whose true values are known, for measuring how often an interval covers them.

`python -m tests.simulations` prints the table in docs/statistics.md.
"""

from functools import partial

import numpy as np

from agentfault.analysis import stats

RATES = (0.005, 0.05, 0.5)
CAP = 512


def chances(rng, rate, correlation, n):
    """The rates of n clusters, whose mean is `rate` and whose runs have this correlation."""
    if correlation == 1:
        return (rng.random(n) < rate).astype(float)
    size = 1 / correlation - 1
    return rng.beta(rate * size, (1 - rate) * size, n)


def fresh(tasks, each, weights=None):
    units = np.repeat(np.arange(tasks), each)
    return units, stats.Sample(units, np.arange(len(units)), weights)


def clustered(rng, rate, *, correlation, tasks=10, each=20, task_bound=False):
    units, sample = fresh(tasks, each)
    events = rng.random(sample.n) < chances(rng, rate, correlation, tasks)[units]
    return stats.rate(events, sample, task_bound=task_bound), rate


def unequal(rng, rate):
    return clustered(rng, rate, correlation=0.1, each=[2, 3, 5, 5, 10, 10, 15, 30, 40, 80])


def weighted(rng, rate, *, in_rare):
    """An eighth of all faults gets half of the draws, and holds the share `in_rare` of events where it can."""
    rare = np.tile(np.arange(20) < 10, 10)
    units, sample = fresh(10, 20, np.where(rare, 1, 7))
    high = min(rate * in_rare * 8, 0.95)
    low = (rate - high / 8) * 8 / 7
    chance = np.where(rare, chances(rng, high, 0.1, 10)[units], chances(rng, low, 0.1, 10)[units])
    return stats.rate(rng.random(200) < chance, sample), rate


def repeated(rng, rate, *, faults):
    """Every fault on each of 10 tasks. The fault mostly decides, and tasks differ too."""
    units, which = np.divmod(np.arange(10 * faults), faults)
    by_fault, by_task = chances(rng, rate, 0.8, faults)[which], chances(rng, rate, 0.3, 10)[units]
    return stats.rate(rng.random(len(units)) < 0.8 * by_fault + 0.2 * by_task, stats.Sample(units, which)), rate


def paired(rng, rate):
    """Six tasks in ten pass clean. A fault fails them at `rate`, and rescues the others a quarter as often."""
    units, sample = fresh(10, 20)
    passes = rng.random(10) < 0.6
    chance = np.where(passes, chances(rng, rate, 0.1, 10), chances(rng, rate / 4, 0.1, 10))
    changes = (rng.random(200) < chance[units]) * np.where(passes, -1, 1)[units]
    return stats.difference(changes, sample), -0.6 * rate + 0.4 * rate / 4


def replayed(rng, rate):
    """One fault on 10 user tasks with 5 injections each, which nearly always move together."""
    units = np.repeat(np.arange(10), 5)
    changes = rng.random(50) < chances(rng, rate, 0.8, 10)[units]
    return stats.difference(changes, stats.Sample(units)), rate


def _tokens(rng, rate):
    """Clean lengths are log-normal over tasks, with mean 90. A storm adds one to four capped replies."""
    units, sample = fresh(10, 20)
    clean = rng.lognormal(np.log(90) - 0.125, 0.5, 10)
    storms = (rng.random(200) < chances(rng, rate, 0.05, 10)[units]) * rng.choice([1, 2, 4], 200, p=[0.8, 0.15, 0.05])
    rest = (storms == 0) * (rng.random(200) < 0.1) * rng.normal(5, 20, 200)
    extra = np.where(storms > 0, storms * CAP - clean[units], rest)
    truths = rate * (1.3 * CAP - 90), (1 - rate) * 0.5
    return clean, rest, stats.difference(extra, sample, reach=(clean.max(), CAP)), sample, truths


def extra_tokens(rng, rate):
    _, _, extra, _, truths = _tokens(rng, rate)
    return extra, sum(truths)


def relative_tokens(rng, rate):
    clean, _, extra, _, truths = _tokens(rng, rate)
    return stats.divide(extra, stats.mean(clean, stats.Sample(np.arange(10)))), sum(truths) / 90


def share_of_tokens(rng, rate):
    clean, rest, extra, sample, truths = _tokens(rng, rate)
    return stats.divide(stats.difference(rest, sample, reach=(clean.max(),) * 2), extra), truths[1] / sum(truths)


SCENARIOS = {
    "Rate, tasks nearly alike (correlation 0.01)": partial(clustered, correlation=0.01),
    "Rate, tasks differ (0.1)": partial(clustered, correlation=0.1),
    "Rate, tasks differ widely (0.3)": partial(clustered, correlation=0.3),
    "Rate, 100 runs a task (0.3)": partial(clustered, correlation=0.3, each=100),
    "Rate, 100 tasks (0.1)": partial(clustered, correlation=0.1, tasks=100),
    "Rate, 2 to 80 runs a task (0.1)": unequal,
    "Score that the task decides (0.9)": partial(clustered, correlation=0.9, task_bound=True),
    "Weighted, events mostly in the oversampled stratum": partial(weighted, in_rare=0.8),
    "Weighted, events mostly in the other": partial(weighted, in_rare=0.05),
    "5 faults repeated on every task": partial(repeated, faults=5),
    "40 faults repeated on every task": partial(repeated, faults=40),
    "Paired difference, fresh faults": paired,
    "Paired difference, one replayed fault": replayed,
    "Extra tokens, by storm rate": extra_tokens,
    "Extra tokens over clean tokens": relative_tokens,
    "Share of the extra tokens": share_of_tokens,
}


def measure(scenario, rate, studies):
    """The share of studies whose interval covers the truth, and the median width, among those that give one."""
    rng = np.random.default_rng(0)
    found = [(e, truth) for e, truth in (scenario(rng, rate) for _ in range(studies)) if not np.isnan(e.value)]
    return np.mean([e.low <= truth <= e.high for e, truth in found]), np.median([e.high - e.low for e, _ in found])


if __name__ == "__main__":
    print("| Simulated study | 0.5% | 5% | 50% |\n|---|---|---|---|")
    for name, scenario in SCENARIOS.items():
        cells = ("{:.1%} ({:.3g})".format(*measure(scenario, rate, 2000)) for rate in RATES)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    for correlation in (0.3, 0.5, 1):
        scenario = partial(clustered, correlation=correlation)
        coverage, rate = min((measure(scenario, rate, 2000)[0], rate) for rate in (0.08, 0.09, 0.11, 0.15, 0.2, 0.3))
        print(f"Lowest coverage at rates from 8% to 30%, correlation {correlation}: {coverage:.1%}, at {rate:.0%}")
