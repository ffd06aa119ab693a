"""Runs a model on OpenVINO, with checks that its results are ONNX's."""

import functools
import math
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, OutputFixPass

from graphferry.accuracy import TOLERANCES, compare
from graphferry.backends import onnxruntime
from graphferry.backends.openvino import native, stems
from graphferry.backends.openvino.support import check, input_bound, watch
from graphferry.errors import BackendError
from graphferry.graph import clone, shapes
from graphferry.passes.cpu import tuned_for
from graphferry.passes.rewriting import rewrite
from graphferry.registry import Decline
from graphferry.writers.onnx import MAX_INLINE_BYTES, large_weights, standardize

Sizes = tuple[tuple[int, ...], ...]
_MOST_CHECKS, _MOST_SIZES = 20, 4096
_MOST_COPIED_BYTES = 2**27  # A larger model spends its time in products, which fixed sizes don't speed up.


class Inexact(UserWarning):
    """OpenVINO would have got a call wrong, so ONNX Runtime ran it."""


def _fits(x: np.ndarray, bound: int) -> bool:
    if x.dtype.itemsize < 4 or not x.size:
        return bool(x.size)
    flat = x.ravel()
    if x.dtype.kind == "f":  # This sum takes one vectorised pass, but may overflow.
        return math.isfinite(np.einsum("i->", flat)) or bool(np.isfinite(flat).all())
    return -bound <= flat.item(flat.argmin()) and flat.item(flat.argmax()) < bound


def _judged(inputs: Sequence[np.ndarray], results: list[np.ndarray], wanted: list[np.ndarray]) -> tuple[str, bool]:
    """How the results are wrong, if they are, and whether these inputs could have shown a fault."""
    verdicts = [compare(got, want, TOLERANCES["fp32"]) for got, want in zip(results, wanted, strict=True)]
    fault = next((verdict.reason for verdict in verdicts if verdict.status == "failed"), "")
    return fault, any(verdicts) and any(x.min() != x.max() for x in inputs)


class _Watched:
    """A compiled model that gives None for a call that it would get wrong. `sizes` are its inputs', if it is a copy."""

    def __init__(self, model: ir.Model, threads: int | None, sizes: Sizes | None = None) -> None:
        self.sizes, self._count = sizes, len(model.graph.outputs)
        shapes.infer(model := clone(model))
        self._bounds = [input_bound(x) for x in model.graph.inputs]
        self._watched = watch(model.graph)
        rewrite(model.graph, stems.RULES, simplify=False)
        model = standardize(model)
        OutputFixPass()(model)
        NameFixPass()(model)
        for value in model.graph.outputs:
            value.shape = None
        for value in model.graph.inputs:  # Sizes of one name may differ.
            value.shape = value.shape and ir.Shape([n if isinstance(n, int) else None for n in value.shape])
        self._native = native.Compiled(ir.to_proto(model).SerializeToString(), threads)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        if not all(map(_fits, inputs, self._bounds)) or (results := self._native.run(inputs)) is None:
            return None
        return None if self._watched and not math.isfinite(results[-1]) else list(results[: self._count])


def _at_sizes(model: ir.Model, sizes: Sizes) -> ir.Model:
    """Some rewrites need known sizes. Raises Decline if OpenVINO would not be exact on the result."""
    for value, shape in zip((model := clone(model)).graph.inputs, sizes, strict=True):
        value.shape = ir.Shape(shape)
    for node in (model := tuned_for("openvino", model)).graph:
        check(node)
    return model


class Runner:
    """Takes and returns arrays in the graph's order. A call that OpenVINO would get wrong runs on ONNX Runtime."""

    def __init__(self, model: ir.Model, threads: int | None = None) -> None:
        weights = sum(tensor.nbytes for _, tensor in large_weights(model.graphs()))
        if weights > MAX_INLINE_BYTES:
            raise BackendError(f"the openvino backend takes up to {MAX_INLINE_BYTES / 1e9} GB of weights")
        self._source, self._threads = model, threads
        self._static = all(x.shape is not None and x.shape.is_static() for x in model.graph.inputs)
        self._checks: dict[Sizes, int] = {}  # by input sizes, how many calls may still be checked
        self._wrong = False
        self.checking = True
        # Whether a size's first call runs on ONNX Runtime alone, and one that keeps coming gets a copy of its own.
        self.adaptive = False
        start = time.perf_counter()
        self._general = self._fixed = _Watched(model, threads)
        self._fixable = not self._static and weights <= _MOST_COPIED_BYTES
        self._patience, self._fixer = time.perf_counter() - start, threading.Thread()
        self._streak: tuple[Sizes, float] = (), 0.0  # the latest sizes, and the seconds spent on them in a row

    @functools.cached_property
    def _stand_in(self) -> onnxruntime.Runner:
        return onnxruntime.Runner(self._source, self._threads)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        sizes, start = tuple([x.shape for x in inputs]), time.perf_counter()
        new = sizes not in self._checks
        if new and len(self._checks) >= _MOST_SIZES:
            self._checks.clear()
        checks = self._checks.setdefault(sizes, _MOST_CHECKS)
        if self._wrong or (new and self.adaptive):
            return self._stand_in.run(inputs)
        compiled = fixed if (fixed := self._fixed).sizes == sizes else self._general
        results = compiled.run(inputs)
        if results is None:
            results = self._stand_in.run(inputs)  # If the inputs are at fault, this says so by the node's name.
            warnings.warn("OpenVINO is not exact on these inputs, so ONNX Runtime ran them", Inexact, stacklevel=2)
        elif checks and self.checking:
            results, telling = self._checked(inputs, results)
            self._checks[sizes] = 0 if telling else checks - 1
            if telling and self._static:
                self.__dict__.pop("_stand_in", None)  # It holds a copy of the weights.
        elif self.adaptive and self._fixable:
            self._count_time(inputs, sizes, time.perf_counter() - start if compiled is self._general else 0)
        return results

    def fix_sizes(self, inputs: Sequence[np.ndarray]) -> None:
        """Compiles a copy for these inputs' sizes, which is faster, and keeps it if it gives the same results."""
        if not self._fixable or (wanted := self._general.run(inputs)) is None:
            return
        with suppress(BackendError, Decline):
            sizes = tuple(x.shape for x in inputs)
            copy = _Watched(_at_sizes(self._source, sizes), self._threads, sizes)
            if (results := copy.run(inputs)) is not None:
                fault, telling = _judged(inputs, results, wanted)
                self._fixed = copy if telling and not fault else self._fixed

    def _count_time(self, inputs: Sequence[np.ndarray], sizes: Sizes, seconds: float) -> None:
        """A size earns a copy by running for as long as a compile takes. Each further one takes twice as long."""
        latest, total = self._streak
        total = seconds + total * (sizes == latest)
        if total > self._patience and not self._fixer.is_alive():
            self._patience, total = 2 * total, 0
            self._fixer = fixer = threading.Thread(target=self.fix_sizes, args=([x.copy() for x in inputs],))
            fixer.start()
        self._streak = sizes, total

    def _checked(self, inputs: Sequence[np.ndarray], results: list[np.ndarray]) -> tuple[list[np.ndarray], bool]:
        """OpenVINO gets a few graphs wrong, some only at some sizes. Also says if the input could have shown that."""
        fault, telling = _judged(inputs, results, wanted := self._stand_in.run(inputs))
        if fault:
            self._wrong = True
            warnings.warn(f"OpenVINO gets this model wrong ({fault}); using ONNX Runtime", Inexact, stacklevel=3)
            return wanted, True
        return results, telling
