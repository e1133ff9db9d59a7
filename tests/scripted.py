"""A model whose replies are written in advance, behind the real chat format, provider and runner."""

import json
from concurrent.futures import Future

from agentfault.engine.requests import ContextError, Reply
from tests.tiny import tiny_model


def call(name, /, **arguments):
    """A tool call as a scripted model must write it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedEngine:
    """Answers at once, within the request's limits. `requests` has all that it was asked."""

    def __init__(self, script, model, context):
        self.script, self.tokenizer, self.context = script, model.tokenizer, context
        self.real, self.requests = model.engine, []

    def __getattr__(self, name):
        return getattr(self.real, name)

    def submit(self, request):
        if len(request.prompt) >= self.context:
            raise ContextError(f"The prompt has {len(request.prompt)} tokens, and the context holds {self.context}.")
        self.requests.append(request)
        if callable(self.script):
            answer = self.script(request, self.tokenizer.decode(request.prompt))
        else:
            answer = self.script[min(request.noise[-1], len(self.script) - 1)]
        if isinstance(answer, Future):
            return answer
        future = Future()
        future.set_result(self.reply(request, answer))
        return future

    def reply(self, request, text):
        whole = (*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id)
        token_ids = whole[: min(request.max_tokens, self.context - len(request.prompt))]
        stop = "stop" if token_ids == whole else "max_tokens" if len(token_ids) == request.max_tokens else "context"
        if request.on_tokens:
            request.on_tokens(list(token_ids))
        return Reply(token_ids, stop, top=tuple(((token, 1.0),) for token in token_ids))


def scripted_model(script, *, context=1_000_000):
    """A tiny model that follows `script`. Faults change only what the script lets them change.

    `script` is a list of reply texts by turn, whose last one repeats, or `script(request, prompt_text)`, which
    returns a text, or a Future of a Reply. The turn is `request.noise[-1]`, and the task `request.noise[1]`.
    """
    model = tiny_model()
    model.engine = ScriptedEngine(script, model, context)
    return model
