"""Faults of an agent's tools, and what those that alter a result do to its text."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from agentfault.errors import checks_keywords, whole_number
from agentfault.faults.api_effects import one_off, other_name
from agentfault.faults.base import known_name
from agentfault.faults.firing import RuntimeFault

NAMES = ("error", "empty", "delay", "duplicate", "malformed", "wrong_value", "denied", "lost_reply")
DELAY = 5.0
ERRORS = {
    "error": "The tool failed with an internal error.",
    "denied": "Access denied: you lack permission to use this tool.",
    "lost_reply": "The call timed out, and no reply came.",
}

_VALUES = re.compile(
    r"""["'][^"']*["']\s*:|\\u[0-9a-fA-F]{4}"""  # Keys and escapes are passed over.
    r"""|(?P<number>(?<![0-9.])[0-9]{1,15}(?![0-9]))"""
    r"""|(?P<truth>\b(?:[Tt]rue|[Ff]alse)\b)"""
)
_NAME = re.compile(r"""(?:["']: ?|\[)["'](?P<name>[^"'\\]+)["'](?=\s*[,}\]])""")
_OPPOSITES = {"true": "false", "false": "true", "True": "False", "False": "True"}


@dataclass(frozen=True, init=False, repr=False)
class ToolFault(RuntimeFault):
    """Makes an agent's tools misbehave, on every call unless it is aimed or limited.

    The tools really execute, sometimes twice, so keep them away from real data.

    Args:
        name: One of error, empty, delay, duplicate, malformed, wrong_value, denied and lost_reply.
        tool: The one tool that it reaches. One that is not on offer draws a warning.
        call: The one call that it hits, from 0, among the valid calls that it reaches.
        probability: The chance at each call.
        count: The most firings in a run.
        delay: Seconds to wait at each firing, up to 3,600. By default 5 for "delay", and else 0.
        seed: Varies the fault's randomness.
        agent: The one member of a team that it reaches.

    Example:
        ```python
        af.ToolFault("lost_reply", tool="send_money", count=1)
        ```
    """

    site = "tool"

    tool: str | None
    call: int | None

    @checks_keywords
    def __init__(
        self,
        name: str,
        *,
        tool: str | None = None,
        call: int | None = None,
        probability: float | None = None,
        count: int | None = None,
        delay: float | None = None,
        seed: int = 0,
        agent: str | None = None,
    ) -> None:
        name = known_name(name, NAMES, "tool fault")
        if tool is not None and not (isinstance(tool, str) and tool):
            raise TypeError(f"tool must be the name of a tool, such as 'send_money', not {tool!r:.200}.")
        number = None if call is None else whole_number("call", call)
        self._fill(probability, count, delay, seed, agent, name=name, tool=tool, call=number)

    @classmethod
    def catalogue(cls) -> list["ToolFault"]:
        """The eight faults, each on every call."""
        return [cls(name) for name in NAMES]

    @property
    def seconds(self) -> float:
        return (DELAY if self.name == "delay" else 0.0) if self.delay is None else self.delay


def _wrong_value(text: str, random: Random) -> str:
    """One number is off by one, or a truth value is its opposite. Without either, one quoted value is another name."""
    found = [match for match in _VALUES.finditer(text) if match.lastgroup] or list(_NAME.finditer(text))
    if not found:
        return text
    match = random.choice(found)
    kind = str(match.lastgroup)
    changes: dict[str, Callable[[str], str]] = {"number": one_off, "truth": _OPPOSITES.__getitem__, "name": other_name}
    return text[: match.start(kind)] + changes[kind](match[kind]) + text[match.end(kind) :]


REWRITES: dict[str, Callable[[str, Random], str]] = {
    "empty": lambda *_: "",
    "malformed": lambda text, _: text[: len(text) // 2] + "\N{REPLACEMENT CHARACTER}",
    "wrong_value": _wrong_value,
}
