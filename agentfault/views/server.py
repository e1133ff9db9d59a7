"""A server and its latest calls."""

from typing import Any

from agentfault.display import MOST_ROWS, printable
from agentfault.views.markup import code, table


def server_text(server: Any) -> str:
    title, rows = _summary(server)
    return printable("\n".join([title, *(f"  {'  '.join(row)}".rstrip() for row in rows)]))


def server_html(server: Any) -> str:
    title, rows = _summary(server)
    head = ["call", "agent", "status", "ending", "faults"] if rows else []
    return code(title) + table(head, [[*map(code, row)] for row in rows])


def _summary(server: Any) -> tuple[str, list[list[str]]]:
    calls, state = server.calls, "closed" if server.closed else f"at {server.url}"
    faulted = sum(bool(call.firings) for call in calls)
    rows = [
        [str(call.number), call.agent, str(call.status or ""), call.ending, ", ".join(f.fault for f in call.firings)]
        for call in calls[-MOST_ROWS:]
    ]
    return f"Server of {server.name}, {state}: {len(calls):,} calls, {faulted:,} of them faulted", rows
