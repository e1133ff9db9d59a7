"""Reads a study file, which is TOML."""

import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from agentfault.studies.keys import StudyFile

MAX_FILE_BYTES = 1_000_000


def read_study(path: Path) -> StudyFile:
    """The study in a file. Its `out`, a model's folder and its own tasks' files are relative to that file."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than a study file may be ({MAX_FILE_BYTES:,} bytes).")
    try:
        study = StudyFile.model_validate(tomllib.loads(data.decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        # Spelt out, the line shows what cannot be seen in an editor, such as a no-break space.
        lines = data.decode("utf-8-sig").split("\n")
        quoted = "".join(
            f" That line is {lines[int(n) - 1]!a:.200}."
            for n in re.findall(r"at line (\d+), column \d+\)$", str(error))
        )
        raise ValueError(f"{path} is not valid TOML: {error}.{quoted}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a study file.") from None
    except ValidationError as error:
        raise ValueError(f"{path}: {_explain(error.errors()[0])}") from None

    home = path.absolute().parent
    study.out = str(home / Path(study.out or f"runs/{path.stem}").expanduser())
    for model in (study.model, *(part.model for part in study.parts if part.model)):
        if model.name and (folder := home / Path(model.name).expanduser()).is_dir():
            model.name = str(folder)
    for table in study.tasks:
        table._home = home
    for guard in study.settings.guards or ():
        if isinstance(guard.get("limits"), str):
            guard["limits"] = str(home / Path(guard["limits"]).expanduser())
    return study


def _explain(error: Any) -> str:
    place = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    if error["type"] == "missing":
        return f"The key {place} is missing."
    if error["type"] == "value_error":
        return f"In {place}: {error['ctx']['error']}" if place else str(error["ctx"]["error"])
    expected = "be a table" if error["type"] == "model_type" else error["msg"].removeprefix("Input should ")
    return f"{place} is {error['input']!r:.200}, and should {expected}."
