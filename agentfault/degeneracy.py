"""Whether a run is degenerate, judged from its own replies. docs/outcomes.md states the rule."""

import re
import unicodedata
from functools import lru_cache
from itertools import pairwise

from agentfault.records import GUESS, Run, Turn

LONGEST_CYCLE = 64
_BROKEN = re.compile("[\ufffd\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|[\u200b\u200e\u200f]{2,}")
TAG = re.compile(r"</?[\w|]+>")
_WORD_OR_SENTENCE = re.compile(r"\w+|\w.*[.!?。]", re.DOTALL)
_LIST_ITEM_OR_INDENT = re.compile(r"(?=.*[^\W_])(?=.*[,;|\n])| +$", re.DOTALL)
_PUNCTUATION_ONLY = re.compile(r"[\s!-/:-@\[-`{-~]+")
_LONG_PIECE = re.compile(r"[A-Za-z]{3}")
_ODD_JOINT = re.compile("[a-z][._/]?[A-Z]|[a-z][._/][a-z]")
_WORD = re.compile(r"[^\W\d_]{3,}")
_EAST_ASIAN = ("HIRAGANA", "KATAKANA", "HANGUL", "IDEOGRAPHIC", "HALFWIDTH", "FULLWIDTH")


def degeneracy(run: Run) -> str | None:
    """A sentence on the first degenerate reply of a run, or None if it has none."""
    return next(filter(None, (degenerate_reply(run, number) for number in range(len(run.turns)))), None)


def storms_too(twin: Run, run: Run) -> bool:
    """Whether the twin is degenerate, or is cut off in a looser form of the loop that ends the run."""
    if degeneracy(twin):
        return True
    if not (twin.turns and run.turns) or twin.turns[-1].stop_reason == "stop" or len(run.turns[-1].token_ids) < 8:
        return False
    theirs, loop = twin.turns[-1].token_ids, run.turns[-1].token_ids[-8:]
    return sum(theirs[at : at + 8] == loop for at in range(len(theirs))) >= 4


def degenerate_reply(run: Run, number: int) -> str | None:
    turn = run.turns[number]
    if turn.nonfinite_at is not None:
        return f"Turn {number} has NaN or infinite logits at token {turn.nonfinite_at}."
    if symptom := _symptom(turn.token_ids, turn.pieces, turn.text, turn.stop_reason != "stop"):
        return f"Turn {number} {symptom}."
    if turn.stop_reason == "guard" and any((i.by, i.turn) == ("storm_cutoff", number) for i in run.interventions):
        return f"Turn {number} repeats itself, and storm_cutoff ended it at {len(turn.token_ids)} tokens."
    if turn.guesses and _is_guessed(turn):
        share = f"{turn.guesses} of its {len(turn.token_ids)} tokens"
        return f"Turn {number} is gibberish: at {share}, no choice had a probability of {GUESS:.0%}."
    return None


def _is_guessed(turn: Turn) -> bool:
    """A call or a sentence survives one guess. A few words that are neither do not."""
    formed = turn.calls or _WORD_OR_SENTENCE.fullmatch(turn.text.strip())
    return turn.guesses >= (max(2, len(turn.token_ids) / 8) if formed else max(1, len(turn.token_ids) / 16))


@lru_cache(maxsize=4096)  # Most faulted replies are their twin's.
def _symptom(tokens: tuple[int, ...], pieces: tuple[str, ...], text: str, cut_off: bool) -> str | None:
    if cut_off and (symptom := _endless_cycle(tokens, pieces)):
        return symptom
    if symptom := _long_cycle(tokens, pieces):
        return symptom
    reason = _gibberish(tokens, pieces, text, cut_off)
    return reason and f"is gibberish: {reason}"


def _endless_cycle(tokens: tuple[int, ...], pieces: tuple[str, ...]) -> str | None:
    """A cycle that was still going when the reply was cut off."""
    for period in range(1, LONGEST_CYCLE + 1):
        needed = max(4 * period, 8, min(32, len(tokens) // 2))
        if needed <= len(tokens) and tokens[-needed:-period] == tokens[period - needed :]:
            return f"repeats {''.join(pieces[-period:])!r:.60} until it is cut off at {len(tokens)} tokens"
    return None


def _long_cycle(tokens: tuple[int, ...], pieces: tuple[str, ...]) -> str | None:
    """A cycle that fills the middle of a reply and half its length. Short list items and spaces may go on longer."""
    middle = len(tokens) // 2
    for period in range(1, min(LONGEST_CYCLE, len(tokens) // 12) + 1):
        start = end = middle
        while end + period < len(tokens) and tokens[end] == tokens[end + period]:
            end += 1
        while start and tokens[start - 1] == tokens[start - 1 + period]:
            start -= 1
        length = end + period - start
        if length >= max(12 * period, middle):
            cycle, repeats = "".join(pieces[start : start + period]), length // period
            innocent = repeats <= 128 and len(cycle) <= 32 and _LIST_ITEM_OR_INDENT.match(cycle)
            return None if innocent else f"repeats {cycle!r:.60} {repeats} times"
    return None


def _gibberish(tokens: tuple[int, ...], pieces: tuple[str, ...], text: str, cut_off: bool) -> str | None:
    broken = sum(map(len, _BROKEN.findall(text)))
    if broken >= max(3, len(text) / 20):
        return f"{broken} of its {len(text)} characters are invalid or control characters"
    if cut_off and len(tokens) >= 64 and len(set(tokens[-64:])) <= 8:
        return f"its last 64 tokens are a jumble of only {len(set(tokens[-64:]))}"
    if _PUNCTUATION_ONLY.fullmatch(TAG.sub("", text)) and (len(tokens) >= 16 or re.search(r"(\S)\1{3}", text)):
        return "it is nothing but punctuation and white space"
    if not text.isascii() and (word := next((w for w in _WORD.findall(text) if len(_scripts(w)) >= 3), None)):
        return f"the word {word!r:.60} mixes three writing systems"
    for start in range(0, max(len(pieces) - 16, 1), 8):
        if _is_salad(tokens[start : start + 24], window := pieces[start : start + 24]):
            return f"it strings unrelated fragments together, as in {''.join(window)!r:.60}"
    return None


def _scripts(word: str) -> set[str]:
    names = {re.split("[ -]", unicodedata.name(letter, "CJK"))[0] for letter in word if letter.isalpha()}
    return {"CJK" if name.startswith(_EAST_ASIAN) else name for name in names}


def _is_salad(tokens: tuple[int, ...], pieces: tuple[str, ...]) -> bool:
    """Whether tokens look drawn at random from a vocabulary.

    Prose, code and data lean on the commonest tokens, which have the lowest ids. Most of a vocabulary is long
    words and fragments, which a wrecked model runs together as no language does.
    """
    distinct = dict(zip(tokens, pieces, strict=False))
    if len(distinct) < 12 or sum(token < 2000 for token in distinct) > len(distinct) / 12:
        return False
    long = sum(bool(_LONG_PIECE.search(piece)) for piece in distinct.values())
    glued = sum(a[-1:].isalpha() and b[:1].isalpha() for a, b in pairwise(pieces))
    return long >= 2 / 3 * len(distinct) and glued >= len(pieces) / 8 and bool(_ODD_JOINT.search("".join(pieces)))
