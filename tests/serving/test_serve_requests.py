"""Bad requests, batching and its check, with the application in this process."""

import asyncio
import json
import threading
import time
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import numpy as np
import pytest
from onnx_graphs import assert_same, f32, parse, stock
from servers import samples

import graphferry as gf
from graphferry.serving import app as application
from graphferry.serving import batching
from graphferry.serving.app import Settings, create_app

LOOKUP = parse("(int32[N, L] x) => (float[N, L, 3] y) { y = Gather(table, x) }", table=f32(200, 3))


def app_for(model, example=None, backend="onnxruntime", precision="fp32", **settings):
    return create_app(gf.compile(model, backend, precision, threads=1), Settings("m", **settings), example)


async def call(app, *chunks, path="/v2/models/m/infer", ends=True, **headers):
    messages, sent = [{"type": "http.request", "body": chunk, "more_body": True} for chunk in chunks], []
    messages += [{"type": "http.request"}] * ends

    async def receive():
        return messages.pop(0) if messages else await asyncio.Future()

    async def send(message):
        sent.append(message)

    pairs = [(name.replace("_", "-").encode(), str(value).encode()) for name, value in headers.items()]
    await app({"type": "http", "method": "POST" if chunks else "GET", "path": path, "headers": pairs}, receive, send)
    return sent[0]["status"], sent[1]["body"].decode()


def message(top=None, **changes):
    tensor = {"name": "x", "datatype": "INT32", "shape": [1, 2], "data": [1, 2]} | changes
    return json.dumps({"inputs": [tensor]} | (top or {})).encode()


def binary(data, size=None, **changes):
    header = message(data=None, parameters={"binary_data_size": len(data) if size is None else size}, **changes)
    return header + data, len(header)


@pytest.fixture(scope="module")
def lookup():
    return app_for(LOOKUP, max_request_mb=1)


