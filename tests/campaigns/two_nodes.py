"""Runs a study on two Ray nodes, and kills the second in mid-study. Only `test_cluster.py` may start this.

A Ray head contacts cloud metadata addresses and listens on every interface, so this refuses to run anywhere but in
a network namespace that has loopback alone. It is also the first process of a process namespace, so whatever it
starts ends with it.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.campaigns.studies import stored_lines

ADDRESS = "127.0.0.1:6379"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]


def start_node(*options):
    command = [*RAY, "start", "--num-cpus=1", "--object-store-memory=80000000"]
    before = set(psutil.pids())
    subprocess.run([*command, *options], check=True)
    (raylet,) = (p for p in map(psutil.Process, set(psutil.pids()) - before) if p.name() == "raylet")
    return raylet


def workers(raylet):
    return [child for child in raylet.children(recursive=True) if "ray::Worker.run" in " ".join(child.cmdline())]


def main(study, out):
    assert [name for _, name in socket.if_nameindex()] == ["lo"] and os.getpid() == 1
    subprocess.run([*RAY, "get-auth-token", "--generate"], check=True, stdout=subprocess.DEVNULL)
    start_node("--head", "--port=6379", "--include-dashboard=false")
    second = start_node(f"--address={ADDRESS}")
    code = "import sys; from agentfault.cli.main import main; sys.exit(main())"
    with subprocess.Popen([sys.executable, "-c", code, "run", study, "--address", ADDRESS]) as driver:
        while driver.poll() is None and not (stored_lines(out) and (busy := workers(second))):
            time.sleep(0.02)
        assert driver.poll() is None, "The study ended before the second node had any work."
        for process in (second, *busy):
            process.kill()
        print(f"Killed a worker after {stored_lines(out)} runs.", flush=True)
    return driver.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
