"""What the server adds to a request on loopback, and whether many streams at once arrive whole and apart.

    python -m tests.benchmarks.server [REQUESTS] [STREAMS]

The server is `agentfault serve` in a process of its own. Requests go to it and straight to its upstream in turn.
"""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np

from tests.server.upstream import Upstream, says, streamed

LIMIT_MS = 5
READER = "tool_error_persistent"
"""A fault that reads every reply here, and changes none."""


@contextmanager
def served(upstream, *options):
    program = "import sys; from agentfault.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "serve", upstream.url, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()
            process.stdout.read()


def request(text, stream, earlier=0):
    history = [{"role": "user", "content": f"Earlier message {n:02d}. " * 25} for n in range(earlier)]
    return json.dumps({"messages": [*history, {"role": "user", "content": f"Say {text}"}], "stream": stream}).encode()


def post(connection, data):
    started = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", data, {"content-type": "application/json"})
    return connection.getresponse().read(), (time.perf_counter() - started) * 1000


def latency(upstream, url, data, n):
    """Milliseconds for each of `n` pairs of requests, direct and through the server."""
    connections = [HTTPConnection(urlsplit(one).netloc) for one in (upstream.url, url)]
    pairs = [[post(connection, data) for connection in connections] for _ in range(n + 10)]
    assert all(direct == through for (direct, _), (through, _) in pairs)
    return np.array([[ms for _, ms in pair] for pair in pairs[10:]]).T


def intact_streams(upstream, url, n):
    """The upstream lets no stream go on until all are open."""
    everyone = threading.Barrier(n, timeout=120)

    def together(to):
        pieces = streamed(upstream.script(json.loads(to.body)))
        to.stream(piece for at, piece in enumerate(pieces) if at != 3 or everyone.wait() >= 0)

    def intact(number):
        text = " ".join(f"{number}:{word}" for word in range(50))
        return post(HTTPConnection(urlsplit(url).netloc), request(text, True))[0] == b"".join(streamed(says(text)))

    upstream.handle = together
    with ThreadPoolExecutor(n) as pool:
        count = sum(pool.map(intact, range(n)))
    upstream.reset()
    return count


def main(requests=500, streams=100):
    upstream, met = Upstream(), True
    print("| Fault | Request | Reply | Direct, ms | Added, ms | Added at the 95th percentile, ms | Ratio |")
    print("|---" * 7 + "|")
    counts = []
    for options in [], ["--fault", READER]:
        with served(upstream, *options) as url:
            for earlier, stream in (2, False), (100, False), (2, True):
                data = request("A reply of twenty chunks, each of which has three letters.", stream, earlier)
                direct, through = latency(upstream, url, data, requests)
                added, slow = np.percentile(through - direct, [50, 95])
                met &= added < LIMIT_MS
                print(
                    f"| {READER if options else 'none'} | {len(data) // 1000} kB | {'stream' if stream else 'whole'} "
                    f"| {np.median(direct):.2f} | {added:.2f} | {slow:.2f} | {np.median(through / direct):.1f} |"
                )
            counts.append(intact_streams(upstream, url, streams))
    upstream.close()
    print(f"\nOf {streams} streams at once, {counts[0]} arrived byte for byte, and {counts[1]} under {READER}.")
    return 0 if met and counts == [streams] * 2 else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
