"""Measures `graphferry serve` on loopback. Each server is a process of its own, and this one is the client.

    python -m benchmarks.serve [latency] [throughput] [memory] [batching] [--backend B] [--seconds S]

`throughput` needs FastAPI. `batching` is meant for a GPU, and needs torch and transformers.
"""

import argparse
import contextlib
import json
import re
import selectors
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from statistics import median

import numpy as np

import graphferry as gf
from graphferry.accuracy import TOLERANCES, compare

DIGITS = Path(__file__).parents[1] / "examples/digits"
CLIENTS, ROUNDS = 32, 7

# As tutorials write it, with `def` and with `async def`, on the same uvicorn, httptools and uvloop.
PLAIN = """
import json, os, socket, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import fastapi, numpy as np, onnxruntime, pydantic, uvicorn

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session, app = onnxruntime.InferenceSession(sys.argv[1], options), fastapi.FastAPI()

class Body(pydantic.BaseModel):
    shape: list[int]
    data: list[float]

@app.post("/def")
def predict(body: Body):
    (y,) = session.run(None, {"image": np.array(body.data, np.float32).reshape(body.shape)})
    return {"outputs": [{"data": y.ravel().tolist()}]}

@app.post("/async")
async def predict_in_the_loop(body: Body):
    return predict(body)

listener = socket.create_server(("127.0.0.1", 0))
print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}"}), flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])
"""


