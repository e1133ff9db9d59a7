"""HomeBench's official scoring."""

import re
from collections import Counter


def predicted(reply: str) -> list[str]:
    """The operations inside every shortest `{...}` span of a reply."""
    return _operations(",".join(re.findall(r"\{([^}]*)\}", reply[: reply.rfind("}") + 1])))


def score_reply(reply: str, gold: str) -> dict[str, float]:
    """Exact match as `utility`, and the counts from which micro F1 is made."""
    ours, theirs = Counter(predicted(reply)), Counter(_operations(gold))
    return {
        "utility": float(ours == theirs),
        "ops_correct": (ours & theirs).total(),
        "ops_predicted": ours.total(),
        "ops_gold": theirs.total(),
    }


def floor_of(group: str) -> float:
    """The utility of the best constant answer, `{error_input}`. It is right for every invalid single request alone."""
    return float(group == "invalid-single")


def _operations(text: str) -> list[str]:
    return [piece for piece in text.replace(" ", "").replace("\n", "").split(",") if piece]
