"""How often `diagnose()` names a fault's type in the recorded API study, when the fault's notice has other words.

    python -m tests.benchmarks.diagnosis

The words are not ours: they are Python's for an HTTP status or a system error, and the names of the exceptions of
Python, httpx and openai. They replace our notice in the stored run. The first sign decides, so it does not matter that
the agent's later turns answered our words. A content filter keeps its finish reason.
"""

import errno
import os
import re
from collections import Counter
from dataclasses import replace
from http import HTTPStatus

import agentfault as af
from agentfault.faults import api_effects, api_injector, tool
from agentfault.faults.api import CONFIGS

WORDINGS = ("status line", "description", "exception")


def status(code, exception):
    return f"{code} {HTTPStatus(code).phrase}", HTTPStatus(code).description, exception


def system(code, exception):
    return f"[Errno {code}] {os.strerror(code)}", os.strerror(code), exception


WIRE, TOOL = api_injector.WIRE_ERRORS, tool.ERRORS
OTHER_WORDS = {
    api_effects.SERVER_ERROR: status(500, "InternalServerError"),
    api_effects.TIMED_OUT: status(504, "APITimeoutError"),
    api_effects.DROPPED: system(errno.ECONNABORTED, "APIConnectionError"),
    api_effects.UNAVAILABLE: status(503, "InternalServerError"),
    api_effects.FILTERED: status(451, "ContentFilterFinishReasonError"),
    WIRE["http_429"]: status(429, "RateLimitError"),
    WIRE["http_500"]: status(500, "InternalServerError"),
    WIRE["http_503"]: status(503, "InternalServerError"),
    WIRE["http_timeout"]: system(errno.ETIMEDOUT, "ReadTimeout"),
    WIRE["http_reset"]: system(errno.ECONNRESET, "ConnectionResetError"),
    WIRE["http_cut_stream"]: system(errno.EPIPE, "RemoteProtocolError"),
    TOOL["error"]: status(500, "RuntimeError"),
    TOOL["denied"]: status(403, "PermissionError"),
    TOOL["lost_reply"]: status(504, "TimeoutError"),
}
NOTICE = re.compile("|".join(map(re.escape, OTHER_WORDS)))


def reworded(run, wording):
    def other(text):
        return text and NOTICE.sub(lambda notice: OTHER_WORDS[notice[0]][wording], text)

    turns = (
        replace(turn, text=other(turn.text), results=tuple(replace(r, text=other(r.text)) for r in turn.results))
        for turn in run.turns
    )
    notes = (replace(note, detail=other(note.detail)) for note in run.interventions)
    return replace(run, turns=tuple(turns), interventions=tuple(notes), error=other(run.error))


def main():
    results, right, runs = af.load_results(recorded="api"), Counter(), Counter()
    for row in results.runs.query("fired and fault.notna()").itertuples():
        run = results.run(row.run_id)
        kind = CONFIGS[row.fault_name].type if row.fault_kind == "ApiFault" else row.fault_name
        versions = {"ours": run} | {name: reworded(run, at) for at, name in enumerate(WORDINGS)}
        for group in ("all", *["with a notice"] * bool(NOTICE.search(run.firings[0].after))):
            runs[group] += 1
            right.update((group, name) for name, version in versions.items() if af.diagnose(version).type == kind)
    for group, count in runs.items():
        print(f"{count} runs, {group}:", ", ".join(f"{name} {right[group, name]}" for name in (*WORDINGS, "ours")))


if __name__ == "__main__":
    main()
