"""The type that a tool's JSON schema gives to an argument that was written as bare text."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from agentfault.engine.chat import strict_json

_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: {"string"},
}
# Qwen3.5's template writes these three the Python way.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def typed(key: str, text: str, parameters: Mapping[str, Any]) -> Any:
    """The value that `text` spells, unless only the text fits. What fits neither way is for the tool to judge."""
    try:
        value = strict_json.loads(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    if isinstance(value, str):
        return text
    with suppress(TypeError, LookupError, ValueError, RecursionError):  # A client's schema can be anything.
        for exact in (True, False):
            for reading in (value, text):
                if _fits(parameters, {key: reading}, exact):
                    return reading
    return value


def _fits(root: Mapping[str, Any], arguments: dict[str, Any], exact: bool) -> bool:
    """Whether the types fit and, if `exact`, the choices too. Only references inside `root` are followed."""
    known: dict[tuple[int, int], bool] = {}

    def fits(schema: Any, value: Any) -> bool:
        if not isinstance(schema, Mapping):
            return schema is not False
        if (at := (id(schema), id(value))) not in known:
            known[at] = False  # A schema that refers to itself adds nothing by that.
            known[at] = own(schema, value) and parts(schema, value)
        return known[at]

    def own(schema: Mapping[str, Any], value: Any) -> bool:
        types, named = _TYPES[type(value)], schema.get("type")
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        return (not named or bool(types & {*([named] if isinstance(named, str) else named)})) and (
            not choices or any(types & _TYPES[type(choice)] and (choice == value or not exact) for choice in choices)
        )

    def parts(schema: Mapping[str, Any], value: Any) -> bool:
        required = [(part, value) for part in (_target(root, schema.get("$ref")), *schema.get("allOf", ()))]
        if value is arguments:
            properties, other = dict(schema.get("properties") or {}), schema.get("additionalProperties")
            required += [(properties.get(key, other), item) for key, item in value.items()]
        either = filter(None, map(schema.get, ("anyOf", "oneOf")))
        return all(fits(*pair) for pair in required) and all(any(fits(one, value) for one in some) for some in either)

    return fits(root, arguments)


def _target(root: Any, reference: object) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for step in reference.split("/")[1:]:
        root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    return root
