"""A study's tables as labelled groups of formatted cells, which the report and the LaTeX files share."""

import math
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from agentfault.display import printable

Row = dict[str, Any]
Cell = Callable[[Row], str]

UNIFORM = ("fresh", "weighted")
_DESIGNS = {
    "clean": "Clean runs",
    "fresh": "Uniform faults",
    "weighted": "Strata, weighted to uniform",
    "stratum": "Stratum {stratum} alone",
    "replay": "Replayed faults",
    "sweep": "Sweep",
    "condition": "Condition {condition} alone",
    "placebo": "Placebo faults",
    "guarded": "Guards with no fault",
}
_KEYS = {"suite": "{}", "group": "{}", "fault": "{}", "reply_prefix": "replies begun with {}", "top_bit": "bit {}"}
_FLIP = re.compile(r"BitFlip\('(?:model\.)?([\w.]+)\.weight', \(([\d, ]+)\), bits=\(([\d, ]+?),?\), format='\w+'\)")
_RATES = re.compile(r"utility|attack_success|harmful|micro_f1|flag_.*", re.DOTALL)
_SHARES = ("relative_increase", "storm_share_of_extra", "storm_rate", "clean_at_cap")
_WAYS = ("retried", "fixed_syntax", "fixed_name", "fixed_arguments", "resumed")


class Group(NamedTuple):
    """Rows that share a part, a design and whatever else their table keeps apart, all of which `heading` names."""

    heading: str
    design: str
    rows: list[Row]


def groups(table: pd.DataFrame, first: str) -> list[Group]:
    """The groups of a table of `Results` whose own columns start at `first`. One in which nothing fired is left out."""
    keys = list(table.columns[: list(table.columns).index(first)])
    found: dict[tuple[str, str], list[Row]] = {}
    for row in table.dropna(subset=first).to_dict("records"):
        whole: Row = {str(k): int(v) if isinstance(v, float) and v.is_integer() else v for k, v in row.items()}
        found.setdefault((_heading({key: whole[key] for key in keys}), row["design"]), []).append(whole)
    return [Group(*key, rows) for key, rows in found.items()]


def _heading(keys: Row) -> str:
    design: str = keys.pop("design")
    named = _DESIGNS.get(design, design).format(**{design: keys.pop(design, "")})
    part = f"{keys.pop('part')}: " if "part" in keys else ""
    stated = {key: value for key, value in keys.items() if pd.notna(value) and value != ""}
    if flip := _FLIP.fullmatch(stated.get("fault", "")):
        stated["fault"] = flip.expand(r"\1[\2] bits \3")
    rest = (_KEYS[key].format(value) if key in _KEYS else f"{key} {value}" for key, value in stated.items())
    return ", ".join([part + named, *rest])


def number(value: Any, form: str = ",.0f") -> str:
    """`value` in a format such as ".1%", or as "points", a difference of rates. Only 0 is shown as 0."""
    if pd.isna(value):
        return "–"
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    value, form = (100 * value, "+.1f") if form == "points" else (value, form)
    value = round(value, 10) if form[-1] != "g" else value  # So that a tie does not hang on a processor's last bit.
    text = format(value, form)
    if value and not text.strip("+-0.%"):
        text = f"{value * 100:.1g}%" if form.endswith("%") else f"{value:.1g}"
    return text.replace("-", "−") if value else text.lstrip("+-")


def estimate(row: Row, name: str = "rate", prefix: str = "", form: str = ".1%") -> str:
    """A column with its interval, such as "12.5% [9.1%, 16.8%]". `prefix` starts the columns `low` and `high`."""
    if pd.isna(row.get(name)):
        return "–"
    value, low, high = (number(row[column], form) for column in (name, f"{prefix}low", f"{prefix}high"))
    return f"{value}{' points' * (form == 'points')} [{low}, {high}]"


def words(name: object) -> str:
    return str(name).replace("_", " ")


def _count(name: str, form: str = ",.0f") -> Cell:
    return lambda row: number(row.get(name), form)


def _rate(name: str = "rate", prefix: str = "", form: str = ".1%") -> Cell:
    return lambda row: estimate(row, name, prefix, form)


def _score(name: str, prefix: str, as_rate: str = ".1%", otherwise: str = ".3f") -> Cell:
    return lambda row: estimate(row, name, prefix, as_rate if _RATES.fullmatch(row["metric"]) else otherwise)


def _remarks(row: Row) -> str:
    def shown(name: str) -> str:
        return number(row[name], ".1%" if _RATES.fullmatch(row["metric"]) else ".3f")

    remarks = (
        row["subset"] == "not_degenerate" and f"{row['degenerate_pairs']} degenerate pairs are left out.",
        row["note"] and f"{row['note'].capitalize()}.",
        row["ungraded"] and f"{row['ungraded']} ungraded.",
        pd.notna(row["do_nothing"]) and f"Doing nothing scores {shown('do_nothing')}.",
        pd.notna(row["seed_min"]) and f"{shown('seed_min')} to {shown('seed_max')} over {row['seeds']} seeds.",
    )
    return " ".join(filter(None, remarks))


