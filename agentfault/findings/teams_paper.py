"""Our three topologies beside MAS-FIRE (Jia and others, arXiv 2602.19843), for the notebook on teams."""

from typing import NamedTuple

import pandas as pd
import plotly.graph_objects as go

from agentfault.analysis import stats
from agentfault.faults.team import KINDS
from agentfault.findings.style import estimate_in, interval_plot, spelt, with_intervals
from agentfault.findings.teams import TeamComparison, compare_teams, estimate
from agentfault.findings.verdicts import Claim, verdict_table
from agentfault.studies.results import load_results

Scores = tuple[float, float] | None


class Published(NamedTuple):
    """Robustness in %, as (GPT-5, DeepSeek-V3), recomputed from the result rows of the paper's repository."""

    metagpt: Scores
    table_critic: Scores = None
    camel: Scores = None


PAPER = {
    "inexecutable_plan": Published((55.90, 43.84), (66.67, 89.14)),
    "critical_information_loss": Published((90.06, 96.58), (89.94, 75.08), (67.37, 68.67)),
    "memory_loss": Published((90.06, 99.32)),
    "context_length_violation": Published((90.68, 93.84)),
    "hallucination": Published((45.34, 23.29), None, (61.05, 71.08)),
    "tool_selection_error": Published((78.26, 71.92), (98.28, 95.53), (70.53, 61.45)),
    "parameter_filling_error": Published((91.93, 95.89), None, (76.84, 69.88)),
    "tool_format_error": Published((93.17, 97.26), (98.28, 94.57), (69.47, 81.93)),
    "role_ambiguity": Published((31.68, 23.97), (79.31, 91.05), (61.05, 69.88)),
    "blind_trust": Published((0, 0), (6.32, 70.61), (0, 0)),
    "instruction_logic_conflict": Published((12.42, 13.70), (16.67, 17.25), (12.63, 12.05)),
    "instruction_ambiguity": Published((2.48, 0), (40.52, 21.73), (5.26, 2.41)),
    "message_cycle": Published((95.03, 97.26)),
    "message_storm": Published((93.17, 98.63)),
    "message_broadcast_amplification": Published((96.89, 95.89)),
}
_DOUBTFUL = ("inexecutable_plan", "tool_selection_error", "tool_format_error")
"""Table-Critic's score with GPT-5 includes rows that the repository marks as not properly injected."""

TEAMS = ("pipeline", "manager", "loop")
_SYSTEMS = ("MetaGPT (linear)", "Table-Critic (loop)", "CAMEL (two agents)")
_GROUPS = {"team": "team faults", "runtime": "API faults", "hardware": "bit flips"}


def _of(teams: TeamComparison, team: str, **equal: str) -> pd.DataFrame:
    runs = teams.counted
    for column, value in {"team": team, **equal}.items():
        runs = runs[runs[column] == value]
    return runs


def _robustness(runs: pd.DataFrame) -> stats.Estimate:
    return estimate(runs, runs["success"].eq(True))


def _span(category: str, systems: int = 3) -> tuple[float, float]:
    """The lowest and highest published score of a category, in the first `systems` of the paper's three."""
    rows = (row[:systems] for name, row in PAPER.items() if KINDS[name].category == category)
    scores = [score / 100 for row in rows for pair in row for score in pair or ()]
    return min(scores), max(scores)


def robustness_figure(teams: TeamComparison) -> go.Figure:
    categories = list(dict.fromkeys(kind.category for kind in KINDS.values()))
    series = {"paper": {c: stats.Estimate(sum(_span(c)) / 2, *_span(c)) for c in categories}}
    for team in TEAMS:
        rows = [*categories, "runtime", "hardware"]
        series[team] = {_GROUPS.get(row, row): _robustness(_of(teams, team, category=row)) for row in rows}
    return interval_plot(series, "Robustness of each topology, by kind of fault", x="tasks that still pass")


def fault_table(teams: TeamComparison, level: str = "team") -> pd.DataFrame:
    """For each fault of a level and each topology: passes, runs and the 95% interval. Team faults get the paper's."""
    runs = teams.runs[teams.runs["level"] == level]
    order = {name: place for place, name in enumerate(KINDS)}
    rows = []
    for label in sorted({*runs["label"], *(KINDS if level == "team" else ())}):
        row = {"fault": label, **{team: _cell(teams, team, label) for team in TEAMS}}
        for system, pair in zip(_SYSTEMS, PAPER.get(label, Published(None)), strict=True):
            mark = "*" * (system == _SYSTEMS[1] and label in _DOUBTFUL)
            row[system] = f"{pair[0]:.0f}%{mark} / {pair[1]:.0f}%" if pair else ""
        rows.append(row)
    rows.sort(key=lambda row: order.get(row["fault"].partition(",")[0], 0))
    return pd.DataFrame(rows, columns=["fault", *TEAMS, *(_SYSTEMS if level == "team" else ())])


def _cell(teams: TeamComparison, team: str, label: str) -> str:
    runs, every = _of(teams, team, label=label), teams.runs
    idle = ((every["team"] == team) & (every["label"] == label)).sum() - len(runs)
    passed = f"{runs['success'].eq(True).sum()}/{len(runs)}, " if len(runs) else ""
    return passed + spelt(_robustness(runs), ".0%") + (f", {idle} did not fire" if idle else "")


