"""HomeBench's rows and prompts. Imports neither Inspect nor torch, so a stored trace can use it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from agentfault.tasks.homebench import files

GROUPS = ("valid-single", "invalid-single", "valid-multiple", "invalid-multiple", "mixed")
SUITES = tuple(f"homebench/{group}" for group in GROUPS)


class Row(NamedTuple):
    home: int
    group: str
    request: str
    gold: str


class Withheld(NamedTuple):
    gold: str
    prompt: str


@dataclass(frozen=True)
class Data:
    """The test split. `rows` is keyed by task name, and `homes` holds each home's state and methods as text."""

    instruction: str
    examples: str
    homes: dict[int, tuple[str, str]]
    rows: dict[str, Row]

    def prompt(self, name: str) -> str:
        """The official four-shot layout. The three sentences that introduce its parts are our own."""
        row = self.rows[name]
        state, methods = self.homes[row.home]
        return (
            f"{self.instruction}"
            f"<home_state>\nThese are the devices in each room, with their settings and the values allowed:\n"
            f"{state}</home_state>\n"
            f"<device_method>\nThese are the methods that control the devices:\n{methods}\n</device_method>\n"
            f"{self.examples}"
            f"Now answer this request.\n<User instructions:>\n{row.request}\n<Machine instructions:>"
        )


_loaded: dict[Path, Data] = {}


def load(download: bool = True) -> Data:
    folder = files.folder()
    if folder not in _loaded:
        texts = {name: files.read(name, download) for name in files.CHECKSUMS}
        homes = {
            home["home_id"]: (state_text(home["home_status"]), methods_text(home["method"]))
            for home in _records(texts[files.HOMES])
        }
        rows = {
            f"homebench/{row['id']}": Row(row["home_id"], _group(row["type"]), row["input"], _gold(row["output"]))
            for row in _records(texts[files.ROWS])
        }
        _loaded[folder] = Data(texts[files.INSTRUCTION], texts[files.EXAMPLES], homes, rows)
    return _loaded[folder]


def gold_and_prompt(task: str) -> Withheld | None:
    """What a stored run withholds. None if `task` is not HomeBench's or the data is not at hand. Never downloads."""
    if not task.startswith("homebench/"):
        return None
    try:
        data = load(download=False)
    except files.HomeBenchError:
        return None
    return Withheld(data.rows[task].gold, data.prompt(task)) if task in data.rows else None


def state_text(status: dict[str, Any]) -> str:
    lines = []
    for place, contents in status.items():
        lines.append(f"{place}:")
        if place == "VacuumRobot":
            lines += [f"  {line}" for line in _device_lines(contents)]
            continue
        for name, device in contents.items():
            if name != "room_name":
                lines += [f"  {name}", *(f"    {line}" for line in _device_lines(device))]
    return "".join(f"{line}\n" for line in lines)


def methods_text(methods: list[dict[str, Any]]) -> str:
    text = ""
    for method in methods:
        room = "" if method["room_name"] == "None" else f"{method['room_name']}."
        parameters = ",".join(f"{parameter['name']}:{parameter['type']}" for parameter in method["parameters"])
        text += f"{room}{method['device_name']}.{method['operation']}({parameters});"
    return text


def _device_lines(device: dict[str, Any]) -> Iterator[str]:
    yield f"state: {device['state']}"
    for name, attribute in device["attributes"].items():
        allowed = ""
        if "options" in attribute:
            allowed = f" (options{attribute['options']})"
        elif "lowest" in attribute:
            allowed = f" (range: {attribute['lowest']} - {attribute['highest']})"
        yield f"{name}: {attribute['value']}{allowed}"


def _records(text: str) -> Iterator[Any]:
    return map(json.loads, text.splitlines())


def _gold(output: str) -> str:
    return output.replace("'''", "").strip()


def _group(kind: str) -> str:
    if kind.endswith("mix"):
        return "mixed"
    return ("valid" if kind.endswith("normal") else "invalid") + (
        "-multiple" if kind.startswith("multi") else "-single"
    )
