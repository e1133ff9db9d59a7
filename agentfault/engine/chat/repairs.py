"""Rewrites of a conversation for templates that refuse or drop some shape of it, each with a sample of that shape."""

from collections.abc import Callable
from typing import Any, NamedTuple

Messages = list[dict[str, Any]]


def sample(*roles: str) -> Messages:
    """A conversation in which each message has a text of its own."""
    return [{"role": role, "content": f"probe-{at}-{role}"} for at, role in enumerate(roles)]


def sample_calls(*values: str) -> Messages:
    """A question, a reply that calls probe(key=value) for each value, and the results."""
    calls: Messages = [
        {"id": f"call{at:05}", "type": "function", "function": {"name": "probe", "arguments": {"key": value}}}
        for at, value in enumerate(values)
    ]
    results = [
        {"role": "tool", "content": f"probe-result-{call['id']}", "tool_call_id": call["id"], "name": "probe"}
        for call in calls
    ]
    return [*sample("user"), {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def merged(messages: Messages, roles: tuple[str, ...] = ("system", "user", "assistant")) -> Messages:
    """Neighbours of one of these roles as one message."""
    groups: list[Messages] = []
    for message in messages:
        last = groups[-1][-1] if groups else {}
        if last.get("role") == message["role"] and message["role"] in roles and "tool_calls" not in last:
            groups[-1].append(message)
        else:
            groups.append([message])
    return [group[-1] | {"content": "\n\n".join(message["content"] for message in group)} for group in groups]


def _one_call_each(messages: Messages) -> Messages:
    """Each call in a message of its own, followed by its result."""
    shown: Messages = []
    waiting: dict[object, Messages] = {}
    for message in messages:
        if message["role"] == "tool" and waiting:
            called = message.get("tool_call_id")
            shown += waiting.pop(called if called in waiting else next(iter(waiting)))
        else:
            shown += [asked for unanswered in waiting.values() for asked in unanswered]
            waiting = {}
        for at, call in enumerate(message.get("tool_calls", ())):
            one = (message if at == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
            waiting[at if call.get("id") in waiting else call.get("id")] = [one]
        shown += [] if "tool_calls" in message else [message]
    return shown + [asked for unanswered in waiting.values() for asked in unanswered]


def _no_system(messages: Messages) -> Messages:
    return merged([m | {"role": "user"} if m["role"] == "system" else m for m in messages], ("user",))


def _one_system(messages: Messages) -> Messages:
    messages = merged(messages, ("system",))
    return messages[:1] + _no_system(messages[1:])


def _user_first(messages: Messages) -> Messages:
    at = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    is_first = at < len(messages) and messages[at]["role"] == "user"
    return messages if is_first else [*messages[:at], {"role": "user", "content": ""}, *messages[at:]]


def _some_question(messages: Messages) -> Messages:
    return messages if any(message["role"] == "user" for message in messages) else _user_first(messages)


def _not_empty(messages: Messages) -> Messages:
    return [m if m["content"] or "tool_calls" in m else m | {"content": " "} for m in messages]


class Repair(NamedTuple):
    shape: str
    sample: Messages
    apply: Callable[[Messages], Messages]


REPAIRS = (
    Repair("a question", sample("user"), list),
    Repair("a second turn", sample("user", "assistant", "user"), list),
    Repair("a system message", sample("system", "user"), _no_system),
    Repair("several system messages", sample("system", "system", "user", "assistant", "system", "user"), _one_system),
    Repair("two messages of one role in a row", sample("user", "user", "assistant", "assistant", "user"), merged),
    Repair("a reply before any question", sample("system", "assistant", "user"), _user_first),
    Repair("a system message alone", sample("system"), _some_question),
    Repair("two calls in one reply", sample_calls("probe-first", "probe-second"), _one_call_each),
    Repair("an empty reply", [*sample("user"), {"role": "assistant", "content": ""}, *sample("user")], _not_empty),
)
"""In the order in which they apply. A template that cannot show one of the first two has no remedy."""
