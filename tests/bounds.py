"""Checks every load and store that the interpreter makes against the true extent of its own buffer.

Buffers lie side by side in one arena, so each pointer argument carries its number in its unused top bits.
"""

import dataclasses

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from graphferry.backends.cuda.runtime import executor, interpreter

TAG = np.uint64(52)


class _Code(bytes):
    extents = ()  # the bytes behind each pointer argument


class _Kernel:
    """Stands in for a Triton function."""

    starts = extents = ()

    def __init__(self, function, extents):
        self.function, self.own = function, extents

    def __getitem__(self, grid):
        def run(*values):
            pointers = [value.handle.data for value in values[: len(self.own)]]
            _Kernel.starts, _Kernel.extents = np.concatenate(pointers).astype(np.int64), np.array(self.own)
            for number, pointer in enumerate(pointers):
                pointer += np.uint64(number) << TAG
            self.function[grid](*values)

        return run


def _untagged(pointers, mask):
    numbers = pointers.data >> TAG
    plain = pointers.data - (numbers << TAG)
    active = np.broadcast_to(mask.data, plain.shape).astype(bool)
    own, width = numbers[active], pointers.get_element_ty().primitive_bitwidth // 8
    offsets = plain[active].astype(np.int64) - _Kernel.starts[own]
    stray = (offsets < 0) | (offsets + width > _Kernel.extents[own])
    assert not stray.any(), f"byte {offsets[stray][0]} of p{own[stray][0]} is out of bounds"
    return TensorHandle(plain, pointers.dtype)


def install(patch):
    bind, load = executor.Workspace.bind, interpreter._load

    def measured(self, plan, sizes, *rest):
        plain = bind(self, plan, sizes, *rest)

        def extent(launch, slot):
            if slot.kind == "input" and plan.form.split()[slot.where].endswith("s"):
                return 1 << 40  # A plan doesn't hold the span of a strided input.
            return sizes[getattr(launch, slot.kind) if slot.kind in ("scratch", "counters") else slot.size]

        def call(launch):
            made = plain(launch)
            code = _Code(made.binary.code)
            code.extents = [extent(launch, plan.memory[slot]) for slot in launch.pointers]
            return made._replace(binary=dataclasses.replace(made.binary, code=code))

        return call

    def guard(name, pointers_at, mask_at):
        access = getattr(InterpreterBuilder, name)

        def guarded(self, *arguments, **options):
            arguments = list(arguments)
            arguments[pointers_at] = _untagged(arguments[pointers_at], arguments[mask_at])
            return access(self, *arguments, **options)

        patch.setattr(InterpreterBuilder, name, guarded)

    patch.setattr(executor.Workspace, "bind", measured)
    patch.setattr(interpreter, "_load", lambda code: (_Kernel(load(code)[0], code.extents), load(code)[1]))
    guard("create_masked_load", 0, 1)
    guard("create_masked_store", 0, 2)
    guard("create_atomic_rmw", 1, 3)
