"""Every use of Inspect's private parts: imports, patches and attributes. A new release of Inspect can break only these.

Left alone, Inspect also patches a notebook's event loop, replaces the exception hook, takes over the root logger and
Rich's console, and opens a trace file.
"""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from copy import copy
from functools import partial, wraps
from importlib import import_module
from inspect import getclosurevars, isfunction
from types import SimpleNamespace
from typing import Any, NoReturn, Self
from unittest.mock import patch

from inspect_ai._display.core.display import TaskScreen
from inspect_ai._util.exception import TerminateSampleError as TerminateSampleError
from inspect_ai._util.registry import RegistryInfo, set_registry_info
from inspect_ai.agent._handoff import AgentTool
from inspect_ai.log import EvalResults
from inspect_ai.log._samples import _active_model_event
from inspect_ai.log._samples import sample_active as sample_active
from inspect_ai.model import Model, ModelAPI, _call_tools
from inspect_ai.model._model import active_model, active_model_context_var
from inspect_ai.model._model_config import model_args_without_auth as model_args_without_auth
from inspect_ai.scorer import _metric
from inspect_ai.scorer._scorer import scorer_metrics as scorer_metrics
from inspect_ai.scorer._scorer import unique_scorer_name as unique_scorer_name
from inspect_ai.solver import TaskState
from inspect_ai.solver._task_state import sample_state as sample_state
from inspect_ai.solver._task_state import set_sample_state as set_sample_state
from inspect_ai.tool import ToolCall, ToolDef
from inspect_ai.tool._tool import ToolParsingError as ToolParsingError
from inspect_ai.tool._tool_def import tool_defs as tool_defs
from rich.console import Console


@contextmanager
def contained(*, logging: bool) -> Iterator[None]:
    """Switch off Inspect's effects on the process for one eval. Afterwards the user's own evals have them all."""
    replaced: dict[tuple[str, str], object] = {
        ("model._model", "platform_init"): _nothing,
        ("_eval.context", "init_logger"): _nothing,
        ("util._display", "_display_type"): "none",
        ("_display.core.active", "_active_display"): _NoDisplay(),
        # Inspect draws each traceback for its log, even that of a limit. In a notebook Rich would show it.
        ("_util.rich", "Console"): partial(Console, force_jupyter=False),
        # Hooks report to other services, and to look for them Inspect imports every installed extension.
        ("hooks._hooks", "get_all_hooks"): list,
        # The response cache knows nothing of faults, and would answer a faulted run with a clean reply.
        ("model._model", "cache_fetch"): _nothing,
        ("model._model", "cache_store"): _nothing,
    }
    if not logging:
        # Only a log shows the git revision, and metrics over the samples.
        replaced["_eval.task.log", "git_context"] = _nothing
        replaced["_eval.task.run", "eval_results"] = lambda *_, **__: (EvalResults(), None)
    with ExitStack() as stack:
        for (module, name), value in replaced.items():
            stack.enter_context(patch.object(import_module(f"inspect_ai.{module}"), name, value))
        yield


def _nothing(*_: object, **__: object) -> None:
    return None


class _NoDisplay:
    """Inspect's display, task display and progress bar in one, showing nothing."""

    print = display_counter = update_task_count = sample_complete = update_metrics = update = complete = _nothing

    @contextmanager
    def task(self, *_: object) -> Iterator[Self]:
        yield self

    progress = suspend_task_app = task

    @asynccontextmanager
    async def task_screen(self, *_: object, **__: object) -> AsyncIterator[TaskScreen]:
        yield TaskScreen()


def around_tools(around: Callable[[str, Callable[[], Any]], Awaitable[Any]]) -> AbstractContextManager[Any]:
    """Have `around(call_id, execute)` make each valid tool call, for which Inspect has no hook."""
    call_tool = _call_tools.call_tool

    def wrapped(definition: ToolDef, call: ToolCall) -> ToolDef:
        if definition.name != call.function or isinstance(definition.tool, AgentTool):
            return definition

        @wraps(definition.tool)
        async def tool(**arguments: Any) -> Any:
            return await around(call.id, partial(definition.tool, **arguments))

        copied = copy(definition)
        copied.tool = tool
        return copied

    async def patched(tools: list[ToolDef], text: str, id: Any, call: ToolCall, *rest: Any, **more: Any) -> Any:
        return await call_tool([wrapped(tool, call) for tool in tools], text, id, call, *rest, **more)

    return patch.object(_call_tools, "call_tool", patched)


def result_as_read(result: Any) -> str:
    """A tool's result as the text that the model would read."""
    parts = _call_tools.tool_result_content_list(result)
    return str(result) if parts is None else "\n".join(getattr(part, "text", "") for part in parts)


def name_provider(api: ModelAPI, name: str) -> None:
    set_registry_info(api, RegistryInfo(type="modelapi", name=name))


def serves_a_role(api: ModelAPI) -> bool:
    """Whether the eval's own model is being asked under another role's name, as Inspect's defaults allow."""
    event, model = _active_model_event.get(), active_model()
    return event is not None and event.role is not None and model is not None and model.api is api


def solver_has_ended() -> bool:
    sample, state = sample_active(), sample_state()
    return sample.solve_has_ended if sample else state is not None and state.completed


@contextmanager
def as_active(model: Model) -> Iterator[None]:
    """Have `get_model()` give this model."""
    token = active_model_context_var.set(model)
    try:
        yield
    finally:
        active_model_context_var.reset(token)


def set_sample_id(state: TaskState, id: int | str) -> None:
    state._sample_id = id


def registration(function: Any) -> tuple[str | None, Any]:
    """The name and the arguments of one of Inspect's solvers, tools or scorers. None for any other function."""
    name = getattr(getattr(function, "__registry_info__", None), "name", None)
    return name, getattr(function, "__registry_params__", None)


def score_mappings(functions: Sequence[Any], name: str) -> list[Callable[[Any], Any]]:
    """Inspect's metrics and reducers keep their mapping from labels to numbers nowhere but in their closure."""
    enclosed = (getclosurevars(function).nonlocals for function in functions if isfunction(function))
    return [values[name] for values in enclosed if name in values]


def mapped(convert: Callable[[Any], Any], value: Any) -> float:
    """`convert(value)`, or NaN for a value that it does not know. There Inspect logs a warning and answers 0."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    with patch.object(_metric, "logger", SimpleNamespace(warning=refuse)):
        try:
            return float(convert(value))
        except Exception:
            return math.nan
