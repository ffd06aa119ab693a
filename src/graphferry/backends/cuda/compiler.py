"""Compiles generated sources to GPU code, in parallel and through the cache. It needs no GPU.

Triton runs in a helper process, which forks its workers: forking the user's own process, with its threads and its CUDA
context, isn't safe, and spawning would run their main script again.
"""

import atexit
import base64
import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from graphferry.backends.cuda import cache
from graphferry.backends.cuda.runtime.plan import Binary
from graphferry.errors import BackendError

IDLE_SECONDS = 20


@dataclass(frozen=True)
class Source:
    text: str
    types: tuple[str, ...]  # NumPy's names; a pointer starts with *, and ends with ? if it may be unaligned
    warps: int
    stages: int
    architecture: int

    @cached_property
    def key(self) -> str:
        return cache.key(json.dumps(astuple(self)))


class _Helper:
    """The helper process. It is started on demand, and stopped once it has been idle for a while."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[str] | None = None
        self._timer: threading.Timer | None = None

    def start(self) -> "subprocess.Popen[str]":
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
                environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[3]), *filter(None, sys.path)])
                command = [sys.executable, "-P", "-m", "graphferry.backends.cuda.worker"]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
                )
            if self._timer is not None:
                self._timer.cancel()
            self._timer = threading.Timer(IDLE_SECONDS, self.stop)
            self._timer.daemon = True
            self._timer.start()
            return self._process

    def ask(self, jobs: list[Any]) -> list[Any]:
        with self._lock:
            process = self.start()
            assert process.stdin is not None and process.stdout is not None
            try:
                print(json.dumps(jobs), file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())
            except BaseException as error:
                process.terminate()  # or its answer would be taken for the next question's
                self._process = None
                if isinstance(error, OSError | ValueError):
                    raise BackendError("the process that compiles kernels ended; is Triton installed?") from error
                raise

    def stop(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process is not None:
            process.communicate()


helper = _Helper()
atexit.register(helper.stop)
os.register_at_fork(after_in_child=helper.__init__)  # type: ignore[misc]


def compile_all(sources: Sequence[Source]) -> dict[str, Binary]:
    if all(source.architecture == 0 for source in sources):
        return {source.key: Binary(json.dumps([source.text, source.types]).encode()) for source in sources}
    entries = {source.key: cache.read(source.key) for source in sources}
    missing = sorted((source for source in sources if entries[source.key] is None), key=lambda s: -len(s.text))
    if missing:
        for source, result in zip(missing, helper.ask([astuple(source) for source in missing]), strict=True):
            if isinstance(result, str):
                raise BackendError(f"Triton cannot compile a generated kernel: {result}\n{source.text}")
            entries[source.key] = entry = json.dumps(result).encode()
            cache.write(source.key, entry)
        cache.trim()
    decoded = {key: json.loads(entry or "") for key, entry in entries.items()}
    return {key: Binary(base64.b64decode(code), *rest) for key, (code, *rest) in decoded.items()}
