"""Makes fake tensors, and works out an op's result from its operands. This is most of a trace's time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import in_kernel_invocation_manager
from torch.utils._python_dispatch import _disable_current_modes

from graphferry.readers.torch.memory import shares_memory
from graphferry.readers.torch.sizes import SYMBOLIC, Asker, Sizes, expression

CPU = torch.device("cpu")


class Fakes:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.mode = FakeTensorMode(shape_env=sizes, allow_fallback_kernels=False, allow_non_fake_inputs=True)
        self._seen: dict[Any, tuple[Any, ...]] = {}

    def make(self, sizes: Sequence[Any], dtype: torch.dtype, strides: Any = None, base: Any = None) -> torch.Tensor:
        """A new tensor, or a view of `base`. Going through the fake mode would take several times as long."""
        strides = _dense_strides(sizes, range(len(sizes))) if strides is None else strides
        with self.sizes.asked_by(Asker.KERNEL), torch._C._DisablePythonDispatcher(), torch._C.DisableTorchFunction():
            with in_kernel_invocation_manager(self.mode):
                if base is None:
                    meta = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
                else:
                    meta = base.as_strided(sizes, strides, 0)
            with torch._C._DisableTorchDispatch():
                return FakeTensor(self.mode, meta, CPU)

    def result(self, op: Any, args: Any, kwargs: Any, run: Any) -> Any:
        """What `run` returns. Layers repeat, so an answer is kept, unless it depends on data or on the path taken."""
        key = None if self.sizes.is_in_branch else (op, _key(args), _key(tuple(kwargs.items())))
        if key in self._seen:
            sizes, dtype, strides, is_view = self._seen[key]
            return self.make(sizes, dtype, strides, args[0] if is_view else None)
        y = self._elementwise(op, args, kwargs) if torch.Tag.pointwise in op.tags and not op.is_view else None
        y = run() if y is None else y
        is_new = isinstance(y, torch.Tensor) and not any(y is x for x in args)
        if key and is_new and all(map(self.sizes.follows_from_sizes, y.shape)):
            is_view = bool(args) and isinstance(args[0], torch.Tensor) and shares_memory(y, args[0])
            self._seen[key] = tuple(y.shape), y.dtype, y.stride(), is_view
        return y

    def _elementwise(self, op: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
        """The result, where it plainly has one operand's sizes. PyTorch reasons about each stride, for long."""
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        whole = next((x for x in tensors if all(_fits(other, x) for other in tensors)), None)
        if whole is None or kwargs.get("memory_format") or not all(map(self.sizes.traced_value, whole.stride())):
            return None

        def stand_in(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                return torch.ones([1] * x.ndim, dtype=x.dtype, device=CPU)
            return x.node.pytype(1) if isinstance(x, SYMBOLIC) else x

        with _disable_current_modes(), torch._C._DisablePythonDispatcher():
            try:
                y = op(*map(stand_in, args), **{name: stand_in(x) for name, x in kwargs.items()})
            except (RuntimeError, NotImplementedError):
                return None
        return self.make(whole.shape, y.dtype, self.packed(whole, whole.shape)) if isinstance(y, torch.Tensor) else None

    def packed(self, like: torch.Tensor, sizes: Sequence[Any]) -> list[Any]:
        """Strides without gaps, in the order of the tensor's own. They only decide whether a reshape copies."""
        steps = [self.sizes.traced_value(step) or 0 for step in like.stride()]
        return _dense_strides(sizes, sorted(range(like.ndim), key=lambda axis: -steps[axis]))


def _fits(x: torch.Tensor, whole: torch.Tensor) -> bool:
    pairs = zip(reversed(x.shape), reversed(whole.shape), strict=False)
    return x.ndim <= whole.ndim and all(expression(a) in (1, expression(b)) for a, b in pairs)


def _key(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return x.dtype, _key(x.shape), _key(x.stride())
    if isinstance(x, list | tuple):
        return tuple(map(_key, x))
    return type(x), expression(x) if isinstance(x, SYMBOLIC) else x


def _dense_strides(sizes: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """`order` has the outermost axis first."""
    strides, step = [0] * len(sizes), 1
    for axis in reversed(order):
        strides[axis], step = step, step * sizes[axis]
    return strides
