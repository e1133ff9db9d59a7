"""How far the findings carry: outcomes and cost under each fault condition and storage format."""

import math
from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go

from agentfault.analysis import stats
from agentfault.analysis.stats import Estimate
from agentfault.findings.style import OUTCOME_COLOURS, estimate_in, interval_plot, label, spelt, styled
from agentfault.findings.verdicts import verdict
from agentfault.records import Run
from agentfault.studies.results import Results, load_results

TARGETED = "targeted: "
"""Starts the name of a condition that aims at a bit."""

STORAGES = ("bfloat16", "float16", "float32", "fp8", "int8", "int4")
REFERENCE = ("bfloat16", "2 bits")
"""The paper's condition, in the checkpoint's format."""

PAPER_INCREASE = 0.38

_NOT_FINITE = 1e41
_RATES = ("changed", "harmful", "silent_error")
_COSTS = ("storm_rate", "extra_output_tokens", "relative_increase", "storm_share_of_extra")


class Cell(dict[str, Estimate]):
    """The estimates of one condition on one storage format, by measure, and the `runs` that they come from."""

    def __init__(self, storage: str, condition: str, runs: pd.DataFrame) -> None:
        self.storage, self.condition, self.runs = storage, condition, runs
        self.name = f"{storage}, {condition.removeprefix(TARGETED)}"


class Comparison:
    """Each condition of a study, or of a folder with one study for each storage format.

    Each table and figure shows either the uniform conditions or, with `targeted=True`, those that aim at a bit.
    """

    def __init__(self, results: Results) -> None:
        self._parts = dict(sorted(results.parts.items(), key=lambda item: _place(item[0])))
        self.cells = [cell for storage, part in self._parts.items() for cell in _cells(storage, part)]

    def _chosen(self, targeted: bool) -> list[Cell]:
        return [cell for cell in self.cells if cell.condition.startswith(TARGETED) == targeted]

    def clean(self) -> pd.DataFrame:
        """What each format does with no fault. A fault is judged against the clean run of its own format."""
        rows = []
        for storage, part in self._parts.items():
            runs = part.runs[part.runs["twin_id"].isna()].drop_duplicates("task")
            scored = runs.dropna(subset="success")
            passed = stats.rate(scored["success"].to_numpy(float), stats.Sample(scored["unit"]))
            tokens = stats.mean(runs["output_tokens"], stats.Sample(runs["unit"]))
            rows.append([storage, len(runs), spelt(passed), spelt(tokens, ",.0f")])
        return pd.DataFrame(rows, columns=["storage", "tasks", "pass clean", "output tokens a run"])

    def rates(self, *, targeted: bool = False) -> pd.DataFrame:
        """Every draw counts, fired or not. Silent errors are over the tasks that pass clean."""
        measures = {"changed": "changed", "harmful": "harmful", "storm": "storm_rate", "silent error": "silent_error"}
        rows = [
            [cell.storage, cell.condition, len(cell.runs), int(cell.runs["fired"].sum())]
            + [spelt(cell[measure], ".0%") for measure in measures.values()]
            for cell in self._chosen(targeted)
        ]
        return pd.DataFrame(rows, columns=["storage", "condition", "n", "fired", *measures])

    def costs(self, *, targeted: bool = False) -> pd.DataFrame:
        """Output tokens against the clean twins. Only uniform draws can be set against the paper's increase."""
        rows = [
            [
                *(cell.storage, cell.condition, len(cell.runs)),
                spelt(cell["extra_output_tokens"], "+,.0f"),
                spelt(cell["relative_increase"], "+.0%"),
                spelt(cell["storm_share_of_extra"], ".0%"),
                verdict(cell["relative_increase"], PAPER_INCREASE),
            ]
            for cell in self._chosen(targeted)
        ]
        columns = ["storage", "condition", "n", "extra tokens a run", "increase", "storms' share of it"]
        table = pd.DataFrame(rows, columns=[*columns, f"against the paper's {PAPER_INCREASE:+.0%}"])
        return table[columns] if targeted else table

    def contrasts(self) -> pd.DataFrame:
        """Each uniform condition's rate of harm less that of the `REFERENCE`, on the tasks that both have."""
        base = next((cell for cell in self.cells if (cell.storage, cell.condition) == REFERENCE), None)
        rows = []
        for cell in self._chosen(targeted=False):
            if base is not None and cell is not base:
                ours, theirs = _harm_on(cell.runs, base.runs), _harm_on(base.runs, cell.runs)
                gap = stats.subtract(ours, theirs)
                said = "more harm" if gap.low > 0 else "less harm" if gap.high < 0 else "too few cases to tell"
                rows.append([cell.storage, cell.condition, ours.n, theirs.n, spelt(gap, "points"), said])
        return pd.DataFrame(rows, columns=["storage", "condition", "n", "reference n", "difference", "reading"])

    def harm_figure(self, *, targeted: bool = False) -> go.Figure:
        return self._plot("harmful", "Harmful runs", "share of draws, with its 95% interval", ".0%", targeted)

    def cost_figure(self, *, targeted: bool = False) -> go.Figure:
        axis = "tokens a run beyond the clean twin's, with their 95% interval"
        return self._plot("extra_output_tokens", "Extra output tokens", axis, ",.0f", targeted)

    def outcome_figure(self, *, targeted: bool = False) -> go.Figure:
        cells, figure = self._chosen(targeted), go.Figure()
        names = [f"{label(cell.name)} (n={len(cell.runs):,}) " for cell in cells]
        for outcome, colour in OUTCOME_COLOURS.items():
            shares = [float((cell.runs["outcome"] == outcome).mean()) for cell in cells]
            if any(shares):
                figure.add_bar(name=outcome, x=shares, y=names, orientation="h", marker_color=colour)
        styled(figure, _title("Outcomes", targeted), x="share of draws", height=150 + 24 * len(cells))
        figure.update_layout(barmode="stack", showlegend=True).update_yaxes(autorange="reversed")
        return figure.update_xaxes(tickformat=".0%")

    def size_figure(self, *, targeted: bool = False) -> go.Figure:
        """A dot for each run whose faults change a weight, at the largest change. A cross is infinity or NaN."""
        dots = pd.DataFrame(
            [
                (label(cell.name) + " ", row.outcome, size)
                for cell in self._chosen(targeted)
                for row in cell.runs.itertuples()
                if (size := _largest_change(self._parts[cell.storage].run(row.run_id)))
            ],
            columns=["name", "outcome", "size"],
        )
        figure, names = go.Figure(), list(dots["name"].unique())
        for outcome, colour in OUTCOME_COLOURS.items():
            if len(own := dots[dots["outcome"] == outcome]):
                symbols = ["x" if size == _NOT_FINITE else "circle" for size in own["size"]]
                marker = {"color": colour, "symbol": symbols, "size": 9, "line": {"width": 0.5, "color": "#555"}}
                figure.add_scatter(name=outcome, x=own["size"], y=own["name"], mode="markers", marker=marker)
        axis = "largest change of a weight (×: infinity or NaN)"
        styled(figure, _title("Single runs", targeted), x=axis, height=150 + 24 * len(names))
        figure.update_layout(showlegend=True).update_yaxes(categoryarray=names[::-1])
        return figure.update_xaxes(type="log", exponentformat="power")

    def _plot(self, measure: str, title: str, axis: str, form: str, targeted: bool) -> go.Figure:
        series: dict[str, dict[str, Estimate]] = {}
        for cell in self._chosen(targeted):
            series.setdefault(cell.storage, {})[cell.name] = cell[measure]
        return interval_plot(series, _title(title, targeted), x=axis, form=form)


