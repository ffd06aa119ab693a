"""The command, as NVIDIA's stock client sees it."""

import http.client
import json
import re
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx_graphs import assert_same, dense, f32, parse, saved, stock
from servers import client, infer, samples, serving
from tritonclient.utils import InferenceServerException

import graphferry as gf
from graphferry import cli
from graphferry.accuracy import MNN_TOLERANCE

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples/digits"


def fetch(address, path, method="GET", body=None, **headers):
    connection = http.client.HTTPConnection(address, timeout=30)
    connection.request(method, path, body, headers)
    with connection.getresponse() as response:
        status, text = response.status, response.read().decode()
    connection.close()
    return status, text


def crowd(address, name, case, rounds, tolerance=1e-4):
    """32 clients at once, each in JSON and in binary. `case` gives inputs and the source framework's outputs."""

    def one(number):
        with client(address) as connection:
            outputs = [y["name"] for y in connection.get_model_metadata(name)["outputs"]]
            for turn in range(rounds):
                inputs, expected = case(np.random.default_rng([number, turn]))
                assert_same(infer(connection, name, inputs, outputs, (number + turn) % 2 == 0), expected, tolerance)

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(one, range(32)))
    metrics = samples(fetch(address, "/metrics")[1])
    assert metrics["graphferry_requests_total", "200"] == metrics["graphferry_batch_requests_sum",] == 32 * rounds


