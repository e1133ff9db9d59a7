"""Simulated studies whose true values are known, for measuring how often an interval covers them.

`python -m tests.simulations` prints the table in docs/statistics.md.
"""

from functools import partial

import numpy as np

from agentfault.analysis import stats

RATES = (0.005, 0.05, 0.5)
CAP = 512
HEAVY = (1, 2, 10), (0.95, 0.02, 0.03)
"""How many capped replies a storm has, and how often, in the recorded classroom."""
TAILS = {"short": ((1, 2, 4), (0.8, 0.15, 0.05)), "heavy": HEAVY, "by task": HEAVY}


def chances(rng, rate, correlation, n):
    """The rates of n clusters, whose mean is `rate` and whose runs have this correlation."""
    if correlation == 1:
        return (rng.random(n) < rate).astype(float)
    size = 1 / correlation - 1
    return rng.beta(rate * size, (1 - rate) * size, n)


def fresh(tasks, each, weights=None, over="tasks"):
    units = np.repeat(np.arange(tasks), each)
    strata = (units, np.bincount(units)[units]) if over == "faults" else None
    return units, stats.Sample(units, np.arange(len(units)), weights, strata)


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


def tokens(rng, rate, *, measure, over="tasks", tail="short", tasks=10, each=20):
    """Clean lengths are log-normal over tasks, with mean 90. A storm has one capped reply, or by `tail` up to ten."""
    lengths, odds = TAILS[tail]
    units, sample = fresh(tasks, each, over=over)
    clean, chance = rng.lognormal(np.log(90) - 0.125, 0.5, tasks), chances(rng, rate, 0.05, tasks)
    # With the tail "by task", all the storms of a task are equally long.
    own = rng.choice(lengths, tasks, p=odds) if tail == "by task" else np.full(tasks, np.dot(lengths, odds))
    replies = own[units] if tail == "by task" else rng.choice(lengths, sample.n, p=odds)
    storms = rng.random(sample.n) < chance[units]
    rest = ~storms * (rng.random(sample.n) < 0.1) * rng.normal(5, 20, sample.n)
    extra = np.where(storms, replies * CAP - clean[units], rest)
    base, from_storms, from_rest = 90, rate * (np.dot(lengths, odds) * CAP - 90), (1 - rate) * 0.5
    if over == "faults":
        base, from_storms, from_rest = clean.mean(), np.mean(chance * (own * CAP - clean)), np.mean(1 - chance) * 0.5
    total, reach = from_storms + from_rest, (clean.max(), CAP)
    if measure == "extra":
        return stats.difference(extra, sample, reach=reach), total
    if measure == "relative":
        return stats.ratio(extra, clean[units], sample, reach=reach), total / base
    return stats.ratio(rest, extra, sample, reach=(clean.max(),) * 2), from_rest / total


def fixed(rng, rate, *, correlation, tasks=10, each=20, kept=1):
    """The truth is that of these very tasks. A row holds the share `kept` of the runs, as a split by module does."""
    units, own = np.repeat(np.arange(tasks), each), chances(rng, rate, correlation, tasks)
    units = units[rng.random(len(units)) < kept]
    sample = stats.Sample(units, np.arange(len(units)), strata=(units, np.full(len(units), each)))
    return stats.rate(rng.random(sample.n) < own[units], sample), own.mean()


def fixed_sure(rng, rate):
    """Half of the tasks always have the event, so that a sample may show no spread within any task."""
    units, sample = fresh(10, 20, over="faults")
    return stats.rate(rng.random(200) < np.where(units < 5, 1, rate), sample), (1 + rate) / 2


def fixed_weighted(rng, rate):
    units, rare = np.repeat(np.arange(10), 20), np.tile(np.arange(20) < 10, 10)
    high = min(rate * 6.4, 0.95)
    chance = np.where(rare, chances(rng, high, 0.1, 10)[units], chances(rng, (rate * 8 - high) / 7, 0.1, 10)[units])
    sample = stats.Sample(units, np.arange(200), np.where(rare, 1, 7), (2 * units + rare, np.full(200, 10)))
    return stats.rate(rng.random(200) < chance, sample), sample.weights @ chance


