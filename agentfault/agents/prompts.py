"""The prompt of a run whose task may not be stored, made again from the task."""

from concurrent.futures import Future

from transformers import AutoTokenizer

from agentfault.agents import eval_thread
from agentfault.agents.agent import Agent
from agentfault.agents.episode import Episode
from agentfault.agents.jobs import evaluate
from agentfault.agents.local_model import Backend
from agentfault.engine.chat import ChatFormat
from agentfault.engine.requests import Reply, Request
from agentfault.records import Run
from agentfault.settings import Settings
from agentfault.tasks.base import Case
from agentfault.tasks.registry import resolve_tasks


def rebuild_prompt(run: Run) -> tuple[int, ...]:
    """The tokens of the run's first prompt. This loads the model's tokenizer, and none of its weights."""
    (case,) = resolve_tasks(run.task)
    name, revision = run.numerics["model"], run.numerics.get("revision") or None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The prompt cannot be rebuilt, since the tokenizer of {name!r} does not load. "
            "If that model came from a folder, work in the folder above it."
        ) from error
    return first_prompt(case, ChatFormat(tokenizer), run.settings["reply_prefix"], run.settings.get("thinking"))


def first_prompt(case: Case, chat: ChatFormat, reply_prefix: str, thinking: bool | None) -> tuple[int, ...]:
    """The tokens of a task's first prompt, from a run of an agent that says nothing, and so calls no tool."""
    prompts: list[tuple[int, ...]] = []

    def note_prompt(request: Request) -> Future[Reply]:
        prompts.append(request.prompt)
        nothing: Future[Reply] = Future()
        nothing.set_result(Reply((), "stop"))
        return nothing

    settings = Settings(max_turns=1, reply_prefix=reply_prefix, thinking=thinking)
    agent = Agent(Backend("silent", chat, note_prompt), case.name, settings)
    eval_thread.run(lambda _: evaluate([Episode(case, agent)], lambda *_: None))
    return prompts[0]
