"""A custom op for the CPU and the GPU. Use it with `--plugin examples/cube.py`."""

import triton
import triton.language as tl

import graphferry as gf


@triton.jit
def cube_kernel(x, y, count, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count)
    tl.store(y + at, scale * value * value * value, at < count)


def launch(x, y, *, scale):
    return cube_kernel, (x.size + 1023) // 1024, [x, y, x.size, scale, 1024]


@gf.custom_op("example::cube", shape=lambda x, **_: x, triton=launch)
def cube(x, *, scale=1.0):
    return scale * x**3
