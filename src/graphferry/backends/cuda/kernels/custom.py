"""A user's Triton kernel. A generated one calls it, so it takes its place in the CUDA graph like any other."""

import ast
import inspect
import numbers
import textwrap
from collections.abc import Sequence
from typing import Any

from graphferry.backends.cuda.kernels.base import Config, Kernel, Now, Target
from graphferry.backends.cuda.kernels.emitter import Emitter
from graphferry.backends.cuda.symbolic.integers import Int
from graphferry.backends.cuda.symbolic.scalars import Scalar
from graphferry.backends.cuda.symbolic.tensors import Buffer, probe


class Custom(Kernel):
    """An argument is a buffer, a size or a number."""

    label = "custom"

    def __init__(self, function: Any, blocks: Int, arguments: Sequence[Any], inputs: Sequence[Buffer]) -> None:
        super().__init__((blocks,))
        self.arguments, self.inputs = arguments, inputs
        # The compiler runs in another process, and the cache goes by the text.
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function.fn))).body[0]
        definition.name, definition.decorator_list = "custom", []
        self.definition = f"@triton.jit\n{ast.unparse(definition)}\n\n"

    def operands(self) -> list[Scalar]:
        return [Scalar("load", x.dtype, x, x.offset(probe(x.shape))) for x in self.inputs]

    def configs(self, now: Now, target: Target) -> list[Config]:
        return [Config((1,))]

    def write(self, out: Emitter, config: Config, target: Target) -> Int:
        def text(x: Any) -> str:
            if isinstance(x, numbers.Integral):
                return str(int(x))
            if isinstance(x, numbers.Real):
                return f'float("{float(x)}")'
            return "None" if x is None else (out.pointer(x) if isinstance(x, Buffer) else out.integer(x)).text

        out.preamble = self.definition
        out.line(f"custom({', '.join(map(text, self.arguments))})")
        return self.shape[0]
