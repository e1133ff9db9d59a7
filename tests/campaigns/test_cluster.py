import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pandas as pd
import pytest

import agentfault as af
from agentfault.campaigns import cluster
from agentfault.cli.main import main
from tests.campaigns.studies import contents, stored_lines
from tests.tiny import tiny_model

ray = pytest.importorskip("ray")


@pytest.fixture(autouse=True)
def never_join_here(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray may run only in a namespace of its own."))


def isolated(*command):
    """`command`, with loopback as its only network, and with nothing that it starts outliving it."""
    unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    user = ["--map-root-user"] if os.geteuid() else []
    return [*unshare, *user, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *map(str, command)]


@pytest.mark.filterwarnings("ignore:The tools of your own")
def test_two_nodes_give_the_rows_of_a_local_run_though_one_is_killed(model_folder, tmp_path):
    if not shutil.which("unshare") or subprocess.run(isolated("true"), capture_output=True).returncode:
        pytest.skip("This machine cannot make a network namespace.")
    (tmp_path / "on_ray.py").write_text("from tests.campaigns.studies import tasks", encoding="utf-8")
    named = "[{ name = 'classroom', n = 6 }, 'on_ray:tasks']"
    study = f"model = '{model_folder}'\ntasks = {named}\nfaults = 9\nsettings.max_tokens = 8"
    for name in ("cluster", "local"):
        (tmp_path / f"{name}.toml").write_text(study, encoding="utf-8")
    on_cluster, local = tmp_path / "runs/cluster", tmp_path / "runs/local"

    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
        quiet = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        done = subprocess.run(
            isolated(sys.executable, "-m", "tests.campaigns.two_nodes", tmp_path / "cluster.toml", on_cluster),
            # At Ray's usual low priority, the workers starve beside other tests.
            env=os.environ | quiet | {"RAY_TMPDIR": home, "HF_HUB_OFFLINE": "1", "RAY_worker_niceness": "0"},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=900,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert 0 < int(re.search(r"Killed a worker after (\d+) runs", done.stdout)[1]) < 80

    assert main(["run", str(tmp_path / "local.toml")]) == 0
    assert stored_lines(on_cluster) == 80
    assert contents(on_cluster) == contents(local)
    pd.testing.assert_frame_equal(af.load_results(on_cluster).runs, af.load_results(local).runs)


@pytest.mark.parametrize("address", ["local", "auto", "", "ray://head:10001", "head", "head:99999", 6379])
def test_only_a_host_and_port_reach_ray(address):
    with pytest.raises(ValueError, match="never starts a cluster"), cluster.connected(address):
        pass


@pytest.mark.parametrize("kind", ["closed", "silent", "web"])
def test_an_address_without_a_cluster_is_refused(kind, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2 if kind == "silent" else 10)

    def answer():
        with server.accept()[0] as connection:
            connection.recv(99)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if kind != "closed":
            server.listen()
        if kind == "web":
            threading.Thread(target=answer).start()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(ValueError, match=f"No Ray cluster answers at '{address}'"), cluster.connected(address):
            pass


def test_what_exists_only_in_this_process_is_refused(model_folder, monkeypatch):
    monkeypatch.setattr(cluster, "_greet", lambda *_: pytest.fail("It tried to connect."))
    with pytest.raises(ValueError, match="load the model by name"):
        af.run_campaign(tiny_model(), "classroom/pay-bill", address="head:6379")
    namesake = af.make_task("Pay.", check=lambda answer: True, name="classroom/pay-bill")
    with pytest.raises(ValueError, match="'classroom/pay-bill' exists only here"):
        af.run_campaign(af.load_model(model_folder), namesake, address="head:6379")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            {"device_map": "auto"},
            {("gpus", 0): {"num_gpus": 1, "num_cpus": 4}, ("gpus", 1): {"num_gpus": 1, "num_cpus": 4}},
        ),
        ({"device_map": "auto", "large": True}, {("gpus", 0): {"num_gpus": 2, "num_cpus": 8}}),
        ({"device": "cpu"}, {("gpus", 0): {"num_cpus": 8}, ("cpus", 0): {"num_cpus": 4}}),
    ],
)
def test_there_is_one_worker_for_each_gpu_or_node(monkeypatch, source, expected):
    nodes = {"head": {}, "gpus": {"CPU": 8, "GPU": 2}, "cpus": {"CPU": 4}, "dead": {"CPU": 8, "GPU": 8}}
    listed = [{"NodeID": name, "Alive": name != "dead", "Resources": has} for name, has in nodes.items()]
    monkeypatch.setattr(ray, "nodes", lambda: listed)
    assert cluster._places(source, lambda _: 3 if source.get("large") else 1) == expected
