"""HomeBench's four files: from a local copy, the cache or the benchmark's repository, and always checked."""

import codecs
import hashlib
import os
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock
from platformdirs import user_cache_path

from agentfault.display import progress_bar

COMMIT = "6d650caa19ba061e8790fc0f78f506169d029e4e"
SOURCE = f"https://raw.githubusercontent.com/BITHLP/HomeBench/{COMMIT}"
VARIABLE = "AGENTFAULT_HOMEBENCH"
MAX_BYTES = 8 * 2**20

INSTRUCTION = "code/system.txt"
EXAMPLES = "code/four_shot.txt"
HOMES = "dataset/home_status_method.jsonl"
ROWS = "dataset/test_data.jsonl"
CHECKSUMS = {
    INSTRUCTION: "3cd12656f84b1f6ef38016407b1f17c27097d245764cc5b59eb9350065b9b728",
    EXAMPLES: "984bfc001df0bf043645f3d9a33e74e500b38863c4dd5020fee4682f2f1718ad",
    HOMES: "bd04c02c7ed1c1585e5588f7cd28232994c13eb93d1d3a1995b6bb8e1d69873a",
    ROWS: "db2b4e023af6166dceb49c079083942aabb67c202286891c290a5e7932f7d58f",
}


class HomeBenchError(ValueError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(
            f"HomeBench's file {name} {problem}. To use a local copy, clone https://github.com/BITHLP/HomeBench, "
            f"check out commit {COMMIT}, and set the environment variable {VARIABLE} to that folder."
        )


def folder() -> Path:
    """The local copy if the user names one, and otherwise the cache."""
    return Path(os.environ.get(VARIABLE) or user_cache_path("agentfault") / "homebench" / COMMIT).expanduser()


def read(name: str, download: bool) -> str:
    """One file's text. A missing or damaged file in the cache is downloaded if allowed. A local copy is only read."""
    path = folder() / name
    try:
        with path.open("rb") as file:
            return _checked(name, file.read(MAX_BYTES), str(path))
    except OSError as error:
        problem = HomeBenchError(name, f"cannot be read at {path} ({error.strerror})")
    except HomeBenchError as error:
        problem = error
    if not download or os.environ.get(VARIABLE):
        raise problem
    return _download(name, path)


def _download(name: str, path: Path) -> str:
    url = f"{SOURCE}/{name}"
    try:
        content = b""
        with (
            urlopen(url, timeout=30) as reply,
            progress_bar(True, desc=name, total=reply.length, unit="B", unit_scale=True) as bar,
        ):
            while len(content) < MAX_BYTES and (chunk := reply.read(2**18)):
                content += chunk
                bar.update(len(chunk))
        text = _checked(name, content, url)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            path.write_bytes(content)
    except (OSError, HTTPException) as error:
        raise HomeBenchError(name, f"could not be downloaded from {url} to {path} ({error})") from error
    return text


def _checked(name: str, content: bytes, origin: str) -> str:
    content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")  # As git and editors leave it on Windows.
    found = hashlib.sha256(content).hexdigest()
    if found != CHECKSUMS[name]:
        raise HomeBenchError(name, f"at {origin} has the wrong checksum: its SHA-256 is {found}, not {CHECKSUMS[name]}")
    return content.decode()
