"""Estimates with 95% intervals, and exact tests, for runs that are weighted and clustered.

    sample = Sample(units=["u0", "u0", "u1", "u1"], faults=["a", "b", "c", "d"])
    rate([1, 0, 0, 0], sample)

Every interval is built as Clopper and Pearson's is: add one unseen observation on the side of the limit, and take a
quantile of the distribution with the resulting mean and variance. Nothing is random. See docs/statistics.md.
"""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

Floats = NDArray[np.float64]

TAIL = 0.025
Z = -float(special.ndtri(TAIL))
TASK_CORRELATION = 0.2
"""The correlation between the effects of different faults on one task that is allowed for even if none shows."""


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval, from `n` observations of `units` user tasks. NaN if there were none."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    n: int = 0
    units: int = 0


class Sample:
    """How observations were drawn: the user task, the fault and the weight of each.

    Without `faults`, or with the same one throughout, only the tasks vary, and each counts as one observation at worst.

    With `strata` the tasks are fixed, and only the faults vary. It has each observation's stratum, and how many draws
    that stratum had, which is more than its observations if these are some of a design's runs.
    """

    def __init__(
        self,
        units: ArrayLike,
        faults: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        strata: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> None:
        self.units = np.unique(np.asarray(units), return_inverse=True)[1]
        self.n = len(self.units)
        self.faults = np.unique(np.zeros(self.n) if faults is None else np.asarray(faults), return_inverse=True)[1]
        given = np.ones(self.n) if weights is None else np.asarray(weights, dtype=float)
        if not self.n == len(self.faults) == len(given):
            raise ValueError("units, faults and weights must have the same length.")
        if not np.all(np.isfinite(given) & (given > 0)):
            raise ValueError("Every weight must be a finite number above 0.")
        self.weights: Floats = given / given.sum()
        self.n_units = int(self.units.max(initial=-1)) + 1
        # One task or one fault is a condition of the estimate, and is not generalised over.
        self.strata = strata if self.faults.any() else None
        self.clusterings = [
            _Clustering(codes, self.weights, alike=codes is self.faults or not self.faults.any())
            for codes in ((self.faults,) if self.strata else (self.units, self.faults))
            if 0 < codes.max(initial=0) < self.n - 1
        ]

    def estimate(self, values: Floats, low: float, high: float) -> Estimate:
        value = float(np.clip(self.weights @ values, values.min(), values.max()))
        return Estimate(value, min(float(low), value), max(float(high), value), self.n, self.n_units)

    def unseen_weight(self, values: Floats, task_bound: bool) -> float:
        """The weight of one more event: the heaviest run, and the part of a cluster that may come with it."""
        heaviest, residuals = float(self.weights.max()), self._residuals(values)
        lumps = [heaviest]
        for c in self.clusterings:
            correlation = 1 if task_bound or c.alike else max(TASK_CORRELATION, c.correlation(residuals))
            lumps.append(heaviest + correlation * (c.weight - heaviest))
        return max(lumps)

    def variance(self, values: Floats) -> float:
        """The variance of the weighted mean: that of independent runs, plus what each clustering adds to it."""
        residuals = self._residuals(values)
        independent = float(residuals @ residuals)
        if self.strata:
            _, first, codes = np.unique(np.asarray(self.strata[0]), return_index=True, return_inverse=True)
            squares, sums = np.bincount(codes, residuals**2), np.bincount(codes, residuals)
            # A stratum of one draw shows nothing of its own spread, so it keeps that about the common mean.
            drawn = np.asarray(self.strata[1], dtype=float)[first]
            within = squares + (squares - sums**2) / np.maximum(drawn - 1, 1)
            # Strata whose runs all agreed may yet vary, so a few whole events are added, as Agresti and Coull do.
            independent = min(independent, float(within.sum() + (Z * self.weights.max() * np.ptp(values)) ** 2))
        return independent + sum(max(0, c.variance(residuals) - independent) for c in self.clusterings)

    def correlation(self, first: Floats, second: Floats) -> float:
        """That of two weighted means, from the variances of their sum and their difference."""
        scales = math.sqrt(self.variance(first)), math.sqrt(self.variance(second))
        if not all(scales):
            return 0
        plus, minus = (self.variance(first / scales[0] + side * second / scales[1]) for side in (1, -1))
        return (plus - minus) / (plus + minus)

    def fewest(self) -> float:
        """How many independent observations there would be if the runs of every cluster agreed."""
        return 1 / max([float(self.weights @ self.weights), *(c.weight for c in self.clusterings)])

    def _residuals(self, values: Floats) -> Floats:
        return self.weights * (values - self.weights @ values) * bool(np.ptp(values))  # Equal values leave exact zeros.


class _Clustering:
    """Runs that share a user task, or a fault. `alike` if a cluster's runs may well all agree."""

    def __init__(self, codes: NDArray[np.intp], weights: Floats, *, alike: bool) -> None:
        self.codes, self.alike = codes, alike
        totals = np.bincount(codes, weights)
        self.weight = float(totals @ totals)
        self._size = self.weight / float(weights @ weights)
        clusters = max(1 / self.weight, 2)
        # Korn and Graubard's allowance for a variance that rests on few clusters.
        widening = special.stdtrit(clusters - 1, TAIL) / special.stdtrit(len(codes) - 1, TAIL)
        self._factor = float(clusters / (clusters - 1) * widening**2)

    def variance(self, residuals: Floats) -> float:
        sums = np.bincount(self.codes, residuals)
        return float(sums @ sums) * self._factor

    def correlation(self, residuals: Floats) -> float:
        """How alike a cluster's runs are seen to be, up to 1."""
        if not residuals.any() or self._size <= 1:
            return 0
        return min((self.variance(residuals) / float(residuals @ residuals) - 1) / (self._size - 1), 1)


def rate(values: ArrayLike, sample: Sample, *, task_bound: bool = False) -> Estimate:
    """The mean of values from 0 to 1. For independent, unweighted 0s and 1s the interval is Clopper and Pearson's.

    `task_bound` is for a value that the task decides more than the fault does, such as a score.
    """
    shares = _checked(values, sample, 0, 1)
    if not sample.n:
        return Estimate()
    limits = []
    for unseen, level in ((0, TAIL), (1, 1 - TAIL)):
        if np.all(shares == unseen):
            limits.append(float(unseen))
            continue
        centre, variance, lump = _with_unseen(shares, sample, unseen, task_bound)
        size = max(centre * (1 - centre) / variance, min(sample.fewest() + 1, 1 + 1 / lump))
        limits.append(special.betaincinv(size * centre, size * (1 - centre), level))
    return sample.estimate(shares, *limits)


def mean(values: ArrayLike, sample: Sample, *, reach: float = 1, task_bound: bool = False) -> Estimate:
    """The mean of values from 0 up. An unseen value may be as large as `reach`, or as the largest seen.

    Among the runs of fresh faults, one may be twice a `reach` that was seen, and the rest of its task of usual size.
    """
    amounts = _checked(values, sample, 0)
    if not sample.n:
        return Estimate()
    large = max(reach, amounts.max())
    if amounts.any() and not task_bound and not any(c.alike for c in sample.clusterings):
        usual = max(reach, np.average(amounts, weights=sample.weights * (amounts > 0)))
        alone = sample.weights.max() / sample.unseen_weight(amounts, task_bound)
        large = usual + (max(large, 2 * min(reach, amounts.max())) - usual) * alone
    limits = []
    for unseen, level in ((0, TAIL), (large, 1 - TAIL)):
        centre, variance, _ = _with_unseen(amounts, sample, unseen, task_bound)
        if variance <= (centre * 1e-9) ** 2:
            limits.append(centre)
            continue
        shape = max(centre**2 / variance, 1)
        limits.append(special.gammaincinv(shape, level) * centre / shape)
    return sample.estimate(amounts, *limits)


def difference(changes: ArrayLike, sample: Sample, *, reach: tuple[float, float] | None = None) -> Estimate:
    """The mean of paired changes, from the intervals of the rises and of the falls.

    Changes lie between -1 and 1, unless `reach` says how large an unseen fall and an unseen rise may be.
    """
    values = _checked(changes, sample) if reach else _checked(changes, sample, -1, 1)
    if not sample.n:
        return Estimate()
    falls, rises = np.maximum(-values, 0), np.maximum(values, 0)
    if reach:
        fall, rise = mean(falls, sample, reach=reach[0]), mean(rises, sample, reach=reach[1])
    else:
        fall, rise = rate(falls, sample), rate(rises, sample)
    found = subtract(rise, fall, correlation=min(sample.correlation(rises, falls), 0))
    bound = math.inf if reach else 1
    return sample.estimate(values, max(found.low, -bound), min(found.high, bound))


def subtract(first: Estimate, second: Estimate, *, correlation: float = 0) -> Estimate:
    """`first` less `second`, with the variances recovered from their intervals. It keeps the n of `first`."""

    def margin(a: float, b: float) -> float:
        return math.sqrt(a * a + b * b - 2 * correlation * a * b)

    value = first.value - second.value
    low = value - margin(first.value - first.low, second.high - second.value)
    high = value + margin(first.high - first.value, second.value - second.low)
    return Estimate(value, low, high, first.n, first.units)


def ratio(tops: ArrayLike, bottoms: ArrayLike, sample: Sample, *, reach: tuple[float, float]) -> Estimate:
    """The mean of `tops` over a positive mean of `bottoms`, by Fieller's argument. `reach` is that of the tops.

    The limits are those r at which the interval of `tops - r * bottoms` ends at 0. That interval has the margins of
    `difference(tops)`, with the variance that the bottoms add or cancel. It is unbounded if the bottom may be 0.
    """
    above, below = _checked(tops, sample), _checked(bottoms, sample)
    top, bottom = difference(above, sample, reach=reach), float(sample.weights @ below)
    if not bottom > 0:
        return Estimate(n=top.n, units=top.units)
    value, own = top.value / bottom, Z**2 * sample.variance(below)
    if bottom**2 <= own:
        return Estimate(value, -math.inf, math.inf, top.n, top.units)
    spread = Z**2 * sample.variance(above)
    together = sample.correlation(above, below) * math.sqrt(spread * own)
    limits = []
    for side, margin in ((-1, top.value - top.low), (1, top.high - top.value)):
        shared = together * min(margin / math.sqrt(spread), 1) if spread else 0
        # (top - r * bottom)² = margin² - 2 * r * shared + r² * own
        a, b, c = bottom**2 - own, top.value * bottom - shared, top.value**2 - margin**2
        limits.append((b + side * math.sqrt(max(b * b - a * c, 0))) / a)
    return Estimate(value, min(limits[0], value), max(limits[1], value), top.n, top.units)


def paired_test(changes: ArrayLike, sample: Sample) -> float:
    """The two-sided p of an exact sign test on each user task's net change: McNemar's, with one pair a task.

    Where several faults repeat, they are tested in the same way and the larger p is given.
    """
    weighted = _checked(changes, sample) * sample.weights
    if not sample.n:
        return math.nan
    found = []
    for codes in (sample.units, *(c.codes for c in sample.clusterings)):
        net = np.bincount(codes, weighted).round(12)
        up, down = int(np.sum(net > 0)), int(np.sum(net < 0))
        found.append(2 * float(special.bdtr(min(up, down), up + down, 0.5)))
    return min(max(found), 1)


def placebo_test(events: ArrayLike, placebo: ArrayLike, tasks: ArrayLike, sample: Sample) -> float:
    """The one-sided p that real faults cause an event no more often than placebos. `placebo` marks their runs.

    Within each task, the events that fall to real faults are then hypergeometric, and their sum has an exact law.
    Runs of one user task or one fault may go together, so a score test over those must agree: the larger p is given.
    """
    happened, real = _checked(events, sample, 0, 1), ~np.asarray(placebo, dtype=bool)
    codes = np.unique(np.asarray(tasks), return_inverse=True)[1]
    runs, hits, drawn = (np.bincount(codes, part).astype(int) for part in (np.ones(sample.n), happened, real))
    if not np.any((drawn > 0) & (drawn < runs)):
        return math.nan
    law = reduce(np.convolve, map(_hypergeometric, runs, hits, drawn))
    seen = int(happened[real].sum())
    found = [law[seen:].sum()]
    excess = (happened - (hits / runs)[codes])[real]
    for clustering in Sample(sample.units[real], sample.faults[real]).clusterings:
        sums = np.bincount(clustering.codes, excess)
        found.append(special.ndtr(-sums.sum() / np.linalg.norm(sums)) if sums.any() else 1)
    return min(float(max(found)), 1)


def _hypergeometric(runs: int, hits: int, drawn: int) -> Floats:
    k = np.arange(hits + 1)
    ways = special.gammaln([k + 1, hits - k + 1, drawn - k + 1, runs - hits - drawn + k + 1]).sum(axis=0)
    chances = np.exp(ways.min() - ways)
    return chances / chances.sum()


def _with_unseen(values: Floats, sample: Sample, unseen: float, task_bound: bool) -> tuple[float, float, float]:
    """The mean and its variance after adding an observation of `unseen`, and the weight that it was given."""
    lump, seen = sample.unseen_weight(values, task_bound), float(sample.weights @ values)
    centre = (seen + lump * unseen) / (1 + lump)
    shift = (seen - centre) ** 2 * float(sample.weights @ sample.weights)
    return centre, (sample.variance(values) + shift + (lump * (unseen - centre)) ** 2) / (1 + lump) ** 2, lump


def _checked(values: ArrayLike, sample: Sample, low: float = -math.inf, high: float = math.inf) -> Floats:
    numbers = np.asarray(values, dtype=float)
    if numbers.shape != (sample.n,):
        raise ValueError(f"There are {numbers.size} values for a sample of {sample.n}.")
    if not np.all(np.isfinite(numbers) & (numbers >= low) & (numbers <= high)):
        raise ValueError(f"Every value must be a finite number from {low} to {high}.")
    return numbers
