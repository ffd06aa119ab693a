"""The two sides of a comparison. Each prepares beside the others, and is then measured while all of them wait."""

import copy
import itertools
import os
import statistics
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

import graphferry as gf
from benchmarks.models import MODELS, expected_file, fixed_shapes, materialise
from benchmarks.workers import Case, Settings
from graphferry.accuracy import TOLERANCES, compare
from graphferry.backends.cuda.cache import turn_on_gpu


def time_calls(call: Callable[[], object], device: str) -> dict[str, float]:
    """Median microseconds per back-to-back call: between two CUDA events, and on the host before any waiting."""
    rounds, calls = (15, 20) if device == "cuda" else (3, 1)
    total, host = [], []
    for _ in range(rounds):
        if device == "cuda":
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            call()  # With work already queued, the first event doesn't wait idle for the host.
            start.record()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        host.append((time.perf_counter() - began) * 1e6 / calls)
        if device == "cuda":
            end.record()
            end.synchronize()
            total.append(start.elapsed_time(end) * 1e3 / calls)
    warm = slice(rounds // 3, None)
    return {"us": statistics.median((total or host)[warm]), "host_us": statistics.median(host[warm])}


def device_name(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else "CPU (dry run)"


class Ours:
    """graphferry, through its public interface, with tensors of the model's own input types."""

    def __init__(self, case: Case, settings: Settings) -> None:
        self.case, self.settings = case, settings
        on_gpu = settings.device == "cuda"
        self.backend = "cuda" if on_gpu or os.environ.get("TRITON_INTERPRET") == "1" else "onnxruntime"
        source, self.example, self.expected = materialise(case.model, case.batch, settings.work, settings.device)
        self.inputs = {name: torch.from_numpy(x).cuda() if on_gpu else x for name, x in self.example.items()}
        precision = case.precision if self.backend == "cuda" else "fp32"
        self.engine = gf.compile(source, self.backend, precision, self.example, fixed_shapes(self.example), threads=4)

    def measure(self) -> dict[str, Any]:
        with self.engine as engine:
            first = self._output(engine)
            row = time_calls(lambda: engine.run(self.inputs), self.settings.device) | self._check(engine, first)
            if self.settings.device == "cuda":
                row["host_us"] = self._host_time(engine)
            if self.backend == "cuda":
                row["memory"] = engine.memory + first.nbytes  # The peer's peak holds its output too.
                if self.settings.profiles:
                    self._write_profile(engine, self.settings.profiles / f"{self.case}.txt")
        return row | {"device": device_name(self.settings.device)}

    def _host_time(self, engine: "gf.Engine") -> float:
        """At its dearest: every input and output has another address than in the call before."""
        inputs = itertools.cycle([self.inputs, {name: x.clone() for name, x in self.inputs.items()}])
        latest: deque[object] = deque(maxlen=1)
        return time_calls(lambda: latest.append(engine.run(next(inputs))), "cuda")["host_us"]

    def _output(self, engine: "gf.Engine") -> np.ndarray:
        (output,) = engine.run(self.inputs).values()
        return output.cpu().numpy() if self.settings.device == "cuda" else output

    def _check(self, engine: "gf.Engine", first: np.ndarray) -> dict[str, Any]:
        last = self._output(engine)
        comparison = compare(last, self.expected, TOLERANCES[self.case.precision])
        faults = [] if comparison else [comparison.reason]
        if not np.array_equal(first, last, equal_nan=True):
            faults.append("the same input gave different bits")
        if self.backend == "cuda" and engine.precision != self.case.precision:
            faults.append(f"it runs in {engine.precision}")
        if any(segment.backend != self.backend for segment in engine.placement):
            faults.append(f"not wholly on {self.backend}: {engine.placement}")
        return {"error": comparison.error} | ({"fault": "; ".join(faults)} if faults else {})

    def _write_profile(self, engine: "gf.Engine", path: Path) -> None:
        try:
            kernels = engine.profile(self.example)
            path.write_text("".join(f"{us:9.2f} us  {label}  {' '.join(nodes)}\n" for label, nodes, us in kernels))
        except Exception:  # The measurements stand without it.
            path.write_text(traceback.format_exc())


class Peer:
    """PyTorch, eager and compiled with freezing: channels-last, in a CUDA graph, its inputs already converted."""

    def __init__(self, case: Case, settings: Settings) -> None:
        self.case, self.settings, self.has_turn = case, settings, False
        torch._dynamo.reset()
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = case.precision == "tf32"
        model = MODELS[case.model]
        self.module = model.module(case.batch)
        self.inputs = [self._place(torch.from_numpy(x)) for x in model.inputs(case.batch).values()]
        self.variants: dict[str, dict[str, Any]] = {}
        self.replays: dict[str, Callable[[], torch.Tensor]] = {}
        for mode in settings.peers:
            try:
                self.variants[mode] = self._prepare(mode)
            except Exception as error:
                traceback.print_exc()
                self.variants[mode] = {"fault": repr(error)[:300]}

    def _place(self, x: Any) -> Any:
        is_module = isinstance(x, torch.nn.Module)
        if self.case.precision == "fp16" and (is_module or x.is_floating_point()):
            x = x.half()
        x = x.to(self.settings.device)
        return x.to(memory_format=torch.channels_last) if is_module or x.ndim == 4 else x

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """cuDNN and Inductor choose kernels by timing them, as graphferry does, so all take turns on the GPU."""
        held, self.has_turn = self.has_turn, True
        try:
            with nullcontext() if held else turn_on_gpu(0):
                yield
        finally:
            self.has_turn = held

    def _prepare(self, mode: str) -> dict[str, Any]:
        module = self._place(copy.deepcopy(self.module))
        began = time.perf_counter()
        forward = module if mode == "eager" else self._compile(module, mode)
        row = {"build_s": time.perf_counter() - began}
        with self._turn():
            for _ in range(3):
                forward(*self.inputs)
            if self.settings.device == "cuda":
                weights = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
                row["tensors"] = weights + self._peak_of_a_call(forward)
                torch._C._cuda_clearCublasWorkspaces()  # It is kept between calls, so that peak left it out.
                row["memory"] = weights + self._peak_of_a_call(forward)
            self.replays[mode] = self._capture(forward)
        return row

    def _compile(self, module: torch.nn.Module, mode: str) -> Callable[..., torch.Tensor]:
        from torch._inductor import list_mode_options
        from torch._inductor.compile_fx import compile_fx

        def inductor_taking_turns(graph: torch.fx.GraphModule, example: list[torch.Tensor]) -> Callable[..., Any]:
            compiled = compile_fx(graph, example, config_patches=list_mode_options(mode))

            def run(*inputs: torch.Tensor) -> Any:
                with self._turn():
                    return compiled(*inputs)

            return run

        forward = torch.compile(module, backend=inductor_taking_turns, dynamic=False, fullgraph=True)
        if mode == "default":
            forward(*self.inputs)
        else:
            with self._turn():  # max-autotune times kernels all through its build.
                forward(*self.inputs)
        return forward

    def _peak_of_a_call(self, forward: Callable[..., torch.Tensor]) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        forward(*self.inputs)
        return torch.cuda.max_memory_allocated() - before

    def _capture(self, forward: Callable[..., torch.Tensor]) -> Callable[[], torch.Tensor]:
        if self.settings.device != "cuda":
            return lambda: forward(*self.inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = forward(*self.inputs)

        def replay(owner_of_the_weights: object = forward) -> torch.Tensor:
            graph.replay()
            return output

        return replay

    def measure(self) -> dict[str, Any]:
        for mode, replay in self.replays.items():
            self.variants[mode] |= time_calls(replay, self.settings.device)
            self.variants[mode]["error"] = self._error(replay())
        row = {"variants": self.variants, "device": device_name(self.settings.device), "torch": torch.__version__}
        if self.replays:
            fastest = min(self.replays, key=lambda mode: self.variants[mode]["us"])
            row |= self.variants[fastest] | {"peer": fastest}
        # A ratio against the slower peer alone would flatter.
        if faults := [f"{mode}: {found['fault']}" for mode, found in self.variants.items() if "fault" in found]:
            row["fault"] = "; ".join(faults)
        return row

    def _error(self, output: torch.Tensor) -> float | None:
        expected = expected_file(self.case.model, self.case.batch, self.settings.work)
        return compare(output.float().cpu().numpy(), np.load(expected), 1).error if expected.exists() else None
