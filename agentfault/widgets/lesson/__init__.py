"""What the lesson's notebook shows and checks. It all comes from arithmetic and recordings, with no model.

Example:
    ```python
    af.lesson.check("pairs", 15 / 120)
    ```
"""

from agentfault.widgets.lesson.cases import example, flip, grid, harm_by_bit
from agentfault.widgets.lesson.exercises import check
from agentfault.widgets.lesson.numbers import bits, formats

__all__ = ["bits", "check", "example", "flip", "formats", "grid", "harm_by_bit"]
