"""The process that runs Triton's compiler. It reads a job from each line, and answers a blank line with the results."""

import base64
import itertools
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import triton
from triton._C.libtriton import passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import triton_key

from graphferry.backends.cuda.kernels.library import argument_type, define

MOST_WORKERS = 32


def _compile(*arguments: Any) -> Any:
    try:
        return triton.compile(*arguments)
    except RuntimeError:
        # This optimisation can break a kernel whose stores share values (triton-lang/triton#8257).
        with mock.patch.object(passes.ttgpuir, "add_remove_layout_conversions"):
            return triton.compile(*arguments)


def _silence() -> None:
    """A pass that fails prints the whole kernel."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def compile_one(job: list[Any]) -> list[Any] | str:
    text, types, warps, stages, architecture = job
    function = define(text)
    signature = {name: argument_type(kind) for name, kind in zip(function.arg_names, types, strict=True)}
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types) if kind[0] == "*" and kind[-1] != "?"}
    options = {"num_warps": warps, "num_stages": stages, "sanitize_overflow": False}
    try:
        kernel = _compile(ASTSource(function, signature, {}, aligned), GPUTarget("cuda", architecture, 32), options)
    except Exception as error:
        return f"{error!r} {error.__cause__ or ''}"
    # Triton appends hidden parameters, whose number differs between its releases.
    parameters = len(set(re.findall(r"kernel_param_\d+", kernel.asm["ptx"])))
    code = base64.b64encode(kernel.asm["cubin"]).decode()
    return [
        code,
        32 * kernel.metadata.num_warps,
        kernel.metadata.shared,
        parameters,
        kernel.metadata.global_scratch_size,
    ]


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever Triton prints must not get among the answers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    os.nice(10)  # These workers take every core, while other processes may be serving or timing kernels.
    triton_key()  # It hashes all of Triton: once here, not once in each worker.
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"TRITON_CACHE_DIR": scratch, "TRITON_DISABLE_LINE_INFO": "1"}  # Line info would hold paths.
        workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _silence) as pool:
            for blank, lines in itertools.groupby(sys.stdin, str.isspace):
                if not blank:
                    print(json.dumps(list(pool.map(compile_one, map(json.loads, lines)))), file=answers, flush=True)


if __name__ == "__main__":
    main()
