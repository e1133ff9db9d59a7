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
from contextlib import suppress
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

from tests.campaigns.studies import stored_lines


def workers(raylet):
    found = []
    for child in raylet.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] if "ray::ModelActor.run" in " ".join(child.cmdline()) else []
    return found


def main(study, out):
    assert [name for _, name in socket.if_nameindex()] == ["lo"] and os.getpid() == 1
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert (Path.home() / "ray_bootstrap_config.yaml").read_text(encoding="utf-8") == "{}"
    cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False}, shutdown_at_exit=False)
    second = psutil.Process(cluster.add_node().all_processes["raylet"][0].process.pid)
    code = "import sys; from agentfault.cli.main import main; sys.exit(main())"
    with subprocess.Popen([sys.executable, "-c", code, "run", study, "--address", cluster.address]) as driver:
        while driver.poll() is None and not (stored_lines(out) and (busy := workers(second))):
            time.sleep(0.05)
        assert driver.poll() is None, "The study ended before the second node had any work."
        for process in (second, *busy):
            process.kill()
        print(f"Killed a worker after {stored_lines(out)} runs.", flush=True)
    return driver.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
