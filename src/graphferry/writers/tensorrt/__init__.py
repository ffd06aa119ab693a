"""Builds TensorRT plans. NVIDIA's ONNX parser takes the standard ops, after `CONVERTERS` have rewritten the rest."""

from collections.abc import Callable

import onnx_ir as ir

from graphferry.errors import UnsupportedError
from graphferry.writers.tensorrt import api, blame, profiles
from graphferry.writers.tensorrt.converters import CONVERTERS
from graphferry.writers.tensorrt.lowering import lower
from graphferry.writers.tensorrt.profiles import Profile

__all__ = ["CONVERTERS", "SUFFIXES", "Profile", "build", "lower", "profiles"]

SUFFIXES = (".plan", ".engine", ".trt")


def build(source: ir.Model, profile: Profile, tf32: bool = False, builder: Callable[..., bytes] = api.build) -> bytes:
    """One plan for the whole model, or an error that names every node in its way."""
    action = f"build a plan with {api.version()}"
    model, declined = lower(source, profile)
    try:
        if not declined:
            return builder(model, profile, tf32)
        declined = blame.each_alone(model, profile, declined)
    except api.Rejected as error:
        if not (declined := blame.each_alone(model, profile, error.nodes)):
            node = blame.first_failing(model, profile)
            declined = {node.name or "": (node.op_type, str(error))}
    raise UnsupportedError(action, [(name, op, reason) for name, (op, reason) in declined.items()])
