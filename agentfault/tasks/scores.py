"""Inspect's scores of one run as named numbers."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatch
from typing import Any

from inspect_ai import Task
from inspect_ai.scorer import SampleScore, Score, value_to_float

from agentfault.inspect_adapter import mapped, score_mappings, scorer_metrics, unique_scorer_name


def named_scores(task: Task, scores: Mapping[str, Score]) -> dict[str, float]:
    """A lone value is `utility`. A key that an earlier scorer has too becomes `scorer/key`."""
    metrics: dict[str, list[Any]] = {}
    for each in task.scorer or ():
        declared = scorer_metrics(each)
        metrics[unique_scorer_name(each, list(metrics))] = [declared] if isinstance(declared, Mapping) else declared
    metrics |= {name: [] for name in scores if name not in metrics}  # A solver can set scores too.
    named, taken = {}, set()
    for scorer, its_metrics in metrics.items():
        score = scores.get(scorer, Score(value=math.nan))
        whole = "utility" if len(metrics) == 1 else scorer
        values = score.value if isinstance(score.value, Mapping) else {whole: score.value}
        for key, value in values.items():
            if value is None or value != value:
                continue
            name = f"{scorer}/{key}" if key in taken else key
            named[name] = _number(value, score, list(_metrics_of(key, its_metrics)), task.epochs_reducer or ())
            if math.isnan(named[name]):
                warnings.warn(
                    f"The score {name!r} is {value!r:.60}, for which the task has no number, so it is left out. "
                    "Give its metric a to_float=, such as value_to_float(correct=..., incorrect=...).",
                    stacklevel=1,
                )
        # Keys that are only declared count too, so that a name does not depend on what another scorer left unscored.
        taken |= {*values, *(key for group in its_metrics if isinstance(group, Mapping) for key in group)}
    return {name: value for name, value in named.items() if not math.isnan(value)}


def _metrics_of(key: str, metrics: Sequence[Any]) -> Iterator[Any]:
    for metric in metrics:
        if isinstance(metric, Mapping):
            yield from (each for pattern, group in metric.items() if fnmatch(key, pattern) for each in group)
        else:
            yield metric


def _number(value: Any, score: Score, metrics: Sequence[Any], reducers: Sequence[Any]) -> float:
    """What Inspect makes of `value`: through the reducer's mapping, then the metric's. NaN if neither knows it."""
    for convert in score_mappings(reducers, "value_to_float")[:1]:
        value = value if math.isnan(reduced := mapped(convert, value)) else reduced
    converters = [*score_mappings(metrics, "to_float"), value_to_float()]
    if metrics and len(converters) == 1:  # A metric of the user's own may know the label.
        converters.append(lambda _: metrics[0]([SampleScore(score=score.model_copy(update={"value": value}))]))
    return next((number for convert in converters if not math.isnan(number := mapped(convert, value))), math.nan)
