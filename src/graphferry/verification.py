"""`verify`: do two runs of a model give the same numbers?"""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

import graphferry as gf
from graphferry import assembling, files, frameworks, passes
from graphferry.accuracy import INT8_TOLERANCE, MNN_TOLERANCE, TOLERANCES, Comparison, Status, compare
from graphferry.backends.cuda.runtime.devices import open_device
from graphferry.backends.onnxruntime import run_once
from graphferry.choosing import BUILDERS
from graphferry.divergence import Layer, Search, Side
from graphferry.errors import BackendError, Error, InputError, printable
from graphferry.examples import Arrays, Example, NoExample, describe, inputs_line
from graphferry.graph import clone
from graphferry.model import Model, load
from graphferry.opening import is_engine_file
from graphferry.passes.ranges import overflowing
from graphferry.runs import Candidate, Reference, is_torch, origin, random_outputs, unsimplified

_ROUNDING = {"fp32": 2.0**-21, "tf32": 2.0**-11, "fp16": 2.0**-11}  # For fp32, a few roundings' worth.
_FEWEST_ALIKE = 16  # Fewer equal elements than this may well be a shape or a count.


@dataclass(frozen=True)
class Verification:
    """True only if every output passed."""

    subject: str
    reference: str
    inputs: dict[str, str]
    generated_inputs: bool
    tolerance: float
    outputs: dict[str, Comparison]
    diverges: Layer | None = None  # the first node that is wrong, if an output is
    layers: list[Layer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> Status:
        found = {comparison.status for comparison in self.outputs.values()}
        return "failed" if "failed" in found else "passed" if found == {"passed"} else "inconclusive"

    def __bool__(self) -> bool:
        return self.status == "passed"

    def to_dict(self) -> dict[str, Any]:
        return {"status": self.status, **asdict(self)}

    def __str__(self) -> str:
        lines = [
            f"checked    {self.subject}",
            f"against    {self.reference}",
            inputs_line(self.inputs, self.generated_inputs),
        ]
        for name, result in self.outputs.items():
            lines.append(f"output     {name}: {result.status}, {result.reason or f'error {result.error:.2e}'}")
        if self.diverges is not None:
            lines.append(f"diverges   at node {self.diverges.node} ({self.diverges.op}): {self.diverges.reason}")
        lines += [f"note       {note}" for note in self.notes]
        hint = "; check again with real inputs" if self.status == "inconclusive" and self.generated_inputs else ""
        lines.append(f"result     {self.status} (tolerance {self.tolerance:g}){hint}")
        return "\n".join(map(printable, lines))


def verify(
    model: Any,
    other: Any = None,
    *,
    backend: str = "auto",
    precision: str = "fp32",
    example: Example | None = None,
    expected: Example | None = None,
    shapes: Mapping[str, str] | None = None,
    tolerance: float | None = None,
    device: int = 0,
    threads: int | None = None,
    framework: bool = True,
    layers: bool = False,
    save_node: files.StrPath | None = None,
) -> Verification:
    """Runs `model` (or `other`, a file or engine made from it) on a backend, and compares the outputs with a reference.

    The reference is `expected`, the source framework's outputs for `example`, or else the source framework itself if
    it is installed, or else the unsimplified model on the CPU. Without `example`, inputs are generated. The tolerance
    follows the precision unless it is given. On a mismatch the first wrong node is named, and written to the new folder
    `save_node`. `layers` measures every node's error even if the outputs match.
    """
    if precision not in TOLERANCES:
        raise InputError(f"unknown precision {precision!r}; choose from {', '.join(TOLERANCES)}")
    if tolerance is not None and not 0 <= tolerance < np.inf:
        raise InputError(f"the tolerance must be a number from 0 up, not {tolerance}")
    if save_node is not None:
        files.check_new_folder(Path(save_node))
    loaded = None if _is_engine(model) else load(model, example, shapes)
    if loaded is None and expected is None:
        raise InputError("an engine has no reference of its own: name its source model first, or give expected outputs")
    inputs: Any = example if loaded is None else loaded.example
    if expected is not None and inputs is None and (loaded is None or loaded.inputs):
        raise InputError("expected outputs need the inputs that they were recorded for (--input or example=)")

    generated = inputs is None and expected is None
    candidate = Candidate(loaded or model, other, backend, precision, shapes, device, threads)
    reference = None if loaded is None or expected is not None else Reference(model, loaded, threads)
    if reference is None:
        inputs, got = candidate.run({} if inputs is None else inputs)
        description, want = "the recorded outputs", _by_name(expected, list(got))
    else:
        try:
            inputs, want = reference.run(inputs)
        except NoExample:
            candidate.run(None)  # That it doesn't load would be the greater fault.
            raise
        description, got = reference.description, candidate.run(inputs)[1]
    how = candidate.how
    if other is None or how[1] != "fp32":  # Another model may have been saved in `precision`, whatever it now runs in.
        precision = how[1]

    notes, own, allowed = [], want, max(TOLERANCES[precision], MNN_TOLERANCE * (how[0] == "mnn"))
    if loaded and reference and framework and not is_torch(loaded) and (found := frameworks.find(origin(loaded))):
        try:
            want, description = found.run(inputs, list(own), threads), f"the source in {found.name}"
            allowed = max(allowed, found.least_tolerance, INT8_TOLERANCE * _is_quantised(loaded))
        except BackendError as error:
            notes.append(f"{found.name} could not run the source: {error}")
    tolerance = allowed if tolerance is None else tolerance
    outputs = _compare_all(got, want, tolerance)
    if reference and any(result.status == "failed" for result in outputs.values()):
        outputs = _excuse_unstable(outputs, own, reference.run(_nudged(inputs, _ROUNDING[precision]))[1], tolerance)
    for name in random_outputs(loaded) if loaded else ():
        if not outputs[name] and name in got:
            outputs[name] = Comparison("inconclusive", outputs[name].error, "it depends on a random op")
    named = model if other is None else other
    subject = f"{named if isinstance(named, str | os.PathLike) else 'the model'} {candidate.where}"
    report = Verification(subject, description, describe(inputs), generated, tolerance, outputs, notes=notes)
    if loaded is None or not (layers or report.status == "failed"):
        return report
    try:
        source = unsimplified(model, loaded) or clone(loaded.graph)
        second = source if other is None or candidate.mnn_source or _is_engine(other) else _second(other, inputs)
        execute = partial(_execute, *how, device, threads)
        return _located(report, Search(source, Side(second, execute), inputs, tolerance, threads), save_node)
    except Error as error:
        return replace(report, notes=[*notes, f"the nodes could not be compared: {error}"])


def _located(report: Verification, search: Search, save_node: files.StrPath | None) -> Verification:
    failed = [name for name, result in report.outputs.items() if result.status == "failed"]
    first, notes = search.first(failed) if failed else None, report.notes
    if failed and first is None:
        notes = [*notes, "no node can be named, as each agrees with graphferry's unsimplified run on the CPU"]
    if first is not None and save_node is not None:
        search.save(first.node, Path(save_node))
        notes = [*notes, f"that node and its inputs are in {save_node}"]
    return replace(report, diverges=first, layers=search.layers(), notes=notes)


def _execute(
    backend: str, precision: str, device: int, threads: int | None, graph: ir.Model, inputs: list[np.ndarray]
) -> list[np.ndarray]:
    """Runs a graph as an engine would, but never gives way to a higher precision."""
    passes.optimize(graph)
    if backend != "cuda":
        return BUILDERS[backend](graph, threads).run(inputs)
    kept = overflowing(graph, lambda probe: run_once(probe, inputs, threads)) if precision == "fp16" else ()
    return assembling.on_gpu(graph, open_device(device), threads, precision, kept).run(inputs)


def _second(other: Any, inputs: Arrays) -> ir.Model:
    model = load(other, inputs)
    return unsimplified(other, model) or clone(model.graph)


def _is_engine(source: Any) -> bool:
    return is_engine_file(source) or isinstance(source, gf.Engine)


def _is_quantised(model: Model) -> bool:
    """Whether it rounds values to a range of levels, where a last bit can tip one to the next level."""
    return any(
        node.op_type == "QuantizeLinear"
        or (node.op_type == "Round" and any(n.op_type == "Clip" for n in (*node.predecessors(), *node.successors())))
        for node in model.graph.graph.all_nodes()
    )


def _by_name(expected: Any, names: list[str]) -> Arrays:
    """Recorded outputs go by name, or by position: a tuple, output0, output1..., or NumPy's own arr_0, arr_1..."""
    if not isinstance(expected, Mapping):
        expected = {
            f"output{i}": a for i, a in enumerate(expected if isinstance(expected, tuple | list) else [expected])
        }
    for keys in (names, *([f"{stem}{index}" for index in range(len(names))] for stem in ("output", "arr_"))):
        if set(keys) == set(expected):
            return {name: np.asarray(expected[key]) for name, key in zip(names, keys, strict=True)}
    raise InputError(f"the expected outputs are {list(expected)}, but the model's are {names} (or output0, output1...)")


def _compare_all(got: Arrays, want: Arrays, tolerance: float) -> dict[str, Comparison]:
    results = {name: _compare(got.get(name), array, tolerance) for name, array in want.items()}
    return results | {
        name: Comparison("failed", None, "the reference has no such output") for name in got.keys() - want
    }


def _compare(got: Any, want: Any, tolerance: float) -> Comparison:
    if got is None:
        return Comparison("failed", None, "this output is missing")
    if isinstance(want, list):  # A sequence of tensors or of maps.
        if len(got) != len(want):
            return Comparison("failed", None, f"the sequence has {len(got)} items, expected {len(want)}")
        items = ([[*x.values()] if isinstance(x, dict) else x for x in sequence] for sequence in (got, want))
        parts = [compare(a, b, tolerance) for a, b in zip(*items, strict=True)]
        empty = Comparison("inconclusive", 0.0, "the output is empty")
        return max(parts, key=lambda part: (part.status == "failed", not part, part.error or 0), default=empty)
    result = compare(got, want, tolerance)
    if result and want.size >= _FEWEST_ALIKE and (want == want.flat[0]).all():
        return Comparison("inconclusive", result.error, f"every element of the expected output is {want.flat[0]}")
    return result


def _nudged(inputs: Arrays, rounding: float) -> Arrays:
    random = np.random.default_rng(0)
    return {
        name: np.asarray(x * (1 + random.uniform(-rounding, rounding, x.shape)), x.dtype) if x.dtype.kind == "f" else x
        for name, x in inputs.items()
    }


def _excuse_unstable(
    results: dict[str, Comparison], want: Arrays, again: Arrays, tolerance: float
) -> dict[str, Comparison]:
    """A failure says nothing where the reference fails as badly against itself, as with tied scores."""
    for name, drift in _compare_all(again, want, tolerance).items():
        result = results[name]
        if result.status == drift.status == "failed" and result.error and result.error <= 10 * (drift.error or 0):
            reason = f"error {result.error:.2e}, but rounding the inputs moves the reference by {drift.error:.2e}"
            results = results | {name: Comparison("inconclusive", result.error, reason)}
    return results
