"""A compiled model, ready to run."""

import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from graphferry.backends.cuda.runtime.arrays import Caller, GpuArray, TorchCaller, caller_of, to_host
from graphferry.backends.cuda.runtime.shortcut import TorchShortcut
from graphferry.errors import BackendError, InputError
from graphferry.files import StrPath
from graphferry.program import ON_GPU, Placement, Program
from graphferry.signature import TensorSpec


class Origin(Protocol):
    """What an engine was made from."""

    unchecked: bool  # whether the next real input has to go through `check`

    def check(self, program: Program, inputs: list[np.ndarray]) -> Program: ...

    def save(self, engine: "Engine", program: Program, path: StrPath) -> None: ...


class Engine:
    """Made by `compile` or `load_engine`. Calls from several threads are safe; on a GPU they take turns."""

    def __init__(
        self, inputs: list[TensorSpec], outputs: list[TensorSpec], backend: str, program: Program, origin: Origin
    ) -> None:
        self.inputs, self.outputs, self.backend = inputs, outputs, backend
        self._program: Program | None = program
        self._origin = origin
        self._lock = threading.Lock()
        self._shortcut: TorchShortcut | None = None
        self._input_names, self._output_names = [spec.name for spec in inputs], [spec.name for spec in outputs]

    def __repr__(self) -> str:
        return f"Engine({self.backend}, inputs={self._input_names}, outputs={self._output_names})"

    @property
    def program(self) -> Program:
        if self._program is None:
            raise BackendError("the engine is closed")
        return self._program

    @property
    def precision(self) -> str:
        """The precision in use, which is higher than the one asked for if that one failed its check."""
        return self.program.precision

    @property
    def placement(self) -> Placement:
        """Which nodes run where, and why any left the chosen backend."""
        return Placement(step.segment for step in self.program.steps)

    @property
    def compiles(self) -> int:
        """How many plans have been compiled for the GPU so far."""
        return sum(executor.compiles for executor in self.program.executors)

    @property
    def memory(self) -> int:
        """The bytes of GPU memory that it holds for weights and intermediate tensors."""
        return sum(executor.memory for executor in self.program.executors)

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The outputs by name, in the model's order. Those named in `out` are written to the buffers given there."""
        names, results = self._output_names, self._run(self._ordered(inputs), out)
        return {names[0]: results[0]} if len(names) == 1 else dict(zip(names, results, strict=True))

    def __call__(self, *inputs: Any) -> Any:
        """Takes the inputs by position. One output comes back bare, several as a tuple."""
        if len(inputs) != len(self.inputs):
            raise InputError(f"the model takes {len(self.inputs)} input(s), {self._input_names}; got {len(inputs)}")
        results = self._run(inputs, None)
        return results[0] if len(results) == 1 else tuple(results)

    async def run_in_turns(
        self, inputs: Mapping[str, np.ndarray], turn: Callable[[], Awaitable[None]]
    ) -> dict[str, np.ndarray] | None:
        """For a server's checked inputs: awaits `turn` while the GPU works. None if the host's share may be long."""
        executor, arrays = self.program.lone_executor, self._ordered(inputs)
        if executor is None or not self._lock.acquire(blocking=False):
            return None
        try:
            if self._origin.unchecked or not executor.is_light(arrays):
                return None
            fetch = executor.start(arrays)
            try:
                while executor.is_busy():
                    await turn()
            finally:
                results = fetch()
        finally:
            self._lock.release()
        return dict(zip(self._output_names, results, strict=True))

    def profile(self, inputs: Mapping[str, Any]) -> list[tuple[str, list[str], float]]:
        """For each GPU kernel: what it is, the source's nodes that it computes, and its microseconds."""
        self.run(inputs)
        arrays, caller = self._accepted(self._ordered(inputs))
        with self._lock:
            values = self.program.values([to_host(x, caller) for x in arrays])
            steps = [step for step in self.program.steps if step.segment.backend == "cuda"]
            return [row for step in steps for row in step.runner.profile([values[n] for n in step.inputs])]

    def save(self, path: StrPath) -> None:
        """Writes a .gfe file, whole or not at all."""
        with self._lock:
            self._origin.save(self, self.program, path)

    def close(self) -> None:
        with self._lock:
            program, self._program, self._shortcut = self._program, None, None
            for executor in program.executors if program else ():
                executor.finish()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ordered(self, inputs: Mapping[str, Any]) -> list[Any]:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError(
                f"run takes a dict of arrays by input name, {self._input_names}; or call the engine itself"
            )
        if len(inputs) == len(self._input_names):
            try:
                return [*map(inputs.__getitem__, self._input_names)]
            except KeyError:
                pass
        raise InputError(f"the model's inputs are {self._input_names}; got {list(inputs)}")

    def _accepted(self, inputs: Sequence[Any], caller: Caller | None = None) -> tuple[list[Any], Caller | None]:
        arrays: list[Any] = []
        for number, x in enumerate(inputs):
            spec = self.inputs[number]
            if type(x) is not np.ndarray:
                if spec.takes_as_is(x):
                    arrays.append(x)
                    continue
                if (own := caller_of(x, caller)) is None:
                    x = _host_array(x, spec.name)
                else:
                    x, caller = own.view(x), own
            arrays.append(spec.check(x))
        return arrays, caller

    def _run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None) -> list[Any]:
        if self._shortcut is not None and (out is None or (type(out) is dict and len(out) == len(self.outputs))):
            with self._lock:
                buffers = None if out is None else [*map(out.get, self._output_names)]
                if self._shortcut is not None and (results := self._shortcut.run(inputs, buffers)) is not None:
                    return results
        arrays, caller = self._accepted(inputs)
        targets, caller = ([], caller) if out is None else self._targets(out, caller)
        if self.backend not in ON_GPU:
            results = self.program.run(arrays, caller)
        else:
            with self._lock:
                if self._origin.unchecked:
                    self._program = self._origin.check(self.program, [to_host(x, caller) for x in arrays])
                    self._program.release_staging()
                direct = targets and [_direct(target, arrays, targets) for target in targets]
                results = self.program.run(arrays, caller, direct)
                if type(caller) is TorchCaller and self._shortcut is None and self._suits_shortcut(arrays):
                    types = ([spec.dtype for spec in specs] for specs in (self.inputs, self.outputs))
                    self._shortcut = TorchShortcut(self.program.lone_executor, *types)
        if caller is None and not out:
            return results
        for number, result in enumerate(results):
            if out and targets[number] is not None:
                _fill(self._output_names[number], targets[number], result, caller)
                results[number] = out[self._output_names[number]]
            elif caller is not None and type(result) is GpuArray:
                results[number] = caller.export(result)
            elif caller is not None and isinstance(result, np.ndarray) and result.dtype.kind in "biuf":
                results[number] = caller.export(caller.empty(result.shape, result.dtype).fill(result, caller.stream))
        if caller is not None and not caller.asynchronous:
            caller.finish()
        return results

    def _suits_shortcut(self, arrays: Sequence[Any]) -> bool:
        settled = not self._origin.unchecked and self.program.lone_executor is not None
        return settled and {type(x) for x in arrays} == {GpuArray}

    def _targets(self, out: Mapping[str, Any], caller: Caller | None) -> tuple[list[Any], Caller | None]:
        if type(out) is not dict and not isinstance(out, Mapping):
            raise InputError(f"out takes a dict of buffers by output name, {self._output_names}")
        if unknown := [name for name in out if name not in self._output_names]:
            raise InputError(f"the model's outputs are {self._output_names}; out has {unknown}")
        targets = []
        for spec in self.outputs:
            target = out.get(spec.name)
            if target is not None:
                own = caller_of(target, caller)
                caller = own or caller
                writable = own is not None or hasattr(target, "__dlpack__")
                target = _host_array(target, spec.name) if own is None else own.view(target)
                if not writable or not (target.dense if isinstance(target, GpuArray) else target.flags.writeable):
                    raise InputError(f"the buffer for {spec.name!r} must be a writable array, contiguous if on a GPU")
                if target.dtype != spec.dtype:
                    raise InputError(f"the buffer for {spec.name!r} must be {spec.dtype}, not {target.dtype}")
            targets.append(target)
        return targets, caller


