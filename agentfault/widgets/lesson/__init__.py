"""What the lesson's notebook shows and checks. It all comes from arithmetic and recordings, with no model."""

from agentfault.widgets.lesson.exercises import check
from agentfault.widgets.lesson.numbers import bits, formats
from agentfault.widgets.lesson.recordings import example, flip, grid, harm_by_bit, repair, source

__all__ = ["bits", "check", "example", "flip", "formats", "grid", "harm_by_bit", "repair", "source"]
