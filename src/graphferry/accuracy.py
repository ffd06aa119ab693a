"""The one error measure, and what each precision is allowed."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 2e-2}
OP_TOLERANCES = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 5e-3}
MNN_TOLERANCE = 2e-3  # In MNN's runtime, whose exponentials and Winograd convolutions are coarser.
INT8_TOLERANCE = 5e-2  # For weights stored in 8 bits.

# An output whose root mean square is below this is measured against the floor, not against itself.
FLOOR = 1e-3

Status = Literal["passed", "failed", "inconclusive"]


@dataclass(frozen=True)
class Comparison:
    """`error` is None where there is nothing to measure, as when the shapes differ."""

    status: Status
    error: float | None
    reason: str = ""

    def __bool__(self) -> bool:
        return self.status == "passed"


def compare(got: Any, want: Any, tolerance: float) -> Comparison:
    """Measures `norm(got - want) / norm(want)`.

    Shapes, dtypes, integers, booleans and the places of NaN and infinities must be equal. A floating-point `want` that
    is all but zero, or has no finite element, can show a gross error but can't show that there is none: inconclusive.
    """
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape:
        return Comparison("failed", None, f"shape is {list(got.shape)}, expected {list(want.shape)}")
    if got.dtype != want.dtype and not {got.dtype.kind, want.dtype.kind} <= set("OU"):
        return Comparison("failed", None, f"dtype is {got.dtype}, expected {want.dtype}")
    if want.size == 0:
        return Comparison("inconclusive", 0.0, "the output is empty")
    if want.dtype.kind in "biuOSU":
        if wrong := np.count_nonzero(got != want):
            return Comparison("failed", wrong / want.size, f"{wrong} of {want.size} elements differ")
        return Comparison("passed", 0.0)

    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    got, want = got.astype(wide).ravel(), want.astype(wide).ravel()
    finite = np.isfinite(want)
    if not np.isfinite(got[finite]).all() or not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return Comparison("failed", None, "NaN or infinities are in other places")
    if not finite.any():
        return Comparison("inconclusive", 0.0, "the expected output has no finite element")
    got, want = got[finite], want[finite]

    size = _root_mean_square(want)
    error = _root_mean_square(got - want) / max(size, FLOOR)
    if not error <= tolerance:
        return Comparison("failed", error, f"error {error:.2e} is above {tolerance:g}")
    if size < FLOOR and not (size and error * FLOOR / size <= tolerance):
        return Comparison("inconclusive", error, f"the expected output is nearly zero (root mean square {size:.1e})")
    return Comparison("passed", error * max(size, FLOOR) / size)


def _root_mean_square(values: np.ndarray) -> float:
    peak = np.abs(values).max()  # Scaled first, as squares of float64 values may overflow.
    return float(peak * np.sqrt(np.mean(np.abs(values / peak) ** 2))) if peak else 0.0
