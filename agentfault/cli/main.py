"""The entry point of the `agentfault` command."""

import argparse
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

from agentfault import __version__
from agentfault.cli import figures, lab, prepare, report, run, serve

_TRACEBACK = "--traceback"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="agentfault", description="Flip a bit, run an LLM agent, trace the damage.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(_TRACEBACK, action="store_true", help="show where an error arose; it may follow any command")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (lab, run, report, figures, serve, prepare):
        command.add_parser(commands)
    given = list(sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(sorted(given, key=lambda word: word != _TRACEBACK))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return arguments.func(arguments) or 0
    except (Exception, KeyboardInterrupt) as error:
        if arguments.traceback:
            _say(traceback.format_exc().rstrip())
        if isinstance(error, KeyboardInterrupt):
            _say(f"stopped. {error}".rstrip())
            return 130
        _say(f"error: {_cause(error)}")
        return 1


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        path = error.filename2 or error.filename
        return f"{Path(path).absolute()}: {error.strerror}." if isinstance(path, str | Path) else error.strerror
    if isinstance(error, ValueError | TypeError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}. This may be a bug in agentfault, and {_TRACEBACK} shows where it arose."


def _say(message: str) -> None:
    """Messages quote files, tools and models, whose text must not steer the terminal."""
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)
    print(f"agentfault: {shown}", file=sys.stderr)
