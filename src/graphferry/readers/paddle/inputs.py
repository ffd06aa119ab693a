"""Decides which of an input's declared sizes to keep."""

import onnx_ir as ir

from graphferry.readers.paddle.program import Program


def input_shapes(program: Program) -> list[ir.Shape]:
    """Paddle runs a convolutional model at any image size, whatever the file declares."""
    flat = any(op.type.startswith(("matmul", "mul", "flatten", "reshape")) for op in program.block.ops)
    shapes = []
    for name, variable in program.inputs:
        dims = program.declared[variable].dims or ()
        free = () if flat or len(dims) != 4 else (2, 3)
        shapes.append(ir.Shape([f"{name}_{i}" if n < 0 or i in free else n for i, n in enumerate(dims)]))
    return shapes
