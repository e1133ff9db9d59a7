"""`agentfault serve`: an endpoint for any agent, under faults until it is stopped."""

import argparse
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any


def add_parser(subparsers: Any) -> None:
    summary = "Serve OpenAI's and Anthropic's APIs with faults, until Ctrl-C. Point any agent's base URL at it."
    parser = subparsers.add_parser("serve", help="serve OpenAI's and Anthropic's APIs with faults", description=summary)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "source", nargs="?", help="an upstream's base URL, or a model's Hub id or folder (default: the default model)"
    )
    source.add_argument("--replay", type=Path, metavar="FILE", help="answer from an earlier record")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--fault", **repeated, help="an API fault's name, such as http_500_single, or any fault's repr")
    parser.add_argument(
        "--agent", **repeated, metavar="NAME=WORDS", help="a team member, known by its model or its system prompt"
    )
    parser.add_argument("--record", type=Path, metavar="FILE", help="write each call to this new file")
    parser.add_argument("--redact", **repeated, metavar="TEXT", help="keep this text out of the record")
    parser.add_argument(
        "--redact-pattern", **repeated, metavar="REGEX", help="keep what this matches out of the record"
    )
    parser.add_argument("--api-key", metavar="KEY", help="ask clients for this key (default: $AGENTFAULT_API_KEY)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8765, help="0 takes any free port (default: %(default)s)")
    parser.set_defaults(func=serve)


def serve(arguments: argparse.Namespace) -> None:
    from agentfault.faults.api import ApiFault
    from agentfault.faults.kinds import parse_faults
    from agentfault.server import serving

    faults = [fault for text in arguments.fault for fault in (parse_faults(text) if "(" in text else [ApiFault(text)])]
    keywords = {name: getattr(arguments, name) for name in ("replay", "record", "host", "port")}
    keywords["api_key"] = os.environ.get("AGENTFAULT_API_KEY") if arguments.api_key is None else arguments.api_key
    keywords["agents"] = dict(map(_member, arguments.agent))
    keywords["redact"] = [*arguments.redact, *map(_pattern, arguments.redact_pattern)]
    source = arguments.source
    if not (arguments.replay or re.match(r"\w+://|[\w.-]+:\d", source or "")):
        from agentfault.engine.loading import load_model

        source = load_model(source) if source else load_model()
    with serving.serve(source, **keywords) as server, server._inject((*faults,)) as block, suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(f"Base URL  {server.url}\n{block}", flush=True)
        while True:
            time.sleep(1)
    print(server)


def _member(text: str) -> tuple[str, str]:
    name, _, words = text.partition("=")
    if not (name and words):
        raise ValueError(f"Write --agent as NAME=WORDS, such as 'planner=You are the planner', not {text!r:.200}.")
    return name, words


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"A --redact-pattern is no regular expression: {error.msg}.") from None