def fixed_repeated(rng, rate):
    units, which = np.divmod(np.arange(400), 40)
    by_fault, by_task = chances(rng, rate, 0.8, 40)[which], chances(rng, rate, 0.3, 10)
    sample = stats.Sample(units, which, strata=(units, np.full(400, 40)))
    events = rng.random(400) < 0.8 * by_fault + 0.2 * by_task[units]
    return stats.rate(events, sample), 0.8 * rate + 0.2 * by_task.mean()


def fixed_paired(rng, rate):
    units, sample = fresh(10, 20, over="faults")
    signs, chance = np.where(rng.random(10) < 0.6, -1, 1), chances(rng, rate, 0.1, 10)
    return stats.difference((rng.random(200) < chance[units]) * signs[units], sample), np.mean(signs * chance)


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
    "Extra tokens, by storm rate": partial(tokens, measure="extra"),
    "Extra tokens over clean tokens": partial(tokens, measure="relative"),
    "The same, heavy tail": partial(tokens, measure="relative", tail="heavy"),
    "The same, heavy tail, 24 tasks of 50 runs": partial(tokens, measure="relative", tail="heavy", tasks=24, each=50),
    "Share of the extra tokens": partial(tokens, measure="share"),
    "Over faults: rate (0.1)": partial(fixed, correlation=0.1),
    "Over faults: rate (0.9)": partial(fixed, correlation=0.9),
    "Over faults: 100 tasks of 2 runs (0.5)": partial(fixed, correlation=0.5, tasks=100, each=2),
    "Over faults: a fifth of the runs (0.5)": partial(fixed, correlation=0.5, kept=0.2),
    "Over faults: half of the tasks are sure": fixed_sure,
    "Over faults: weighted": fixed_weighted,
    "Over faults: 40 faults repeated on every task": fixed_repeated,
    "Over faults: paired difference": fixed_paired,
    "Over faults: extra tokens over clean tokens": partial(tokens, measure="relative", over="faults"),
    "Over faults: the same, heavy tail": partial(tokens, measure="relative", over="faults", tail="heavy"),
    "Over faults: the same, tail by task": partial(tokens, measure="relative", over="faults", tail="by task"),
    "Over faults: share of the extra tokens": partial(tokens, measure="share", over="faults"),
}
LIMITS = {"Extra tokens over clean tokens, tail by task": partial(tokens, measure="relative", tail="by task")}
"""Studies in which a sample often misses the few tasks that matter, so that no useful interval covers."""


def measure(scenario, rate, studies):
    """The share of studies whose interval covers the truth, and the median width, among those that give one."""
    rng = np.random.default_rng(0)
    found = [(e, truth) for e, truth in (scenario(rng, rate) for _ in range(studies)) if not np.isnan(e.value)]
    return np.mean([e.low <= truth <= e.high for e, truth in found]), np.median([e.high - e.low for e, _ in found])


if __name__ == "__main__":
    print("| Simulated study | 0.5% | 5% | 50% |\n|---|---|---|---|")
    for name, scenario in (SCENARIOS | LIMITS).items():
        cells = ("{:.1%} ({:.3g})".format(*measure(scenario, rate, 1000)) for rate in RATES)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    for correlation in (0.3, 0.5, 1):
        scenario = partial(clustered, correlation=correlation)
        coverage, rate = min((measure(scenario, rate, 1000)[0], rate) for rate in (0.08, 0.09, 0.11, 0.15, 0.2, 0.3))
        print(f"Lowest coverage at rates from 8% to 30%, correlation {correlation}: {coverage:.1%}, at {rate:.0%}")
    coverage = measure(SCENARIOS["Over faults: the same, heavy tail"], 0.2, 1000)[0]
    print(f"Token ratio over faults, heavy tail, at 20%, where 3 studies in 10 see no long storm: {coverage:.1%}")
