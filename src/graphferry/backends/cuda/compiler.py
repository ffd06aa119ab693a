"""Compiles generated sources to GPU code, in parallel and through the cache. It needs no GPU.

Triton runs in a helper process, which forks its workers: forking the user's own process, with its threads and its CUDA
context, isn't safe, and spawning would run their main script again.
"""

import atexit
import base64
import itertools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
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

    def ask(self, jobs: Iterable[Any]) -> list[Any]:
        """Each job starts as soon as it is yielded."""
        with self._lock:
            process = self.start()
            assert process.stdin is not None and process.stdout is not None
            try:
                for line in itertools.chain(map(json.dumps, jobs), [""]):
                    print(line, file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())
            except BaseException as error:
                process.terminate()  # or its answer would be taken for the next question's
                self._process = None
                if isinstance(error, OSError | json.JSONDecodeError):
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


def _binary(entry: bytes) -> Binary:
    code, *rest = json.loads(entry)
    return Binary(base64.b64decode(code), *rest)


def compile_all(sources: Iterable[Source]) -> dict[str, Binary]:
    """The first are compiled while later ones are still being written."""
    binaries: dict[str, Binary] = {}
    asked: dict[str, Source] = {}

    def missing() -> Iterator[Any]:
        for source in sources:
            if source.key in binaries or source.key in asked:
                continue
            if not source.architecture:
                binaries[source.key] = Binary(json.dumps([source.text, source.types]).encode())
            elif entry := cache.read(source.key):
                binaries[source.key] = _binary(entry)
            else:
                asked[source.key] = source
                yield astuple(source)

    if first := next(jobs := missing(), None):
        results = helper.ask(itertools.chain([first], jobs))
        for source, result in zip(asked.values(), results, strict=True):
            if isinstance(result, str):
                raise BackendError(f"Triton cannot compile a generated kernel: {result}\n{source.text}")
            cache.write(source.key, entry := json.dumps(result).encode())
            binaries[source.key] = _binary(entry)
        cache.trim()
    return binaries
