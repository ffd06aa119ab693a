"""The share of the Paddle test cases that graphferry and Paddle2ONNX each turn into an ONNX file with Paddle's outputs.

    eval "$(tests/paddle/setup_oracles.sh --zoo --peer)"
    python -m benchmarks.paddle_coverage

With GRAPHFERRY_TEST_DATA set, the recorded cases and real models there count too.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import graphferry as gf
from graphferry.backends.onnxruntime import open_session
from graphferry.readers.paddle import locate

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "paddle"))
from oracle import recording, table_networks
from oracle.case import FORMATS
from oracle.tables import OPS

# The peer gets a case if any release that reads the format works, at either its default opset or a recent one.
# By release: the variable that names its interpreter, and its formats.
PEERS = {"1.3.1": ("GRAPHFERRY_PADDLE2_PYTHON", ["legacy"]), "2.1.0": ("GRAPHFERRY_PADDLE2ONNX_PYTHON", FORMATS)}
PEER_OPSETS = (9, 19)
# It aborts on what it can't convert, so each model gets a process. Its optimiser would install a package.
PEER = """
import json, os, signal, sys
import paddle2onnx
options = {} if paddle2onnx.__version__ < "2" else {"optimize_tool": None}
for graph, weights, target, opset in json.load(sys.stdin):
    if not os.fork():
        try:
            signal.alarm(120)
            paddle2onnx.export(graph, weights, target, opset_version=opset, **options)
        finally:
            os._exit(0)
    os.wait()
"""
PEER_SETTINGS = {"PIP_NO_INDEX": "1", "ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}


def gather(cache):
    """Each case's group, format, folder and tolerance."""
    for group, table in (("Op table", OPS), ("Architectures", table_networks.CASES)):
        for kind in FORMATS:
            cases = [case for case in table if kind in case.formats]
            recording.record(cases, kind, cache)
            for case in cases:
                if reason := recording.failure(folder := recording.folder_of(case, kind, cache)):
                    sys.exit(f"Paddle could not record {case}: {reason}")
                yield group, kind, folder, case.tolerance
    if data := os.environ.get("GRAPHFERRY_TEST_DATA"):
        for group, pattern, tolerance in (
            ("Recorded cases", "cases/paddle-*/*", 1e-5),
            ("Real models", "models/paddle/*", 1e-4),
        ):
            for folder in sorted(Path(data).glob(pattern)):
                yield group, "pir" if locate(folder).is_pir else "legacy", folder, tolerance


def judge(path, folder, tolerance):
    """Runs the file, and then deletes it."""
    try:
        session = open_session(str(path), threads=1)
        names = [x.name for x in session.get_inputs()]
        faults = recording.differences(
            folder, lambda inputs: session.run(None, {n: inputs[n] for n in names}), tolerance
        )
    except Exception:
        return "failed"
    finally:
        path.unlink(missing_ok=True)
    return "wrong" if faults else "right"


def ours(cases, scratch):
    for _, _, folder, tolerance in cases:
        try:
            gf.load(folder).save(scratch / "ours.onnx")
        except gf.Error as error:
            print(folder, error, file=sys.stderr)
        yield judge(scratch / "ours.onnx", folder, tolerance)


def run_peer(variable, jobs, scratch):
    """Each job is a model's files, the file to write and its opset."""
    jobs = [[str(files.graph), str(files.weights or ""), str(target), opset] for files, target, opset in jobs]
    command, settings = [os.environ[variable], "-c", PEER], os.environ | PEER_SETTINGS
    subprocess.run(command, input=json.dumps(jobs).encode(), env=settings, cwd=scratch, capture_output=True, check=True)


def peer(cases, scratch):
    verdicts = ["failed"] * len(cases)
    for (variable, formats), opset in itertools.product(PEERS.values(), PEER_OPSETS):
        pending = [i for i, case in enumerate(cases) if verdicts[i] != "right" and case[1] in formats]
        run_peer(variable, [(locate(cases[i][2]), scratch / f"{i}.onnx", opset) for i in pending], scratch)
        for i in pending:
            if (verdict := judge(scratch / f"{i}.onnx", *cases[i][2:])) != "failed":
                verdicts[i] = verdict
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--cache", type=Path, default=Path(".pytest_cache/d/paddle"), help="where Paddle's recordings are kept"
    )
    cases = list(gather(parser.parse_args().cache.absolute()))
    with tempfile.TemporaryDirectory() as scratch:
        sides = list(ours(cases, Path(scratch))), peer(cases, Path(scratch))
    print(
        "| Cases | Format | Count | graphferry right | Paddle2ONNX right | Paddle2ONNX runs but differs |\n"
        + "|---" * 6
        + "|"
    )
    for key in [*dict.fromkeys(case[:2] for case in cases), ("All", "both")]:
        mine, theirs = (
            Counter(v for v, case in zip(side, cases, strict=True) if key in (case[:2], ("All", "both")))
            for side in sides
        )
        shares = [f"{side['right']} ({side['right'] / side.total():.0%})" for side in (mine, theirs)]
        print("|", " | ".join([*key, str(mine.total()), *shares, str(theirs["wrong"])]), "|")


if __name__ == "__main__":
    main()
