"""`agentfault lab`: open the notebooks in JupyterLab."""

import argparse
import shutil
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
FIRST = "01-flip-a-bit.ipynb"
_ABOUT = (
    "Open the notebooks in JupyterLab, on this machine's loopback address. Outside a checkout they are first copied "
    "to notebooks/ in the working folder, where files that exist are left as they are."
)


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

    LabApp.launch_instance(argv=lab_arguments(notebook_folder(PACKAGE, Path.cwd()), options))


def notebook_folder(package: Path, working: Path) -> Path:
    """The checkout's own notebooks, or else a copy in `working` of those that were installed."""
    installed = package / "notebooks"
    if not installed.is_dir():
        return package.parent / "notebooks"
    copy = working / "notebooks"
    try:
        copy.mkdir(exist_ok=True)
        for notebook in installed.glob("*.ipynb"):
            if not (copy / notebook.name).exists():
                shutil.copyfile(notebook, copy / notebook.name)
    except OSError as error:
        raise ValueError(
            f"Cannot copy the notebooks to {copy}: {error.strerror}. Run this in another folder."
        ) from None
    return copy


def lab_arguments(folder: Path, options: list[str]) -> list[str]:
    """Our options and then the user's. Jupyter refuses an option that is given twice, so theirs replace ours."""
    ours = [
        ({"--ip", "--ServerApp.ip"}, "--ServerApp.ip=127.0.0.1"),
        ({"--notebook-dir", "--ServerApp.root_dir"}, f"--ServerApp.root_dir={folder}"),
        ({"--notebook-dir", "--ServerApp.root_dir", "--LabApp.default_url"}, f"--LabApp.default_url=/lab/tree/{FIRST}"),
    ]
    given = {option.partition("=")[0] for option in options}
    return [option for names, option in ours if not names & given] + options
