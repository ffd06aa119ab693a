"""Has Paddle record cases, in one process per format, and keeps the results."""

import hashlib
import json
import os
import re
import subprocess
from dataclasses import asdict
from pathlib import Path

import numpy as np

from graphferry.accuracy import compare
from graphferry.readers.paddle.schema import ProgramDesc

HERE = Path(__file__).parent
INTERPRETERS = {"pir": "GRAPHFERRY_PADDLE3_PYTHON", "legacy": "GRAPHFERRY_PADDLE2_PYTHON"}


def interpreter(kind):
    return os.environ.get(INTERPRETERS[kind])


def folder_of(case, kind, cache):
    """Changes with the case, the interpreter and the code that saves it."""
    sources = ["record", "case", *(name for name in ("programs", "networks") if name in case.code)]
    text = "".join([repr(case), interpreter(kind), *((HERE / f"{name}.py").read_text() for name in sources)])
    return Path(cache, kind, hashlib.sha256(text.encode()).hexdigest()[:16])


def record(cases, kind, cache):
    """Paddle also crashes by chance. Forks of one process share its memory layout, so each retry starts a new one."""
    folders = {folder_of(case, kind, cache): case for case in cases}
    jobs = [asdict(case) | {"folder": str(path)} for path, case in folders.items() if not (path / "outcome").exists()]
    for _ in range(3):
        if not jobs:
            break
        quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOG_minloglevel": "3"}
        command = [os.path.abspath(interpreter(kind)), "-m", "oracle.record"]
        done = subprocess.run(
            command, input=json.dumps(jobs), text=True, capture_output=True, cwd=HERE.parent, env=os.environ | quiet
        )
        assert done.returncode == 0, done.stderr[-3000:]
        jobs = [job for job in jobs if failure(Path(job["folder"])).startswith("Paddle crashed")]


def failure(folder):
    """Why Paddle couldn't save or run the case, or ''."""
    return (folder / "outcome").read_text()


def runs(folder):
    """Each run's inputs by name, and Paddle's outputs in order."""
    for path in sorted(folder.glob("inputs*.npz")):
        with np.load(path) as inputs, np.load(folder / path.name.replace("inputs", "expected")) as expected:
            yield dict(inputs), list(expected.values())


def differences(folder, run, tolerance):
    """How what `run` returns for each recorded input departs from Paddle's outputs."""
    found = []
    for number, (inputs, expected) in enumerate(runs(folder)):
        for index, (got, want) in enumerate(zip(run(inputs), expected, strict=True)):
            if (result := compare(got, want, tolerance)).status == "failed":
                found.append(f"run {number}, output {index}: {result.reason}")
    return found


def op_names(folder):
    """The ops in a saved model, as the file spells them."""
    if (folder / "model.json").exists():
        found = re.findall(r'"#":"([01])\.(\w+)"', (folder / "model.json").read_text())
        return {"builtin_" * (dialect == "0") + name for dialect, name in found}
    blocks = ProgramDesc.FromString((folder / "model.pdmodel").read_bytes()).blocks
    return {op.type for block in blocks for op in block.ops}
