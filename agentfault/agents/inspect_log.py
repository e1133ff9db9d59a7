"""Stored runs as a log that `inspect view` opens."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from inspect_ai.event import ErrorEvent, Event, ModelEvent, ScoreEvent, ToolEvent
from inspect_ai.log import (
    EvalConfig,
    EvalDataset,
    EvalError,
    EvalLog,
    EvalResults,
    EvalSample,
    EvalSampleLimit,
    EvalSpec,
    EvalStats,
    write_eval_log_async,
)
from inspect_ai.model import ChatMessage, ChatMessageTool, ChatMessageUser, GenerateConfig, ModelOutput, ModelUsage
from inspect_ai.scorer import Score
from pydantic import TypeAdapter

from agentfault.agents import eval_thread
from agentfault.agents.messages import assistant_message, model_output, result_error
from agentfault.records import Message, Run, Turn

_MESSAGE: TypeAdapter[ChatMessage] = TypeAdapter(ChatMessage)
_WITHHELD = (Message("user", "This task's prompt is not stored."),)


def write_inspect_log(runs: Iterable[Run], path: str | os.PathLike[str]) -> Path:
    """Write `runs` as the samples of one log, replacing any file at `path`. Its name is made to end in ".eval"."""
    runs = list(runs)
    if not runs:
        raise ValueError("There are no runs to export.")
    path = Path(path).expanduser().absolute()
    if path.suffix != ".eval":
        path = path.with_name(f"{path.name}.eval")
    samples = [_sample(run, number) for number, run in enumerate(runs, 1)]
    now = datetime.now(UTC).isoformat()
    spec = EvalSpec(
        created=now,
        task=", ".join(sorted({run.info.suite for run in runs})),
        dataset=EvalDataset(samples=len(samples), sample_ids=[str(sample.id) for sample in samples]),
        model=_model_name(runs[0]),
        config=EvalConfig(),
    )
    log = EvalLog(
        status="success",
        eval=spec,
        results=EvalResults(total_samples=len(samples), completed_samples=len(samples)),
        stats=EvalStats(started_at=now, completed_at=now),
        samples=samples,
    )

    async def write(_: eval_thread.Post) -> None:
        await write_eval_log_async(log, path)

    path.parent.mkdir(parents=True, exist_ok=True)
    eval_thread.run(write)  # Inspect's blocking writer would patch a notebook's event loop.
    return path


def _model_name(run: Run) -> str:
    return f"agentfault/{run.numerics['model']}"


def _sample(run: Run, number: int) -> EvalSample:
    model = _model_name(run)
    opening = _WITHHELD if run.info.withheld else run.opening
    first = [_MESSAGE.validate_python({"role": message.role, "content": message.text}) for message in opening]
    messages, output = list(first), ModelOutput(model=model)
    events: list[Event] = []
    for index, turn in enumerate(run.turns):
        output = model_output(model, turn, assistant_message(index, turn.text, turn.text, turn.calls))
        events.append(
            ModelEvent(
                model=model, input=messages, tools=[], tool_choice="auto", config=GenerateConfig(), output=output
            )
        )
        results = _tool_events(turn, output)
        events += results
        messages = [*messages, output.message, *map(_tool_message, results)]
        messages += [ChatMessageUser(content=turn.feedback)] if turn.feedback else []
    scores = {name: Score(value=value) for name, value in run.scores.items()}
    error = EvalError(message=run.error, traceback=run.error, traceback_ansi=repr(run.error)) if run.error else None
    events += [ErrorEvent(error=error)] if error else []
    events += [ScoreEvent(score=score, scorer=name) for name, score in scores.items()]
    read, written = run.input_tokens, run.output_tokens
    return EvalSample(
        id=f"{run.task} #{number}",
        epoch=1,
        input=first,
        target="",
        messages=messages,
        output=output,
        events=events,
        scores=scores,
        error=error,
        limit=EvalSampleLimit(type="custom", limit=len(run.turns), reason=run.limit) if run.limit else None,
        model_usage={model: ModelUsage(input_tokens=read, output_tokens=written, total_tokens=read + written)},
        metadata={
            "task": run.task,
            "faults": [repr(fault) for fault in run.faults],
            "actions": list(run.actions),
            "effects": [asdict(effect) for effect in run.effects],
            "settings": run.settings,
            "numerics": run.numerics,
        },
    )


def _tool_events(turn: Turn, output: ModelOutput) -> list[ToolEvent]:
    events = []
    for call, result in zip(output.message.tool_calls or (), turn.results, strict=False):
        event = ToolEvent(id=call.id, function=call.function, arguments=call.arguments, result=result.text)
        if result.failure:
            event.error = result_error(result.text, "unknown" if result.failure == "tool_error" else "parsing")
        events.append(event)
    return events


def _tool_message(event: ToolEvent) -> ChatMessageTool:
    return ChatMessageTool(content=str(event.result), tool_call_id=event.id, function=event.function, error=event.error)