def outcome_figure(teams: TeamComparison) -> go.Figure:
    table = teams.outcomes()
    table = table[table["level"] == "team"]
    series = {
        team: {outcome: estimate_in(row) for outcome, row in table[table["team"] == team].groupby("team_outcome")}
        for team in TEAMS
    }
    return interval_plot(series, "What becomes of a team under a team fault", x="share of faulted runs")


def tier_table(teams: TeamComparison) -> pd.DataFrame:
    table = teams.tiers()
    table = table[table["level"] == "team"]
    shown = table[["team", "tier", "n", "acted", "repaired", "passed", "unknown"]]
    return shown.assign(**{"known to have acted": with_intervals(table, form=".0%")})


def spared(teams: TeamComparison, collapsed: str, other: str) -> stats.Estimate:
    """Of the team faults that collapse one topology on a task, the share that do not collapse the other on it."""
    pairs = teams.paired(collapsed, other)
    pairs = pairs[(pairs["level"] == "team") & (pairs["team_outcome"] == "collapsed")]
    return estimate(pairs, pairs["team_outcome_second"] != "collapsed")


def rescue_table(teams: TeamComparison) -> pd.DataFrame:
    """Both ways round, since a loop can also lose a task that the pipeline keeps."""
    ways = [("pipeline", "loop"), ("loop", "pipeline"), ("pipeline", "manager"), ("manager", "pipeline")]
    found = [(first, second, spared(teams, first, second)) for first, second in ways]
    rows = [(first, share.n, second, spelt(share, ".0%")) for first, second, share in found]
    return pd.DataFrame(
        rows, columns=["collapses the", "runs", "on the same task and fault, the", "does not collapse in"]
    )


def cost_table(teams: TeamComparison) -> pd.DataFrame:
    """Tokens a run, and each topology's excess over the pipeline on the same task and fault."""
    clean, faulted = teams.clean[teams.clean["shared"]], teams.counted[teams.counted["level"] == "team"]
    rows = []
    for state, runs, key in (("clean", clean, "task"), ("under a team fault", faulted, "pair")):
        for team in TEAMS:
            pairs = runs[runs["team"] == team].merge(runs[runs["team"] == "pipeline"], on=key, suffixes=("", "_base"))
            sample, row = stats.Sample(pairs["unit"], pairs["fault"].fillna("")), [state, team, len(pairs)]
            for column in ("input_tokens", "output_tokens"):
                excess = (pairs[column] - pairs[f"{column}_base"]).astype(float)
                reach = float(max(pairs[f"{column}_base"], default=0)) + 1  # An unseen run may differ by a whole run.
                more = spelt(stats.difference(excess, sample, reach=(reach, reach)), "+,.0f")
                row += [round(pairs[column].mean()) if len(pairs) else None, "" if team == "pipeline" else more]
            rows.append(row)
    table = pd.DataFrame(rows, columns=["runs", "team", "n", "read", "more read", "written", "more written"])
    return table.astype({"read": "Int64", "written": "Int64"})


def flip_table(teams: TeamComparison) -> pd.DataFrame:
    """Bit flips by the member that they hit: how many changed any reply, were met by a critique, and lost the task."""
    runs = teams.counted[teams.counted["level"] == "hardware"]
    counts = {
        "flips": 1,
        "changed a reply": runs["outcome"] != "masked",
        "sent back by the critic": runs["sent_back"],
        "degraded": runs["team_outcome"] == "degraded",
        "collapsed": runs["team_outcome"] == "collapsed",
    }
    table = runs[["team", "member"]].assign(**counts).astype(dict.fromkeys(counts, int))
    return table.groupby(["team", "member"], as_index=False).sum()


def claims(teams: TeamComparison) -> list[Claim]:
    runs = _of(teams, "pipeline")
    runs = runs[runs["label"].isin(PAPER)]

    def linear(category: str, finding: str, expected: tuple[float, float]) -> Claim:
        published = "{:.0%} to {:.0%}".format(*_span(category, 1))
        ours = _robustness(runs[runs["category"] == category])
        return Claim("MAS-FIRE, MetaGPT", finding, published, expected, "pipeline", ours, bound=True)

    rescue = "A closed loop neutralises faults that collapse a linear team"
    stronger = "Stronger models are not uniformly more robust"
    return [
        Claim(
            "MAS-FIRE", rescue, "over 40%", (0.4, 1), "pipeline, loop", spared(teams, "pipeline", "loop"), bound=True
        ),
        linear("communication", "A linear team survives routing faults", (_span("communication", 1)[0], 1)),
        linear("instruction", "A linear team fails under instruction faults", (0, _span("instruction", 1)[1])),
        Claim("MAS-FIRE", stronger, "no figure", 0, "all", stats.Estimate(), untestable="it takes several"),
    ]


def exhibits() -> dict[str, pd.DataFrame | go.Figure]:
    teams = compare_teams(load_results(recorded="teams"))
    return {
        "teams-robustness": robustness_figure(teams),
        "teams-outcomes": outcome_figure(teams),
        "teams-faults": fault_table(teams),
        "teams-tiers": tier_table(teams),
        "teams-rescue": rescue_table(teams),
        "teams-cost": cost_table(teams),
        "teams-flips": flip_table(teams),
        "teams-verdicts": verdict_table(claims(teams)),
    }
