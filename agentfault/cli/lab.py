"""`agentfault lab`: open the notebooks in JupyterLab."""

import argparse
import hashlib
import json
import os
import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
FIRST = "01-flip-a-bit.ipynb"
_ABOUT = (
    "Open the notebooks in JupyterLab, on this machine's loopback address. Outside a checkout they are first copied "
    "to notebooks/ in the working folder. A copy whose cells you have not edited is brought up to date, and an edited "
    "one is left as it is."
)
_COPIED, _PREVIOUS = ".copied.json", ".previous"
_FIRST_RELEASE = {
    "01-flip-a-bit.ipynb": "632b4e02ca0fe0d2",
    "02-recovery.ipynb": "0b321dd6ea0f2a78",
    "03-token-cost.ipynb": "08f6d0928ab03b48",
    "04-silent-errors.ipynb": "e32aab4e349cc67a",
    "05-security-replay.ipynb": "1d16101697b64d58",
    "06-fault-or-noise.ipynb": "767411e43c7a610a",
    "07-your-own-study.ipynb": "7ff61d22757a0adb",
    "08-lesson.ipynb": "2b9d10d0ccc6b58c",
    "09-api-faults.ipynb": "e761ebf98b68aa6c",
    "10-teams.ipynb": "3edd3379f6c60163",
    "11-do-the-findings-carry.ipynb": "0178ebba8fc5718a",
    "12-what-helps.ipynb": "c78287d514d2551f",
}
"""The digests of the copies that the first release made, which kept no record of them."""


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    # With another prefix character, argparse leaves every option alone.
    parser = subparsers.add_parser(
        "lab", help="open the notebooks in JupyterLab", description=_ABOUT, prefix_chars="+", add_help=False
    )
    parser.add_argument("options", nargs="*", help="passed to JupyterLab, such as --no-browser or --port=8899")
    parser.set_defaults(
        func=lambda args: parser.print_help() if {"-h", "--help"} & {*args.options} else lab(args.options)
    )


def lab(options: list[str]) -> None:
    from jupyterlab.labapp import LabApp

    # Kernels and terminals then find `agentfault` and its `python`, though the environment was never activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    LabApp.launch_instance(argv=lab_arguments(notebook_folder(PACKAGE, Path.cwd()), options))


def notebook_folder(package: Path, working: Path) -> Path:
    """The checkout's own notebooks, or else a copy in `working` of those that were installed."""
    installed = package / "notebooks"
    if not installed.is_dir():
        return package.parent / "notebooks"
    copy = working / "notebooks"
    try:
        copy.mkdir(exist_ok=True)
        _refresh(installed, copy)
    except OSError as error:
        raise ValueError(
            f"Cannot copy the notebooks to {copy}: {error.strerror}. Run this in another folder."
        ) from None
    return copy


def _refresh(installed: Path, copy: Path) -> None:
    """An outdated copy moves aside with its outputs, also one of a notebook that no longer comes with agentfault."""
    copied: dict[str, str] = {}
    with suppress(FileNotFoundError, ValueError, TypeError):
        copied |= json.loads((copy / _COPIED).read_bytes())
    newest = {notebook.name: _digest(notebook) for notebook in installed.glob("*.ipynb")}
    for file in sorted(copy.glob("*.ipynb")):
        name, digest = file.name, _digest(file)
        if name not in newest | copied | _FIRST_RELEASE or digest == newest.get(name):
            continue
        if digest in (copied.get(name), _FIRST_RELEASE.get(name)):
            (copy / _PREVIOUS).mkdir(exist_ok=True)
            file.replace(copy / _PREVIOUS / name)
            print(f"{name} was out of date. The old copy is in {copy / _PREVIOUS}.")
        else:
            print(f"{name} has your edits, and is left as it is. For a fresh copy, rename it.")
    for name, digest in newest.items():
        if not (copy / name).exists():
            shutil.copyfile(installed / name, copy / name)
            (copy / _COPIED).write_text(json.dumps(copied := copied | {name: digest}), encoding="utf-8")


def _digest(notebook: Path) -> str:
    """Of the cells' text alone, since running a notebook is no edit."""
    data = notebook.read_bytes()
    with suppress(ValueError, LookupError, TypeError):
        data = json.dumps(["".join(cell["source"]) for cell in json.loads(data)["cells"]]).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def lab_arguments(folder: Path, options: list[str]) -> list[str]:
    """Our options and then the user's. Jupyter refuses an option that is given twice, so theirs replace ours."""
    ours = [
        ({"--ip", "--ServerApp.ip"}, "--ServerApp.ip=127.0.0.1"),
        ({"--notebook-dir", "--ServerApp.root_dir"}, f"--ServerApp.root_dir={folder}"),
        ({"--notebook-dir", "--ServerApp.root_dir", "--LabApp.default_url"}, f"--LabApp.default_url=/lab/tree/{FIRST}"),
    ]
    if os.name != "nt" and not sys.stdout.isatty():  # Jupyter would start login shells, which may reset PATH.
        shell = {"shell_command": [os.environ.get("SHELL") or "sh"]}
        ours.append(({"--ServerApp.terminado_settings"}, f"--ServerApp.terminado_settings={shell}"))
    given = {option.partition("=")[0] for option in options}
    return [option for names, option in ours if not names & given] + options
