"""`graphferry serve` in a process of its own, and NVIDIA's client for it."""

import contextlib
import json
import os
import subprocess
import sys

import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype


@contextlib.contextmanager
def serving(model, *options, **environment):
    """Yields the address and the process."""
    command = [sys.executable, "-m", "graphferry", "serve", model, "--backend=onnxruntime", "--threads=1", "--port=0"]
    with subprocess.Popen(
        [*command, "--json", *options], stdout=subprocess.PIPE, env=os.environ | environment
    ) as child:
        try:
            report = json.loads(b"".join(child.stdout.readline() for _ in range(5)))
            yield report["url"].removeprefix("http://"), child
        finally:
            child.kill()


def client(address):
    return triton.InferenceServerClient(address)


def infer(connection, model, inputs, outputs, binary, **options):
    given = [triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)) for name, x in inputs.items()]
    for tensor, x in zip(given, inputs.values(), strict=True):
        tensor.set_data_from_numpy(x, binary)
    wanted = [triton.InferRequestedOutput(name, binary) for name in outputs]
    result = connection.infer(model, given, outputs=wanted, **options)
    return [result.as_numpy(name) for name in outputs]


def samples(text):
    """Prometheus text as {(name, *label values): value}."""
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