@pytest.mark.parametrize(
    ("body", "json_length", "cause"),
    [
        (b"", None, "can't be read"),
        (b"\xff{", None, "can't be read"),
        (b"[" * 5000, None, "recursion"),
        (b"[]", None, "dictionary, at the top"),
        (b"{}", None, "required, at inputs"),
        (b'{"inputs": []}', None, "missing input 'x'"),
        (message(name="z"), None, "unknown input 'z'"),
        (message({"inputs": json.loads(message())["inputs"] * 2}), None, "twice"),
        (message({"outputs": [{"name": "z"}]}), None, "unknown output 'z'"),
        (message({"outputs": [{"name": "y", "parameters": {"classification": 2}}]}), None, "supported, at outputs.0"),
        (message(parameters={"shared_memory_region": "r"}), None, "shared_memory_region"),
        (message(datatype="INT4"), None, "'INT4' is none of"),
        (message(datatype="INT64"), None, "must be int32, not int64"),
        (message(datatype="FP32", data=[1e300, 1]), None, "overflow"),
        (message(shape=[-1, 2]), None, "inputs.0.shape.0"),
        (message(shape=[10**12, 10**12]), None, "the data has 2"),
        (message(shape=[0, 10**30], data=[]), None, "dimension"),
        (message(shape=[2]), None, "must have shape"),
        (message(data=None), None, "needs either"),
        (message(data=[1, 1.5]), None, "valid integer, at 1"),
        (message(data=["1", 2]), None, "valid integer, at 0"),
        (message(data=[[1], [2, 3]]), None, "valid integer"),
        (message(data=[1, 2**31]), None, "out of bounds for int32"),
        (message(data=[1, 200]), None, "out of data bounds"),
        (message(), "many", "'many'"),
        (message(), 9999, "is 9999"),
        (message() + b"xyz", len(message()), "last 3 bytes"),
        (*binary(bytes(4), 8), "4 bytes left"),
        (*binary(bytes(7)), "multiple of element size"),
        (*binary(bytes(12)), "the data has 3"),
        (*binary(b"\x09\0\0\0a", datatype="BYTES"), "past the end"),
        (*binary(b"\x01\0\0\0\xff", datatype="BYTES"), "utf-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400_and_its_cause(lookup, body, json_length, cause):
    headers = {} if json_length is None else {"inference_header_content_length": json_length}
    status, text = asyncio.run(call(lookup, body, **headers))
    assert status == 400
    assert cause in json.loads(text)["error"]


def test_damaged_requests_never_fail_the_server(lookup):
    random, codes = np.random.default_rng(0), set()
    for body, length in [(message(), len(message())), binary(bytes(8))] * 150:
        damaged = np.frombuffer(body, np.uint8).copy()
        damaged[random.integers(0, len(body))] = random.choice(list(b'019-.e"[]{}, \xff'))
        codes.add(asyncio.run(call(lookup, damaged.tobytes(), inference_header_content_length=length))[0])
    assert codes == {200, 400}


def test_a_body_without_a_length_or_an_end_gives_its_place_back(monkeypatch):
    monkeypatch.setattr(application, "BODY_SECONDS", 0.05)
    app = app_for(LOOKUP, max_queue=1, max_request_mb=1)
    assert asyncio.run(call(app, *[bytes(2**19)] * 3, ends=False))[0] == 413
    assert asyncio.run(call(app, b"{", ends=False))[0] == 408
    status, text = asyncio.run(call(app, message({"id": "seven"})))
    assert (status, json.loads(text)["id"]) == (200, "seven")


def test_each_stalled_body_has_its_own_time(monkeypatch):
    monkeypatch.setattr(application, "BODY_SECONDS", 0.05)
    app = app_for(LOOKUP)

    async def stalled(delay):
        await asyncio.sleep(delay)
        start = time.monotonic()
        return (await call(app, b"{", ends=False))[0], time.monotonic() - start >= 0.05

    async def everything():
        return await asyncio.gather(*map(stalled, (0, 0.03, 0.12)), call(app, message()))

    *refused, (status, _) = asyncio.run(everything())
    assert (refused, status) == ([(408, True)] * 3, 200)


def together(app, arrays):
    """Each request's status and JSON, and how many runs gave results."""

    async def everything():
        answers = await asyncio.gather(*(call(app, message(shape=x.shape, data=x.tolist())) for x in arrays))
        runs = samples((await call(app, path="/metrics"))[1])["graphferry_batch_requests_count",]
        return [(status, json.loads(text)) for status, text in answers], runs

    return asyncio.run(everything())


def assert_right(answer, x):
    (y,) = answer[1]["outputs"]
    np.testing.assert_array_equal(np.float32(y["data"]).reshape(y["shape"]), stock(LOOKUP, x)[0], strict=True)


def ids(*shapes):
    random = np.random.default_rng(0)
    return [random.integers(0, 200, shape, np.int32) for shape in shapes]


@pytest.mark.parametrize(("max_batch", "expected_runs"), [(1, 7), (4, 5)])
def test_waiting_requests_of_one_shape_run_together(max_batch, expected_runs):
    arrays = ids((1, 2), (2, 3), (9, 2), (0, 2), (3, 2), (1, 3), (1, 2))
    answers, runs = together(app_for(LOOKUP, max_batch=max_batch), arrays)
    for answer, x in zip(answers, arrays, strict=True):
        assert_right(answer, x)
    assert runs == expected_runs


def test_a_failing_request_spares_its_batch_mates():
    first, bad, last = ids((1, 2), (1, 2), (2, 2))
    answers, _ = together(app_for(LOOKUP, max_batch=8), [first, bad + 200, last])
    assert [status for status, _ in answers] == [200, 400, 200]
    assert_right(answers[0], first)
    assert_right(answers[2], last)


def test_requests_that_wait_for_the_engine_fill_the_queue():
    answers, _ = together(app_for(LOOKUP, max_queue=2), ids(*[(1, 2)] * 4))
    assert [status for status, _ in answers] == [200, 200, 503, 503]


def test_only_runs_known_to_be_quick_stay_on_the_event_loop(monkeypatch):
    on_loop, clock = [], [0.0]
    monkeypatch.setattr(batching, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def run(inputs):
        on_loop.append(threading.current_thread() is threading.main_thread())
        clock[0] += inputs["seconds"].sum()
        return inputs

    async def each(*requests):
        batcher = batching.Batcher(SimpleNamespace(run=run, run_in_turns=AsyncMock(return_value=None)), 1, Mock())
        for seconds in requests:
            await batcher.submit({"seconds": np.array(seconds)})

    asyncio.run(each([0], [0], [0, 1], [0, 1], [1], [0], [0]))
    assert on_loop == [False, True, False, False, True, False, True]


def rowwise(nodes, kind="float"):
    constants = {"zero": np.int64(0), "axes": np.int64([0]), "tiny": np.float32(1e-7), "high": np.float32(20)}
    return parse(f"({kind}[N, 8] x) => ({kind}[?, ?] y) {{ {nodes} }}", **constants)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (rowwise("y = Softmax<axis = 0>(x)"), "depends on"),
        (rowwise("y = CumSum(x, zero)"), "depends on"),
        (rowwise("m = ReduceMean(x) y = Sub(x, m)"), "depends on"),
        (rowwise("m = ReduceMax(x) y = Div(x, m)"), "depends on"),
        (rowwise("m = ReduceMin(x) y = Sub(x, m)", "int64"), "depends on"),
        (rowwise("m = ReduceMax(x) top = Max(m, high) y = Div(x, top)"), "depends on"),
        (rowwise("m = ReduceMean(x) s = Mul(m, tiny) y = Add(x, s)"), "depends on"),
        (rowwise("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)"), "depends on"),
        (rowwise("r = RandomNormalLike(x) y = Add(x, r)"), "depends on"),
        (rowwise("y = ReduceSum(x, axes)"), r"has shape \[1, 8\] for 4 rows"),
        (rowwise("y = Transpose(x)"), r"has shape \[8, 4\] for 4 rows"),
        (rowwise("y = Sub(x, x)"), "shows nothing"),
        (parse("(float[N, 8] x, float s) => (float[N, 8] y) { y = Mul(x, s) }"), "share a first axis"),
    ],
)
def test_rows_that_are_not_independent_are_refused(model, cause):
    app_for(model)
    with pytest.raises(gf.InputError, match=f"can't be batched.*{cause}"):
        app_for(model, max_batch=4)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_batching_on_the_cuda_backend(cuda, precision):
    graph = "(int32[N, L] x) => (float[N, L, 5] y) { e = Gather(table, x) h = MatMul(e, w) y = Tanh(h) }"
    model, arrays = parse(graph, table=f32(200, 16), w=f32(16, 5) / 4), ids((1, 2), (2, 2), (1, 2))
    answers, runs = together(app_for(model, arrays[:1], "cuda", precision, max_batch=4), arrays)
    for (_, answer), x in zip(answers, arrays, strict=True):
        (y,) = answer["outputs"]
        assert_same([np.float32(y["data"]).reshape(y["shape"])], stock(model, x), 1e-4 if precision == "fp32" else 2e-2)
    assert runs == 1


def test_known_sizes_run_on_the_gpu_without_a_thread_and_faults_stay_apart(cuda, monkeypatch):
    first, bad, last = ids((1, 2), (1, 2), (2, 2))
    app = app_for(LOOKUP, [first], "cuda", max_batch=4)
    together(app, [last])
    monkeypatch.setattr(gf.Engine, "run", Mock(side_effect=AssertionError))
    answers, _ = together(app, [first, bad + 200, last])
    assert [status for status, _ in answers] == [200, 400, 200]
    assert_right(answers[0], first)
    assert_right(answers[2], last)


def test_a_remembered_header_takes_each_requests_own_data():
    app = app_for(parse("(int32[N] a, float[N] b) => (float[N] y) { f = Cast<to=1>(a) y = Sub(f, b) }"))
    tensors = [
        {"name": name, "datatype": kind, "shape": [2], "parameters": {"binary_data_size": 8}}
        for name, kind in (("b", "FP32"), ("a", "INT32"))
    ]
    head = json.dumps({"inputs": tensors}).encode()

    def answer(data):
        status, text = asyncio.run(call(app, head + data, inference_header_content_length=len(head)))
        return json.loads(text)["outputs"][0]["data"] if status == 200 else status

    for n in range(3):
        data = np.float32([0.5, n]).tobytes() + np.int32([n, 7]).tobytes()
        assert [answer(data), answer(data[:-1]), answer(data + b"0")] == [[n - 0.5, 7 - n], 400, 400]


def test_a_sequence_is_refused():
    with pytest.raises(gf.InputError, match=r"excludes \['y'\]"):
        app_for(parse("(float[N] x) => (seq(float[N]) y) { y = SequenceConstruct(x, x) }"))
