"""The entry point of the `agentfault` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from agentfault import __version__
from agentfault.cli import figures, lab, prepare, report, run, serve


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="agentfault", description="Flip a bit, run an LLM agent, trace the damage.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (lab, run, report, figures, serve, prepare):
        command.add_parser(commands)
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return arguments.func(arguments) or 0
    except (ValueError, TypeError, OSError) as error:
        _say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        _say("stopped.")
        return 130


def _say(message: str) -> None:
    """Messages quote files, tools and models, whose text must not steer the terminal."""
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)
    print(f"agentfault: {shown}", file=sys.stderr)
