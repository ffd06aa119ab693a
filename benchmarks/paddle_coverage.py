"""The share of the Paddle test cases that graphferry and Paddle2ONNX each turn into an ONNX file with Paddle's outputs.

    eval "$(tests/paddle/setup_oracles.sh --zoo --peer)"
    python -m benchmarks.paddle_coverage

With GRAPHFERRY_TEST_DATA set, the recorded cases and real models there count too.
"""

import argparse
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

# The peer gets a case if either its default opset or a recent one works.
PEER_OPSETS = (9, 19)
# It aborts on what it can't convert, so each model gets a process. Its optimiser would install a package.
PEER = """
import json, os, signal, sys
import paddle2onnx
for graph, weights, target, opset in json.load(sys.stdin):
    if not os.fork():
        try:
            signal.alarm(120)
            paddle2onnx.export(graph, weights, target, opset_version=opset, optimize_tool=None)
        finally:
            os._exit(0)
    os.wait()
"""
PEER_SETTINGS = {"PIP_NO_INDEX": "1", "ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}


def gather(cache):
    """Each case's group, format, folder and tolerance."""
    tables = {
        "Op table": OPS,
        "Architectures": table_networks.CASES,
    }
    for group, table in tables.items():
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


def peer(cases, scratch):
    verdicts = ["failed"] * len(cases)
    for opset in PEER_OPSETS:
        pending = {i: locate(case[2]) for i, case in enumerate(cases) if verdicts[i] != "right"}
        jobs = [
            [str(f.graph), str(f.weights or scratch / "none"), str(scratch / f"{i}.onnx"), opset]
            for i, f in pending.items()
        ]
        command = [os.environ["GRAPHFERRY_PADDLE2ONNX_PYTHON"], "-c", PEER]
        subprocess.run(
            command,
            input=json.dumps(jobs).encode(),
            env=os.environ | PEER_SETTINGS,
            cwd=scratch,
            capture_output=True,
            check=True,
        )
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