def _host_array(x: Any, name: str) -> np.ndarray:
    try:
        if isinstance(x, np.ndarray) or not hasattr(x, "__dlpack__"):
            return np.asarray(x)
        return np.from_dlpack(x.detach() if hasattr(x, "detach") else x)
    except (BufferError, RuntimeError, ValueError) as error:
        raise InputError(f"{name!r} can't be read as an array: {error}") from error


def _direct(target: Any, inputs: Sequence[Any], targets: Sequence[Any]) -> GpuArray | None:
    """The buffer, if kernels may write straight to it: it is aligned, and shares no memory with another."""
    if type(target) is not GpuArray or target.steps is not None:
        return None
    others = (x for x in (*inputs, *targets) if type(x) is GpuArray and x is not target)
    shared = any(x.pointer < target.pointer + target.nbytes and target.pointer < x.pointer + x.nbytes for x in others)
    return None if shared else target


def _fill(name: str, target: Any, result: Any, caller: Caller | None) -> None:
    if target.shape != result.shape:
        raise InputError(f"the buffer for {name!r} must have the shape {list(result.shape)}, not {list(target.shape)}")
    if type(target) is not GpuArray:
        target[...] = to_host(result, caller)
    elif target is not result and caller is not None:
        target.fill(result, caller.stream)
