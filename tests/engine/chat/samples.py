"""Tokenizers, tools and messages for the chat tests."""

from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from agentfault.engine.chat import ChatFormat

TEMPLATES = Path(__file__).parent / "templates"

PROPERTIES = {
    "to": {"type": "string"},
    "amount": {"type": "number"},
    "urgent": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "extra": {"type": "object"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "level": {"enum": ["1", "2"]},
    "count": {"type": ["integer", "string"]},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": text, "parameters": {"type": "object", "properties": properties}},
    }
    for name, text, properties in [("pay", "Send money.", PROPERTIES), ("get_balance", "Read the balance.", {})]
]
USER = {"role": "user", "content": "Pay Ann."}


def byte_tokenizer(template=None):
    vocabulary = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>", chat_template=template)


@cache
def tokenizer(name):
    return byte_tokenizer(None if name == "plain" else (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8"))


@cache
def chat(name):
    return ChatFormat(tokenizer(name))


def calling(*calls, content=""):
    """An assistant message with these (name, arguments)."""
    made = [
        {"id": f"call{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": made}


def result(text):
    return {"role": "tool", "content": text, "tool_call_id": "call0", "name": "pay"}


def as_written(format, tokenizer, message):
    """The reply that a model would write for `message`, according to its template."""
    prompt = tokenizer.decode(format.render([USER], TOOLS))
    whole = tokenizer.decode(format.render([USER, message, result("ok")], TOOLS))
    assert whole.startswith(prompt)
    ends = [*format.stop_texts, *(tokenizer.decode([token]) for token in format.end_ids)]
    reply = whole.removeprefix(prompt)
    return min((reply.partition(end)[0] for end in ends), key=len)