def test_a_paddle_model_and_the_manuals_client(monkeypatch):
    images, scores = np.load(DIGITS / "inputs.npz")["image"], np.load(DIGITS / "expected.npz")["fetch_name_0"]

    def case(random):
        picked = random.integers(0, len(images), random.integers(1, 12))
        return {"image": images[picked]}, [scores[picked]]

    with serving(DIGITS, "--max-batch=8") as (address, _):
        crowd(address, "digits", case, 6)
        monkeypatch.chdir(ROOT)
        code, scope = re.search("```python(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)[1], {}
        exec(code.replace("127.0.0.1:8000", address), scope)
        assert_same([scope["scores"]], [scores], 1e-4)


def test_a_torch_model(tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv1d(3, 5, 3), torch.nn.GELU(), torch.nn.Softmax(-1)).eval()
    sizes = ({0: torch.export.Dim("rows"), 2: torch.export.Dim("length", min=4)},)
    torch.export.save(torch.export.export(net, (torch.randn(2, 3, 9),), dynamic_shapes=sizes), tmp_path / "net.pt2")

    def case(random):
        x = random.standard_normal((random.integers(1, 5), 3, random.integers(6, 9)), np.float32)
        return {"input": x}, [net(torch.from_numpy(x)).detach().numpy()]

    with serving(tmp_path / "net.pt2", "--max-batch=8") as (address, _):
        crowd(address, "net", case, 4)


def test_an_mnn_model(test_data):
    folder = test_data / "models/mnn/hyperlpr_cls"
    case = dict(np.load(folder / "inputs0.npz")), list(np.load(folder / "expected0.npz").values())
    with serving(folder / "model.mnn", "--name=plates") as (address, _):
        crowd(address, "plates", lambda _: case, 2, MNN_TOLERANCE)


def test_an_mnn_model_at_mixed_sizes(tmp_path):
    gf.load(model := dense(50)).save(tmp_path / "dense.mnn")

    def case(random):
        x = random.standard_normal((random.integers(1, 7), 4), np.float32)
        return {"x": x}, stock(model, x)

    with serving(tmp_path / "dense.mnn", "--max-batch=8") as (address, _):
        crowd(address, "dense", case, 2)


def test_every_datatype_goes_there_and_back(tmp_path):
    integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    inputs = {kind: np.array([np.iinfo(kind).min, 1, np.iinfo(kind).max], kind) for kind in integers}
    for kind, dtype in (("float16", "f2"), ("float", "f4"), ("double", "f8")):
        inputs[kind] = np.array([0.1, np.nan, np.inf, -np.inf, np.finfo(dtype).max, np.finfo(dtype).tiny], dtype)
    inputs |= {"bool": np.array([True, False]), "string": np.array(["", "渡し船", "a b"], object)}
    sides = [", ".join(f"{kind}[n_{kind}] {side}_{kind}" for kind in inputs) for side in "xy"]
    nodes = " ".join(f"y_{kind} = Identity(x_{kind})" for kind in inputs)
    model = saved(parse(f"({sides[0]}) => ({sides[1]}) {{ {nodes} }}"), tmp_path / "my model (1).onnx")
    with serving(model) as (address, _), client(address) as connection:
        for binary, length in ((True, 9), (False, 9), (True, 0), (False, 0)):
            given = {f"x_{kind}": x[:length] for kind, x in inputs.items()}
            got = infer(connection, "my_model__1_", given, [f"y_{kind}" for kind in inputs], binary)
            for y, x in zip(got, given.values(), strict=True):
                want = np.array([text.encode() for text in x], object) if binary and x.dtype == object else x
                np.testing.assert_array_equal(y, want, strict=True)


def test_an_engine_behind_a_token(tmp_path):
    with gf.compile(model := dense(3), "onnxruntime") as engine:
        engine.save(tmp_path / "m.gfe")
    key, x = {"Authorization": "Bearer sesame"}, f32(2, 4)
    with serving(tmp_path / "m.gfe", "--max-request-mb=1", GRAPHFERRY_TOKEN="sesame") as (address, _):
        connection = client(address)
        assert address.startswith("127.0.0.1:")
        assert connection.is_server_live() and connection.is_server_ready()
        assert connection.is_model_ready("m", "1", key) and not connection.is_model_ready("m", "2", key)
        assert connection.get_server_metadata(key)["extensions"] == ["binary_tensor_data"]
        metadata = connection.get_model_metadata("m", headers=key)
        assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
        for path in ("/v2", "/metrics", "/v2/models/m", "/v2/models/other/ready"):
            assert fetch(address, path)[0] == fetch(address, path, Authorization="Bearer sésame")[0] == 401
        for name, given, options, message in (
            ("m", x, {}, "401.*token"),
            ("other", x, {"headers": key}, "404.*'m'"),
            ("m", f32(2**18, 4), {"headers": key}, "413.*1 MiB"),
            ("m", x, {"headers": dict(key), "request_compression_algorithm": "gzip"}, "415.*compressed"),
            ("m", f32(2, 5), {"headers": key}, r"400.*must have shape \[N, 4\]"),
        ):
            with pytest.raises(InferenceServerException, match=message):
                infer(connection, name, {"x": given}, ["y"], True, **options)
        assert_same(infer(connection, "m", {"x": x}, ["y"], True, headers=key, model_version="1"), stock(model, x))


def test_overload_gets_503_and_sigterm_finishes_what_was_accepted(tmp_path):
    model, x = dense(3), f32(1, 4)
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": x.tolist()}]}).encode()
    with serving(saved(model, tmp_path / "m.onnx"), "--max-queue=2", "--shape=x=1:2x4") as (address, child):
        assert fetch(address, "/v2/models/m", Host="example.test")[0] == 403
        with client(address) as connection, pytest.raises(InferenceServerException, match=r"\[1:2, 4\], not \[3, 4\]"):
            infer(connection, "m", {"x": f32(3, 4)}, ["y"], True)
        held = [http.client.HTTPConnection(address, timeout=30) for _ in range(2)]
        for connection in held:
            connection.request("POST", "/v2/models/m/infer", body[:9], {"Content-Length": len(body)})
        while samples(fetch(address, "/metrics")[1])["graphferry_queue_requests",] < 2:
            time.sleep(0.01)
        assert fetch(address, "/v2/models/m/infer", "POST", body)[0] == 503

        child.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):
            for _ in range(3000):
                fetch(address, "/v2/health/ready")
                time.sleep(0.01)
        for connection in held:
            connection.send(body[9:])
            (y,) = json.load(connection.getresponse())["outputs"]
            assert_same([np.float32(y["data"]).reshape(y["shape"])], stock(model, x))
            connection.close()
        assert child.wait(30) == 0


def test_mistakes_at_the_start_are_named(capsys, monkeypatch):
    def error(*options):
        assert cli.main(["serve", str(DIGITS), "--backend=onnxruntime", "--port=0", *options]) == 1
        return capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in error(f"--port={taken.getsockname()[1]}")
    assert "0-65535" in error("--port=70000")
    assert "made of letters" in error("--name=a/b")
    assert "'image' has a fixed size" in error("--shape=image=1x1x8x8", "--max-batch=2")
    monkeypatch.setenv("GRAPHFERRY_TOKEN", "")  # As from an unset shell variable: it mustn't open the server.
    assert "the token must be" in error()
    monkeypatch.setitem(sys.modules, "graphferry.serving", None)
    assert "'.[serve]'" in error()
