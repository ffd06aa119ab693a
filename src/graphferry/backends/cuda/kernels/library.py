# mypy: ignore-errors
"""The Triton functions that generated kernels call. Importing this module imports Triton."""

import hashlib
import linecache
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice  # noqa: F401
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait  # noqa: F401


def define(source: str, **replacements: Any) -> Any:
    """The Triton function for a generated source, which holds numbers and no text from a model."""
    name = f"<kernel {hashlib.sha256(source.encode()).hexdigest()}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # Triton reads it back
    scope = globals() | replacements
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["kernel"])


def argument_type(name: str) -> str:
    """Triton's spelling of '*float16' or 'int32'."""
    return name.rstrip("?").replace("float", "fp").replace("uint", "u").replace("int", "i")


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def floor_mod(a, b):
    remainder = a % b
    return tl.where((remainder != 0) & ((remainder < 0) != (b < 0)), remainder + b, remainder)


@triton.jit
def with_nans(tile, extreme):
    """Triton's row maximum and minimum skip NaN; this puts it back."""
    if tile.dtype.is_floating():
        extreme += tl.sum(tl.where(tile != tile, tile, 0.0), 1, keep_dims=True)
    return extreme.to(tile.dtype)


@triton.jit
def half_tanh(x):
    """One instruction, which is as exact as float16."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def gelu_angle(x):
    """An odd polynomial, fitted so that x / 2 * (1 + its tanh) is within 3e-5 of the erf form of GELU."""
    square = tl.minimum(x * x, 50.0)
    return x * (0.79750787 + square * (0.037005648 - square * 0.00035151681))


@triton.jit
def leading(x, mask: tl.constexpr):
    return (x.to(tl.int32, bitcast=True) & mask).to(tl.float32, bitcast=True)


@triton.jit
def round_tf32(x):
    """Tensor cores would truncate. Half a last place is added as a float, so that NaN stays NaN."""
    return leading(x + leading(x, -0x800000) * 0.00048828125, -0x2000)


@triton.jit
def split_dot(a, b, truncates: tl.constexpr):
    """A float32 product from three tf32 ones. Triton's own tf32x3 spends more on splitting than on multiplying."""
    a_high, b_high = round_tf32(a), leading(b, -0x2000)
    b_low = b - b_high
    if truncates:  # It can then be read where it was loaded to.
        b_high = b
    small = tl.dot(a_high, b_low, tl.dot(a - a_high, b_high, input_precision="tf32"), input_precision="tf32")
    # An infinite operand makes these terms NaN. Any finite number in their place leaves the result to the last.
    return tl.dot(a_high, b_high, tl.maximum(small, -3e38), input_precision="tf32")


@triton.jit
def prefetch(pointer, total, share):
    """The first thread of each block asks for that block's share of `total` bytes."""
    start = tl.program_id(0).to(tl.int64) * share
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r",
        [pointer.to(tl.int64) + start, tl.minimum(total - start, share).to(tl.int32)],
        tl.int32,
        False,
        1,
    )