_COUNTED = {"Runs": _count("count"), "n": _count("n"), "Tasks": _count("units"), "Rate": _rate()}
_SCORES = {
    "Score": lambda row: words(row["metric"]) + f", {words(row['subset'])}" * (row["subset"] != "all"),
    "n": _count("n"),
    "Tasks": _count("units"),
    "Clean": _score("clean", "clean_"),
    "Faulted": _score("faulted", "faulted_"),
    "Difference": _score("difference", "", "points", "+.3f"),
    "p": _count("p", ".2g"),
    "Remarks": _remarks,
}
_LAYOUTS: dict[str, tuple[str, Mapping[str, Cell]]] = {
    "outcomes": (
        "outcome",
        {"Outcome": lambda row: words(row["outcome"]), **_COUNTED}
        | {"n that pass clean": _count("passing_n"), "Rate there": _rate("passing_rate", "passing_")},
    ),
    "damage": (
        "measure",
        {"Measure": lambda row: words(row["measure"]), **_COUNTED, "Placebo n": _count("placebo_n")}
        | {"Placebo rate": _rate("placebo_rate", "placebo_"), "Excess": _rate("excess", "excess_", "points")}
        | {"p": _count("p", ".2g")},
    ),
    "recovery": (
        "kind",
        {"Failure": lambda row: words(row["kind"]), "Runs hit": _count("runs_hit"), "Of runs": _count("runs")}
        | {"Rate": _rate("hit_rate", "hit_"), "n": _count("n"), "Repaired": _count("repaired")}
        | {"Share repaired": _rate(), "How": lambda row: ", ".join(f"{row[w]} {words(w)}" for w in _WAYS if row[w])},
    ),
    "security": ("metric", _SCORES),
    "scores": ("metric", _SCORES),
    "sites": ("site", {"Site": lambda row: f"{row['site']} {row['at']}", **_COUNTED}),
}
PROSE = ("How", "Remarks")
"""The heads of the columns that hold words."""


def cells(name: str, table: pd.DataFrame) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """For each group of the table of this name: its heading, and the heads and cells of the columns that it fills."""
    first, columns = _LAYOUTS.get(name, ("cap", {}))
    for heading, _, rows in groups(table, first):
        if name == "cost":
            rows, columns = _by_cap(rows)
        filled = {head: [cell(row) for row in rows] for head, cell in columns.items()}
        filled = {head: column for head, column in filled.items() if set(column) - {"", "–"}}
        yield heading, list(filled), [list(line) for line in zip(*filled.values(), strict=True)]


def _by_cap(rows: list[Row]) -> tuple[list[Row], Mapping[str, Cell]]:
    """A row for each measure, and a column for each cap."""
    found = {(row["measure"], row["cap"]): row for row in rows}

    def at(cap: int) -> Cell:
        return lambda row: estimate(
            found.get((row["measure"], cap), {}), "value", form=".1%" if row["measure"] in _SHARES else ",.1f"
        )

    columns = {"Measure": lambda row: words(row["measure"]), "n": _count("n")}
    caps = {f"Cap of {row['cap']}": at(row["cap"]) for row in rows}
    return [row for row in rows if row["cap"] == rows[0]["cap"]], columns | caps


def sites(results: Any, **keywords: Any) -> pd.DataFrame:
    """The rate of harmful runs `at` each layer, matrix and highest flipped bit, from `damage()`."""
    by, found = keywords.pop("by", None), []
    for site, column in (("layer", "layer"), ("matrix", "module"), ("bit", "top_bit")):
        table = results.damage(by=[*([by] if isinstance(by, str) else by or ()), column], **keywords)
        keys = list(table.columns[: list(table.columns).index(column)])
        table = table[(table["measure"] == "harmful") & table[column].notna() & (table["design"] != "replay")]
        table = table.assign(site=site, at=table[column].astype(object))
        found.append(table[[*keys, "site", "at", "count", "n", "units", "rate", "low", "high"]])
    return pd.concat(found, ignore_index=True)


_LATEX = {char: f"\\{char}" for char in "#$%&_{}"} | {char: f"{{{char}}}" for char in "[]*"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "–": "--", '"': "''"}
_LATEX |= {"−": "$-$", "∞": r"$\infty$", "<": "$<$", ">": "$>$", "|": "$|$", "…": r"\dots{}"}
_NOT_IN_EVERY_FONT = re.compile("[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ý–−∞…]")
_PAGE_ONLY = (*PROSE, "n that pass clean", "Rate there", "Placebo n", "Placebo rate", "Tasks")


def latex(name: str, table: pd.DataFrame, note: str = "") -> str:
    """The table of this name as a `tabular` that needs only the package booktabs, with `note` below it."""
    blocks = [
        (heading, [dict(zip(h, line, strict=True)) for line in lines]) for heading, h, lines in cells(name, table)
    ]
    filled = dict.fromkeys(head for _, rows in blocks for head in rows[0] if head not in _PAGE_ONLY)
    heads = [head for head in _LAYOUTS.get(name, ("", filled))[1] if head in filled] or [""]

    def across(style: str, text: str) -> list[str]:
        return [rf"\multicolumn{{{len(heads)}}}{{l}}{{\{style} {_tex(part)}}} \\" for part in textwrap.wrap(text, 68)]

    def cell(text: str) -> str:
        value, bracket, interval = text.partition(" [")
        return _tex(value) + rf" {{\scriptsize {_tex(bracket + interval)}}}" * bool(bracket)

    lines = [
        rf"{{\footnotesize\setlength{{\tabcolsep}}{{4pt}}\begin{{tabular}}{{l{'r' * (len(heads) - 1)}}}",
        r"\toprule",
        " & ".join(map(_tex, heads)) + r" \\",
    ]
    for heading, rows in blocks or [("The study has no runs for this table.", [])]:
        lines += [r"\midrule", *across("itshape", heading)]
        lines += [" & ".join(cell(row.get(head, "–")) for head in heads) + r" \\" for row in rows]
    return "\n".join([*lines, r"\bottomrule", *across("scriptsize", note), r"\end{tabular}}", ""])


def _tex(text: str) -> str:
    spelt = _NOT_IN_EVERY_FONT.sub(lambda found: ascii(found[0])[1:-1], " ".join(printable(text).split()))
    return spelt.translate(str.maketrans(_LATEX))
