"""`benchmark`: how long does one run take?"""

import mmap
import platform
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import graphferry as gf
from graphferry import memory, progress
from graphferry.errors import Error, InputError, printable
from graphferry.examples import Arrays, Example, Ranges, check_example, describe, inputs_line, run_on_generated
from graphferry.opening import is_engine_file, open_engine

_SECONDS = 1.0
_FEWEST_RUNS = 5
_MOST_RUNS = 1_000_000


@dataclass(frozen=True)
class Kernel:
    label: str
    nodes: list[str]
    microseconds: float


@dataclass(frozen=True)
class Benchmark:
    """Wall-clock times of `engine.run`, from NumPy inputs to NumPy outputs."""

    COLUMNS: ClassVar = ("backend", "p50 ms", "p99 ms", "runs/s", "build s", "memory MB")

    backend: str
    precision: str
    placement: str
    inputs: dict[str, str]
    generated_inputs: bool
    build_s: float
    first_run_ms: float
    runs: int
    median_ms: float
    min_ms: float
    p90_ms: float
    p99_ms: float
    runs_per_s: float
    memory_mb: float | None  # on cuda the GPU's; else how much the process grew, where the system tells
    kernels: list[Kernel] | None
    others: list["Benchmark"] = field(default_factory=list)  # the other backends, on the same inputs
    skipped: dict[str, str] = field(default_factory=dict)  # why a backend was not timed

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def cells(self) -> list[str]:
        times = [f"{self.median_ms:.3f}", f"{self.p99_ms:.3f}", f"{self.runs_per_s:.1f}", f"{self.build_s:.2f}"]
        return [f"{self.backend} {self.precision}", *times, "?" if self.memory_mb is None else f"{self.memory_mb:.0f}"]

    def __str__(self) -> str:
        lines = [
            f"engine     {self.backend} in {self.precision}",
            *(f"placement  {line}" for line in self.placement.splitlines()),
            inputs_line(self.inputs, self.generated_inputs),
            f"first run  {self.first_run_ms:.3f} ms",
            f"latency    median {self.median_ms:.3f} ms, min {self.min_ms:.3f}, p90 {self.p90_ms:.3f}",
            f"runs       {self.runs}",
        ]
        for kernel in sorted(self.kernels or (), key=lambda kernel: -kernel.microseconds):
            nodes = ", ".join(kernel.nodes[:3]) + (f" and {len(kernel.nodes) - 3} more" if kernel.nodes[3:] else "")
            lines.append(f"kernel     {kernel.microseconds:9.1f} us  {kernel.label}  {nodes}")
        lines += [f"skipped    {backend}: {reason}" for backend, reason in self.skipped.items()]
        rows = [self.COLUMNS, *(each.cells() for each in (self, *self.others))]
        lines += ["", *(f"{name:16}" + "".join(f"{cell:>11}" for cell in cells) for name, *cells in rows)]
        return "\n".join(map(printable, lines))


def benchmark(
    model: Any,
    *,
    backend: str = "auto",
    precision: str = "fp32",
    example: Example | None = None,
    shapes: Mapping[str, str] | None = None,
    runs: int | None = None,
    profile: bool = False,
    device: int = 0,
    threads: int | None = None,
) -> Benchmark:
    """Times a model, a .gfe file or an engine: `runs` times after a warm-up, or for about a second.

    With 'auto', a model is also timed on every other backend that takes it. Without `example`, inputs are generated.
    `profile` adds the time of each kernel, on the cuda backend.
    """
    if runs is not None and not 1 <= runs <= _MOST_RUNS:
        raise InputError(f"runs must be from 1 to {_MOST_RUNS}, not {runs}")
    ranges, built = {}, is_engine_file(model) or isinstance(model, gf.Engine)
    if not built:
        model = gf.load(model, example, shapes)
        example, ranges, shapes = model.example, model.shapes, None
    opener = partial(
        open_engine, model, precision=precision, example=None, shapes=shapes, device=device, threads=threads
    )
    report, inputs = _measure(partial(opener, backend), example, ranges, runs, profile)
    if isinstance(model, gf.Engine) and report.backend != "cuda":
        return replace(report, memory_mb=None)  # It was there before.
    if built or backend != "auto":
        return report
    from graphferry.choosing import BUILDERS

    others, skipped = [], {}
    for name in progress.bar([name for name in BUILDERS if name != report.backend], "timing other backends"):
        try:
            others.append(_measure(partial(opener, name), inputs, ranges, runs, False)[0])
        except Error as error:
            skipped[name] = " ".join(str(error).split())
    return replace(report, others=[replace(x, generated_inputs=example is None) for x in others], skipped=skipped)


def _measure(
    opener: Callable[[], Any], example: Example | None, ranges: Mapping[str, Ranges], runs: int | None, profile: bool
) -> tuple[Benchmark, Arrays]:
    before, start = _resident_bytes(), time.perf_counter()
    with opener() as engine:
        build = time.perf_counter() - start
        if profile and engine.backend != "cuda":
            raise InputError(f"only the cuda backend has a profile of kernels; this engine runs on {engine.backend}")

        def timed(inputs: Any) -> float:
            start = time.perf_counter()
            engine.run(inputs)
            return (time.perf_counter() - start) * 1e3

        if example is None:
            inputs, first = run_on_generated(timed, engine.inputs, ranges)
        else:
            first = timed(inputs := check_example(engine.inputs, example, ranges))
        warm = time.perf_counter() + _SECONDS / 5
        while time.perf_counter() < warm:
            timed(inputs)
        memory = engine.memory if engine.backend == "cuda" else max(_resident_bytes() - before, 0) if before else None
        times: list[float] = []
        deadline = time.perf_counter() + (0 if runs else _SECONDS)
        while len(times) < (runs or _FEWEST_RUNS) or time.perf_counter() < deadline:
            times.append(timed(inputs))
        kernels = [Kernel(label, list(nodes), us) for label, nodes, us in engine.profile(inputs)] if profile else None
        least, median, p90, p99 = np.percentile(times, [0, 50, 90, 99]).tolist()
        return Benchmark(
            backend=engine.backend,
            precision=engine.precision,
            placement=str(engine.placement),
            inputs=describe(inputs),
            generated_inputs=example is None,
            build_s=build,
            first_run_ms=first,
            runs=len(times),
            median_ms=median,
            min_ms=least,
            p90_ms=p90,
            p99_ms=p99,
            runs_per_s=1e3 * len(times) / sum(times),
            memory_mb=None if memory is None else memory / 1e6,
            kernels=kernels,
        ), inputs


def _resident_bytes() -> int:
    """The memory that the process holds, less what it has freed. 0 without glibc, which alone can tell."""
    if platform.libc_ver()[0] != "glibc":
        return 0
    memory.give_back()
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * mmap.PAGESIZE
