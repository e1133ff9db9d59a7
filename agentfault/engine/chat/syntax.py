"""The ways that models write tool calls, each read strictly and in linear time."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from agentfault.engine.chat import strict_json
from agentfault.engine.chat.schemas import typed
from agentfault.records import Call

Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each offered tool's arguments, by the tool's name."""

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_TAG = re.compile(f"{OPEN}|{CLOSE}")
_JSON_NAME = re.compile(r'"name"\s*:\s*"([\w.-]{1,64})"')


class Syntax(ABC):
    name: str
    sample: str
    """The call probe(key="value") in this syntax, without white space. A template that writes it uses this syntax."""
    usage: str
    """The form of a call, as told to a model that got it wrong."""
    legible_name: re.Pattern[str]
    around_name: tuple[str, str]
    """What a call has before the tool's name, and between that and the arguments."""

    @abstractmethod
    def split(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        """The text outside the calls, and the calls."""

    def broken(self, raw: str, cause: str) -> Call:
        name = self.legible_name.search(raw)
        return Call(name[1] if name else "", {}, raw, f"The call was not run: {cause}. Write it as {self.usage}")


class Tagged(Syntax):
    """Calls between tool_call tags, with any text around them."""

    body: re.Pattern[str]
    """Matches a well-formed body up to its closing tag, stepping over tags that are part of an argument."""

    @abstractmethod
    def read(self, body: str, schemas: Schemas) -> list[tuple[str, dict[str, Any]]]:
        """The name and arguments of each call in `body`, or a ValueError."""

    def split(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        outside: list[str] = []
        found: list[tuple[int, int, list[Call] | str]] = []
        position = 0
        for start, end in self._spans(text):
            outside.append(text[position:start])
            position = end
            result = self._call(text[start:end], schemas)
            if isinstance(result, str) and found and isinstance(found[-1][2], str):
                # Broken calls in a row count as one, or a storm of tags would earn an error message a token.
                start, _, result = found.pop()
            found.append((start, end, result))
        outside.append(text[position:])
        calls = [
            call
            for a, b, result in found
            for call in ([self.broken(text[a:b], result)] if isinstance(result, str) else result)
        ]
        return "\n".join(part.strip() for part in outside if part.strip()) if found else text, calls

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Where each call lies. One that lacks a tag reaches to its neighbour on that side."""
        end = 0
        while tag := _TAG.search(text, end):
            start = tag.start()
            if tag[0] == CLOSE:
                start, end = end, tag.end()
            elif (body := self.body.match(text, tag.end())) and text.startswith(CLOSE, body.end()):
                end = body.end() + len(CLOSE)
            elif following := _TAG.search(text, tag.end()):
                end = following.end() if following[0] == CLOSE else following.start()
            else:
                end = len(text)
            yield start, end

    def _call(self, raw: str, schemas: Schemas) -> list[Call] | str:
        """The calls in `raw`, or what is wrong with it."""
        if not raw.startswith(OPEN):
            return f"{CLOSE} has no {OPEN} before it"
        if not raw.endswith(CLOSE):
            return f"{OPEN} is not closed"
        try:
            return [Call(*call, raw) for call in self.read(raw[len(OPEN) : -len(CLOSE)].strip(), schemas)]
        except ValueError as error:
            return str(error)


class TaggedJson(Tagged):
    """Granite 4, Qwen2.5 and Qwen3."""

    name = "json"
    around_name = OPEN + '\n{"name": "', '", "arguments":'
    sample = OPEN + '{"name":"probe","arguments":{"key":"value"}}' + CLOSE
    usage = OPEN + '\n{"name": <function-name>, "arguments": <args-json-object>}\n' + CLOSE
    legible_name = _JSON_NAME
    # Outside a string, "<" and "\" end the match. So at most one match passes any tag, and the scan is linear.
    body = re.compile(r'(?:[^"<\\]++|"(?:[^"\\\n]++|\\.)*+")*+')

    def read(self, body: str, schemas: Schemas) -> list[tuple[str, dict[str, Any]]]:
        return [_read_json(strict_json.loads(body), "arguments")]

    def write(self, calls: list[dict[str, Any]]) -> str:
        return "\n".join(f"{OPEN}\n{json.dumps(call, ensure_ascii=False)}\n{CLOSE}" for call in calls)


class TaggedList(TaggedJson):
    """SmolLM2: a list of calls in one pair of tags. An empty list is how it calls nothing."""

    name = "list"
    around_name = OPEN + '[{"name": "', '", "arguments":'
    sample = OPEN + '[{"name":"probe","arguments":{"key":"value"}}]' + CLOSE
    usage = OPEN + '[{"name": <function-name>, "arguments": <args-json-object>}, ...]' + CLOSE

    def read(self, body: str, schemas: Schemas) -> list[tuple[str, dict[str, Any]]]:
        if not isinstance(calls := strict_json.loads(body), list):
            raise ValueError("the calls must be in a list")
        return [_read_json(call, "arguments") for call in calls]

    def write(self, calls: list[dict[str, Any]]) -> str:
        return OPEN + json.dumps(calls, ensure_ascii=False) + CLOSE


class TaggedXml(Tagged):
    """Qwen3.5 and later, and Qwen3-Coder. Values are bare text, so the tool's schema gives their types."""

    name = "xml"
    around_name = f"{OPEN}\n<function=", ">\n"
    sample = f"{OPEN}<function=probe><parameter=key>value</parameter></function>{CLOSE}"
    usage = f"{OPEN}\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n{CLOSE}"
    legible_name = re.compile(r"<function=([\w.-]{1,64})>")
    _NAME = r"[^<>\n]++"
    _VALUE = r"(?:[^<]++|<(?!/parameter>|parameter=))*+"
    _parameter = re.compile(f"<parameter=({_NAME})>({_VALUE})</parameter>")
    body = re.compile(
        rf"\s*+<function=(?P<name>{_NAME})>(?:\s*+<parameter={_NAME}>{_VALUE}</parameter>)*+\s*+</function>\s*+"
    )

    def read(self, body: str, schemas: Schemas) -> list[tuple[str, dict[str, Any]]]:
        strict_json.check(body)
        if not (function := self.body.fullmatch(body)):
            raise ValueError("a function or parameter tag is missing or broken, or there is text between them")
        schema = schemas.get(function["name"], {})
        arguments: dict[str, Any] = {}
        for key, text in self._parameter.findall(body):
            if key in arguments:
                raise ValueError(f"the parameter {key!r:.40} appears twice")
            arguments[key] = typed(key, text.removeprefix("\n").removesuffix("\n"), schema)
        return [(function["name"], arguments)]


class BareJson(Syntax):
    """Llama 3.1 to 3.3: the whole reply is one call."""

    name = "llama"
    around_name = '{"name": "', '", "parameters":'
    sample = '{"name":"probe","parameters":{"key":"value"}}'
    usage = 'a reply that holds only {"name": <function-name>, "parameters": <args-json-object>}'
    legible_name = _JSON_NAME
    _MARK = "<|python_tag|>"

    def split(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        raw = text.strip()
        name = self.legible_name.search(raw)
        # Other JSON is an answer.
        names_a_call = '"parameters"' in raw or (name is not None and name[1] in schemas)
        if not (raw.startswith(self._MARK) or (raw.startswith("{") and names_a_call)):
            return text, []
        try:
            return "", [Call(*_read_json(strict_json.loads(raw.removeprefix(self._MARK)), "parameters"), raw)]
        except ValueError as error:
            return "", [self.broken(raw, str(error))]


def _read_json(call: Any, arguments_key: str) -> tuple[str, dict[str, Any]]:
    if isinstance(call, dict) and call.get("type") == "function":
        del call["type"]
    if not isinstance(call, dict) or call.keys() != {"name", arguments_key}:
        raise ValueError(f'it must be an object with just the keys "name" and "{arguments_key}"')
    name, arguments = call["name"], call[arguments_key]
    if not isinstance(name, str) or not name:
        raise ValueError('"name" must be the name of a tool')
    if isinstance(arguments, str):
        arguments = strict_json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError(f'"{arguments_key}" must be an object')
    return name, arguments


SYNTAXES = (TaggedJson(), TaggedList(), TaggedXml(), BareJson())