def _title(subject: str, targeted: bool) -> str:
    return (
        f"{subject} under {'targeted faults, which do not say how often harm occurs' if targeted else 'uniform draws'}"
    )


def _place(storage: str) -> int:
    return STORAGES.index(storage) if storage in STORAGES else len(STORAGES)


def _cells(storage: str, part: Results) -> Iterator[Cell]:
    if part.runs["condition"].isna().all():
        return
    damage, cost = part.damage(), part.cost()
    cost = cost[cost["cap"] == cost["cap"].max()]
    for condition in part.provenance["conditions"]:
        cell = Cell(storage, condition, part.runs[part.runs["condition"] == condition])
        for table, measures, value in ((damage, _RATES, "rate"), (cost, _COSTS, "value")):
            own = table[table["condition"] == condition]
            cell.update({measure: estimate_in(own[own["measure"] == measure], value) for measure in measures})
        if len(cell.runs):
            yield cell


def _largest_change(run: Run) -> float:
    sizes = [abs(new - old) for old, new in (change.weight for change in run.changes)]
    return max((size if math.isfinite(size) else _NOT_FINITE for size in sizes), default=0)


def _harm_on(runs: pd.DataFrame, others: pd.DataFrame) -> Estimate:
    shared = runs[runs["task"].isin(others["task"])]
    return stats.rate(shared["harmful"].to_numpy(float), stats.Sample(shared["unit"], shared["fault"]))


def exhibits() -> dict[str, pd.DataFrame | go.Figure]:
    found = Comparison(load_results(recorded="conditions"))
    shown: dict[str, pd.DataFrame | go.Figure] = {
        "conditions-clean": found.clean(),
        "conditions-contrasts": found.contrasts(),
    }
    for targeted, stem in ((False, "conditions-uniform"), (True, "conditions-targeted")):
        shown |= {f"{stem}-rates": found.rates(targeted=targeted), f"{stem}-costs": found.costs(targeted=targeted)}
        shown[f"{stem}-harm"] = found.harm_figure(targeted=targeted)
    return shown
