"""The .gfe format: an uncompressed zip archive, whose members each have a CRC-32.

engine.json              the format's version, the options, inputs and outputs, and any plans
model.onnx, .onnx.data   the graph as standard ONNX, from which any release on any GPU can build the engine again
plan<n>/...              each plan's weights and GPU code, used only by the same runtime on the same kind of GPU
"""

import hashlib
import json
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.backends.cuda.runtime import plan as plans
from graphferry.engine import Engine
from graphferry.errors import InputError, ModelError
from graphferry.files import StrPath, replacing
from graphferry.program import Program, Segment
from graphferry.signature import TensorSpec

FORMAT = 1
PIECE = 4 << 20  # weights are stored in members of this size, which threads read and check side by side
MODEL_FILES = ("model.onnx", "model.onnx.data")


def runtime_stamp(target: plans.Target) -> str | None:
    """Plans are valid for exactly this code and this kind of GPU. The interpreter's are Python, so none is stored."""
    return _stamp(target) if target.architecture else None


def _stamp(target: plans.Target) -> str:
    code = b"".join(path.read_bytes() for path in sorted(Path(plans.__file__).parent.glob("*.py")))
    return f"{astuple(target)} {hashlib.sha256(code).hexdigest()}"


def write(
    path: StrPath,
    engine: Engine,
    program: Program,
    backend: str,
    save_model: Callable[[Path], None],
    sources: Iterable[Path],
) -> None:
    if Path(path).suffix.lower() != ".gfe":
        raise InputError(f"cannot write {path}: an engine is saved as .gfe")
    manifest: dict[str, Any] = {"format": FORMAT, "backend": backend, "precision": program.precision}
    for side, specs in (("inputs", engine.inputs), ("outputs", engine.outputs)):
        manifest[side] = [[spec.name, spec.dtype.name, spec.shape] for spec in specs]
    with replacing(path, sources) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        with tempfile.TemporaryDirectory(dir=temporary.parent, prefix=".graphferry-") as folder:
            save_model(Path(folder, MODEL_FILES[0]))
            for file in sorted(Path(folder).iterdir()):
                archive.write(file, file.name)
        executor = program.executors[0] if len(program.steps) == 1 and program.executors else None
        if executor is not None and (stamp := runtime_stamp(executor.device.target)):
            manifest |= {"runtime": stamp, "read": executor.read}
            manifest["nodes"] = program.steps[0].segment.nodes
            manifest["plans"] = [_write_plan(archive, f"plan{n}", plan) for n, plan in enumerate(executor.plans)]
        archive.writestr("engine.json", json.dumps(manifest))


def _write_plan(archive: zipfile.ZipFile, folder: str, plan: plans.Plan) -> dict[str, Any]:
    for start in range(0, plan.constants.size, PIECE):
        archive.writestr(f"{folder}/constants/{start}", plan.constants[start : start + PIECE].data)
    for key, binary in plan.binaries.items():
        archive.writestr(f"{folder}/{key}", binary.code)
    return {
        **{name: getattr(plan, name) for name in ("form", "steps", "guards", "outputs")},
        "constants": plan.constants.size,
        "memory": [asdict(slot) for slot in plan.memory],
        "launches": [asdict(launch) for launch in plan.launches],
        "binaries": {
            key: [binary.threads, binary.shared_bytes, binary.parameters, binary.descriptor_bytes]
            for key, binary in plan.binaries.items()
        },
    }


def _launch(others: list[Any], **fields: Any) -> plans.Launch:
    return plans.Launch(**fields, others=[_launch(**other) for other in others])


class EngineFile:
    """Stays open, so the graph can be read later even if the file has been replaced by then."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        with self._reading():
            self._archive = zipfile.ZipFile(path)
            self._manifest = manifest = json.loads(self._archive.read("engine.json"))
            if manifest["format"] > FORMAT:
                raise ModelError(f"{path} is in engine format {manifest['format']}, from a later release of graphferry")
            self.backend, self.precision = manifest["backend"], manifest["precision"]
            self.inputs, self.outputs = (
                [
                    TensorSpec(name, np.dtype(dtype), None if shape is None else tuple(shape))
                    for name, dtype, shape in manifest[side]
                ]
                for side in ("inputs", "outputs")
            )
            self.runtime, self.read = manifest.get("runtime"), manifest.get("read")
            self.segment = Segment("cuda", manifest.get("nodes", []))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror or error}") from error
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ModelError(f"{self.path} is damaged, cut off, or not an engine file ({error})") from error

    def read_plans(self) -> list[plans.Plan]:
        with self._reading():
            return [self._plan(f"plan{n}", fields) for n, fields in enumerate(self._manifest["plans"])]

    def _plan(self, folder: str, fields: dict[str, Any]) -> plans.Plan:
        read = self._archive.read
        built: dict[str, Any] = {
            "memory": [plans.Memory(**slot) for slot in fields["memory"]],
            "launches": [_launch(**launch) for launch in fields["launches"]],
            "binaries": {key: plans.Binary(read(f"{folder}/{key}"), *rest) for key, rest in fields["binaries"].items()},
            "constants": self._constants(folder, fields["constants"]),
        }
        return plans.Plan(**fields | built)

    def _constants(self, folder: str, size: int) -> np.ndarray:
        constants, starts = np.empty(size, np.uint8), range(0, size, PIECE)

        def fill(start: int) -> None:
            piece = self._archive.read(f"{folder}/constants/{start}")
            constants[start : start + PIECE] = np.frombuffer(piece, np.uint8)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(fill, starts))
        return constants

    def extract_model(self, path: Path) -> None:
        """Writes the graph to `path`, which is named like the first of MODEL_FILES."""
        with self._reading():
            self._archive.extractall(path.parent, [MODEL_FILES[0], *{MODEL_FILES[1]} & set(self._archive.namelist())])
