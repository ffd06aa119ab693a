"""Runs a model's own files in Paddle or MNN, as a reference. A process of its own takes their crashes and chatter."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graphferry import files
from graphferry.accuracy import MNN_TOLERANCE
from graphferry.errors import BackendError, printable
from graphferry.examples import Arrays
from graphferry.readers import mnn, onnx, paddle

_LAST_WORDS = 200


@dataclass(frozen=True)
class Framework:
    name: str
    python: str
    paths: list[str]
    least_tolerance: float = 0

    def run(self, inputs: Arrays, outputs: Sequence[str], threads: int | None) -> Arrays:
        with tempfile.TemporaryDirectory() as folder:
            files.write_arrays(Path(folder, "inputs.npz"), {str(n): array for n, array in enumerate(inputs.values())})
            job = json.dumps([self.name, folder, self.paths, list(inputs), list(outputs), threads or os.cpu_count()])
            command = [self.python, "-c", Path(__file__).with_name("child.py").read_text()]
            try:  # From an empty folder, as Python would import a paddle.py that lay in the current one.
                ended = subprocess.run(command, input=job.encode(), capture_output=True, cwd=folder, check=False)
            except OSError as error:
                raise BackendError(f"cannot start {self.python}: {error.strerror}") from error
            if ended.returncode:
                words = " ".join(ended.stderr.decode(errors="replace").split())[-_LAST_WORDS:]
                raise BackendError(printable(words or f"it ended with status {ended.returncode}"))
            return dict(zip(outputs, files.read_arrays(Path(folder, "outputs.npz")).values(), strict=True))


def find(source: Path | None) -> Framework | None:
    """The installed framework that a file belongs to."""
    if source is None or onnx.recognizes(source):
        return None
    if mnn.recognizes(source):
        return Framework("MNN", sys.executable, [str(source)], MNN_TOLERANCE) if _is_installed("MNN") else None
    python = os.environ.get("GRAPHFERRY_PADDLE_PYTHON") or (_is_installed("paddle") and sys.executable)
    if not python or not (found := paddle.locate(source)):
        return None
    return Framework("Paddle", os.path.abspath(python), [str(found.graph), str(found.weights or "")])


def _is_installed(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None  # Any folder of that name has a spec.
