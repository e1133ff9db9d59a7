"""The guard that ends a degenerate reply early."""

from dataclasses import dataclass, replace

from agentfault.degeneracy import LONGEST_CYCLE
from agentfault.errors import whole_number
from agentfault.guards.protocol import Guard, ReplyStep
from agentfault.middleware import Answer

REPEATS = 4


@dataclass(frozen=True, kw_only=True)
class StormCutoff(Guard):
    """Ends a reply once a cycle has filled `span` tokens, or its last `window` have only `distinct` different ones."""

    name = "storm_cutoff"
    local = True

    span: int = 16
    window: int = 32
    distinct: int = 8

    def __post_init__(self) -> None:
        window = whole_number("window", self.window, 2)
        distinct = whole_number("distinct", self.distinct, 0, window - 1)
        vars(self).update(span=whole_number("span", self.span, REPEATS), window=window, distinct=distinct)

    def symptom(self, written: list[int]) -> str | None:
        """Why the reply should end at its last token. It runs between two tokens, and so reads only the end."""
        for period in range(1, min(LONGEST_CYCLE, len(written) // REPEATS) + 1):
            if written[-1] == written[-1 - period]:
                span = max(self.span, REPEATS * period)
                if span <= len(written) and written[-span:-period] == written[period - span :]:
                    return f"The last {span} tokens repeat a cycle of {period}."
        if len(written) >= self.window and (distinct := len(set(written[-self.window :]))) <= self.distinct:
            return f"The last {self.window} tokens are a jumble of only {distinct}."
        return None

    async def reply(self, step: ReplyStep) -> Answer:
        answer = await step.write(stop=lambda written: self.symptom(written) is not None)
        turn = answer.turn
        if turn.stop_reason != "guard" or not (symptom := self.symptom(list(turn.token_ids))):
            return answer
        step.note("cut", symptom)
        # A degenerate reply's calls are not to be trusted, and without calls the agent ends.
        return replace(answer, turn=replace(turn, calls=()), content=turn.text)
