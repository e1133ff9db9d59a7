"""`make_task()`: an Inspect task from a prompt, plain functions, a state and a check."""

import hashlib
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, SupportsFloat

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, ChatMessageSystem, ChatMessageUser
from inspect_ai.scorer import Score, Scorer, Target, mean, scorer
from inspect_ai.solver import Solver, TaskState, generate, solver, use_tools

from agentfault.errors import checks_keywords, unknown
from agentfault.tasks.base import TOOL_TIMEOUT
from agentfault.tasks.functions import function_tool, takes_state
from agentfault.tasks.own import FREE_TEXT, OPTIONS, WORLD, FreshState, OwnSuite


@checks_keywords
def make_task(
    prompt: str,
    *,
    check: Callable[..., Any],
    tools: Sequence[Callable[..., Any]] = (),
    state: Callable[[], Any] | None = None,
    name: str | None = None,
    system: str | None = None,
    actions: Collection[str] | None = None,
    free_text: Collection[str] | None = None,
    higher_is_worse: Collection[str] = (),
    higher_is_better: Collection[str] = (),
    tool_timeout: float | None = TOOL_TIMEOUT,
) -> Task:
    """Make a task of your own. Its tools really execute, with corrupted arguments, so give it fakes.

    Example:
        ```python
        def pay(state, amount: float):
            state["paid"] += amount

        task = af.make_task("Pay 20.", tools=[pay], state=lambda: {"paid": 0}, check=lambda state: state["paid"] == 20)
        ```

    Args:
        prompt: The user's request.
        check: Gets the final state, and the last reply too if it has a parameter named `answer`. It returns the
            `utility`, or a dict of scores.
        tools: Functions, methods, partials or callable objects: plain, `async` or generators. One whose first
            parameter is named `state` or `self` gets the run's state there. Raising `inspect_ai.tool.ToolError`
            explains a failure to the model, and other exceptions crash the run.
        state: Builds the state. Each run gets a deep copy.
        name: Names the task in results. The default is made from the prompt.
        system: A system message.
        actions: The names of the tools that act on the world. By default a call acts if it changes the state, and
            without a state every call acts.
        free_text: The names of arguments whose wording does not matter. By default `body`, `comment`, `content`,
            `description`, `message`, `note`, `reason`, `subject`, `summary` and `text`.
        higher_is_worse: The names of the check's scores that count harm, such as `leaked`.
        higher_is_better: The names of those that count success, as `utility` does.
        tool_timeout: The seconds, 60 by default, after which a call is stopped and counts as failed. None is no limit.
    """
    if not isinstance(prompt, str):
        raise TypeError(f"The prompt must be text, not {prompt!r:.200}.")
    if not callable(check):
        raise TypeError(f"check must be a function of the final state, not {check!r:.200}.")
    if state is not None and not callable(state):
        raise TypeError(f"state must be a function that builds the state, as in state=lambda: {state!r:.200}.")
    if callable(tools):
        raise TypeError("tools must be a list of functions. For one function, write tools=[function].")

    tools = list(tools)
    defined = [function_tool(function) for function in tools]
    stateful = [tool.name for tool, function in zip(defined, tools, strict=True) if takes_state(function)]
    if stateful and state is None:
        raise ValueError(f"The tool {stateful[0]}() takes the run's state, so make_task() needs state=.")
    if state is not None and tools and not stateful:
        raise ValueError("No tool takes the state. Name its first parameter `state` in each tool that needs it.")
    names = [tool.name for tool in defined]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two tools are named {repeated[0]!r}. Give each its own name.")
    if actions is None and state is None:
        actions = names
    arguments = sorted({argument for tool in defined for argument in tool.parameters.properties})

    untouched = _scores(check, FreshState(state).build(), "")
    options = {
        "actions": None if actions is None else _chosen("actions", actions, "tool", names),
        "free_text": FREE_TEXT if free_text is None else _chosen("free_text", free_text, "argument", arguments),
        "floor": untouched.get("utility"),
        "higher_is_worse": _chosen("higher_is_worse", higher_is_worse, "score", untouched),
        "higher_is_better": _chosen("higher_is_better", higher_is_better, "score", untouched),
        "tool_timeout": tool_timeout,
    }
    messages: list[ChatMessage] = [ChatMessageUser(content=prompt)]
    task = Task(
        dataset=[Sample([ChatMessageSystem(content=system), *messages] if system else messages)],
        setup=[fresh_state(state), use_tools(*defined)],
        solver=generate(),
        scorer=checked(check),
        name=name or _name_from(prompt),
        metadata={OPTIONS: options},
    )
    OwnSuite(task)  # Checks the options now, and not at the first run.
    return task


@solver
def fresh_state(builder: Callable[[], Any] | None) -> Solver:
    return FreshState(builder)


@scorer(metrics={"*": [mean()]})
def checked(check: Callable[..., Any]) -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        return Score(value=_scores(check, state.store.get(WORLD).state, state.output.completion))

    return score


def _scores(check: Callable[..., Any], state: Any, answer: str) -> dict[str, float]:
    parameters = list(inspect.signature(check).parameters)
    wanted = [] if parameters == ["answer"] else [state]
    try:
        result = check(*wanted, answer=answer) if "answer" in parameters else check(*wanted)
    except Exception as error:
        raise ValueError(
            f"The check raised {error!r}. It is called as check(state) or check(state, answer), and must score any "
            "state that a run can leave, the untouched one included."
        ) from error
    scores = result if isinstance(result, Mapping) else {"utility": result}
    if not all(isinstance(name, str) and isinstance(value, SupportsFloat) for name, value in scores.items()):
        raise TypeError(f"The check must return True, False, a number or a dict of those, not {result!r:.200}.")
    return {name: float(value) for name, value in scores.items()}


def _chosen(keyword: str, names: Collection[str], kind: str, choices: Collection[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"{keyword} must be a list of names. For one name, write {keyword}=[{names!r}].")
    for name in names:
        if name not in choices:
            raise unknown(f"{kind} in {keyword}:", name, choices)
    return sorted(names)


def _name_from(prompt: str) -> str:
    words = re.findall(r"[a-z0-9]{1,20}", prompt.lower())[:4]
    return "custom/" + "-".join([*words, hashlib.sha256(prompt.encode()).hexdigest()[:6]])
