"""A real local cluster of two nodes. It needs the ray extra."""

import contextlib
import importlib.util
import ipaddress
import os
import signal
import socket
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from onnx_graphs import assert_same
from servers import client, infer
from tritonclient.utils import InferenceServerException

import graphferry as gf
from graphferry.serving import cluster

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")]

DIGITS = Path(__file__).parents[2] / "examples/digits"
IMAGES, SCORES = np.load(DIGITS / "inputs.npz")["image"], np.load(DIGITS / "expected.npz")["fetch_name_0"]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    gf.compile(DIGITS, "onnxruntime").save(path := tmp_path_factory.mktemp("engine") / "digits.gfe")
    return path


@pytest.fixture(scope="module")
def ray():
    # Pytest's own folders are too deep for a Unix socket's path.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        patch.setenv("HOME", folder)
        patch.delenv("RAY_ADDRESS", raising=False)
        sizes = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 2**27}
        cluster.start(_temp_dir=folder, **sizes)
        import ray
        from ray._private import node, parameter

        address = ray.get_runtime_context().gcs_address
        ports = dict.fromkeys(["node_manager_port", "min_worker_port", "max_worker_port"], 0)
        second = node.Node(parameter.RayParams(gcs_address=address, resources={"TPU": 0}, **sizes, **ports), head=False)
        try:
            wait_for(lambda: ray.cluster_resources()["CPU"] == 4)
            yield ray
        finally:
            ray.shutdown()
            second.kill_all_processes(check_alive=False, wait=True)


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def our_processes():
    import psutil  # Ray carries it.

    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def assert_on_loopback():
    import psutil

    ours = {process.pid for process in our_processes()}
    ends = {end.ip for link in psutil.net_connections() if link.pid in ours for end in (link.laddr, link.raddr) if end}
    assert ends
    assert all(ipaddress.ip_address(end.removeprefix("::ffff:")).is_loopback for end in ends), ends


def test_a_local_cluster_has_no_api_server_and_stays_on_loopback(ray):
    commands = " ".join(word for process in our_processes() for word in process.cmdline())
    assert "gcs_server" in commands and "dashboard.py" not in commands
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
    assert ray.get(ray.remote(lambda: os.environ["RAY_USAGE_STATS_ENABLED"]).remote()) == "0"
    assert_on_loopback()


def test_a_batch_job_gives_each_row_once_though_a_worker_is_killed(ray, engine, tmp_path):
    import pyarrow as pa
    from pyarrow import parquet

    count, killed = 2000, tmp_path / "killed"
    images = IMAGES[np.arange(count) % len(IMAGES)] * np.linspace(1, 0.5, count, dtype=np.float32).reshape(-1, 1, 1, 1)
    column = pa.array(images.tolist(), pa.list_(pa.list_(pa.list_(pa.float32()))))
    table = pa.table({"id": np.arange(count), "image": column})
    (tmp_path / "in").mkdir()
    for start in range(0, count, 100):
        parquet.write_table(table.slice(start, 100), tmp_path / f"in/{start:04}.parquet")

    class Mortal(cluster.predictor(engine)):
        def __call__(self, batch):
            if count // 2 + 60 in batch["id"] and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch) | {"node": [ray.get_runtime_context().get_node_id()] * len(batch["id"])}

    pool = ray.data.ActorPoolStrategy(size=2)
    job = ray.data.read_parquet(tmp_path / "in").repartition(20).map_batches(Mortal, batch_size=50, compute=pool)
    job.write_parquet(str(tmp_path / "out"))
    got = sorted(parquet.read_table(tmp_path / "out").to_pylist(), key=lambda row: row["id"])
    assert killed.exists()
    assert [row["id"] for row in got] == list(range(count))
    assert len({row["node"] for row in got}) == 2
    np.testing.assert_array_equal(np.float32([row["image"] for row in got]).reshape(images.shape), images)
    assert_same([np.float32(row["fetch_name_0"]) for row in got], gf.load_engine(engine)(images), 1e-4)
    assert_on_loopback()


def test_the_service_keeps_answering_when_a_replica_is_killed(ray, engine, monkeypatch):
    import psutil
    from ray import serve

    def replicas():
        found = set()
        for process in our_processes():
            with contextlib.suppress(psutil.NoSuchProcess):  # The killed one may be half gone.
                found |= {process.pid for title in process.cmdline()[:1] if "ServeReplica" in title}
        return found

    def ask(turn, **options):
        with client(f"127.0.0.1:{port}") as connection:
            got = infer(
                connection, "digits", {"image": IMAGES[: 1 + turn % 9]}, ["fetch_name_0"], turn % 2 == 1, **options
            )
        assert_same(got, [SCORES[: 1 + turn % 9]], 1e-4)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("GRAPHFERRY_TOKEN", "sesame")
    key = {"Authorization": "Bearer sesame"}
    serve.start(proxy_location="HeadOnly", http_options={"port": port})  # Two nodes can't share one port.
    try:
        serve.run(cluster.deployment(engine, "digits", replicas=2, max_batch=8))
        with pytest.raises(InferenceServerException, match="401"):
            ask(0)
        for turn in range(20):
            ask(turn, headers=dict(key))
        before = replicas()
        assert len(before) == 2
        os.kill(min(before), signal.SIGKILL)
        for turn in range(100):
            ask(turn, headers=dict(key))
        wait_for(lambda: replicas() - before)
        assert_on_loopback()
    finally:
        serve.shutdown()
