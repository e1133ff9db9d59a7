"""A trace as one HTML file that needs neither a network nor a script."""

import html
from typing import TYPE_CHECKING

from agentfault.display import printable
from agentfault.views.heatmap import trace_heatmap
from agentfault.views.markup import code, folded, section, table
from agentfault.views.traces import trace_html

if TYPE_CHECKING:
    from agentfault.analysis.tracing import Trace

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
</head>
<body style="font:15px/1.4 system-ui,sans-serif;max-width:70em;margin:2em auto;padding:0 1em">
{body}
</body>
</html>
"""


def trace_page(trace: "Trace") -> str:
    run, parts = trace.faulty, [trace_html(trace)]
    if trace.layers is not None:
        parts.append(section("Distance from the clean run", trace_heatmap(trace).svg()))
    facts = {"faults": repr(list(run.faults)), **run.settings, **run.numerics}
    rows = [[code(name), code(str(value))] for name, value in facts.items()]
    parts.append(folded("Faults, settings and numerics", table([], rows)))
    return _PAGE.format(title=html.escape(printable(f"Trace of {run.task}: {trace.outcome}")), body="\n".join(parts))