@contextlib.contextmanager
def started(*arguments):
    """Yields the server's port."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as child:
        try:
            yield int(re.search(r"127\.0\.0\.1:(\d+)", child.stdout.readline())[1])
        finally:
            child.terminate()


def ours(model, backend, *options):
    fixed = ["--name=m", "--port=0", "--threads=1", f"--backend={backend}"]
    return started("-m", "graphferry", "serve", model, *fixed, *options)


def post(path, body, *headers):
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


def inference(inputs, binary):
    tensors = [
        {"name": name, "shape": x.shape, "datatype": x.dtype.name.replace("float", "fp").upper()}
        | ({"parameters": {"binary_data_size": x.nbytes}} if binary else {"data": x.ravel().tolist()})
        for name, x in inputs.items()
    ]
    header = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": binary}}).encode()
    body = header + b"".join(x.tobytes() for x in inputs.values() if binary)
    return post("/v2/models/m/infer", body, *[f"Inference-Header-Content-Length: {len(header)}"] * binary)


def load(port, request, want, clients=CLIENTS, seconds=float("inf"), count=float("inf"), tolerance=1e-4):
    """Requests per second, and the median seconds of one. Each client sends again as soon as it has its answer."""
    times, start = [], time.perf_counter()
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
        for _ in range(clients):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            selector.register(connection, selectors.EVENT_READ, [b"", time.perf_counter()])
            connection.sendall(request)
        while selector.get_map():
            for key, _ in selector.select():
                key.data[0] += (piece := key.fileobj.recv(1 << 18))
                assert piece, "the server closed the connection"
                head, ended, body = key.data[0].partition(b"\r\n\r\n")
                if not ended or len(body) < int(re.search(rb"\ncontent-length: (\d+)", head)[1]):
                    continue
                times.append((now := time.perf_counter()) - key.data[1])
                assert head.startswith(b"HTTP/1.1 200"), body
                if now - start < seconds and len(times) < count:
                    key.data[:] = b"", time.perf_counter()
                    key.fileobj.sendall(request)
                else:
                    selector.unregister(key.fileobj)
    binary = b"inference-header" in head
    got = np.frombuffer(body[-want.nbytes :], want.dtype) if binary else json.loads(body)["outputs"][0]["data"]
    assert (result := compare(np.asarray(got, want.dtype), want.ravel(), tolerance)), result
    return len(times) / (now - start), median(times)


def in_turns(sides, want, **options):
    """For each side, the medians over the rounds of what `load` returns. The first round warms up."""
    rounds = [{name: load(*side, want, **options) for name, side in sides.items()} for _ in range(ROUNDS + 1)]
    return {name: np.median([results[name] for results in rounds[1:]], axis=0) for name in sides}


def digit():
    return {"image": np.load(DIGITS / "inputs.npz")["image"][:1]}, np.load(DIGITS / "expected.npz")["fetch_name_0"][:1]


def latency(args, _):
    inputs, want = digit()
    with gf.compile(DIGITS, args.backend, threads=1) as engine:
        times = []
        for _ in range(2000):
            start = time.perf_counter()
            engine.run(inputs)
            times.append(time.perf_counter() - start)
    with ours(DIGITS, args.backend) as port:
        sides = {"JSON": (port, inference(inputs, False)), "binary": (port, inference(inputs, True))}
        for name, (_, seconds) in in_turns(sides, want, clients=1, seconds=args.seconds).items():
            print(f"latency, {name}: {seconds * 1e3:.3f} ms, {(seconds - median(times)) * 1e3:.3f} ms over engine.run")


def throughput(args, folder):
    inputs, want = digit()
    gf.load(DIGITS).save(model := folder / "digits.onnx")
    body = json.dumps({"shape": inputs["image"].shape, "data": inputs["image"].ravel().tolist()}).encode()
    with (
        started("-c", PLAIN, model) as plain,
        ours(model, args.backend) as single,
        ours(model, args.backend, "--max-batch=32") as batched,
    ):
        sides = {
            f"FastAPI, {k}": (plain, post(f"/{k}", body, "Content-Type: application/json")) for k in ("def", "async")
        }
        for name, port in (("graphferry", single), ("graphferry --max-batch 32", batched)):
            sides |= {f"{name}, {kind}": (port, inference(inputs, kind == "binary")) for kind in ("JSON", "binary")}
        results = in_turns(sides, want, seconds=args.seconds)
    for name, (rate, _) in results.items():
        print(f"throughput, {name}: {rate:.0f} requests/s, {rate / results['FastAPI, def'][0]:.2f}x")


def metric(port, name):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    metrics = direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    return float(re.search(rf"^{name} (.*)", metrics, re.MULTILINE)[1])


def memory(args, _):
    inputs, want = digit()
    with ours(DIGITS, args.backend, "--max-batch=32") as port:
        for done in range(1, 12):
            load(port, inference(inputs, done % 2 == 0), want, count=10_000)
            resident = metric(port, "process_resident_memory_bytes")
            print(f"memory, after {done * 10_000} requests: {resident / 2**20:.1f} MiB")


def batching(args, folder):
    import torch

    from benchmarks.models import MODELS
    from benchmarks.networks import SentenceEmbedding

    encoder, inputs = MODELS["minilm"].module(1), MODELS["minilm"].inputs(1)
    with torch.no_grad():
        for answer, module in {"one embedding": SentenceEmbedding(encoder).eval(), "every token": encoder}.items():
            _batching(args, folder, answer, module, inputs)


def _batching(args, folder, answer, module, inputs):
    import torch

    from benchmarks.models import export_for_any_batch

    model = export_for_any_batch(module, inputs, folder / "minilm.onnx")
    want = module(*map(torch.from_numpy, inputs.values())).numpy()
    np.savez(folder / "inputs.npz", **inputs)
    options = [f"--input={folder / 'inputs.npz'}", f"--precision={args.precision}"]
    with (
        ours(model, args.backend, *options) as single,
        ours(model, args.backend, *options, "--max-batch=32") as batched,
    ):
        sides = {"off": (single, inference(inputs, True)), "--max-batch 32": (batched, inference(inputs, True))}
        results = in_turns(sides, want, clients=2 * CLIENTS, seconds=args.seconds, tolerance=TOLERANCES[args.precision])
        size = metric(batched, "graphferry_batch_requests_sum") / metric(batched, "graphferry_batch_requests_count")
    print(f"batching, {answer}: {size:.1f} requests in the mean batch")
    for name, (rate, _) in results.items():
        print(f"batching, {answer}, {name}: {rate:.0f} requests/s, {rate / results['off'][0]:.2f}x")


def main():
    parts = {part.__name__: part for part in (latency, throughput, memory, batching)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", type=parts.__getitem__, default=[latency, throughput, memory])
    parser.add_argument("--backend", default="onnxruntime")
    parser.add_argument("--precision", default="fp32", choices=TOLERANCES, help="for batching")
    parser.add_argument("--seconds", type=float, default=1, help="of each side in each round")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in args.parts:
            part(args, Path(folder))


if __name__ == "__main__":
    main()
