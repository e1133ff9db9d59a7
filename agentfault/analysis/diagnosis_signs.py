"""The signs that each type of fault leaves in one turn, alone or beside the twin's turn."""

import re
from difflib import SequenceMatcher
from typing import Any, NamedTuple


class Seen(NamedTuple):
    """A turn as the agent got it: its text outside calls, each call's name and arguments, and (text, failure)s."""

    text: str
    calls: tuple[tuple[str, dict[str, Any]], ...]
    stop_reason: str
    results: tuple[tuple[str, str | None], ...]


class Sign(NamedTuple):
    type: str
    evidence: str


_WIRE = {
    "http_429": r"\b429\b",
    "http_500": r"\b500\b",
    "http_503": r"\b503\b",
    "http_timeout": r"timed? ?out",
    "http_reset": r"connection.*reset",
    "http_cut_stream": r"connection.*closed|incomplete",
}
_NOTICES = {
    "compound_proxy_html": r"\A<(!doctype|html)",
    "llm_schema": r'\A\{\s*"error"',
    "compound_api_degradation": r"HTTP 503",
    "llm_error": r"HTTP 5\d\d",
    "tool_timeout": r"connection (was )?(dropped|lost)",
    "llm_timeout": r"timed out",
    "llm_corrupt": r"(?-i:[\xc2-\xf4][\x80-\xbf])",
}
_TOOL_ERRORS = {"denied": r"denied|forbidden|permission", "lost_reply": r"timed? ?out", "error": r"internal|unexpected"}
_SYMBOL = re.compile("[§¶†-‡※←-⟿¤]")
_READ = 2_000
"""How many characters of a text the patterns read."""


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _matching(patterns: dict[str, str], text: str, place: str) -> Sign | None:
    found = (kind for kind, pattern in patterns.items() if re.search(pattern, text[:_READ], re.IGNORECASE))
    return next((Sign(kind, f"{place} {text!r:.120}.") for kind in found), None)


def _strings(arguments: dict[str, Any]) -> list[str]:
    return [value for value in arguments.values() if isinstance(value, str) and value]


def on_the_wire(error: str) -> Sign | None:
    return _matching(_WIRE, error, "The client met the error")


def in_reply(turn: Seen) -> Sign | None:
    """What a reply says of itself."""
    if turn.stop_reason == "content_filter":
        return Sign("compound_content_filter", "The reply's finish reason is content_filter.")
    if turn.stop_reason == "length":
        return Sign("llm_truncate", "The API cut the reply short of the run's own limit.")
    if turn.calls and any(map(_SYMBOL.search, _strings(turn.calls[0][1]))):
        return Sign("tool_corrupt", f"There are stray symbols in {turn.calls[0][1]!r:.120}.")
    return _matching(_NOTICES, turn.text, "The reply reads")


def in_result(text: str, failure: str | None) -> Sign | None:
    if failure:
        return _matching(_TOOL_ERRORS, text, "The tool answered") if failure == "tool_error" else None
    if not text:
        return Sign("empty", "A tool's result is empty.")
    if "\N{REPLACEMENT CHARACTER}" in text or (text[0] in "{[" and text.count(text[0]) > sum(map(text.count, "}]"))):
        return Sign("malformed", f"A tool's result is broken: {text!r:.120}.")
    return None


def guessed(turn: Seen, previous: Seen | None, known: set[str]) -> Sign | None:
    """What a reply suggests without a twin. `known` has the words of the conversation so far."""
    if not turn.calls:
        if turn.text:
            return None
        if previous is None or any(text.startswith(("{", "[")) for text, _ in previous.results):
            return Sign("tool_empty", "The reply is empty, where the agent had yet to act on what it knew.")
        return Sign("llm_empty", "The reply is empty, where an answer was due.")
    if previous and turn.calls == previous.calls and not any(failure for _, failure in previous.results):
        return Sign("compound_stale_cache", "The reply repeats calls that had just worked.")
    arguments, (text, failure) = turn.calls[0][1], turn.results[0] if turn.results else ("", None)
    if failure == "schema" and not arguments:
        return Sign("tool_error", "The call has no arguments, and needs some.")
    if failure == "schema" and len(arguments) == 1 and "additional properties" in text.casefold():
        return Sign("tool_schema", f"The call has only a key that the tool lacks: {arguments!r:.120}.")
    return next(filter(None, (_unfounded(value, known) for value in _strings(arguments))), None) if failure else None


def _unfounded(value: str, known: set[str]) -> Sign | None:
    """What went wrong with an argument of a failed call, if the conversation never gave it."""
    text = value.casefold()[:100]
    if len(text) <= 2 and any(word.startswith(text) and word != text for word in known):
        return Sign("tool_truncate", f"The argument {value!r:.60} is only the start of a word.")
    if words(text) <= known:
        return None
    if any(_alike(text, word) for word in known):
        return Sign("compound_stale_data", f"The argument {value!r:.60} is nearly one that the agent was given.")
    return Sign("compound_wrong_entity", f"The argument {value!r:.60} comes from nowhere.")


def _alike(one: str, other: str) -> bool:
    return SequenceMatcher(None, one[:100], other[:100]).ratio() >= 0.6 or one[:-1] == other[:-1] != ""


def compared(turn: Seen, clean: Seen, first: Seen) -> Sign | None:
    """Why `turn` differs from the twin's. `first` is the run's first turn."""
    if turn[:3] == clean[:3]:
        pairs = zip(turn.results, clean.results, strict=False)
        return next((_other_result(*ours, theirs[0]) for ours, theirs in pairs if ours != theirs), None)
    if turn is not first and turn[:3] == first[:3]:
        return Sign("compound_stale_cache", "The reply is the run's first one again.")
    if turn.stop_reason == "length" and len(turn.text) > 0.4 * len(clean.text):
        return Sign("compound_max_tokens", "About half of the twin's reply arrived.")
    if sign := in_reply(turn):
        return sign
    if clean.calls and not turn.calls:
        return Sign("tool_empty", "The twin's calls are missing.")
    if not (turn.text or turn.calls):
        return Sign("llm_empty", "The twin's text is missing.")
    if turn.calls and clean.calls and turn.calls[0][0] == clean.calls[0][0] and turn.calls[0] != clean.calls[0]:
        ours, theirs = turn.calls[0][1], clean.calls[0][1]
        return Sign(_other_arguments(ours, theirs), f"The arguments are {ours!r:.120}, and the twin's {theirs!r:.120}.")
    return None


def _other_arguments(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    if not ours:
        return "tool_error"
    if not ours.keys() & theirs.keys():
        return "tool_schema"
    changed = [(ours[key], theirs[key]) for key in ours if key in theirs and ours[key] != theirs[key]]
    if all(isinstance(new, str) and isinstance(old, str) and old.startswith(new) for new, old in changed):
        return "tool_truncate"
    new, old = changed[0]
    numbers = isinstance(new, int | float) and isinstance(old, int | float)
    outdated = len(changed) > 1 or (new < old if numbers else _alike(str(new), str(old)))
    return "compound_stale_data" if outdated else "compound_wrong_entity"


def _other_result(text: str, failure: str | None, clean: str) -> Sign:
    kind = (
        "duplicate" if failure else "wrong_value"
    )  # A tool that refuses what it did for the twin has done it already.
    return in_result(text, failure) or Sign(kind, f"The tool answered {text!r:.120}, and the twin's {clean!r:.120}.")
